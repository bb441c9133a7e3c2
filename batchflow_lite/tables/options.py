"""The options of the table readers, and the formats that they know."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from batchflow_lite.errors import check_names, unknown
from batchflow_lite.storage.compression import without_compression

_SUFFIXES = {
    ".csv": "csv", ".txt": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".xlsx": "xlsx", ".data": "csv", ".dat": "csv",
}  # fmt: skip
FORMATS = tuple(dict.fromkeys(_SUFFIXES.values()))


class ColumnFormat(NamedTuple):
    """How a column's values are spelt, as far as the options or the file show. Saved pipelines hold these names."""

    #: NumPy's letter: `O` for text, `f` for numbers, `b` for booleans and `M` for dates.
    kind: str = ""
    decimal: str | None = None
    thousands: str | None = None
    strip: str = ""
    missing: tuple[Any, ...] = ()
    date_format: str | None = None
    date_order: str | None = None
    #: For a DataFrame that is one component, its columns in order.
    columns: tuple[str, ...] = ()

    @property
    def missing_numbers(self) -> list[float]:
        return [each for each in self.missing if not isinstance(each, str)]


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `Dataset.from_table`, which the manual's page on tables describes."""

    fmt: str | None = None
    columns: Sequence[str] | None = None
    types: Mapping[str, Any] = field(default_factory=dict)
    missing: Sequence[Any] = ()
    dropna: Sequence[str] | bool = False
    decimal: str | None = None
    thousands: str | None = None
    strip: str = ""
    date_format: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    header: Sequence[str] | bool | None = None
    skip: int = 0
    skip_rows: Sequence[int] = ()
    skip_footer: int | None = None
    cache: str | os.PathLike[str] | None = None

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> ReadOptions:
        known = [each.name for each in fields(cls)]
        for name in given:
            if name not in known:
                raise TypeError(unknown("option", name, known))
        may_be_single = "columns", "missing", "dropna", "skip_rows"
        lists = {name: [given[name]] for name in may_be_single if type(given.get(name)) in (str, int, float)}
        options = cls(**{**given, **lists})
        for name in ("decimal", "thousands", "delimiter"):
            if getattr(options, name) is not None and len(getattr(options, name)) != 1:
                raise ValueError(f"Expected one character as `{name}`, found {getattr(options, name)!r}.")
        if options.decimal and options.thousands == options.decimal:
            raise ValueError(f"`decimal` and `thousands` cannot both be {options.thousands!r}.")
        if options.header is False:
            raise ValueError("For a file with no header, give the names of its columns: header=['a', 'b', ...].")
        return options

    @property
    def column_format(self) -> ColumnFormat:
        decimal = self.decimal or {".": ",", ",": "."}.get(self.thousands or "")
        missing = tuple(each.item() if hasattr(each, "item") else each for each in self.missing)
        return ColumnFormat("", decimal, self.thousands, self.strip, missing, self.date_format)


def is_table_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and without_compression(Path(source)).suffix.lower() in _SUFFIXES


def format_of(path: str | os.PathLike[str], fmt: str | None) -> str:
    """The format that is named, or else that of the path's ending."""
    fmt = fmt or _SUFFIXES.get(Path(path).suffix.lower())
    if fmt is None:
        raise ValueError(f"Cannot tell the format of {path} from its name. Give `fmt`: one of {', '.join(FORMATS)}.")
    check_names("format", [fmt], FORMATS)
    return fmt
