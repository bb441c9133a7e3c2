"""Finding the header among the first rows of a file, and fitting the other rows to it."""

from __future__ import annotations

import functools
import itertools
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
MAX_COMMENTS = 1000
_is_value = re.compile(f"{NUMBER_LIKE}|{DATE}").match


def read_header(rows: Iterator[Row], path: Path, options: ReadOptions, notes: list[str]) -> tuple[list[str], int]:
    """The columns' names, and the number of the first row that may hold data."""
    sample: list[Row] = []
    comments = 0
    for row in data_rows(rows, options):
        sample.append(row)
        comments += str(row[1][0]).startswith("#") and comments < MAX_COMMENTS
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
            f"Give the names with header=[...], header=True if these are the names, or skip={number} if this is a "
            "title."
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
    numbers, rows = [number for number, _ in start], [cells for _, cells in start]
    filled = [sum(map(bool, cells)) for cells in rows]
    body = [place for place, cells in enumerate(rows) if not cells[0].startswith(("#", "sep="))] or [0]
    width = statistics.median_high(len(rows[place]) for place in body[len(body) // 2 :])
    usual = statistics.median_high(filled[place] for place in body[len(body) // 2 :])

    @functools.cache
    def heads(place: int) -> bool | None:
        return _is_header(rows[place], rows[place + 1 :])

    def follows_gap(place: int) -> bool:
        return numbers[place] > numbers[place - 1] + 1

    first = 1 if rows[0][0].startswith("sep=") and len(rows) > 1 else 0
    while options.header is not True and first < body[0]:
        if len(rows[first]) == width > 1 and (options.header or (first + 1 == body[0] and not heads(first + 1))):
            break  # NumPy writes its header as a comment, and a value may start with #
        first += 1
    for place in range(first, len(rows) - 1) if options.header is None else ():
        is_sparse = filled[place] == 1 < usual - (not rows[place][0]) or 2 < usual >= 2 * filled[place]
        if is_sparse or (len(rows[place]) < width and heads(place + 1)):
            continue
        following = range(place + 1, len(rows))[:10]
        if filled[place] < usual and any(follows_gap(each) and heads(each) for each in following):
            continue
        if place == first:
            return first + bool(follows_gap(first + 1) and heads(first + 1) and heads(first) is False)
        # With only text below, a single name above two cells may be the header of one column with commas in it.
        is_title = follows_gap(place) or len(rows[first]) == width or (width > 2 and " " in rows[first][0])
        if heads(place) or (heads(place) is None and is_title):
            return place
        raise TableError(
            f"{path}, row {numbers[first]}: {' '.join(filter(None, rows[first]))!r} looks like a title. "
            f"If the header is row {numbers[place]}, give skip={numbers[place] - 1}; if it is this row, header=True."
        )
    return first


def _is_header(names: list[str], rows: list[list[str]]) -> bool | None:
    """`True` for words above numbers or dates, `False` if it is like the rows below, and `None` if nothing shows."""
    below = itertools.zip_longest(*(row for row in rows if row != names), fillvalue="")
    columns = [(name, list(filter(None, cells))) for name, cells in zip(names, below, strict=False) if name]
    recurring = {name for name, cells in columns if name in cells}
    above = [name for name, cells in columns if 2 * sum(map(bool, map(_is_value, cells[:20]))) > len(cells[:20])]
    if any(re.search(r"[^\W\d]", name) and not _is_value(name) for name in set(above) - recurring - {"NA"}):
        return True
    positions = [str(place) for place in range(len(names))]
    if [name for name, _ in columns] == positions[: len(columns)]:  # pandas' default names
        return None
    dated = {name for name, cells in columns if cells and re.match(DATE, name) and not re.match(DATE, cells[0])}
    are_periods = all(re.fullmatch(r"(19|20)\d\d", name) or name in dated for name in above)
    are_names = not above or (len(above) > 1 and (are_periods or above == positions[: len(above)]))
    return None if are_names and not recurring else False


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
