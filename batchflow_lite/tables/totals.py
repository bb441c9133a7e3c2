"""Finding rows of totals, and a note at the end, among the rows of a file."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchflow_lite.errors import TableError
from batchflow_lite.tables.cells import buffers_of, to_numpy
from batchflow_lite.tables.chunks import Chunk

_LABEL = "((grand|sub)[ -]?)?(totals?|sum|summe|gesamt)"
TOTAL = rf"(?i)^\s*({_LABEL}|average|mean)\W*$"
_FEW_ROWS = 10_000
MAX_LABELS_TRIED = 20


class TotalsCheck:
    """Follows the sums of one file's columns of numbers."""

    def __init__(self) -> None:
        self._sums = defaultdict[str, float](float)
        self._rows = 0

    def add(self, chunk: Chunk, columns: Mapping[str, Any], is_last: bool) -> None:
        """Check a chunk, whose `columns` have been converted."""
        numbers = {name: each for name, each in columns.items() if isinstance(each, np.ndarray)}
        numbers = {name: each for name, each in numbers.items() if each.dtype.kind in "fiu" and each.ndim == 1}
        for labels in [each for each in chunk.columns.values() if each.type == pa.string()][:2]:
            if len(labels) < _FEW_ROWS or _mentions_total(buffers_of(labels)[1]):
                self._check_labelled(chunk, labels, numbers)
        for name, values in numbers.items():
            self._sums[name] += float(total if np.isfinite(total := values.sum()) else np.nansum(values))
        self._rows += len(chunk.rows)
        if is_last and self._rows > 2:
            self._check_last(chunk, numbers)

    def _check_labelled(self, chunk: Chunk, labels: Any, numbers: Mapping[str, np.ndarray]) -> None:
        is_label = pc.match_substring_regex(labels, rf"(?i)^\s*({_LABEL}( \S+){{0,3}}|(\S+ ){{1,3}}{_LABEL})\W*$")
        found = np.flatnonzero(to_numpy(is_label.fill_null(False)))
        starts = np.union1d([0, *found + 1], np.flatnonzero(np.diff(chunk.rows) > 1) + 1)
        for row in found[:MAX_LABELS_TRIED]:
            start = starts[starts < row].max(initial=0)
            adds_up = [
                (row - start > 1 and _is_close(each[row], np.nansum(each[start:row])))
                or (self._rows + row > 1 and _is_close(each[row], self._sums[name] + np.nansum(each[:row])))
                for name, each in numbers.items()
                if np.nan_to_num(each[row])
            ]
            if adds_up and 2 * sum(adds_up) >= len(adds_up) and (len(found) > 1 or row + 1 < len(labels)):
                raise TableError(
                    f"{chunk.source}, row {chunk.rows[row]}: {labels[row].as_py()!r} is the sum of the rows above it. "
                    f"Give skip_rows={chunk.rows[found].tolist()} to leave totals out, or skip_footer=0 to keep them."
                )

    def _check_last(self, chunk: Chunk, numbers: Mapping[str, np.ndarray]) -> None:
        cells = [each[-1].as_py() for each in chunk.columns.values()]
        filled = [text for cell in cells if cell is not None and (text := str(cell).strip())]
        last = {name: each[-1] for name, each in numbers.items() if np.nan_to_num(each[-1])}
        adds_up = [_is_close(2 * value, self._sums[name]) for name, value in last.items()]
        is_sum = self._rows > 3 and bool(adds_up) and all(adds_up) and (len(adds_up) > 1 or len(filled) < len(cells))
        is_note = len(cells) > 2 and filled == cells[:1] and " " in filled[0]
        if is_sum or is_note or (filled and re.match(TOTAL, filled[0])):
            raise TableError(
                f"{chunk.source}, row {chunk.rows[-1]}: {filled[:12]} looks like a row of totals or a note, not data. "
                "Give skip_footer=1 to leave it out, or skip_footer=0 to keep it."
            )


def _mentions_total(content: np.ndarray) -> bool:
    """Whether "total" is among these bytes, in any case. It is ten times as fast as matching each cell."""
    tota, otal, lower_case = np.frombuffer(b"totaotal    ", np.uint32)
    fours = (part[: len(part) // 4 * 4].view(np.uint32) | lower_case for part in (content, content[2:]))
    return any((each == tota).any() or (each == otal).any() for each in fours)


def _is_close(first: float, second: float) -> bool:
    return bool(np.isfinite(first) and abs(first - second) <= 1e-6 * abs(second))
