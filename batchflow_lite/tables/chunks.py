"""Any source of a table as a stream of chunks of Arrow columns."""

from __future__ import annotations

import datetime
import glob
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.json
from pyarrow import parquet

from batchflow_lite.errors import TableError
from batchflow_lite.storage.compression import without_compression
from batchflow_lite.tables.cells import TWO_WAYS, cast_if_plain, is_long
from batchflow_lite.tables.csv_blocks import read_blocks
from batchflow_lite.tables.header import UNNAMED, data_rows, fit_row, read_header
from batchflow_lite.tables.options import ReadOptions, format_of
from batchflow_lite.tables.row_readers import SAMPLE_ROWS, Formula, csv_rows, find_dialect, text_lines, xlsx_rows

CHUNK_CELLS = 250_000
_JSON_LINES = 16_384


class Chunk(NamedTuple):
    """Some consecutive rows."""

    source: str
    #: The number of each row in its source.
    rows: np.ndarray
    columns: dict[str, Any]
    #: The columns that came with no type, whose text may stand for numbers or dates.
    untyped: frozenset[str] = frozenset()
    delimiter: str | None = None
    #: Why a column cannot be read.
    errors: Mapping[str, str] = {}


def find_files(source: Any) -> list[Path] | None:
    """The files that a path, a glob or a list of them names, or `None` for a table in memory."""
    if isinstance(source, list | tuple) and source and all(isinstance(each, str | os.PathLike) for each in source):
        return [path for each in source for path in find_files(each) or ()]
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        parts = (each for each in path.rglob("*.parquet") if each.is_file())
        if found := sorted(each for each in parts if all(name[0] not in "._" for name in each.relative_to(path).parts)):
            return found
        raise IsADirectoryError(f"{source} is a folder. Name its files with a glob, as in {str(path / '*.csv')!r}.")
    found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not found:
        raise FileNotFoundError(f"No file matches {source}.")
    return found


class FileReader:
    """Reads files that have the same columns. Those named in `as_text` stay as they are spelt."""

    def __init__(self, options: ReadOptions, as_text: Collection[str]) -> None:
        self._options, self._form, self._as_text = options, options.column_format, as_text
        #: What was skipped or chosen.
        self.notes: list[str] = []

    def chunks(self, paths: Sequence[Path]) -> Iterator[Chunk]:
        first: tuple[Path, set[str]] | None = None
        for path in paths:
            fmt = format_of(without_compression(path), self._options.fmt)
            if path.stat().st_size == 0:
                raise TableError(f"{path} is empty.")
            for chunk in {"parquet": self._parquet, "jsonl": self._jsonl}.get(fmt, self._rows_of_cells)(path, fmt):
                names = {name for name in chunk.columns if self._is_wanted(name) and not name.startswith(UNNAMED)}
                first = first or (path, names)
                if names != first[1] and fmt != "jsonl":
                    raise TableError(
                        f"{first[0]} and {path} differ in the columns {sorted(names ^ first[1])}. "
                        "Choose those that they share with columns=[...]."
                    )
                if len(chunk.rows):
                    yield chunk

    def _is_wanted(self, name: str) -> bool:
        return self._options.columns is None or name.strip() in self._options.columns

    def _cast(self, columns: dict[str, Any]) -> dict[str, Any]:
        plain = {name: each for name, each in columns.items() if name not in self._as_text and each.type == pa.string()}
        return columns | {name: cast_if_plain(each, self._form) for name, each in plain.items()}

    def _parquet(self, path: Path, fmt: str) -> Iterator[Chunk]:
        folders = itertools.takewhile(lambda name: "=" in name[1:], reversed(path.parts[:-1]))
        pairs = (name.split("=", 1) for name in reversed(list(folders)))
        partitions = {unquote(key): unquote(value) for key, value in pairs}
        try:
            metadata = parquet.read_metadata(path)
            names = [name for name in metadata.schema.to_arrow_schema().names if not name.startswith("__index_level_")]
            wanted = list(filter(self._is_wanted, names)) or names[:1]
            # With a typo among the names, all are read so that it gets its hint.
            wanted = wanted if {*map(str.strip, wanted), *partitions} >= set(self._options.columns or ()) else names
            stored = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_rows else ()
            repetitive = [each.path_in_schema for each in stored if each.total_uncompressed_size < 2 * each.num_values]
            rows = max(1024, 8 * CHUNK_CELLS // len(wanted)) if self._options.cache else 2**24
            settings = {"buffer_size": 2**16, "pre_buffer": False, "read_dictionary": set(repetitive) & set(names)}
            with parquet.ParquetFile(path, metadata=metadata, **settings) as file:
                for chunk in _arrow_chunks(str(path), file.iter_batches(rows, columns=wanted)):
                    added = {
                        name: pa.repeat(value.replace("__HIVE_DEFAULT_PARTITION__", ""), len(chunk.rows))
                        for name, value in partitions.items()
                        if name not in names
                    }
                    yield chunk._replace(columns=chunk.columns | self._cast(added), untyped=frozenset(added))
        except pa.ArrowInvalid as error:
            raise TableError(f"{path} cannot be read as Parquet: {error}") from error

    def _rows_of_cells(self, path: Path, fmt: str) -> Iterator[Chunk]:
        options, dialect = self._options, None if fmt == "xlsx" else find_dialect(path, fmt, self._options)
        if dialect is None:
            rows, ahead = itertools.tee(xlsx_rows(path, options, self.notes))
            names, start = read_header(ahead, path, options, self.notes)
            del ahead  # or it would hold every row
        else:
            names, start = read_header(csv_rows(path, dialect, options), path, options, self.notes)
            if dialect.delimiter in ",;|:\t" and names[1:] and not (options.encoding or options.skip_footer):
                for block in read_blocks(path, dialect, names, start, self._cast):
                    if isinstance(block, int):
                        start = block
                        break
                    lines, columns = block
                    if options.skip_rows:
                        kept = ~np.isin(lines, list(options.skip_rows))
                        lines, columns = lines[kept], {name: each.filter(kept) for name, each in columns.items()}
                    yield Chunk(str(path), lines, columns, frozenset(names), dialect.delimiter)
                else:
                    return
            rows = csv_rows(path, dialect, options, start)
        rows, width = data_rows((row for row in rows if row[0] >= start), options), len(names)
        while True:
            numbers, cells = [], []
            for row in itertools.islice(rows, max(256, CHUNK_CELLS // width)):
                numbers.append(row[0])
                # One flat list, since many small ones would keep the garbage collector busy.
                cells += row[1] if len(row[1]) == width else fit_row(row, names, path, pads=dialect is None)
            if not numbers:
                return
            values = {name: cells[place::width] for place, name in enumerate(names)}
            errors = {
                names[place % width]: f"{path}, column {names[place % width]!r}: the formula in {cell} has no stored "
                "value. Open the workbook in a spreadsheet and save it again."
                for place, cell in enumerate(cells if dialect is None else ())
                if isinstance(cell, Formula)
            }
            columns = self._cast({name: self._as_array(name, each, path) for name, each in values.items()})
            yield Chunk(str(path), np.array(numbers), columns, frozenset(names), dialect and dialect.delimiter, errors)

    def _jsonl(self, path: Path, fmt: str) -> Iterator[Chunk]:
        """Arrow parses the lines whose keys and types have been seen before, and Python parses the others."""
        skipped, types = set(self._options.skip_rows), dict[str, Any]()
        filled = (each for each in text_lines(path, self._options) if each[1].strip() and each[0] not in skipped)
        lines = itertools.dropwhile(lambda each: each[1].startswith(("#", "//")), filled)
        while part := dict(itertools.islice(lines, _JSON_LINES if types else SAMPLE_ROWS)):
            if (columns := _parse_json(part.values(), types)) is None:
                records = [_record(path, number, line) for number, line in part.items()]
                keys = dict.fromkeys(itertools.chain.from_iterable(records))
                columns = {key: self._as_array(key, [each.get(key) for each in records], path) for key in keys}
                types |= {key: each.type for key, each in columns.items() if key not in types or each.type != pa.null()}
            columns = self._cast({key.strip(): each for key, each in columns.items()})
            yield Chunk(str(path), np.fromiter(part, np.int64), columns, frozenset(columns))

    def _as_array(self, name: str, values: list[Any], path: Path) -> Any:
        """Python's values with their type if they share one, and otherwise as text."""
        kinds = set(map(type, values)) - {type(None)}
        if kinds == {str}:
            try:
                return pa.array(values, pa.string())
            except UnicodeError as error:  # JSON can spell half a character
                raise TableError(f"{path}, column {name!r}: {error}") from error
        values = [None if each == "" else each for each in values]
        kinds = set(map(type, values)) - {type(None)}
        try:
            if kinds <= {int, float} or kinds in ({bool}, {datetime.datetime}) or kinds & {list, dict}:
                return pa.array(values)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
            if kinds & {list, dict}:
                raise TableError(f"{path}, column {name!r}: its values are of different kinds. {error}") from error
        has_commas = any(isinstance(each, str) and "," in each for each in values)

        def spell(value: Any) -> str | None:
            if isinstance(value, float):  # beside commas, a fourth decimal keeps 12.995 from being read as thousands
                text = repr(value) + "0" * bool(has_commas and re.match(TWO_WAYS, repr(value)))
                return text.replace(".", self._form.decimal or ".")
            return None if value is None else str(value)

        return pa.array(map(spell, values), pa.string())


def _parse_json(lines: Collection[str], types: dict[str, Any]) -> dict[str, Any] | None:
    with suppress(pa.ArrowException):
        settings = pyarrow.json.ParseOptions(explicit_schema=pa.schema(types), unexpected_field_behavior="error")
        table = pyarrow.json.read_json(pa.py_buffer("".join(lines).encode()), parse_options=settings)
        is_inexact = any(each.type == pa.float64() and is_long(each) for each in table)
        if types and len(table) == len(lines) and not is_inexact:
            return {name: table[name].combine_chunks() for name in types}
    return None


def _record(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise TableError(f"{path}, row {number}: expected one JSON object on each line. {error}") from error
    if not isinstance(record, dict):
        raise TableError(f"{path}, row {number}: expected one JSON object on each line, found {line.strip()[:40]!r}.")
    return record


def memory_chunks(table: Any) -> Iterator[Chunk]:
    """The chunks of a pandas, Polars, Arrow or Hugging Face table, or of a dict of columns."""
    untyped = set()
    if any(kind.__module__.startswith("datasets.") for kind in type(table).__mro__):
        table = _from_hugging_face(table)
    elif hasattr(table, "iloc"):
        table = table.to_frame() if table.ndim == 1 else table
        frame = table.reset_index() if any(name not in (None, *table.columns) for name in table.index.names) else table
        names, arrays = [str(name) for name in frame.columns], []
        for name, (_, series) in zip(names, frame.items(), strict=True):
            try:
                array = pa.array(series, from_pandas=True)
                is_own = isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType)
                arrays.append(_series_as_text(series) if is_own else array)  # periods and intervals
            except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
                # Numbers among strings are checked as a file's are.
                arrays.append(_series_as_text(series))
                untyped.add(name)
        table = pa.table(arrays, names)
    elif not (isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__")):
        raise TypeError(f"Expected a path, a glob, or a pandas, Polars or Arrow table, found {type(table).__name__}.")
    yield from _arrow_chunks("the table", pa.table(table).to_batches(), frozenset(untyped))


def _from_hugging_face(dataset: Any) -> Any:
    """Its rows in their present order, which `shuffle` and `filter` keep apart from its Arrow table."""
    if isinstance(dataset, Mapping):
        raise TypeError(f"This holds the splits {list(dataset)}. Choose one, as in from_table(splits['train']).")
    if not hasattr(dataset, "format"):
        raise TypeError("This dataset is a stream. Use Dataset.from_batches(lambda: dataset.iter(batch_size)).")
    if dataset.format["type"] == "custom":
        raise TypeError("A table cannot apply the function of `with_transform`. Apply the function with `map` instead.")
    table = dataset.with_format("arrow")[:]
    # Arrays of several axes have a type of Hugging Face's own, which is stored as nested lists.
    return table.cast(pa.schema((each.name, getattr(each.type, "storage_type", each.type)) for each in table.schema))


def _series_as_text(series: Any) -> Any:
    return pa.array(["" if missing else str(value) for value, missing in zip(series, series.isna(), strict=True)])


def _arrow_chunks(source: str, batches: Any, untyped: frozenset[str] = frozenset()) -> Iterator[Chunk]:
    start = 1
    for batch in filter(len, batches):
        columns = {name.strip(): column for name, column in zip(batch.schema.names, batch.columns, strict=True)}
        if len(columns) < batch.num_columns:
            raise TableError(f"{source} has columns of the same name among {batch.schema.names}.")
        yield Chunk(source, np.arange(start, start + len(batch)), columns, untyped)
        start += len(batch)
