"""Writing batches of columns to one file. Text stays text: none of it can become a spreadsheet formula."""

from __future__ import annotations

import csv
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.errors import import_extra
from batchflow_lite.storage.files import replacing

Columns = Mapping[str, np.ndarray]
Write = Callable[[Columns], None]

_ROWS_IN_A_GROUP = 65_536
_MOST_XLSX_ROWS = 1_048_575
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[-+]\d+(\.\d+)?")


@contextmanager
def writing(path: str | os.PathLike[str], fmt: str) -> Iterator[Write]:
    """A function that adds rows to a file, which takes the place of `path` when the block ends well."""
    open_writer = {"parquet": _parquet, "jsonl": _jsonl, "xlsx": _xlsx}.get(fmt, _csv)
    names: list[str] = []
    with replacing(path) as draft, open_writer(draft, fmt) as write:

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
            flat[name] = rows[:, 0] if rows.shape[1] == 1 else rows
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


def _as_text(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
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
    def encode(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    with path.open("w", encoding="utf-8") as file:
        yield lambda columns: file.writelines(
            json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False, default=encode) + "\n"
            for row in _rows(columns)
        )


@contextmanager
def _xlsx(path: Path, fmt: str) -> Iterator[Write]:
    openpyxl = import_extra("openpyxl", "tables")
    book = openpyxl.Workbook(write_only=True)
    sheet, written = book.create_sheet(), 0

    def cell(value: Any) -> Any:
        made = openpyxl.cell.WriteOnlyCell(sheet, value)
        if isinstance(value, str):
            made.data_type = "s"
        return made

    def write(columns: Columns) -> None:
        nonlocal written
        for row in [*[tuple(columns)] * (not written), *_rows(columns)]:
            if written > _MOST_XLSX_ROWS:
                raise ValueError(f"A sheet holds at most {_MOST_XLSX_ROWS:,} rows of data. Use CSV or Parquet.")
            sheet.append(list(map(cell, row)))
            written += 1

    yield write
    book.save(path)


@contextmanager
def _parquet(path: Path, fmt: str) -> Iterator[Write]:
    pa, parquet = import_extra("pyarrow", "tables"), import_extra("pyarrow.parquet", "tables")
    waiting: list[Any] = []
    writer, rows = None, 0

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
        arrays = [
            pa.array(list(each.copy()) if each.ndim > 1 else each.copy(), from_pandas=True) for each in columns.values()
        ]
        waiting.append(pa.table(arrays, list(columns)))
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
