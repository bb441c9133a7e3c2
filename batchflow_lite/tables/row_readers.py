"""Delimited text and workbooks as rows of cells."""

from __future__ import annotations

import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from batchflow_lite.errors import TableError, check_names, import_extra
from batchflow_lite.storage.compression import open_decompressed, without_compression
from batchflow_lite.tables.options import ReadOptions

#: A row's number, as a spreadsheet or an editor shows it, and its cells.
Row = tuple[int, list[Any]]

SAMPLE_ROWS = 100
_INSIDE_QUOTES = r'(?:[^"]|"")*+'
_QUOTED = re.compile(f'"{_INSIDE_QUOTES}"')
_TSV_LINE = re.compile(rf'(?:(?: *{_QUOTED.pattern} *|[^"\t]*)(?:\t|\r?$))*+\s*')
#: What is left of a line of R's `write.csv` without its quoted cells.
_NOT_TEXT = re.compile(r"(?:NA|NaN|Inf|TRUE|FALSE|\de|[\W\d])*+")


class Dialect(NamedTuple):
    #: A space stands for any run of spaces and tabs.
    delimiter: str
    has_quotes: bool = True
    #: All text is in quotes, so a bare NA is a missing value.
    quotes_all_text: bool = False


class Formula(str):
    """The address of a workbook's formula that has no stored value."""


def text_lines(path: Path, options: ReadOptions) -> Iterator[tuple[int, str]]:
    """The lines after those to `skip`, with their numbers."""
    try:
        with (
            open_decompressed(path) as binary,
            io.TextIOWrapper(binary, options.encoding or "utf-8", newline="") as file,
        ):
            first = file.readline().removeprefix("\N{BYTE ORDER MARK}")
            if "\0" in first:
                raise UnicodeError("it has zero bytes")
            yield from itertools.islice(enumerate(itertools.chain([first], file), 1), options.skip, None)
    except UnicodeError as error:
        raise TableError(
            f"{path} is not {options.encoding or 'UTF-8'} text ({error}). Name its encoding, "
            "as in encoding='cp1252' for a Western Windows file or encoding='utf-16' for Excel's Unicode text."
        ) from None


def find_dialect(path: Path, fmt: str, options: ReadOptions) -> Dialect:
    every = (line for _, line in text_lines(path, options) if line.strip())
    first = list(itertools.islice(every, 1))
    lines = first + list(itertools.islice(itertools.dropwhile(lambda line: line[0] == "#", every), SAMPLE_ROWS))
    stated = re.match(r'"?sep=(.)', lines[0]) if lines else None
    lines = [line for line in lines[bool(stated) :] if line[0] != "#"] or lines or [""]
    delimiter = options.delimiter or (stated[1] if stated else _find_delimiter(lines, path, fmt, options))
    tabs = max(lines[0].count("\t"), statistics.mode(line.count("\t") for line in lines))
    if delimiter == "\t" and tabs and _may_hold_quotes(path):
        # Quotes are text if they break the rules of quoting, and each line is a whole row without them.
        has_stray = is_ragged = False
        for line in itertools.dropwhile(lambda line: line.count("\t") < tabs, itertools.chain(lines, every)):
            has_stray = has_stray or ('"' in line and not _TSV_LINE.fullmatch(line))
            is_ragged = is_ragged or (line.count("\t") < tabs and line[0] != "#")
        if has_stray and not is_ragged:
            return Dialect(delimiter, has_quotes=False)
    return Dialect(delimiter, True, '"' in lines[0] and bool(_NOT_TEXT.fullmatch(_unquoted(lines))))


def _unquoted(lines: list[str]) -> str:
    """The lines with a digit in place of each quoted cell, up to a quote that they do not close."""
    return _QUOTED.sub("0", "".join(lines)).partition('"')[0]


def _may_hold_quotes(path: Path) -> bool:
    with open_decompressed(path) as file:
        return any(b'"' in block for block in iter(lambda: file.read(2**18), b""))


def _find_delimiter(lines: list[str], path: Path, fmt: str, options: ReadOptions) -> str:
    """The one that gives the most lines the same number of cells."""
    lines = re.sub(rf"(?<![^\s,;|]){_QUOTED.pattern}(?![^\s,;|])", "x", "".join(lines)).splitlines() or [""]
    given = None if isinstance(options.header, bool | None) else len(options.header)

    def score(delimiter: str) -> tuple[bool, int, int]:
        widths = [line.count(delimiter) + 1 for line in lines]
        width, count = max(Counter(widths).items(), key=lambda pair: (pair[0] > 1, pair[1]))
        if given == 1 or (options.header is True and widths[0] == 1):
            return max(widths) == 1, 0, 1
        fits = width > 1 and (2 * count >= len(lines) or widths[-2:] == [width] * 2)
        return fits and given in (None, width), count * fits, width if fits else 1

    scores = {each: score(each) for each in ("\t,;|" if fmt == "tsv" else ",;\t|")}
    best = max(scores, key=lambda each: (scores[each], each == ";" and scores[each][2] > 1))
    words = [line.split() for line in lines[-(len(lines) // 2 + 1) :]]
    if len(set(map(len, words))) > 1 or len(words[0]) <= scores[best][2] or given not in (None, len(words[0])):
        return best
    numeric = [all(re.fullmatch(r"[-+.,\deE]+", word) for word in each[-2:]) for each in zip(*words, strict=True)]
    is_aligned = any(re.search(r"\S  +\S", line) for line in lines)
    if scores[best][0]:
        return " " if best == "\t" and is_aligned and sum(numeric) >= scores[best][2] else best
    is_named_csv = without_compression(path).suffix.lower() in (".csv", ".tsv")
    is_sure = given or is_aligned or all(numeric) or (any(numeric) and not is_named_csv)
    return " " if is_sure and (any(numeric) or len(lines[0].split()) == len(numeric)) else best


def csv_rows(path: Path, dialect: Dialect, options: ReadOptions, start: int = 1) -> Iterator[Row]:
    """The rows from the line `start` on. Unlike the `csv` module, it drops no quote that is part of the text."""
    lines = itertools.dropwhile(lambda each: each[0] < start, text_lines(path, options))
    marks = " \t" if dialect.delimiter == " " else re.escape(dialect.delimiter)
    padding, between = ("", f"[{marks}]+(?=\\S)") if dialect.delimiter == " " else (" *", f"[{marks}]")
    cell = re.compile(rf'{padding}(?:"({_INSIDE_QUOTES})" *?(?=[{marks}\r\n]|\Z)|([^{marks}\r\n]*))({between})?')
    opening, closing = re.compile(rf' *"{_INSIDE_QUOTES}\Z'), re.compile(f'{_INSIDE_QUOTES}"')
    for number, line in lines:
        line = line.lstrip(" \t") if dialect.delimiter == " " else line
        if not (dialect.quotes_all_text or (dialect.has_quotes and '"' in line)):
            yield number, line.split() if dialect.delimiter == " " else line.rstrip("\r\n").split(dialect.delimiter)
            continue
        cells, position = [], 0
        while True:
            if spans_lines := opening.match(line, position):
                line, position = "".join([line[position:], *_until(closing, lines)]), 0
            match = cell.match(line, position)
            if match is None or (spans_lines and match[1] is None):
                raise TableError(f"{path}, row {number}: a quote is opened and never closed at the end of a cell.")
            is_missing = dialect.quotes_all_text and match[2] == "NA"
            cells.append(None if is_missing else match[2] if match[1] is None else match[1].replace('""', '"'))
            if not match[3]:
                break
            position = match.end()
        # A single "" is a missing value, not a blank line.
        yield number, [None] if cells == [""] and line.strip() else cells


def _until(closing: re.Pattern[str], lines: Iterable[tuple[int, str]]) -> Iterator[str]:
    for _, line in lines:
        yield line
        if closing.match(line):
            return


def xlsx_rows(path: Path, options: ReadOptions, notes: list[str]) -> Iterator[Row]:
    openpyxl = import_extra("openpyxl", "tables")
    with path.open("rb") as file:
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except Exception as error:
            raise TableError(f"{path} is not an xlsx workbook: {error}") from error
        sheet = _choose_sheet(book.worksheets, options.sheet, path)
        if len(book.worksheets) > 1:
            notes.append(f"{path}: read the sheet {sheet.title!r}.")
        merged, formulas = _merges_and_formulas(openpyxl, sheet)
        spans: dict[int, tuple[int, Any]] = {}
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = dict(enumerate(values)) | formulas.get(number, {})
            spans = {place: span for place, span in spans.items() if span[0] >= number}
            spans |= {place: (last, cells.get(place)) for place, last in merged.get(number, {}).items()}
            cells |= {place: value for place, (_, value) in spans.items()}
            row = map(cells.get, range(max(cells, default=-1) + 1))
            if number > options.skip:
                yield number, ["" if value is None else value for value in row]


def _merges_and_formulas(openpyxl: Any, sheet: Any) -> tuple[dict[int, dict[int, Any]], dict[int, dict[int, Any]]]:
    """By row and column: the last row of each merged cell, and each `Formula`. openpyxl's stream shows neither."""
    merged: dict[int, dict[int, Any]] = {}
    formulas: dict[int, dict[int, Any]] = {}
    with sheet._get_source() as source:
        for _, element in openpyxl.xml.functions.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, row, _, last = openpyxl.utils.range_boundaries(element.get("ref"))
                merged.setdefault(row, {})[column - 1] = last
            elif tag == "c" and len(element) and element[0].tag.endswith("}f") and element.get("r"):
                if not element.findtext("{*}v") and element.get("t") not in ("str", "inlineStr"):
                    row, column = openpyxl.utils.coordinate_to_tuple(element.get("r"))
                    formulas.setdefault(row, {})[column - 1] = Formula(element.get("r"))
            elif tag == "row":
                element.clear()
    return merged, formulas


def _choose_sheet(sheets: list[Any], chosen: str | int | None, path: Path) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers state them wrongly, which would cut rows off
    if chosen is not None:
        known = {key: sheet for number, sheet in enumerate(sheets) for key in (number, sheet.title)}
        check_names("sheet", [chosen], known)
        return known[chosen]

    def rank(sheet: Any) -> int:
        """0 if it is empty, 1 for a few lines of notes, and 2 if it may be a table."""
        filled = ([cell for cell in row if cell is not None] for row in sheet.values)
        rows = list(itertools.islice(filter(None, filled), SAMPLE_ROWS))
        are_notes = len(rows) < SAMPLE_ROWS and all(len(row) == 1 and isinstance(row[0], str) for row in rows)
        return min(len(rows), 1 if are_notes else 2)

    ranks = list(map(rank, sheets))
    used = [sheet for sheet, each in zip(sheets, ranks, strict=True) if each == max(ranks)]
    if len(used) > 1 and max(ranks):
        raise TableError(f"{path} has several sheets: {[sheet.title for sheet in used]}. Choose one with sheet=.")
    return used[0]
