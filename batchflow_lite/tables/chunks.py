"""Any source of a table as a stream of chunks of Arrow columns."""

from __future__ import annotations

import functools
import glob
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchflow_lite.errors import TableError
from batchflow_lite.parallel.pools import map_items
from batchflow_lite.tables import grids
from batchflow_lite.tables.blocks import plain_blocks
from batchflow_lite.tables.options import ReadOptions, format_of

_CHUNK_CELLS = 250_000
_FEW_ROWS = 4096


class Chunk(NamedTuple):
    """Some consecutive rows."""

    source: str
    #: The number of each row in its source.
    rows: np.ndarray
    columns: dict[str, Any]
    #: The columns whose cells are text that may stand for numbers or dates.
    untyped: frozenset[str] = frozenset()
    delimiter: str | None = None

    def for_columns(self, function: Callable[[Chunk, str], Any], names: Iterable[str]) -> dict[str, Any]:
        """`function(chunk, name)` for each name, in threads if there are enough rows."""
        call, names = functools.partial(function, self), list(names)
        results = map_items(call, names, "threads", None) if len(self.rows) > _FEW_ROWS else map(call, names)
        return dict(zip(names, results, strict=True))


def find_files(source: Any) -> list[Path] | None:
    """The files that a path, a glob or a list of them names, or `None` for a table in memory."""
    if isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source):
        return [path for each in source for path in find_files(each) or ()]
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{source} is a folder. Name its files with a glob, as in {str(path / '*.csv')!r}.")
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not found:
        raise FileNotFoundError(f"No file matches {source}.")
    return found


def file_chunks(paths: Sequence[Path], options: ReadOptions) -> Iterator[Chunk]:
    """The chunks of several files, which must have the same columns."""
    first: tuple[Path, set[str]] | None = None
    for path in paths:
        fmt = format_of(path, options.fmt)
        if path.stat().st_size == 0:
            raise TableError(f"{path} is empty.")
        read = {"parquet": _parquet_chunks, "jsonl": _jsonl_chunks}.get(fmt, _grid_chunks)
        for chunk in read(path, fmt, options):
            names = set(chunk.columns) if options.columns is None else set(chunk.columns) & set(options.columns)
            first = first or (path, names)
            if names != first[1] and fmt != "jsonl":
                raise TableError(
                    f"{first[0]} and {path} differ in the columns {sorted(names ^ first[1])}. "
                    "Choose those that they share with columns=[...]."
                )
            yield chunk


def memory_chunks(table: Any) -> Iterator[Chunk]:
    """The chunks of a pandas, Polars or Arrow table, or of a dict of columns."""
    untyped = set()
    if hasattr(table, "iloc"):
        table = table.to_frame() if table.ndim == 1 else table
        frame = table.reset_index() if any(name not in (None, *table.columns) for name in table.index.names) else table
        names, arrays = [str(name) for name in frame.columns], []
        for name, (_, series) in zip(names, frame.items(), strict=True):
            try:
                array = pa.array(series, from_pandas=True)
                is_own = isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType)
                arrays.append(_as_text(series) if is_own else array)  # periods and intervals
            except (pa.ArrowInvalid, pa.ArrowTypeError):  # numbers among text: check them as a file's are
                arrays.append(_as_text(series))
                untyped.add(name)
        table = pa.table(arrays, names)
    elif not (isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__")):
        raise TypeError(f"Expected a path, a glob, or a pandas, Polars or Arrow table, found {type(table).__name__}.")
    yield from _arrow_chunks("the table", pa.table(table).to_batches(), frozenset(untyped))


def _as_text(series: Any) -> Any:
    return pa.array(["" if missing else str(value) for value, missing in zip(series, series.isna(), strict=True)])


def _arrow_chunks(source: str, batches: Any, untyped: frozenset[str] = frozenset()) -> Iterator[Chunk]:
    start = 1
    for batch in filter(len, batches):
        columns = {name.strip(): column for name, column in zip(batch.schema.names, batch.columns, strict=True)}
        if len(columns) < batch.num_columns:
            raise TableError(f"{source} has columns of the same name among {batch.schema.names}.")
        yield Chunk(source, np.arange(start, start + len(batch)), columns, untyped)
        start += len(batch)


def _parquet_chunks(path: Path, fmt: str, options: ReadOptions) -> Iterator[Chunk]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            wanted = [name for name in names if options.columns is None or name.strip() in options.columns]
            wanted = names if len(wanted) < len(options.columns or ()) else wanted  # so that a slip gets its hint
            rows = max(1024, 8 * _CHUNK_CELLS // max(len(wanted), 1))
            yield from _arrow_chunks(str(path), file.iter_batches(rows, columns=wanted, use_threads=True))
    except pa.ArrowInvalid as error:
        raise TableError(f"{path} cannot be read as Parquet: {error}") from error


def _grid_chunks(path: Path, fmt: str, options: ReadOptions) -> Iterator[Chunk]:
    delimiter = None if fmt == "xlsx" else grids.find_delimiter(path, fmt, options)
    every_row = grids.xlsx_rows(path, options) if delimiter is None else grids.csv_rows(path, delimiter, options)
    names, rows = grids.split_header(every_row, path, options, pads=fmt == "xlsx")
    is_plain = all(names) and len(names) > 1 and not (options.encoding or options.skip_rows or options.skip_footer)
    if delimiter is not None and delimiter.isascii() and is_plain and (first := next(rows, None)):
        line = first[0]
        for block in plain_blocks(path, delimiter, names, line):
            if block is None:
                break
            count = len(block[names[0]])
            yield Chunk(str(path), np.arange(line, line + count), block, frozenset(block), delimiter)
            line += count
        else:
            return
        rows = itertools.dropwhile(lambda row: row[0] < line, itertools.chain([first], rows))
    while True:
        numbers, cells = [], []
        for number, row in itertools.islice(rows, max(256, _CHUNK_CELLS // len(names))):
            numbers.append(number)
            cells += row  # one flat list, since many small ones would keep the garbage collector busy
        if not numbers:
            return
        columns = {name: pa.array(cells[place :: len(names)], pa.string()) for place, name in enumerate(names) if name}
        yield Chunk(str(path), np.array(numbers), columns, frozenset(columns), delimiter)


def _jsonl_chunks(path: Path, fmt: str, options: ReadOptions) -> Iterator[Chunk]:
    numbered = enumerate(grids.text_lines(path, options), options.skip + 1)
    lines = ((number, line) for number, line in numbered if line.strip() and number not in options.skip_rows)
    while part := list(itertools.islice(lines, 16_384)):
        records = [_record(path, number, line) for number, line in part]
        columns, untyped = {}, set()
        for key in dict.fromkeys(itertools.chain.from_iterable(records)):
            values = [record.get(key) for record in records]
            kinds = set(map(type, values))
            if kinds & {list, dict}:
                try:
                    columns[key.strip()] = pa.array(values)
                except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                    raise TableError(f"{path}, column {key!r}: its values are of different kinds. {error}") from error
            else:
                columns[key.strip()] = _as_cells(values, kinds, key.strip() in options.types, options)
                untyped.add(key.strip())
        yield Chunk(str(path), np.array([number for number, _ in part]), columns, frozenset(untyped))


def _as_cells(values: list[Any], kinds: set[type], is_stated: bool, options: ReadOptions) -> Any:
    if kinds <= {str, type(None)}:
        return pc.fill_null(pa.array(values, pa.string()), "")
    if kinds <= {float, type(None)} and options.decimal_mark == "." and not is_stated:
        # With an exponent, as `as_cell` gives the doubtful ones, so that none is taken for a whole or grouped number.
        texts = pa.array(values, pa.float64()).cast(pa.string())
        marked = pc.binary_join_element_wise(texts, "e0", "")
        return pc.fill_null(pc.if_else(pc.match_substring_regex(texts, "[en]"), texts, marked), "")
    cells = map(str, values) if kinds == {int} else (grids.as_cell(value, options) for value in values)
    return pa.array(list(cells), pa.string())


def _record(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path}, row {number}: expected one JSON object on each line. {error}") from error
    if not isinstance(record, dict):
        raise TableError(f"{path}, row {number}: expected one JSON object on each line, found {line.strip()[:40]!r}.")
    return record
