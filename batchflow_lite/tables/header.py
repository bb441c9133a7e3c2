"""Finding the header among the first rows of a file, and fitting the other rows to it."""

from __future__ import annotations

import re
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchflow_lite.errors import TableError
from batchflow_lite.tables.cells import DATE, NUMBER_LIKE
from batchflow_lite.tables.options import ReadOptions
from batchflow_lite.tables.row_readers import SAMPLE_ROWS, Row

#: Starts the name of a column that has none, as in pandas.
UNNAMED = "Unnamed: "
_MAX_COMMENTS = 1000
_is_value = re.compile(f"{NUMBER_LIKE}|{DATE}").match


def read_header(rows: Iterator[Row], path: Path, options: ReadOptions, notes: list[str]) -> tuple[list[str], int]:
    """The columns' names, and the number of the first row that may hold data."""
    sample: list[Row] = []
    comments = 0
    for row in data_rows(rows, options):
        sample.append(row)
        comments += str(row[1][0]).startswith("#") and comments < _MAX_COMMENTS
        if len(sample) >= SAMPLE_ROWS + comments:
            break
    start = [(number, ["NA" if each is None else str(each).strip() for each in cells]) for number, cells in sample]
    if not start:
        raise TableError(f"{path} is empty.")
    skipped = _count_titles(start, path, options)
    notes += [f"{path}: skipped row {row}, {' '.join(filter(None, cells))!r}." for row, cells in start[:skipped]]
    (number, names), *data = start[skipped:]
    first_row = data[0][0] if data else start[-1][0] + 1
    if not isinstance(options.header, bool | None):
        names, first_row = list(options.header), number
    elif options.header is None and _is_header(names, [cells for _, cells in data]) is False:
        raise TableError(
            f"{path}, row {number}: this looks like data, not the names of the columns. "
            "Give the names with header=[...], or header=True if these are they."
        )
    elif not names[0] and "index" not in names and any(cells[0] for _, cells in data):  # as pandas writes it
        names[0] = "index"
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            advice = f"Rename them with header=[...] and skip={number}."
            raise TableError(f"{path} has {count} columns called {name!r}. {advice}")
    return [name or f"{UNNAMED}{place}" for place, name in enumerate(names)], first_row


def _count_titles(start: list[Row], path: Path, options: ReadOptions) -> int:
    """How many rows lie above the header: Excel's `sep=` line, comments, and titles."""
    rows = [cells for _, cells in start]
    filled = [sum(map(bool, cells)) for cells in rows]
    body = [place for place, cells in enumerate(rows) if not cells[0].startswith(("#", "sep="))] or [0]
    width, usual = (
        statistics.median_high(each[place] for place in body[-(len(body) // 2 + 1) :])
        for each in (list(map(len, rows)), filled)
    )

    def heads(place: int) -> bool | None:
        return _is_header(rows[place], rows[place + 1 :])

    first = 1 if rows[0][0].startswith("sep=") and len(rows) > 1 else 0
    while options.header is not True and first < body[0]:
        is_alone = not rows[first + 1][0].startswith("#") and not (options.header is None and heads(first + 1))
        if len(rows[first]) == width > 1 and (is_alone or options.header):
            break  # NumPy writes its header as a comment, and a value may start with #
        first += 1
    if options.header is not None:
        return first
    for place in range(first, len(rows) - 1):
        is_sparse = filled[place] == 1 < usual - (not rows[place][0]) or 2 < usual >= 2 * filled[place]
        is_set_apart = any(
            start[row + 1][0] > start[row][0] + 1 and heads(row + 1)
            for row in range(place, min(first + 10, len(rows) - 1))
        )
        if is_sparse or (len(rows[place]) < width and heads(place + 1)) or is_set_apart:
            continue
        if place == first or heads(place) or (heads(place) is None and start[place][0] > start[place - 1][0] + 1):
            return place
        raise TableError(
            f"{path}, row {start[first][0]}: {' '.join(filter(None, rows[first]))!r} looks like a title. "
            f"If the header is row {start[place][0]}, give skip={start[place][0] - 1}; if it is this row, header=True."
        )
    return first


def _is_header(names: list[str], rows: list[list[str]]) -> bool | None:
    """`True` for words above numbers or dates, `False` if it is like the rows below, and `None` if nothing shows."""
    below = [row for row in rows if row != names]
    columns = [(name, [row[place] for row in below if row[place:] and row[place]]) for place, name in enumerate(names)]
    above_values = [
        name for name, cells in columns if name and 2 * sum(map(bool, map(_is_value, cells[:20]))) > len(cells[:20])
    ]
    recurring = [name for name, cells in columns if name in cells]
    if any(
        re.search(r"[^\W\d]", name) and not _is_value(name) and name not in (*recurring, "NA") for name in above_values
    ):
        return True
    are_years = len(above_values) > 1 and all(re.fullmatch(r"(19|20)\d\d", name) for name in above_values)
    are_positions = above_values == [
        str(place) for place, name in enumerate(filter(None, names)) if name in above_values
    ]
    are_dates = (
        len(above_values) > 1
        and all(re.match(DATE, name) for name in above_values)
        and not any(re.match(DATE, each) for each in below[0])
    )
    return None if are_years or are_dates or (are_positions and (above_values or not recurring)) else False


def data_rows(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Without the blank rows, and those that the options leave out."""
    skipped, held = set(options.skip_rows), deque[Row]()
    for row in rows:
        if row[0] not in skipped and any(map(_is_filled, row[1])):
            held.append(row)
            if len(held) > (options.skip_footer or 0):
                yield held.popleft()


def fit_row(row: Row, names: Sequence[str], path: Path, pads: bool) -> list[Any]:
    """A cell for each name. With `pads`, a short row is complete."""
    (number, cells), width = row, len(names)
    is_short = not pads and not all(name.startswith(UNNAMED) for name in names[len(cells) :])
    if is_short or any(map(_is_filled, cells[width:])):
        raise TableError(
            f"{path}, row {number}: expected {width} cells, as in the header, but found {len(cells)}: {cells[:12]}. "
            "A value with a separator in it needs quotes. Leave out a title with skip=, a note at the end with "
            f"skip_footer=, or this row with skip_rows=[{number}]; or name every column with header=[...]."
        )
    return (cells + [""] * width)[:width]


def _is_filled(cell: Any) -> bool:
    return bool(str(cell).strip())
