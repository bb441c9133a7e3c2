"""What the text of a cell can stand for."""

from __future__ import annotations

import datetime
import functools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchflow_lite.tables.options import ColumnFormat
from batchflow_lite.tables.values import MAX_EXACT_DIGITS, NO_VALUE, are_missing

# These patterns suit both Python's `re` and Arrow.
_MINUS = "\N{MINUS SIGN}"
_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE} "
_FULL_WIDTH = "^[\N{FULLWIDTH PLUS SIGN}-\N{FULLWIDTH DIGIT NINE}]+$"
_GROUPING = ".,'\N{RIGHT SINGLE QUOTATION MARK}" + _SPACES
CURRENCY = "[$\N{CENT SIGN}-\N{YEN SIGN}\N{EURO-CURRENCY SIGN}-\N{BITCOIN SIGN}]"
_DIGITS = rf"(\d+|\d{{1,3}}(,\d\d)*([{_GROUPING}]\d{{3}})+)"
#: A number in any convention, perhaps with a currency or a percent sign.
NUMBER_LIKE = (
    rf"^[-+('{_MINUS}]?{CURRENCY}?[{_SPACES}]?-?({_DIGITS}([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
    rf"[{_SPACES}]?({CURRENCY}|%)?[-)]?$"
)
#: 12.990 and 1,200 may be fractions or thousands.
TWO_WAYS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
MISSING = f"^(?i:{'|'.join(NO_VALUE)})$"
TRUTH = r"^(?i:true|false)$"
_ISO_DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d[\d:.]*(Z|[-+][\d:]+)?)?"
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_TIME = r"[ T](\d\d?):(\d\d)(?::(\d\d)(?:\.\d+)?)?"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = f"(?i:{'|'.join(_MONTHS)})[a-z]*"
_WORDED_DATE = rf"(\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? )\d{{4}}(?:{_TIME})?"
DATE = rf"^({_ISO_DATE}|{_WORDED_DATE}|({_DAY}[./-]{_DAY}[./-](\d\d|\d{{4}})|\d{{4}}[./-]\d\d?[./-]\d\d?)({_TIME})?)$"
#: The places of the year, the month and the day.
DATE_ORDERS = {"year first": (0, 1, 2), "day first": (2, 1, 0), "month first": (2, 0, 1)}
DTYPES = {kind: np.dtype(name) for kind, name in {"f": "f8", "i": "i8", "M": "M8[us]", "b": "?", "O": "O"}.items()}
_USUAL_MISSING = ("", " ", "NA", "N/A", "NaN", "nan", "null", "NULL", "None")
_SAMPLE_SIZE = 16


class Cells:
    """A chunk of a string column. Each distinct value is looked at once."""

    def __init__(self, column: Any, form: ColumnFormat) -> None:
        self._form = form
        encoded = pc.dictionary_encode(pc.fill_null(as_text(column), ""))
        #: Which of the `values` each row has. They are numbered as they first appear.
        self.codes: np.ndarray = encoded.indices.to_numpy()
        self.values = pc.utf8_trim_whitespace(encoded.dictionary)
        self.is_blank = to_numpy(pc.is_in(self.values, pa.array(["", *map(str, form.missing)], self.values.type)))

    def matching(self, pattern: str, values: Any = None) -> np.ndarray:
        return to_numpy(pc.match_substring_regex(self.values if values is None else values, pattern))

    @functools.cached_property
    def bare(self) -> Any:
        """The values with no currency sign, and none of the characters to strip."""
        values = pc.replace_substring(self.values, _MINUS, "-")
        values = pc.if_else(self.matching(_FULL_WIDTH), pc.utf8_normalize(values, "NFKC"), values)
        signs = f"{CURRENCY[:-1]}{_escape(self._form.strip + _SPACES)}]+"
        return pc.replace_substring_regex(values, f"^([-+]?){signs}|{signs}$", r"\1")

    def numerals(self, decimal: str) -> Any:
        """The values in Python's way of writing numbers, or null where they are none under this decimal mark."""
        marks, point = self._form.thousands or _GROUPING.replace(decimal, ""), f"[{_escape(decimal)}]"
        group = f"[{_escape(_SPACES if marks in _SPACES else marks)}]"
        lakhs = r"(,\d\d)*" * ("," in marks)
        whole = rf"(\d+|[1-9]\d{{0,2}}{lakhs}({group}\d{{3}})+)"
        number = rf"^[-+]?(({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?|(?i:inf(inity)?))$"
        values = pc.if_else(self.matching(number, self.bare) & ~self.is_blank, self.bare, None)
        return pc.replace_substring(pc.replace_substring_regex(values, rf"{group}|^\+", ""), decimal, ".")

    def are_missing(self, numerals: Any) -> np.ndarray:
        missing = self.is_blank | self.matching(MISSING)
        if self._form.missing_numbers:
            missing |= np.isin(to_numpy(numerals.cast(pa.float64())), self._form.missing_numbers)
        return np.asarray(missing)

    def dates(self, order: str | None) -> np.ndarray:
        """Each distinct value as a date in this order, or NaT."""
        parsed = [_read_date(each, order or "year first", self._form.date_format) for each in self.values.to_pylist()]
        return np.where(self.is_blank, np.datetime64("NaT", "us"), np.array(parsed, "datetime64[us]"))

    def strings(self) -> Any:
        """Each row as an Arrow string, which is empty where it is missing."""
        return pc.if_else(self.is_blank, "", self.values).take(self.codes)

    def convert(self, dtype: np.dtype) -> np.ndarray:
        """Each row's value. One that is missing or does not fit is `None`, NaN or NaT."""
        if dtype.kind == "O":
            values = np.where(self.is_blank, None, to_numpy(self.values))  # type: ignore[call-overload]
        elif dtype.kind == "M":
            values = self.dates(self._form.date_order)
        else:
            numerals = self.numerals(self._form.decimal or ".")
            if self._form.kind == "b":
                numerals = pa.array(self.matching("(?i)^(true|1)$"))
            values = to_numpy(pc.if_else(self.are_missing(numerals), None, numerals).cast(pa.from_numpy_dtype(dtype)))
        return np.asarray(values.astype(dtype, copy=False)[self.codes])


def cast_if_plain(column: Any, form: ColumnFormat) -> Any:
    """Strings as numbers or dates, if Arrow can read them all and they have no other reading; or else as it is."""
    blanks = [*_USUAL_MISSING, *map(str, form.missing)]
    padded = [each for each in sample_of(column) if each.strip() not in blanks]
    sample = [each.strip() for each in padded]
    is_date = bool(sample) and form.date_format is None and re.fullmatch(_ISO_DATE, sample[0])
    if not (is_date or all(re.fullmatch(r"[-+.\deE]+", each) for each in sample)):
        return column
    column = column if sample == padded else pc.utf8_trim_whitespace(column)
    offsets, content = buffers_of(column)
    if not len(content):
        return pa.nulls(len(column))
    lengths, values = np.diff(offsets), column
    has_letters, has_spaces = content.max() > ord("9"), content.min() <= ord(" ")
    is_short = lengths.max() <= MAX_EXACT_DIGITS
    is_filled = lengths > 0
    if form.missing or has_letters or has_spaces:
        is_filled &= ~to_numpy(pc.is_in(column, pa.array(blanks)))
    if not is_filled.all():
        validity = pa.py_buffer(np.packbits(is_filled, bitorder="little"))
        values = pa.StringArray.from_buffers(len(column), pa.py_buffer(offsets), column.buffers()[2], validity)
    try:
        if is_date:
            return values.cast(pa.timestamp("us", "UTC" if re.search(":.*[-+Z]", sample[0]) else None))
        if (content == ord(".")).any():
            numbers = values.cast(pa.float64())
            has_proof = any("." in each and not re.match(TWO_WAYS, each) for each in sample)
            is_plain = has_proof or not pc.match_substring_regex(column, TWO_WAYS).true_count
            is_exact = (is_short and not has_letters) or not is_long(numbers)
            return numbers if is_plain and is_exact and form.decimal in (None, ".") else column
        has_codes = ((content.take(offsets[:-1] - offsets[0], mode="clip") == ord("0")) & (lengths > 1)).any()
        return values.cast(pa.int64()) if is_short and not has_codes and values.null_count < len(values) else column
    except pa.ArrowInvalid:
        return column


def parse_as(values: np.ndarray, form: ColumnFormat) -> np.ndarray:
    """A batch's raw values, read as a column of this format would be. Those that do not fit it stay as they are."""
    if values.dtype.kind in "fiu" and form.kind == "f" and (missing := np.isin(values, form.missing_numbers)).any():
        return np.where(missing, np.nan, values)
    if values.dtype.kind not in "OU" or values.ndim != 1:
        return values
    cells = Cells(pa.array([each if isinstance(each, str) else "" for each in values.tolist()], pa.string()), form)
    parsed = cells.convert(DTYPES[form.kind if form.kind in ("f", "M") else "O"])
    fits = ~are_missing(parsed)
    if form.kind == "f":
        signs = [set(re.findall(CURRENCY, each)) for each in cells.values.to_pylist()]
        fits &= np.array([each <= set(form.strip) for each in signs])[cells.codes]
        fits &= abs(parsed) < 10**MAX_EXACT_DIGITS
    fits |= cells.is_blank[cells.codes] & np.array([isinstance(each, str) for each in values.tolist()])
    return parsed if fits.all() else np.where(fits, parsed.astype(object), values.astype(object))


def is_long(numbers: Any) -> bool:
    """Whether any has more digits before its point than a float is sure to keep."""
    return any(abs(each or 0) >= 10**MAX_EXACT_DIGITS for each in pc.min_max(numbers).as_py().values())


def sample_of(column: Any) -> list[str]:
    """A few values, evenly spread."""
    return list(filter(None, (column[row].as_py() for row in range(0, len(column), -(-len(column) // _SAMPLE_SIZE)))))


def buffers_of(text: Any) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of a column of strings, and their bytes."""
    _, offsets, content = text.buffers()
    offsets = np.frombuffer(offsets, np.int32 if text.type == pa.string() else np.int64)[text.offset :][: len(text) + 1]
    return offsets, np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]]


def is_text(column: Any) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def as_text(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):  # Arrow cannot decode those of Polars as they are
        return column.dictionary.cast(pa.large_string()).take(column.indices)
    return column if column.type == pa.string() else column.cast(pa.large_string())


def to_numpy(column: Any) -> np.ndarray:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _read_date(text: str, order: str, date_format: str | None) -> datetime.datetime | None:
    try:
        if date_format is None and (fraction := re.search(r"(?<=:\d\d)\.\d+$", text)):
            whole = _read_date(text[: fraction.start()], order, None)
            return whole and whole + datetime.timedelta(seconds=float(fraction[0]))
        if re.fullmatch(_ISO_DATE, text) and not (date_format or "").startswith("%Y-%d"):
            moment = datetime.datetime.fromisoformat(text)
        elif date_format is not None:
            moment = datetime.datetime.strptime(text, date_format)
        elif re.fullmatch(_WORDED_DATE, text):
            day, year, *time = map(int, re.findall(r"\d+", text))
            month = _MONTHS.index(re.findall("[a-z]{3}", text.lower())[0]) + 1
            moment = datetime.datetime(year, month, day, *time)  # type: ignore[arg-type]
        else:
            parts = re.findall(r"\d+", text)
            if not re.match(DATE, text) or len(parts[DATE_ORDERS[order][0]]) != 4:
                return None
            moment = datetime.datetime(*(int(parts[place]) for place in (*DATE_ORDERS[order], *range(3, len(parts)))))  # type: ignore[arg-type]
    except ValueError:
        return None
    return moment if moment.tzinfo is None else moment.astimezone(datetime.UTC).replace(tzinfo=None)


def _escape(characters: str) -> str:
    return "".join(rf"\x{{{ord(each):x}}}" for each in characters)
