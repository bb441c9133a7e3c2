"""Undoing what steps did to variables while they ran ahead of a model step that then failed."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from batchflow_lite.fingerprint import is_stateless

#: A larger value costs more to copy for each batch than fusing saves.
MAX_COPIED_BYTES = 2**16
_SCALARS = frozenset((bool, int, float, complex, str, bytes, type(None), *np.sctypeDict.values())) - {np.void}


class Journal:
    """The variables as they were before each use."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._undos: list[list[Callable[[], Any]]] = []

    def __len__(self) -> int:
        return len(self._undos)

    def add(self, name: str, may_be_edited: bool) -> int | None:
        """Note a variable, and give the bytes that it took, or `None` if a change to it could not be undone.

        Unless it `may_be_edited` in place, it is only replaced or, if it is a list, made longer.
        """
        value, size = self._values[name], 0
        undos: list[Callable[[], Any]] = [functools.partial(operator.setitem, self._values, name, value)]
        if not may_be_edited and type(value) is list:
            undos.append(functools.partial(operator.delitem, value, slice(len(value), None)))
        containers = [value] if may_be_edited else []
        for each in filter(is_mutable, containers):
            size += each.nbytes if type(each) is np.ndarray else sys.getsizeof(each)
            is_array = type(each) is np.ndarray and not each.dtype.hasobject
            if size > MAX_COPIED_BYTES or not (is_array or isinstance(each, list | tuple | set | dict)):
                return None
            if not isinstance(each, tuple):
                undos.append(functools.partial(_refill, each, copy.copy(each)))
            items = () if is_array else each.values() if isinstance(each, dict) else each
            containers += [] if _SCALARS.issuperset(map(type, items)) else items
        self._undos.append(undos)
        return size

    def undo(self, length: int) -> None:
        """Put the variables back as they were when the journal had this length, and empty it."""
        for undos in reversed(self._undos[length:]):
            for each in undos:
                each()
        self._undos.clear()


def is_mutable(value: Any) -> bool:
    """Whether it can be changed in place, or holds something that can."""
    is_code = callable(value) and hasattr(value, "__name__")
    return type(value) not in _SCALARS and not is_code and not is_stateless(value)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list | np.ndarray):
        container[... if isinstance(container, np.ndarray) else slice(None)] = content  # type: ignore[index]
    else:
        container.clear()
        container.update(content)
