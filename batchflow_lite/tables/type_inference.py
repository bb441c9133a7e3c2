"""A first pass over a table, which infers each column's type or reports why it cannot."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchflow_lite.errors import TableError
from batchflow_lite.rows import as_objects, stack_items
from batchflow_lite.tables import cells as patterns
from batchflow_lite.tables.cells import DATE_ORDERS, DTYPES, Cells, as_text, is_long, is_text, sample_of, to_numpy
from batchflow_lite.tables.chunks import Chunk
from batchflow_lite.tables.options import ReadOptions
from batchflow_lite.tables.row_readers import SAMPLE_ROWS
from batchflow_lite.tables.totals import TOTAL
from batchflow_lite.tables.values import MAX_EXACT_DIGITS

#: A column with more different words, or words with digits in them, is text, however many numbers it has.
MAX_STRAY_WORDS, MAX_STRAY_CODES = 8, 2
MAX_LIST_DEPTH = 32
_NOT_A_WORD = re.compile("|".join([patterns.NUMBER_LIKE, patterns.DATE, patterns.TRUTH, r"^[\W\d]*$|^.?(?i:inf)"]))


class _ColumnError(Exception):
    """A fault that leaves the other columns readable."""


class FileContext(NamedTuple):
    """What all the columns together show."""

    rows: int
    delimiter: str | None
    #: The decimal marks that columns of a text file prove, and whether one has dots between thousands.
    decimals: set[str]
    dots_group: bool
    starts_with_number: bool


def infer_types(chunks: Iterable[Chunk], options: ReadOptions) -> tuple[dict[str, ColumnType], FileContext]:
    """Count the values of every column."""
    types: dict[str, ColumnType] = {}
    rows, delimiter = 0, None
    for chunk in chunks:
        rows, delimiter = rows + len(chunk.rows), chunk.delimiter
        types |= {name: ColumnType(name, options) for name in chunk.columns if name not in types}
        for name, column in chunk.columns.items():
            types[name].add(column, chunk)
    proven = [(each.proven_decimal, each.counts["dot"]) for each in types.values() if delimiter]
    decimals, dots_group = {mark for mark, _ in proven if mark}, any(mark == "," and dots for mark, dots in proven)
    starts_with_number = any(each.counts["number in the first row"] for each in types.values())
    return types, FileContext(rows, delimiter, decimals, dots_group, starts_with_number)


class ColumnType:
    """Counts the kinds of value in a column, chunk by chunk, and then converts it."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name, self.form, self.counts = name, options.column_format, Counter[str]()
        self.stated = stated_type(options.types[name]) if name in options.types else None
        self.dtype = np.dtype(object)
        #: For numbers that no NumPy type holds, the Python type that does.
        self.exact: type | None = None
        #: NumPy's type for each of Arrow's that the chunks came with.
        self._dtypes: dict[Any, np.dtype] = {}
        self._examples: dict[str, tuple[str, int, str]] = {}
        self._first_row = 0
        self._error: str | None = None
        #: Whether it came with no type, as from a text file.
        self.is_untyped = False
        #: The first few different values that are not numbers, and the currency signs.
        self._words: dict[str, None] = {}
        self._signs: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not any(self.counts[kind] for kind in ("filled", "spelt", "text"))

    @property
    def is_mixed(self) -> bool:
        """Whether some chunks came as text and others with a type, or with types that do not go together."""
        kinds = {"f" if each.kind in "iu" else each.kind for each in self._dtypes.values()}
        return len(kinds) + bool(self.counts["text"] or self.counts["spelt"]) > 1

    def add(self, column: Any, chunk: Chunk) -> None:
        self._first_row = self._first_row or int(chunk.rows[0])
        self._error = self._error or chunk.errors.get(self.name)
        self.is_untyped |= self.name in chunk.untyped
        if not is_text(column):
            self._add_typed(self._masked(column), chunk)
        elif self.counts["text"] or self._is_surely_text(column, chunk):
            self.counts["text"] += len(column)
        else:
            self._add_text(Cells(column, self.form), chunk)

    def _is_surely_text(self, column: Any, chunk: Chunk) -> bool:
        if self.stated is not None or self.name not in chunk.untyped:
            return self.stated is None or self.stated.kind == "O"
        if len(column) < SAMPLE_ROWS or self.form.strip or self.form.date_format:
            return False
        sample = {each.strip() for each in sample_of(column)} - {"", *map(str, self.form.missing)}
        words = [each for each in sample if not re.match(patterns.MISSING, each)]
        return bool(words) and not any(map(_NOT_A_WORD.match, words))

    def _masked(self, column: Any) -> Any:
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if self.form.missing_numbers and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            return pc.if_else(np.isin(to_numpy(column), self.form.missing_numbers), None, column)
        return column

    def _add_typed(self, column: Any, chunk: Chunk) -> None:
        kind, filled = column.type, len(column) - column.null_count
        if pa.types.is_null(kind):
            return
        self.counts.update(filled=filled, point=pa.types.is_floating(kind) and chunk.delimiter is not None)
        if pa.types.is_decimal(kind):  # as many digits as it has from the first to the last that is not 0
            digits = pc.replace_substring_regex(as_text(column), r"E.*|\D", "")
            is_exact = (pc.max(pc.binary_length(pc.utf8_trim(digits, "0"))).as_py() or 0) > MAX_EXACT_DIGITS
            self.exact = (Decimal if kind.scale > 0 else int) if is_exact or is_long(column) else self.exact
        elif pa.types.is_integer(kind) and chunk.delimiter is None:
            self.counts["long"] += is_long(column)
        if kind not in self._dtypes:
            self._dtypes[kind] = np.dtype(object) if pa.types.is_nested(kind) else _from_arrow(column[:0]).dtype
        self.counts["number in the first row"] += bool(chunk.rows[0] == self._first_row and column[0].is_valid)

    def _add_text(self, cells: Cells, chunk: Chunk) -> None:
        marks = self.form.decimal or ".,"
        numerals = {mark: cells.numerals(mark) for mark in marks}
        either = pc.coalesce(*numerals.values())
        filled = ~cells.are_missing(either)
        is_number = to_numpy(either.is_valid()) & filled
        is_word = filled & ~is_number & ~cells.matching(patterns.NUMBER_LIKE)
        two_ways = is_number & cells.matching(patterns.TWO_WAYS, cells.bare)
        has_sign = is_number & cells.matching(patterns.CURRENCY)
        kinds = {
            "spelt": ~cells.is_blank,
            "filled": filled,
            "word": is_word,
            "code": is_word & cells.matching(r"\d"),
            "not number": filled & ~is_number,
            "two ways": two_ways,
            "zero at the end": two_ways & cells.matching("0$", cells.bare),
            "thousands with no mark": is_number & cells.matching(r"^-?\d{4,}$", cells.bare),
            "dot": is_number & cells.matching(r"\.", cells.bare),
            "comma": is_number & cells.matching(",", cells.bare),
            "currency": has_sign,
            "address": cells.matching(r"^((1?\d?\d|2[0-4]\d|25[0-5])\.){3}(1?\d?\d|2[0-4]\d|25[0-5])$"),
            "leading zero": is_number & cells.matching(r"^0\d+$", cells.bare),
            "over 18 digits": is_number & cells.matching(r"^[-+]?\d{19,}$", cells.bare),
            "not truth": filled & ~cells.matching(patterns.TRUTH + "|^[01]$" * (self.stated is not None)),
        }
        for mark, each in numerals.items():
            kinds[f"not {mark}"] = filled & to_numpy(each.is_null())
            kinds[f"fraction {mark}"] = filled & cells.matching(r"[^-\d]", each.fill_null(""))
        is_many_digits = cells.matching(rf"^-?\d{{{MAX_EXACT_DIGITS + 1},}}(\.\d*)?$", either.fill_null(""))
        long = either.filter(is_number & is_many_digits)
        self.counts["long"] += any(Decimal(each) != Decimal(repr(float(each))) for each in long.to_pylist())
        self._signs.update(re.findall(patterns.CURRENCY, "".join(cells.values.filter(has_sign).to_pylist())))
        if len(self._words) <= MAX_STRAY_WORDS:
            self._words |= dict.fromkeys(cells.values.filter(kinds["not number"])[: MAX_STRAY_WORDS + 1].to_pylist())
        is_date = filled & cells.matching(patterns.DATE)
        if is_date.any() or self.form.date_format:
            dates = {order: cells.dates(order) for order in DATE_ORDERS}
            kinds |= {f"not {order}": filled & np.isnat(values) for order, values in dates.items()}
            kinds["date"] = is_date | (is_word & ~np.isnat(dates["year first"]))
            kinds["two dates"] = filled & (dates["day first"] != dates["month first"])
        else:
            kinds |= {f"not {order}": filled for order in DATE_ORDERS}
        self.counts["number in the first row"] += bool(chunk.rows[0] == self._first_row and is_number[0])
        rows_of_each = np.bincount(cells.codes)
        for kind, chosen in kinds.items():
            self.counts[kind] += int(rows_of_each[chosen].sum())
            if kind not in self._examples and chosen.any():
                row = chunk.rows[(cells.codes == chosen.argmax()).argmax()]
                self._examples[kind] = chunk.source, int(row), cells.values[int(chosen.argmax())].as_py()

    @property
    def proven_decimal(self) -> str | None:
        """The decimal mark, if the column's numbers fit only one."""
        if self.counts["point"]:
            return "."
        misfits = {mark: self.counts[f"not {mark}"] - self.counts["not number"] for mark in ".,"}
        is_proven = not self.form.decimal and list(misfits.values()).count(0) == 1 and self._guess() == "f"
        return min(misfits, key=misfits.__getitem__) if is_proven else None

    def resolve(self, file: FileContext) -> str | None:
        """Choose the type, or return why the column cannot be read."""
        try:
            if self._error is None:
                self._resolve(file)
        except _ColumnError as error:
            return str(error)
        return self._error

    def _resolve(self, file: FileContext) -> None:
        counts, has_gaps = self.counts, self.counts["filled"] < file.rows
        kind: str
        if self._dtypes:
            dtype = np.result_type(*self._dtypes.values())
            if counts["long"] and (has_gaps or dtype.kind == "f"):
                self.exact = Decimal if dtype.kind == "f" else int
            kind, self.form = dtype.kind, self.form._replace(decimal=self.form.decimal or self.proven_decimal)
        else:
            kind = self._guess() if self.stated is None else self.stated.kind
            if kind in "fiu":
                kind = self._resolve_numbers(has_gaps, file)
            elif kind == "M":
                self.form = self.form._replace(date_order=self._date_order())
            elif kind == "b" and counts["not truth"]:
                raise self._value_error("not truth", "is neither true nor false.")
            dtype = DTYPES.get(kind, DTYPES["O"])
        if self.stated is not None:
            dtype, self.exact = self.stated, self.exact if has_gaps and self.stated.kind in "iu" else None
        self.dtype = np.dtype(object if self.exact else float if has_gaps and dtype.kind in "iub" else dtype)
        self.form = self.form._replace(kind="f" if kind in "iu" else kind)

    @property
    def is_text(self) -> bool:
        """Whether `convert` leaves it as Arrow's text."""
        return self.dtype.kind == "O" and bool(self.exact or not self._dtypes)

    def note(self, options: ReadOptions) -> str | None:
        """What was inferred beyond the usual, for the dataset's view."""
        form, counts = self.form, self.counts
        found = {
            "has a decimal comma": form.decimal == "," and not options.decimal,
            "has commas between thousands": form.decimal == "." and counts["comma"] and not options.thousands,
            f"is in {form.strip.removeprefix(options.strip)}": form.strip != options.strip,
            f"has dates with the {form.date_order}": form.date_order,
            "is text, though some values are numbers": form.kind == "O" and counts["filled"] > counts["not number"],
        }
        said = [text for text, holds in found.items() if holds and not self._dtypes]
        return f"The column {self.name!r} {' and '.join(said)}." if said else None

    def convert(self, column: Any) -> Any:
        if self.is_text:
            return column if is_text(column) else as_text(self._masked(column))
        if is_text(column):
            return Cells(column, self.form).convert(self.dtype)
        if pa.types.is_null(column.type):
            return np.full(len(column), None).astype(self.dtype)
        values = _from_arrow(self._masked(column))
        if self.stated is None and self.dtype.kind == "O":
            return values
        if self.stated is not None and self.stated.kind in "iu":
            with np.errstate(invalid="ignore"):
                changed = (whole := np.nan_to_num(values)).astype(self.stated) != whole
            if changed.any():
                raise TableError(f"The column {self.name!r} has {whole[changed][0]}, which {self.stated} cannot hold.")
        return values.astype(self.dtype, copy=False)

    def _guess(self) -> str:
        """The NumPy kind of most of the values."""
        counts, filled = self.counts, self.counts["filled"]
        if counts["text"] or (counts["spelt"] and not filled and not self.form.missing_numbers):
            return "O"  # with no number beside it, NA may be Namibia
        if counts["address"] == filled > 0:
            return "O"  # 192.168.100.200 is no number with dots between its thousands
        if filled and not counts["not truth"]:
            return "b"
        if 2 * counts["date"] > filled:
            return "M"
        words = [each for each in self._words if not re.match(patterns.NUMBER_LIKE, each)]
        codes = [each for each in words if re.search(r"\d", each)]
        has_many = len(words) > MAX_STRAY_WORDS or len(codes) > MAX_STRAY_CODES or 2 * counts["code"] >= filled > 0
        is_placeholder = len(words) == 1 and not re.search(r"\w", words[0]) and counts["word"] < filled
        return "O" if (has_many or 2 * counts["word"] > filled) and not is_placeholder else "f"

    def _resolve_numbers(self, has_gaps: bool, file: FileContext) -> str:
        counts, form = self.counts, self.form
        if counts["not number"]:
            raise self._non_number_error(file)
        signs = "".join(sorted(self._signs - set(form.strip)))
        if signs and (len(self._signs) > 1 or counts["currency"] < counts["filled"]):
            raise self._value_error("currency", f"is not a number. If all are in one currency, give strip={signs!r}.")
        if counts["not ."] and counts["not ,"]:
            raise self._value_error(
                "not .", f"has different symbols from {self._examples['not ,'][2]!r}. Use the same ones throughout."
            )
        decimal = form.decimal or self.proven_decimal or self._decimal_by_context(file)
        self.form = form._replace(decimal=decimal, strip=form.strip + signs)
        fraction = f"fraction {decimal or '.'}"
        if self.stated is not None and self.stated.kind in "iu" and counts[fraction]:
            raise self._value_error(fraction, "is not a whole number.")
        is_code = (counts["leading zero"] or counts["over 18 digits"]) and not counts[fraction]
        if counts["long"] and (has_gaps or counts[fraction]) and (self.stated is None or self.stated.kind != "f"):
            self.exact, is_code = int if self.stated is not None else None, True
        return "O" if is_code and self.stated is None else "f" if counts[fraction] or not counts["filled"] else "i"

    def _decimal_by_context(self, file: FileContext) -> str | None:
        """For numbers such as 1,200 and 12.990, the mark that the rest of the file shows."""
        counts, marks = self.counts, set(file.decimals)
        if not counts["two ways"]:
            return None
        if not counts["dot"] and len(marks) == 1:
            return marks.pop()
        if counts["dot"] == counts["two ways"]:
            if counts["thousands with no mark"]:
                return "."
            if marks == {","} and file.dots_group:
                return ","
            is_uneven = counts["zero at the end"] and counts["two ways"] < counts["filled"]  # as 950 beside 12.990
            if not (is_uneven or "," in marks or (file.delimiter == ";" and not marks)):
                return None
        mark = "." if "." in self._examples["two ways"][2] else ","
        advice = f"Give thousands={mark!r} if it groups thousands, or decimal={mark!r} if it starts a fraction."
        raise self._value_error("two ways", f"can be read in two ways. {advice}")

    def _non_number_error(self, file: FileContext) -> Exception:
        source, row, value = self._examples["not number"]
        skip, words = f"skip_rows=[{row}]", list(self._words)
        if value.endswith("%") and re.match(patterns.NUMBER_LIKE, value):
            advice = f"Give strip={self.form.strip + '%'!r} to keep it in percent."
            return self._value_error("not number", f"is not a number. {advice}")
        if value == self.name or re.match(TOTAL, value):
            return TableError(
                f"{source}, row {row}: {value!r} marks a header or a total, which is not data. Give {skip}."
            )
        is_unit = row == self._first_row and self.counts["not number"] == 1 and re.match(r"\W*[^\W\d]|%", value)
        if is_unit and not file.starts_with_number:
            advice = f"If this row holds units, give {skip}; if it is the header, skip={row - 1}; or missing={words}."
            return TableError(self._value_error("not number", f"is not a number. {advice}"))
        advice = f"Fix it, count it as missing with missing={words}" if len(words) <= MAX_STRAY_WORDS else "Fix it"
        rest = f", or leave its row out with {skip}" * (self.counts["not number"] == 1)
        return self._value_error("not number", f"is not a number. {advice}{rest}.")

    def _date_order(self) -> str | None:
        orders = [order for order in DATE_ORDERS if not self.counts[f"not {order}"]]
        advice = "Give its format, as in date_format='%d/%m/%Y' or date_format='%m/%d/%y'."
        if not orders:
            closest = min(DATE_ORDERS, key=lambda order: self.counts[f"not {order}"])
            value = self._examples[f"not {closest}"][2]
            advice = advice if re.search(r"\d", value) else f"Count it as missing with missing={[value]}."
            raise self._value_error(f"not {closest}", f"is not a date in a recognized format. {advice}")
        if len(orders) > 1 and self.counts["two dates"]:
            raise self._value_error("two dates", f"is an ambiguous date: the day or the month may be first. {advice}")
        return None if len(orders) == len(DATE_ORDERS) else orders[0]

    def _value_error(self, kind: str, text: str) -> _ColumnError:
        source, row, value = self._examples[kind]
        more = f" {self.counts[kind]} rows have such a value." if self.counts[kind] > 1 else ""
        advice = f"To keep the column as text, give types={{{self.name!r}: str}}."
        return _ColumnError(f"{source}, column {self.name!r}, row {row}: {value[:80]!r} {text}{more} {advice}")


def stated_type(stated: Any) -> np.dtype:
    dtype = np.dtype("datetime64[us]" if stated in ("date", "datetime") else object if stated == "text" else stated)
    return np.dtype(object) if dtype.kind in "US" else dtype


def _from_arrow(column: Any, depth: int = 0) -> np.ndarray:
    """A column that came with its type, with NaN or NaT where a value is missing."""
    kind = column.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        if depth == MAX_LIST_DEPTH:
            raise pa.ArrowInvalid(f"its lists are nested more than {MAX_LIST_DEPTH} deep.")
        items, lengths = _from_arrow(column.flatten(), depth + 1), to_numpy(pc.list_value_length(column).fill_null(0))
        if not column.null_count and len(set(lengths.tolist())) == 1:
            return items.reshape(len(column), lengths[0], *items.shape[1:])
        lists = np.split(items, lengths.cumsum()[:-1])
        rows = [stack_items(list(each)) if each.dtype == object else each for each in lists]
        return np.where(to_numpy(column.is_null()), None, as_objects(rows))  # type: ignore[call-overload, no-any-return]
    if depth and (pa.types.is_decimal(kind) or (pa.types.is_integer(kind) and column.null_count)) and is_long(column):
        return as_objects(column.to_pylist())
    if pa.types.is_decimal(kind):
        column = as_text(column).cast(pa.float64())  # a direct cast may miss the nearest float
    elif pa.types.is_null(kind) or (pa.types.is_boolean(kind) and column.null_count):
        column = column.cast(pa.float64())
    values = to_numpy(column)
    return values.astype("datetime64[us]", copy=False) if values.dtype.kind == "M" else values
