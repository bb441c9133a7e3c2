"""Trials as a DataFrame whose columns keep their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from batchflow_lite.errors import import_extra

#: pandas would turn these into floats or objects where a trial has no value.
_WITH_GAPS = {int: "Int64", bool: "boolean"}


def as_frame(rows: Sequence[Sequence[Mapping[str, Any]]], index: Sequence[int]) -> Any:
    """Each row is some groups of named values. The columns of one group stay together."""
    pandas = import_extra("pandas", "research")
    columns = {}
    for group in zip(*rows, strict=True):
        for name in dict.fromkeys(name for values in group for name in values):
            values = [_shown(each.get(name)) for each in group]
            kinds = set(map(type, values))
            has_gaps = len(kinds) == 2 and type(None) in kinds
            dtype = _WITH_GAPS.get((kinds - {type(None)}).pop()) if has_gaps else None
            columns[name] = pandas.Series(values, index, dtype)
    return pandas.DataFrame(columns or {"seconds": [], "error": []})


def _shown(value: Any) -> Any:
    """In a form by which rows can be grouped."""
    return value.__name__ if callable(value) and hasattr(value, "__name__") else value
