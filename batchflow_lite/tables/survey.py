"""A first pass over a table, which settles each column's type or says what stands in the way."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from batchflow_lite.errors import TableError, check_names
from batchflow_lite.tables import cells as patterns
from batchflow_lite.tables.cells import DATE_ORDERS, Cells, as_floats, forms_of, plain_numbers
from batchflow_lite.tables.chunks import Chunk
from batchflow_lite.tables.options import ReadOptions
from batchflow_lite.tables.remedies import MOST_LISTED, remedy_for

#: Makes a chunk of a column into an array.
Converter = Callable[[Any], np.ndarray]

_TOTAL = re.compile(r"(?i)((grand|sub) ?)?(totals?|sum|summe|gesamt|average|mean)\W*")
_MOST_EXACT_DIGITS = 15


def survey(chunks: Iterable[Chunk], options: ReadOptions, source: str) -> dict[str, Converter]:
    """A converter for each column that is wanted. One error lists every column that cannot be read safely."""
    columns: dict[str, ColumnSurvey] = {}
    rows, last = 0, None
    for last in chunks:
        rows += len(last.rows)
        columns |= {name: ColumnSurvey(name, options) for name in last.columns if name not in columns}
        last.for_columns(functools.partial(_add, columns), last.columns)
    if last is None:
        raise TableError(f"{source} has no rows of data.")
    wanted = list(columns if options.columns is None else options.columns)
    check_names(f"column of {source}", [*wanted, *options.types], columns)
    check_names(f"column of {source}", () if isinstance(options.dropna, bool) else options.dropna, wanted)
    if options.skip_footer is None and last.untyped and rows > 2:
        _refuse_footer(last, list(columns.values()))

    seen = sum((each.counts for each in columns.values()), Counter[str]())
    dots_may_group = bool(seen["decimal comma"]) or (last.delimiter == ";" and not seen["decimal point"])
    converters, problems = {}, []
    for name in wanted:
        try:
            converters[name] = columns[name].converter(rows, dots_may_group)
        except TableError as problem:
            problems.append(str(problem))
    if problems:
        advice = (
            "To keep a column as text, give types={'name': str}; to leave it out, choose others with columns=[...]."
        )
        raise TableError("\n".join([*problems, advice]))
    return converters


def _add(columns: dict[str, ColumnSurvey], chunk: Chunk, name: str) -> None:
    columns[name].add(chunk.columns[name], chunk)


class ColumnSurvey:
    """Counts of the kinds of value in a column, and the first example of each."""

    def __init__(self, name: str, options: ReadOptions) -> None:
        self.name = name
        self.counts: Counter[str] = Counter()
        #: The sum of its numbers, and the last of them, to tell a row of totals.
        self.total = self.last = 0.0
        self._options = options
        self._stated = _read_type(options.types[name]) if name in options.types else None
        self._examples: dict[str, tuple[str, int, str]] = {}
        self._first_row = 0
        #: The first few different values that are not numbers.
        self._strangers: dict[str, None] = {}
        #: The type of the chunks that came with one.
        self._dtype: np.dtype | None = None

    def add(self, column: Any, chunk: Chunk) -> None:
        self._first_row = self._first_row or int(chunk.rows[0])
        if self.name in chunk.untyped or (self._stated is not None and _is_text(column)):
            numbers = None if self._stated is not None else plain_numbers(column, self._options)
            self._add_text(Cells(column, self._options, None if numbers is None else forms_of(column)), chunk, numbers)
            return
        dtype = np.dtype(object) if _is_text(column) else _typed(column, self._options).dtype
        if self._dtype is not None and (self._dtype.kind in "fiub") != (dtype.kind in "fiub"):
            raise TableError(f"{chunk.source}, column {self.name!r}: its type differs from that of earlier rows.")
        self._dtype = dtype if self._dtype is None else np.result_type(self._dtype, dtype)
        self.counts["typed"] += len(column)

    def _add_text(self, cells: Cells, chunk: Chunk, numbers: np.ndarray | None) -> None:
        numerals, is_number = cells.numerals()
        filled = ~cells.are_missing()
        is_number, is_integer = is_number & filled, cells.matching(patterns.INTEGER, numerals)
        kinds = {"filled": filled, "number": is_number, "not number": filled & ~is_number}
        if is_number.any():
            grouped = is_number & cells.matching(patterns.GROUPED_BY_DOTS)
            kinds |= {
                "fraction": is_number & ~is_integer,
                "code": is_number & cells.matching(patterns.CODE, numerals),
                "long": is_number & cells.matching(rf"^-?\d{{{_MOST_EXACT_DIGITS + 1},}}$", numerals),
                "grouped": grouped,
                "zero at the end": grouped & cells.matching("0$"),
                "decimal point": is_number & ~is_integer & ~grouped,
                "over a thousand": is_integer & cells.matching(r"\d{4}"),
            }
            numbers = as_floats(numerals, is_number)[cells.codes] if numbers is None else numbers
            numbers = numbers if np.isfinite(numbers).all() else np.nan_to_num(numbers, posinf=0, neginf=0)
            self.total, self.last = self.total + float(numbers.sum()), float(numbers[-1])
        if kinds["not number"].any() or self._stated is not None:
            is_date, is_truth = cells.matching(patterns.DATE) & filled, cells.matching(patterns.TRUTH)
            is_truth |= cells.matching("^[01]$") & (self._stated is not None)
            if len(self._strangers) <= MOST_LISTED:
                self._strangers |= dict.fromkeys(
                    cells.values.filter(kinds["not number"])[: MOST_LISTED + 1].to_pylist()
                )
            kinds |= {
                "number-like": kinds["not number"] & cells.matching(patterns.NUMBER_LIKE),
                "decimal comma": kinds["not number"] & cells.matching(patterns.DECIMAL_COMMA),
                "not truth": filled & ~is_truth,
            }
            kinds |= self._date_kinds(cells, filled, is_date)
        else:
            kinds |= dict.fromkeys(("not truth", *(f"not {order}" for order in DATE_ORDERS)), filled)
        for kind, chosen in kinds.items():
            if count := cells.count(chosen):
                self.counts[kind] += count
                if kind not in self._examples:
                    row, value = cells.first(chosen)
                    self._examples[kind] = chunk.source, int(chunk.rows[row]), value

    def _date_kinds(self, cells: Cells, filled: np.ndarray, is_date: np.ndarray) -> dict[str, np.ndarray]:
        if not is_date.any() and self._options.date_format is None:
            return {f"not {order}": filled for order in DATE_ORDERS}
        dates = {order: cells.dates(order) for order in DATE_ORDERS}
        kinds = {f"not {order}": filled & np.isnat(values) for order, values in dates.items()}
        two_ways = filled & (dates["day first"] != dates["month first"])
        return kinds | {"date": is_date | (filled & ~np.isnat(dates["year first"])), "two ways": two_ways}

    def converter(self, rows: int, dots_may_group: bool) -> Converter:
        """How to read the column, of a table of so many rows."""
        counts, options, stated = self.counts, self._options, self._stated
        if self._dtype is not None:
            if counts["filled"]:
                raise self._problem("filled", "is of another type than other rows of the column.")
            return self._typed_converter(self._dtype)
        kind = self._guess() if stated is None else stated.kind
        has_gaps = counts["filled"] < rows
        if kind == "O":
            return lambda column: Cells(column, options).texts()
        if kind == "M":
            order = self._date_order()
            return lambda column: (cells := Cells(column, options)).dates(order)[cells.codes]
        if kind == "b":
            if counts["not truth"]:
                raise self._problem("not truth", "is neither true nor false.")
            return lambda column: Cells(column, options).truths(float if has_gaps else bool)
        self._check_numbers(dots_may_group)
        if kind in "iu" and stated is not None and counts["fraction"]:
            raise self._problem("fraction", "is not a whole number.")
        if stated is None and (counts["code"] or (counts["long"] and has_gaps)) and not counts["fraction"]:
            return lambda column: Cells(column, options).texts()
        dtype = np.dtype(np.float64 if counts["fraction"] else np.int64) if stated is None else stated
        dtype = np.dtype(np.float64) if has_gaps and dtype.kind != "f" else dtype

        def as_numbers(column: Any) -> np.ndarray:
            plain = plain_numbers(column, options, dtype)
            return Cells(column, options).numbers(dtype) if plain is None else plain

        return as_numbers

    def _guess(self) -> str:
        """The NumPy kind of most of the values."""
        counts = self.counts
        if counts["filled"] and not counts["not truth"]:
            return "b"
        if 2 * counts["date"] > counts["filled"]:
            return "M"
        return "f" if 2 * (counts["number"] + counts["number-like"]) >= counts["filled"] else "O"

    def _typed_converter(self, found: np.dtype) -> Converter:
        dtype = found if self._stated is None else self._stated

        def convert(column: Any) -> np.ndarray:
            if _is_text(column) or (dtype.kind == "O" and found.kind != "O"):
                return Cells(column, self._options).texts()
            values = _typed(column, self._options)
            if dtype.kind in "iub" and not np.array_equal(values, np.nan_to_num(values).astype(dtype)):
                raise TableError(f"The column {self.name!r} has missing or other values that {dtype} cannot hold.")
            return values.astype(dtype, copy=False)

        return convert

    def _check_numbers(self, dots_may_group: bool) -> None:
        counts, options = self.counts, self._options
        if counts["not number"]:
            _, row, value = self._examples["not number"]
            remedy = remedy_for(value, row, row == self._first_row, list(self._strangers), counts, options)
            raise self._problem("not number", f"is not a number. {remedy}")
        has_doubt = counts["grouped"] and not (counts["decimal point"] or counts["over a thousand"] or options.decimal)
        is_uneven = counts["zero at the end"] and counts["grouped"] < counts["number"]  # as 950 beside 12.990
        if has_doubt and options.thousands is None and (dots_may_group or is_uneven):
            advice = "Give thousands='.' if the dot groups thousands, or decimal='.' if it starts a fraction."
            raise self._problem("grouped", f"can be read in two ways. {advice}")

    def _date_order(self) -> str:
        orders = [order for order in DATE_ORDERS if not self.counts[f"not {order}"]]
        advice = "Give its format, as in date_format='%d/%m/%Y' or date_format='%m/%d/%y'."
        if not orders:
            closest = min(DATE_ORDERS, key=lambda order: self.counts[f"not {order}"])
            raise self._problem(f"not {closest}", f"is not a date that can be read for sure. {advice}")
        if len(orders) > 1 and self.counts["two ways"]:
            raise self._problem("two ways", f"is an ambiguous date: either the day or the month may be first. {advice}")
        return orders[0]

    def _problem(self, kind: str, text: str) -> TableError:
        source, row, value = self._examples[kind]
        more = f" {self.counts[kind]} rows have such a value." if self.counts[kind] > 1 else ""
        return TableError(f"{source}, column {self.name!r}, row {row}: {value[:80]!r} {text}{more}")


def _refuse_footer(chunk: Chunk, columns: list[ColumnSurvey]) -> None:
    cells = {name: chunk.columns[name][-1].as_py().strip() for name in chunk.columns if name in chunk.untyped}
    filled = [cell for cell in cells.values() if cell]
    sums = [each for each in columns if cells.get(each.name) and each.last and each.counts["number"] > 3]
    adds_up = [bool(np.isclose(2 * each.last, each.total, rtol=1e-6, atol=0)) for each in sums]
    is_sum = bool(adds_up) and all(adds_up) and (len(adds_up) > 1 or len(filled) < len(cells))
    is_note = len(cells) > 2 and filled == list(cells.values())[:1] and " " in filled[0]
    if is_sum or is_note or (filled and _TOTAL.fullmatch(filled[0])):
        raise TableError(
            f"{chunk.source}, row {chunk.rows[-1]}: {filled[:12]} looks like a row of totals or a note, not data. "
            "Give skip_footer=1 to leave it out, or skip_footer=0 to keep it."
        )


def _read_type(stated: Any) -> np.dtype:
    dtype = np.dtype("datetime64[us]" if stated in ("date", "datetime") else object if stated == "text" else stated)
    return np.dtype(object) if dtype.kind in "US" else dtype


def _is_text(column: Any) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _typed(column: Any, options: ReadOptions) -> np.ndarray:
    """A column that came with its type, with NaN or NaT where a value is missing."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    kind = column.type
    if pa.types.is_decimal(kind) or pa.types.is_null(kind) or (pa.types.is_boolean(kind) and column.null_count):
        column = column.cast(pa.float64())
    values: np.ndarray = column.to_numpy(zero_copy_only=False)
    if pa.types.is_nested(kind) and not column.null_count and len({np.shape(each) for each in values}) == 1:
        values = np.array(values.tolist())
    if (
        options.missing
        and values.dtype.kind in "fiu"
        and (is_missing := np.isin(values, options.missing_numbers)).any()
    ):
        values = np.where(is_missing, np.nan, values)
    return values.astype("datetime64[us]") if values.dtype.kind == "M" else values
