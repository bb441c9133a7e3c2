"""`read_table`: a source as typed columns that know where their rows came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchflow_lite.errors import TableError
from batchflow_lite.rows import join_rows
from batchflow_lite.tables.chunks import Chunk, file_chunks, find_files, memory_chunks
from batchflow_lite.tables.mapped import cached
from batchflow_lite.tables.options import ReadOptions, format_of
from batchflow_lite.tables.survey import survey
from batchflow_lite.tables.values import are_missing

#: A table of more bytes than this is memory-mapped.
MOST_IN_MEMORY = 128 * 2**20
#: The column of each row's file and number in it. No name in a header has spaces around it.
_PLACES = " places "
_ROW_BITS = 40


class Table(NamedTuple):
    columns: dict[str, Any]
    name: str
    sources: list[str]
    places: np.ndarray

    def locate(self, position: int) -> str:
        """The file and the row that an item came from."""
        source, row = divmod(int(self.places[position]), 2**_ROW_BITS)
        return f"{self.sources[source]}, row {row}"


def read_table(source: Any, options: ReadOptions) -> Table:
    paths = find_files(source)
    sources = ["the table"] if paths is None else [str(path) for path in paths]
    name = sources[0] if len(sources) == 1 else str(source)
    if paths is not None and (
        options.cache is not None or sum(_size(path, options) for path in paths) > MOST_IN_MEMORY
    ):
        columns = cached(paths, options, lambda: _convert(lambda: file_chunks(paths, options), options, name, sources))
    else:
        chunks = list(memory_chunks(source) if paths is None else file_chunks(paths, options))
        pieces = list(_convert(lambda: chunks, options, name, sources))
        columns = {key: join_rows([piece[key] for piece in pieces]) for key in pieces[0]}
    places = columns.pop(_PLACES)
    if not len(places):
        raise TableError(f"Every row of {name} has a missing value in the `dropna` columns.")
    return Table(columns, name, sources, places)


def _convert(
    chunks: Callable[[], Iterable[Chunk]], options: ReadOptions, name: str, sources: list[str]
) -> Iterator[dict[str, np.ndarray]]:
    converters = survey(chunks(), options, name)
    required = list(converters) * options.dropna if isinstance(options.dropna, bool) else options.dropna
    numbers = {source: number for number, source in enumerate(sources)}

    def convert(chunk: Chunk, key: str) -> np.ndarray:
        try:
            is_absent = key not in chunk.columns  # a JSON key that none of these lines has
            return converters[key](pa.nulls(len(chunk.rows), pa.string()) if is_absent else chunk.columns[key])
        except pa.ArrowException as error:
            raise TableError(f"{chunk.source}, column {key!r}: {error}") from error

    for chunk in chunks():
        columns = chunk.for_columns(convert, converters)
        columns[_PLACES] = chunk.rows + (numbers[chunk.source] << _ROW_BITS)
        if required:
            kept = ~np.any([are_missing(columns[key]).reshape(len(chunk.rows), -1).any(1) for key in required], 0)
            columns = {key: values[kept] for key, values in columns.items()}
        yield columns


def _size(path: Path, options: ReadOptions) -> int:
    """About how many bytes a file's columns take in memory."""
    size = path.stat().st_size
    if format_of(path, options.fmt) == "parquet":
        from pyarrow import parquet

        try:
            metadata = parquet.read_metadata(path)
        except pa.ArrowInvalid:  # the reader says what is wrong
            return size
        return max(size, int(metadata.num_rows * metadata.num_columns * 8))
    return size
