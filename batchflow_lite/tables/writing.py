"""Writing batches of columns to one file. Text stays text: none of it can become a spreadsheet formula."""

from __future__ import annotations

import csv
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.errors import import_extra
from batchflow_lite.storage.files import atomic_write
from batchflow_lite.tables.values import MAX_EXACT_DIGITS

Columns = Mapping[str, np.ndarray]
Write = Callable[[Columns], None]

_ROWS_IN_A_GROUP = 65_536
MAX_XLSX_ROWS = 1_048_575
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")


@contextmanager
def writing(path: str | os.PathLike[str], fmt: str) -> Iterator[Write]:
    """A function that adds rows to a file, which takes the place of `path` when the block ends well."""
    open_writer = {"parquet": _parquet, "jsonl": _jsonl, "xlsx": _xlsx}.get(fmt, _csv)
    names: list[str] = []
    with atomic_write(path) as draft, open_writer(draft, fmt) as write:

        def checked(columns: Columns) -> None:
            columns = _flatten(columns, keeps_vectors=fmt in ("parquet", "jsonl"))
            names[:] = names or columns
            if list(columns) != names:
                raise ValueError(f"Every batch must dump the same columns, but found {list(columns)} after {names}.")
            write(columns)

        yield checked


def _flatten(columns: Columns, keeps_vectors: bool) -> Columns:
    flat = {}
    for name, values in columns.items():
        rows = values.reshape(len(values), -1)
        if rows.shape[1] == 1 or keeps_vectors:
            flat[name] = rows[:, 0] if rows.shape[1] == 1 else values
        else:
            flat |= {f"{name}_{place}": rows[:, place] for place in range(rows.shape[1])}
    return flat


def _rows(columns: Columns) -> Iterator[tuple[Any, ...]]:
    """Rows of Python values, with `None` for a missing one."""

    def plain(values: np.ndarray) -> list[Any]:
        if values.dtype.kind == "f" and values.dtype.itemsize < 8:
            values = values.astype(str).astype(float)  # 0.1, not 0.10000000149
        values = values.astype("datetime64[us]") if values.dtype.kind == "M" else values
        return [None if isinstance(each, float) and math.isnan(each) else each for each in values.tolist()]

    return zip(*map(plain, columns.values()), strict=True)


def as_json(value: Any) -> Any:
    """JSON has no NaN, which becomes `null`, and no infinity, which becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype("datetime64[us]") if value.dtype.kind == "M" else value).tolist()
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value if isinstance(value, int | float | None) else str(value)


def _as_text(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = json.dumps(as_json(value)) if isinstance(value, np.ndarray | list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


@contextmanager
def _csv(path: Path, fmt: str) -> Iterator[Write]:
    with path.open("w", encoding="utf-8", newline="") as file:
        # Text is quoted, so that a spreadsheet with another separator cannot start a cell inside it.
        writer = csv.writer(file, delimiter="\t" if fmt == "tsv" else ",", quoting=csv.QUOTE_NONNUMERIC)

        def write(columns: Columns) -> None:
            if not file.tell():
                writer.writerow(map(_as_text, columns))
            writer.writerows(map(_as_text, row) for row in _rows(columns))

        yield write


@contextmanager
def _jsonl(path: Path, fmt: str) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield lambda columns: file.writelines(
            json.dumps(dict(zip(columns, map(as_json, row), strict=True)), ensure_ascii=False) + "\n"
            for row in _rows(columns)
        )


@contextmanager
def _xlsx(path: Path, fmt: str) -> Iterator[Write]:
    openpyxl = import_extra("openpyxl", "tables")
    book = openpyxl.Workbook(write_only=True)
    sheet, written = book.create_sheet(), 0

    def cell(value: Any) -> Any:
        is_long = isinstance(value, int) and abs(value) >= 10**MAX_EXACT_DIGITS  # a spreadsheet would round it
        if is_long or isinstance(value, Decimal | np.ndarray | list | dict) or value in (math.inf, -math.inf):
            value = json.dumps(as_json(value)).strip('"')
        # openpyxl would write a float's first 16 digits, and some have 17.
        made = openpyxl.cell.WriteOnlyCell(sheet, repr(float(value)) if isinstance(value, float) else value)
        if isinstance(value, str | float):
            made.data_type = "s" if isinstance(value, str) else "n"
        return made

    def write(columns: Columns) -> None:
        nonlocal written
        for row in [*[tuple(columns)] * (not written), *_rows(columns)]:
            if written > MAX_XLSX_ROWS:
                raise ValueError(f"A sheet holds at most {MAX_XLSX_ROWS:,} rows of data. Use CSV or Parquet.")
            sheet.append(list(map(cell, row)))
            written += 1

    yield write
    book.save(path)


@contextmanager
def _parquet(path: Path, fmt: str) -> Iterator[Write]:
    pa, parquet = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    waiting: list[Any] = []
    writer, rows = None, 0

    def as_arrow(values: np.ndarray) -> Any:
        if values.ndim > 1:
            offsets = np.arange(len(values) + 1, dtype=np.int32) * values.shape[1]
            return pa.ListArray.from_arrays(offsets, as_arrow(values.reshape(-1, *values.shape[2:])))
        if values.dtype == object and any(isinstance(each, int) and abs(each) >= 2**63 for each in values):
            return pa.array(values, pa.decimal128(38))
        array = pa.array(values, from_pandas=True)
        return array.cast(pa.decimal128(38, array.type.scale)) if pa.types.is_decimal128(array.type) else array

    def flush() -> None:
        nonlocal writer, rows
        table = pa.concat_tables(waiting, promote_options="permissive")
        # A column that is all missing so far can only be one of text: numbers would be NaN.
        schema = pa.schema([each.with_type(pa.string()) if each.type == pa.null() else each for each in table.schema])
        writer = writer or parquet.ParquetWriter(path, schema)
        writer.write_table(table.cast(writer.schema))
        waiting.clear()
        rows = 0

    def write(columns: Columns) -> None:
        nonlocal rows
        waiting.append(pa.table([as_arrow(each.copy()) for each in columns.values()], list(columns)))
        rows += len(waiting[-1])
        if rows >= _ROWS_IN_A_GROUP:
            flush()

    try:
        yield write
        if waiting:
            flush()
    finally:
        if writer is not None:
            writer.close()
