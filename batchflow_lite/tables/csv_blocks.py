"""A CSV file parsed by Arrow, in threads, for as long as it keeps to RFC 4180. That is usually all of it."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from batchflow_lite.parallel.executor import count_cores
from batchflow_lite.parallel.pools import map_items
from batchflow_lite.storage.compression import decompressed_size, open_decompressed
from batchflow_lite.tables.row_readers import Dialect

MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 2**18, 2**21
MAX_WORKERS = 8
#: The number of each row's first line, and the columns.
Block = tuple[np.ndarray, dict[str, Any]]


def read_blocks(
    path: Path, dialect: Dialect, names: Sequence[str], line: int, cast: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[Block | int]:
    """Blocks of the rows from this line on. If Arrow cannot continue, the last item is the line where it stopped."""
    workers = min(count_cores(), MAX_WORKERS)
    pieces, parse = _split(path, line, dialect, workers), functools.partial(_parse, dialect, names, cast)
    while group := list(itertools.islice(pieces, 4 * workers)):
        for parsed in map_items(parse, group, "threads", workers) if group[1:] else map(parse, group):
            if parsed is None:
                yield line
                return
            line_count, rows, columns = parsed
            yield rows + line, columns
            line += line_count


def block_bytes(size: int, workers: int) -> int:
    """A length that gives each worker the same number of blocks."""
    count = workers * -(-size // (workers * MAX_BLOCK_BYTES))
    return max(MIN_BLOCK_BYTES, size // count + 2**12)


def _split(path: Path, line: int, dialect: Dialect, workers: int) -> Iterator[tuple[bytes, int]]:
    """Pieces of the file, each with the end of its last whole row."""
    length, rest = block_bytes(decompressed_size(path), workers), b""
    with open_decompressed(path) as binary, io.TextIOWrapper(binary, "latin-1", newline="") as file:
        start = sum(map(len, itertools.islice(file, line - 1)))  # Latin-1 has a character for each byte
    with open_decompressed(path) as binary:
        binary.read(start)
        while content := rest + binary.read(length - len(rest)):
            end = len(content) if len(content) < length else content.rfind(b"\n") + 1
            quotes = content.count(b'"', 0, end) if dialect.has_quotes and b'"' in content else 0
            while quotes % 2 and end:
                end, last = content.rfind(b"\n", 0, end - 1) + 1, end
                quotes -= content.count(b'"', end, last)
            yield content, end
            if not end:
                return
            rest = content[end:]


def _parse(
    dialect: Dialect, names: Sequence[str], cast: Callable[[dict[str, Any]], dict[str, Any]], piece: tuple[bytes, int]
) -> tuple[int, np.ndarray, dict[str, Any]] | None:
    content, end = piece
    data = np.frombuffer(content, np.uint8, end)
    quotes = np.flatnonzero(data == ord('"')) if dialect.has_quotes and b'"' in content else np.empty(0, int)
    beside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
    if len(quotes) and not np.isin(data.take(beside, mode="clip"), list(f'{dialect.delimiter}"\r\n'.encode())).all():
        return None  # Arrow would drop such quotes, or join rows
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=end + 1),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.has_quotes and '"',
                newlines_in_values=len(quotes) > 0,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(
                check_utf8=not content.isascii(),
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["NA"],
                strings_can_be_null=dialect.quotes_all_text,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    text = {name: each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for name, each in zip(names, table)}  # noqa: B905
    rows = np.arange(len(table) + 1)
    if len(quotes) and (np.searchsorted(quotes, np.flatnonzero((data == 10) | (data == 13))) % 2).any():
        for each in text.values():  # some cells span lines
            rows[1:] += pc.count_substring_regex(each, "\r\n?|\n").fill_null(0).to_numpy().cumsum()
    line_count, rows, columns = int(rows[-1]), rows[:-1], cast(text)
    if all(each.null_count or each.type == pa.string() for each in columns.values()):
        blank = np.arange(len(rows))
        for each in text.values():  # narrows down to the blank rows
            blank = blank[pc.equal(pc.utf8_trim_whitespace(each.take(blank)), "").fill_null(False).to_numpy(False)]
        if len(blank):
            kept = np.delete(np.arange(len(rows)), blank)
            return line_count, rows[kept], {name: each.take(kept) for name, each in columns.items()}
    return line_count, rows, columns
