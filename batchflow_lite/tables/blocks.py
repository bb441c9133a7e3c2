"""The plain stretch at the start of a CSV file, which is usually all of it, parsed by Arrow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

_BLOCK_BYTES = 2**22


def plain_blocks(path: Path, delimiter: str, names: Sequence[str], first_line: int) -> Iterator[dict[str, Any] | None]:
    """Columns of text for the lines from this one on, each line a row. `None` ends it if the rest is not so plain.

    Whatever Arrow might read otherwise than the `csv` module does, or would refuse with no line, is left to that.
    """
    settings = (
        csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES // 4),
        csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    with path.open("rb") as file:
        if _has_odd_line_ends(b"".join(itertools.islice(file, first_line - 1))):
            yield None
            return
        while block := file.read(_BLOCK_BYTES) + file.readline():
            table = _parse(block, settings)
            yield None if table is None else {name: table[name].chunk(0) for name in names}
            if table is None:
                return


def _parse(block: bytes, settings: Any) -> Any:
    has_odd_quotes = b'"' in block and (block.count(b'"') % 2 or b' "' in block)
    if has_odd_quotes or _has_odd_line_ends(block):
        return None
    try:
        table = csv.read_csv(pa.py_buffer(block), *settings).combine_chunks()
    except pa.ArrowInvalid:
        return None
    if len(table) != block.count(b"\n") + (not block.endswith(b"\n")):
        return None
    rows = table
    for number in range(table.num_columns):  # narrows down to the blank rows
        rows = rows.filter(pc.equal(pc.utf8_trim_whitespace(rows.column(number)), ""))
        if not len(rows):
            return table
    return None


def _has_odd_line_ends(content: bytes) -> bool:
    return b"\r" in content and content.count(b"\r") != content.count(b"\r\n")
