"""How a stored value joins the one that is there: write, append, extend or update."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from batchflow_lite.errors import check_names

#: What `'a'` and `'u'` mean in `gather_metrics`: one object that counts every batch.
MERGE = "merge"


def _append(current: Any, value: Any) -> Any:
    method = "add" if isinstance(current, set) else "update" if isinstance(current, dict) else "append"
    return _change([] if current is None else current, method, value)


def _extend(current: Any, value: Any) -> Any:
    return _change([] if current is None else current, "extend", value)


def _update(current: Any, value: Any) -> Any:
    return copy.copy(value) if current is None else _change(current, "update", value)


def _merge(current: Any, value: Any) -> Any:
    is_empty = current is None or (isinstance(current, list) and not current)
    return value if is_empty else _change(current, "update", value)


def _change(current: Any, method: str, value: Any) -> Any:
    if not hasattr(current, method):
        raise TypeError(
            f"Cannot {method}: the stored value is of type {type(current).__name__}, which has no {method}."
        )
    getattr(current, method)(value)
    return current


#: For each mode, a function from the current and the new value to the one to keep.
COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "w": lambda current, value: value,
    "a": _append,
    "e": _extend,
    "u": _update,
    MERGE: _merge,
}


def read_mode(mode: str) -> str:
    """The letter for a mode given as a letter or a word."""
    check_names("mode", [mode], [*"waeu", "write", "append", "extend", "update"])
    return mode[0]
