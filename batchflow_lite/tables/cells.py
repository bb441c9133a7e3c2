"""What the text of a cell can stand for."""

from __future__ import annotations

import datetime
import functools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchflow_lite.tables.options import ReadOptions
from batchflow_lite.tables.values import NO_VALUE

_TRIED_FIRST = 16
_NO_VALUE = f"(?i)^({'|'.join(NO_VALUE)})$"
_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE} "
_GROUPING = "[.,'\N{RIGHT SINGLE QUOTATION MARK}" + _SPACES + "]"
_DIGITS = rf"(\d+|\d{{1,3}}(,\d\d)*({_GROUPING}\d{{3}})+)"
#: A number in any convention, perhaps with a currency or a percent sign.
NUMBER_LIKE = (
    rf"^[-+(']?\p{{Sc}}?[{_SPACES}]?-?({_DIGITS}([.,]\d+)?|[.,]\d+)([eE][-+]?\d+)?[{_SPACES}]?[\p{{Sc}}%]?[-)]?$"
)
DECIMAL_COMMA = r"^-?[\d.]*\d,(\d{1,2}|\d{4,})$"
#: 12.990 may be a fraction, or twelve thousand and more.
GROUPED_BY_DOTS = r"^-?[1-9]\d{0,2}\.\d{3}$"
INTEGER = r"^-?\d+$"
#: Whole numbers that would change if they were read as numbers: zip codes and long ids.
CODE = r"^(0\d+|-?\d{19,})$"
TRUTH = r"(?i)^(true|false)$"
_ISO_DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d[\d:.]*(Z|[-+][\d:]+)?)?"
_OTHER_DATE = r"(\d{4}|\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d?)"
_TIME = r"[ T](\d\d?):(\d\d)(?::(\d\d))?"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = f"(?i:{'|'.join(_MONTHS)})[a-z]*"
_WORDED_DATE = rf"(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d{{4}}"
DATE = rf"^({_ISO_DATE}|{_WORDED_DATE}|(\d\d?[./-]\d\d?[./-](\d\d|\d{{4}})|\d{{4}}[./-]\d\d?[./-]\d\d?)({_TIME})?)$"
#: The places of the year, the month and the day.
DATE_ORDERS = {"year first": (0, 1, 2), "day first": (2, 1, 0), "month first": (2, 0, 1)}


class Cells:
    """A chunk of a column of text. Each distinct value is looked at once."""

    def __init__(self, column: Any, options: ReadOptions, forms: Any = None) -> None:
        """With `forms`, it is those that are looked at, each in place of its row's value."""
        self._column, self._options = _as_text(column), options
        encoded = pc.dictionary_encode(self._column if forms is None else forms)
        #: Which of the `values` each row has.
        self.codes: np.ndarray = encoded.indices.to_numpy()
        self.values = pc.utf8_trim_whitespace(encoded.dictionary)
        self.is_blank = _mask(pc.is_in(self.values, pa.array(["", *map(str, options.missing)], pa.large_string())))

    def matching(self, pattern: str, values: Any = None) -> np.ndarray:
        return _mask(pc.match_substring_regex(self.values if values is None else values, pattern))

    def count(self, chosen: np.ndarray) -> int:
        """The number of rows whose value is among the `chosen`."""
        return int(self._rows_of_each[chosen].sum())

    @functools.cached_property
    def _rows_of_each(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.values))

    def first(self, chosen: np.ndarray) -> tuple[int, str]:
        """The first such row, and its value."""
        row = int((self.codes == chosen.argmax()).argmax())  # values are numbered as they first appear
        return row, self._column[row].as_py().strip()

    def are_missing(self) -> np.ndarray:
        missing = self.is_blank | self.matching(_NO_VALUE)
        if self._options.missing_numbers:
            missing |= np.isin(as_floats(*self.numerals()), self._options.missing_numbers)
        return np.asarray(missing)

    def numerals(self) -> tuple[Any, np.ndarray]:
        """The values in Python's way of writing numbers, and which are numbers in the way that the options give."""
        options, values = self._options, pc.replace_substring(self.values, "\N{MINUS SIGN}", "-")
        if options.strip:
            values = pc.replace_substring_regex(values, rf"^([-+]?)[{_escape(options.strip + _SPACES)}]+", r"\1")
            values = pc.utf8_rtrim(values, options.strip + _SPACES)
        point, whole = _escape(options.decimal_mark), r"\d+"
        if options.thousands is not None:
            group = f"[{_SPACES if options.thousands in _SPACES else _escape(options.thousands)}]"
            whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
        is_number = self.matching(
            rf"^[-+]?(({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?|(?i:inf(inity)?))$", values
        )
        if options.thousands is not None:
            values = pc.replace_substring_regex(values, group, "")
        return pc.utf8_ltrim(pc.replace_substring(values, options.decimal_mark, "."), "+"), is_number

    def numbers(self, dtype: Any) -> np.ndarray:
        values = pc.if_else(self.are_missing(), None, self.numerals()[0])
        return np.asarray(values.cast(pa.from_numpy_dtype(dtype)).to_numpy(zero_copy_only=False)[self.codes])

    def truths(self, dtype: Any) -> np.ndarray:
        values = np.where(self.are_missing(), np.nan, self.matching("(?i)^(true|1)$"))
        return np.asarray(values.astype(dtype)[self.codes])

    def dates(self, order: str) -> np.ndarray:
        """Each distinct value as a date in this order, or NaT."""
        parsed = [_read_date(value, order, self._options.date_format) for value in self.values.to_pylist()]
        return np.array(parsed, "datetime64[us]")

    def texts(self) -> np.ndarray:
        values = np.array(self.values.to_pylist(), object)
        values[self.is_blank] = None
        return np.asarray(values[self.codes])


def _as_text(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):  # Arrow cannot decode those of Polars as they are
        column = column.dictionary.cast(pa.large_string()).take(column.indices)
    return pc.fill_null(column.cast(pa.large_string()), "")


def plain_numbers(column: Any, options: ReadOptions, dtype: Any = np.float64) -> np.ndarray | None:
    """The column as numbers, if it holds only blanks and numbers in Python's form, and no option bears on them."""
    if options.strip or options.thousands or options.missing or options.date_format or options.decimal_mark != ".":
        return None
    column, kind = _as_text(column), pa.from_numpy_dtype(dtype)
    is_blank = pc.equal(pc.binary_length(column), 0)
    column = pc.if_else(is_blank, None, column) if is_blank.true_count else column
    try:
        column[:_TRIED_FIRST].cast(kind)  # a cast that fails goes on to the end
        return np.asarray(column.cast(kind).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None


def forms_of(column: Any) -> Any:
    """Plain numbers with each digit made a 1, but for a zero at the start or the end.

    The patterns tell no more than that, and a million numbers have only some dozens of forms.
    """
    column = _as_text(column)
    _, ends, content = column.buffers()
    ends = np.frombuffer(ends, np.int64)[column.offset : column.offset + len(column) + 1]
    characters = np.frombuffer(content or b"", np.uint8)[: ends[-1]]
    if not len(characters):
        return column
    is_digit = characters - np.uint8(ord("0")) < 10
    forms = characters + is_digit * (np.uint8(ord("1")) - characters)
    starts = np.minimum(ends[:-1], len(forms) - 1)
    starts = np.minimum(starts + ~is_digit[starts], len(forms) - 1)  # past a sign
    for places in (starts, np.maximum(ends[1:] - 1, 0)):
        forms[places[characters[places] == ord("0")]] = ord("0")
    return pa.LargeStringArray.from_buffers(len(column), pa.py_buffer(ends), pa.py_buffer(forms))


def as_floats(numerals: Any, is_number: np.ndarray) -> np.ndarray:
    """What `Cells.numerals` gives, as numbers or NaN."""
    return np.asarray(pc.if_else(is_number, numerals, None).cast(pa.float64()).to_numpy(zero_copy_only=False))


def _read_date(text: str, order: str, date_format: str | None) -> datetime.datetime | None:
    try:
        if re.fullmatch(_ISO_DATE, text) and not (date_format or "").startswith("%Y-%d"):
            moment = datetime.datetime.fromisoformat(text)
        elif date_format is not None:
            moment = datetime.datetime.strptime(text, date_format)
        elif re.fullmatch(_WORDED_DATE, text):
            day, year = map(int, re.findall(r"\d+", text))
            moment = datetime.datetime(year, _MONTHS.index(re.findall("[a-z]{3}", text.lower())[0]) + 1, day)
        else:
            match = re.fullmatch(f"{_OTHER_DATE}(?:{_TIME})?", text)
            if match is None or len(match[DATE_ORDERS[order][0] + 1]) != 4:
                return None
            year, month, day = (int(match[place + 1]) for place in DATE_ORDERS[order])
            hour, minute, second = (int(part or 0) for part in match.groups()[3:])
            moment = datetime.datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None
    return moment if moment.tzinfo is None else moment.astimezone(datetime.UTC).replace(tzinfo=None)


def _mask(flags: Any) -> np.ndarray:
    return np.asarray(flags.to_numpy(zero_copy_only=False))


def _escape(characters: str) -> str:
    return "".join(rf"\x{{{ord(each):x}}}" for each in characters)
