"""Notebook views, from plain values. They name no colour, so they suit any theme, and all text is escaped."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_ROWS = 50
PREVIEW_ROWS = 5
MAX_COLUMNS = 12
_LONGEST_TEXT = 200
_LINE = "1px solid rgba(128,128,128,.35)"
_CELL = f"text-align:left;vertical-align:top;padding:3px 14px 3px 0;border:0;border-top:{_LINE};max-width:none"


class Picture(NamedTuple):
    """A cell that shows a PNG image."""

    content: bytes


class Table(NamedTuple):
    title: str
    header: Sequence[Any]
    rows: Sequence[Sequence[Any]]


def card(title: str, summary: str, *tables: Table) -> str:
    """A heading, and each table that has rows, in a section that can be folded."""
    sections = "".join(_section(each) for each in tables if each.rows)
    style = f"display:inline-block;max-width:100%;overflow-x:auto;padding:8px 12px;border:{_LINE};border-radius:6px"
    # The classes keep MathJax from taking text between dollar signs for a formula.
    return (
        f'<div class="batchflow-lite tex2jax_ignore mathjax_ignore" style="{style};box-sizing:border-box">'
        f"<b>{_content(title)}</b> {_content(summary)}{sections}</div>"
    )


def preview(ids: Sequence[Any], columns: Mapping[str, Sequence[Any]]) -> Table:
    """The first items, with a column for each component."""
    names = list(columns)[:MAX_COLUMNS]
    rows = [[each, *(columns[name][row] for name in names)] for row, each in enumerate(ids[:PREVIEW_ROWS])]
    return Table("First items", ["id", *names], rows if names else [])


def summarize(value: Any) -> str:
    """A short form of any value, which never prints much of its data."""
    if isinstance(value, float | np.floating):
        return f"{value:.5g}"
    if isinstance(value, np.ndarray) and value.ndim:
        is_short = value.ndim == 1 and value.size <= 4
        return f"[{', '.join(map(summarize, value))}]" if is_short else f"{value.dtype} {value.shape}"
    if isinstance(value, list | tuple) and len(value) > 4:
        return f"{len(value):,} values, the last {summarize(value[-1])}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(summarize, value))}]"
    if isinstance(value, Mapping | set):
        return f"{type(value).__name__} of {len(value):,}"
    return "" if value is None else str(value)


def _section(table: Table) -> str:
    hidden = len(table.rows) - MAX_ROWS
    rows = [*table.rows[:MAX_ROWS], *[[f"and {hidden:,} more"]] * (hidden > 0)]
    body = _row("th", table.header) + "".join(_row("td", each) for each in rows)
    return (
        f'<details open style="margin-top:8px"><summary style="cursor:pointer">{_content(table.title)}</summary>'
        '<table style="margin:4px 0 0;border-collapse:collapse;table-layout:auto;color:inherit">'
        f"{body}</table></details>"
    )


def _row(tag: str, cells: Iterable[Any]) -> str:
    inner = "".join(f'<{tag} style="{_CELL}">{_content(each)}</{tag}>' for each in cells)
    return f'<tr style="background:none">{inner}</tr>'


def _content(value: Any) -> str:
    if isinstance(value, Picture):
        source = f"data:image/png;base64,{base64.b64encode(value.content).decode()}"
        return f'<img alt="image" style="height:48px;margin:0;image-rendering:pixelated" src="{source}">'
    text = summarize(value)
    return html.escape(text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}...").replace("\n", "<br>")


def counted(count: int, one: str = "item", many: str = "items") -> str:
    return f"{count:,} {one if count == 1 else many}"
