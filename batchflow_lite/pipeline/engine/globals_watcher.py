"""Noticing that the caller has changed a variable that prefetched steps read."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import numpy as np

from batchflow_lite.references import Reference, all_references, is_namespace, is_user_code, reachable

#: The check is made at every batch, so a larger container or array is watched by its size and this many items.
MAX_WATCHED_ITEMS = 1000


class GlobalsWatcher:
    """Tells whether the variables that some code reads have changed, other than by that code itself."""

    def __init__(self, code: Any) -> None:
        functions = (each for each in reachable(code) if inspect.isfunction(each) and is_user_code(each))
        found = [each for function in functions for each in all_references(function)]
        written = {each.name for each in found if each.is_written}
        self._watched = [each for each in found if each.name not in written]
        self._contents = [_contents(each.value) for each in self._watched]

    def has_changed(self) -> bool:
        if any(_current(each) is not each.value for each in self._watched):
            return True
        contents = (_contents(each.value) for each in self._watched)
        return any(now[0] != then[0] for now, then in zip(contents, self._contents, strict=True))


def _current(reference: Reference) -> Any:
    if reference.namespace is not None:
        return reference.namespace.get(reference.name)
    return reference.value if reference.cell is None else reference.cell.cell_contents


def _contents(value: Any) -> tuple[Any, list[Any]]:
    """What to compare of an array, a container or an object of settings, and the items whose ids must stay taken."""
    if isinstance(value, np.ndarray):
        return value.flat[:: value.size // MAX_WATCHED_ITEMS + 1].tobytes(), []
    held = vars(value) if is_namespace(value) else value
    if not isinstance(held, dict | list | set):
        return None, []
    if isinstance(held, list):
        items = held[:: len(held) // MAX_WATCHED_ITEMS + 1]
    else:
        items = list(itertools.islice(held.values() if isinstance(held, dict) else held, MAX_WATCHED_ITEMS))
    return (len(held), list(map(id, items))), items
