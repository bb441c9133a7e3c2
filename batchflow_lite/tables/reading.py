"""`read_table`: a source as typed columns that know where their rows came from."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from batchflow_lite.errors import TableError, check_names
from batchflow_lite.rows import join_rows
from batchflow_lite.storage.compression import decompressed_size, without_compression
from batchflow_lite.tables.cells import Cells, as_text, is_text
from batchflow_lite.tables.chunks import Chunk, FileReader, find_files, memory_chunks
from batchflow_lite.tables.columns import TextColumn, UnreadableColumn, cached, stamp_of
from batchflow_lite.tables.header import UNNAMED
from batchflow_lite.tables.options import ColumnFormat, ReadOptions, format_of
from batchflow_lite.tables.totals import TotalsCheck
from batchflow_lite.tables.type_inference import ColumnType, infer_types, stated_type
from batchflow_lite.tables.values import are_missing

#: A table of more bytes than this is memory-mapped.
MAX_IN_MEMORY = 2**30
#: For each run of consecutive rows: its length, and its first row's file and number. No header has such a name.
_RUNS = " runs "
_ROW_BITS = 40


@dataclass(eq=False)
class SourceTable:
    """A table's columns, and what is known of how they were read."""

    columns: dict[str, Any]
    name: str
    #: What was skipped or inferred, and the error of each column that cannot be read.
    notes: list[str]
    errors: dict[str, str]
    #: For the columns that were parsed from text.
    formats: dict[str, ColumnFormat]
    #: The columns whose decimal mark was given, or is shown by their own values.
    _proven: list[str]
    _sources: list[str]
    _runs: np.ndarray
    _files: tuple[list[Path], list[tuple[int, int]], ReadOptions] | None
    _drops_rows: bool
    _spellings: dict[str, Any] = field(default_factory=dict)

    @property
    def has_dropped_rows(self) -> bool:
        """Whether `dropna` may have left out rows between others."""
        steps = np.diff(self._places()) if self._drops_rows else np.empty(0)
        return bool((steps > 1).any())

    def locate(self, position: int) -> str:
        """The file and the row that an item came from."""
        ends = self._runs[:, 0].cumsum()
        run = np.searchsorted(ends, position, "right")
        source, row = divmod(int(self._runs[run].sum() - ends[run] + position), 2**_ROW_BITS)
        return f"{self._sources[source]}, row {row}"

    def spelling_for(self, name: str, values: Any, form: ColumnFormat) -> Any:
        """The `spelling` of a column that still has these values, if `form` would read it otherwise than it was."""
        own, source = self.formats.get(name), self.columns.get(name)
        if values is not source and not (isinstance(source, np.ndarray) and np.may_share_memory(values, source)):
            return None
        has_other_marks = own and form.decimal and form.decimal != (own.decimal or ".")
        differs = own is not None and (own.kind != form.kind or (name not in self._proven and has_other_marks))
        return self.spelling(name) if form.kind and (differs or name in self.errors) else None

    def spelling(self, name: str) -> Any:
        """A column as the text that its file has, or `None` if there is no file."""
        if self._files is not None and name not in self._spellings:
            paths, stamp, options = self._files
            if stamp_of(paths) != stamp:
                raise TableError(f"{self.name} has changed since it was read. Read it again.")
            whole = read_table(paths, replace(options, columns=[name], types={name: str}, dropna=False))
            self._spellings[name] = whole.columns[name].take_rows(np.searchsorted(whole._places(), self._places()))
        return self._spellings.get(name)

    def _places(self) -> np.ndarray:
        lengths = self._runs[:, 0]
        return np.asarray(np.repeat(self._runs.sum(1) - lengths.cumsum(), lengths) + np.arange(lengths.sum()))


def read_table(source: Any, options: ReadOptions) -> SourceTable:
    paths = find_files(source)
    for path in paths or ():
        sys.audit("open", path, "r", os.O_RDONLY)  # Arrow does not, and a sweep records the files that it reads
    sources = ["the table"] if paths is None else [str(path) for path in paths]
    name = sources[0] if len(sources) == 1 else str(source)
    if paths and options.cache is None and sum(_size(path, options) for path in paths) > MAX_IN_MEMORY:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        options = replace(options, cache=Path(home, "batchflow_lite", "tables"))
    if paths and options.cache is not None:
        about, columns = cached(paths, options, lambda: _read(paths, None, options, name, sources))
    else:
        about, stream = _read(paths, source, options, name, sources)
        pieces = list(stream)
        columns = {key: [piece.pop(key) for piece in pieces] for key in list(pieces[0])}
        for key, parts in columns.items():
            if isinstance(parts[0], pa.Array):
                columns[key] = TextColumn(parts, options.column_format, about["exact"].get(key))
            else:
                columns[key] = parts[0] if paths and len(parts) == 1 else _join(parts)
    runs, errors = np.array(columns.pop(_RUNS)), about["errors"]
    if not len(runs):
        raise TableError(f"Every row of {name} has a missing value in the `dropna` columns.")
    length = int(runs[:, 0].sum())
    columns = {key: UnreadableColumn(errors[key], length) if key in errors else columns[key] for key in about["names"]}
    missing = options.column_format.missing
    formats = {key: ColumnFormat(*form)._replace(missing=missing) for key, form in about["formats"].items()}
    files = None if paths is None else ([path.absolute() for path in paths], stamp_of(paths), options)
    notes, proven = about["notes"], about["proven"]
    return SourceTable(columns, name, notes, errors, formats, proven, sources, runs, files, bool(options.dropna))


def _read(
    paths: list[Path] | None, table: Any, options: ReadOptions, name: str, sources: list[str]
) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """A description of the table, from a first pass, and its converted chunks."""
    spelt = {key for key, stated in options.types.items() if stated_type(stated).kind not in "fiu"}
    reader = FileReader(options, spelt)

    def read() -> Iterator[Chunk]:
        chunks = memory_chunks(table) if paths is None else reader.chunks(paths)
        return (_with_text(chunk, spelt, options) for chunk in chunks)

    while True:
        kept = list(read()) if options.cache is None else []
        types, file = infer_types(kept or read(), options)
        if not (mixed := {key for key, each in types.items() if each.is_mixed}):
            break
        spelt |= mixed  # the numbers that Arrow has read no longer show how they were spelt
    if not types:
        raise TableError(f"{name} has no rows of data.")
    wanted = [key for key, each in types.items() if not (key.startswith(UNNAMED) and each.is_empty)]
    wanted = wanted if options.columns is None else list(options.columns)
    required = wanted * options.dropna if isinstance(options.dropna, bool) else options.dropna
    check_names(f"column of {name}", [*wanted, *options.types], types)
    check_names(f"column of {name}", required, set(wanted))
    errors = {key: error for key in wanted if (error := types[key].resolve(file))}
    if len(errors) == len(wanted) or errors.keys() & {*(options.columns or ()), *options.types, *required}:
        raise TableError("\n".join(errors.values()))
    readable = {key: types[key] for key in wanted if key not in errors}
    about = {
        "names": wanted,
        "notes": [*dict.fromkeys(reader.notes), *filter(None, (each.note(options) for each in readable.values()))],
        "errors": errors,
        "formats": {key: each.form for key, each in readable.items() if each.is_untyped},
        "proven": [key for key, each in readable.items() if options.column_format.decimal or each.proven_decimal],
        "exact": {key: each.exact.__name__ for key, each in readable.items() if each.exact},
    }
    return about, _convert(kept or read(), readable, required, options, sources)


def _join(parts: list[np.ndarray]) -> Any:
    """In Arrow's memory, which has just had the text and costs no page faults."""
    if parts[0].dtype.kind not in "fiu" or any(part.ndim > 1 for part in parts):
        return join_rows(parts)
    buffer = pa.allocate_buffer(sum(part.nbytes for part in parts))
    return np.concatenate(parts, out=np.frombuffer(buffer, parts[0].dtype))


def _with_text(chunk: Chunk, names: set[str], options: ReadOptions) -> Chunk:
    """The chunk with these columns as text, whatever type they came with."""
    for name in names & chunk.columns.keys():
        column = chunk.columns[name]
        if pa.types.is_nested(column.type):
            raise TableError(
                f"{chunk.source}, column {name!r}: it has lists or objects where single values are expected."
            )
        if pa.types.is_floating(column.type):
            column = pc.replace_substring(as_text(column), ".", options.column_format.decimal or ".")
        chunk.columns[name] = column if is_text(column) else as_text(column)
    return chunk


def _convert(
    chunks: Iterable[Chunk],
    types: dict[str, ColumnType],
    required: Iterable[str],
    options: ReadOptions,
    sources: list[str],
) -> Iterator[dict[str, Any]]:
    numbers, totals = {source: number for number, source in enumerate(sources)}, TotalsCheck()
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
        assert chunk is not None
        columns, rows = {}, chunk.rows
        for key, each in types.items():
            try:  # a JSON key may be on none of these lines
                columns[key] = each.convert(chunk.columns[key] if key in chunk.columns else pa.nulls(len(rows)))
            except pa.ArrowException as error:
                raise TableError(f"{chunk.source}, column {key!r}: {error}") from error
        is_last = following is None or following.source != chunk.source
        if options.skip_footer is None and chunk.untyped.issuperset(chunk.columns):
            totals.add(chunk, columns, is_last)
        totals = TotalsCheck() if is_last else totals
        if required:
            kept = np.flatnonzero(~np.any([_has_gap(columns[key], options) for key in required], 0))
            rows = rows[kept]
            for key, each in columns.items():
                columns[key] = as_text(each).take(kept) if types[key].is_text else each[kept]
        is_one_run = len(rows) and rows[-1] - rows[0] < len(rows)
        starts = np.zeros(1, int) if is_one_run else np.flatnonzero(np.diff(rows, prepend=-1) != 1)
        places = rows[starts] + (numbers[chunk.source] << _ROW_BITS)
        yield columns | {_RUNS: np.column_stack([np.diff(starts, append=len(rows)), places])}


def _has_gap(values: Any, options: ReadOptions) -> np.ndarray:
    if isinstance(values, pa.Array):
        return np.asarray((cells := Cells(values, options.column_format)).is_blank[cells.codes])
    return np.asarray(are_missing(values).reshape(len(values), -1).any(1))


def _size(path: Path, options: ReadOptions) -> int:
    """About how many bytes a file's columns take in memory."""
    if format_of(without_compression(path), options.fmt) != "parquet":
        return decompressed_size(path)
    size = path.stat().st_size
    with suppress(pa.ArrowInvalid):  # the reader says what is wrong
        metadata = parquet.read_metadata(path)
        return max(size, int(metadata.num_rows * metadata.num_columns * 8))
    return size
