"""Files that are rows of cells: finding their header, and which rows hold data."""

from __future__ import annotations

import csv
import datetime
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchflow_lite.errors import TableError, check_names, import_extra
from batchflow_lite.tables.options import ReadOptions

#: A row's number, as a spreadsheet or an editor shows it, and its cells.
Row = tuple[int, list[str]]

_END = "\N{SYMBOL FOR END OF TEXT}"
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_ROWS_LOOKED_AT = 50


def find_delimiter(path: Path, fmt: str, options: ReadOptions) -> str:
    """The separator that gives the header, and the rows after it, the most cells."""
    if options.delimiter is not None:
        return options.delimiter
    lines = list(itertools.islice(filter(str.strip, text_lines(path, options)), _ROWS_LOOKED_AT))

    def cells(delimiter: str) -> tuple[int, int]:
        widths = [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)] or [0]
        usual = Counter(widths).most_common(1)[0][0]
        return (widths[0], -usual) if options.header is True else (min(widths[0], usual), usual)

    return max("\t,;|" if fmt == "tsv" else ",;\t|", key=cells)


def csv_rows(path: Path, delimiter: str, options: ReadOptions) -> Iterator[Row]:
    # The reader gives the added last line back as a row unless a quote is still open.
    reader = csv.reader(itertools.chain(text_lines(path, options), [_END]), delimiter=delimiter, skipinitialspace=True)
    line, end = options.skip, [_END]
    try:
        for cells in reader:
            if cells == end:
                return
            if cells and cells[-1].endswith(_END):
                break
            yield line + 1, cells
            line = options.skip + reader.line_num
    except csv.Error as error:
        raise TableError(f"{path}, row {line + 1}: {error}. Is a quote left open?") from error
    raise TableError(f"{path}, row {line + 1}: a quote is opened and never closed.")


def text_lines(path: Path, options: ReadOptions) -> Iterator[str]:
    try:
        with path.open(encoding=options.encoding or "utf-8", newline="") as file:
            first = file.readline().removeprefix("\N{BYTE ORDER MARK}")
            if "\0" in first:
                raise UnicodeError("it has zero bytes")
            yield from itertools.islice(itertools.chain([first], file), options.skip, None)
    except UnicodeError as error:
        raise TableError(
            f"{path} is not {options.encoding or 'UTF-8'} text ({error}). Name its encoding, "
            "as in encoding='cp1252' for a Western Windows file or encoding='utf-16' for Excel's Unicode text."
        ) from None


def xlsx_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    openpyxl = import_extra("openpyxl", "tables")
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:
            raise TableError(f"{path} is not an xlsx workbook: {error}") from error
        sheet = _choose_sheet(book.worksheets, options.sheet, path)
        for number, values in itertools.islice(enumerate(sheet.iter_rows(values_only=True), 1), options.skip, None):
            yield number, [as_cell(value, options) for value in values]


def _choose_sheet(sheets: list[Any], chosen: str | int | None, path: Path) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers state them wrongly, which would cut rows off
    if chosen is not None:
        known = {key: sheet for number, sheet in enumerate(sheets) for key in (number, sheet.title)}
        check_names("sheet", [chosen], known)
        return known[chosen]
    used = [sheet for sheet in sheets if any(cell is not None for row in sheet.values for cell in row)] or sheets[:1]
    if len(used) > 1:
        raise TableError(f"{path} has several sheets: {[sheet.title for sheet in used]}. Choose one with sheet=.")
    return used[0]


def as_cell(value: Any, options: ReadOptions) -> str:
    """A value as the text that reads back as it, so that all formats pass the same checks."""
    if isinstance(value, float):
        # The exponent keeps a value such as 12.995 from being taken for one with a thousands separator.
        text = repr(value) + "e0" * bool(re.fullmatch(r"-?\d+\.\d{3}", repr(value)))
        return text.replace(".", options.decimal_mark)
    return "" if value is None else value.isoformat() if isinstance(value, datetime.date) else str(value)


def split_header(rows: Iterator[Row], path: Path, options: ReadOptions, pads: bool) -> tuple[list[str], Iterator[Row]]:
    """The columns' names, and the rows of data with a cell for each. With `pads`, short rows are complete."""
    skipped = set(options.skip_rows)
    rows, ahead = itertools.tee(itertools.dropwhile(lambda row: not _width(row[1]), rows))
    # In a table of one column, an empty cell in quotes is how a missing value is written.
    kept = [""] if all(len(cells) <= 1 for _, cells in itertools.islice(ahead, _ROWS_LOOKED_AT)) and not pads else None
    del ahead  # or it would hold every row
    rows = (row for row in rows if row[0] not in skipped and (any(map(str.strip, row[1])) or row[1] == kept))
    rows = _without_last(rows, options.skip_footer) if options.skip_footer else rows
    start = list(itertools.islice(rows, _ROWS_LOOKED_AT))
    if isinstance(options.header, bool | None):
        if not start:
            raise TableError(f"{path} is empty.")
        names = _read_header(start, path, options)
        start = start[1:]
    else:
        names = list(options.header)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise TableError(f"{path} has {count} columns called {name!r}. Rename them with header=[...] and skip=1.")
    return names, _fit(itertools.chain(start, rows), names, path, pads)


def _read_header(start: list[Row], path: Path, options: ReadOptions) -> list[str]:
    (number, cells), *data = start
    names = [cell.strip() for cell in cells[: _width(cells)]]
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in start]
    if (
        options.header is None
        and data
        and (filled[0] == 1 < max(filled) - (not names[0]) or 2 * filled[0] <= sorted(filled)[len(filled) // 2])
    ):
        header = next(
            row
            for (row, _), count in zip(start, filled, strict=True)
            if count >= sorted(filled)[len(filled) // 2] and count > filled[0]
        )
        raise TableError(
            f"{path}, row {number}: {' '.join(filter(None, names))!r} looks like a title, not the header. "
            f"If the header is row {header}, give skip={header - 1}; if it is this row, header=True."
        )
    if options.header is None and data and _is_data(names, [cells for _, cells in data]):
        raise TableError(
            f"{path}, row {number}: this looks like data, not the names of the columns. "
            "Give the names with header=[...], or header=True if these are they."
        )
    if not names[0] and any(cells[0].strip() for _, cells in data):  # pandas writes its index under no name
        names[0] = "index"
    return names


def _is_data(names: list[str], rows: list[list[str]]) -> bool:
    """Whether a first row has numbers wherever the others do. Years, and 0, 1, 2, ..., are fair names."""
    above_numbers = [
        name
        for place, name in enumerate(names)
        if all(_NUMBER.fullmatch(row[place].strip()) for row in rows if place < len(row))
    ]
    if not above_numbers or not all(map(_NUMBER.fullmatch, above_numbers)):
        return False
    are_years = len(above_numbers) > 1 and all(re.fullmatch(r"(19|20)\d\d", name) for name in above_numbers)
    return not are_years and above_numbers != [str(number) for number in range(len(above_numbers))]


def _fit(rows: Iterator[Row], names: list[str], path: Path, pads: bool) -> Iterator[Row]:
    width, unnamed = len(names), [place for place, name in enumerate(names) if not name]
    for row in rows:
        number, cells = row
        if len(cells) != width:
            if _width(cells) > width or (len(cells) < width and not pads):
                raise TableError(
                    f"{path}, row {number}: expected {width} cells, as in the header, but found {_width(cells)}: "
                    f"{cells[: _width(cells)][:12]}. A value with a separator in it needs quotes. "
                    "Leave out a title with skip=, a note at the end with skip_footer=, "
                    f"or this row with skip_rows=[{number}]."
                )
            row = number, (cells + [""] * width)[:width]
        for place in unnamed:
            if row[1][place].strip():
                raise TableError(
                    f"{path}, row {number}: {cells[place]!r} is in column {place + 1}, which has no name. "
                    "Leave out a title with skip=, or name the columns with header=[...] and skip=1."
                )
        yield row


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return max((place + 1 for place, cell in enumerate(cells) if cell.strip()), default=0)


def _without_last(rows: Iterator[Row], count: int) -> Iterator[Row]:
    held = deque(itertools.islice(rows, count))
    for row in rows:
        held.append(row)
        yield held.popleft()
