"""Items as the rows of one array, even where their shapes differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np

#: Anything that NumPy converts to an array. It is quoted, so that `numpy.typing` is not imported.
Array: TypeAlias = "np.typing.ArrayLike"


class Named(tuple[Any, ...]):
    """A tuple whose parts can also be had by name, as attributes or as keys."""

    def __new__(cls, parts: Any) -> Self:
        named = super().__new__(cls, parts.values() if isinstance(parts, dict) else parts)
        vars(named).update(parts if isinstance(parts, dict) else {})
        return named

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)


def as_objects(items: Sequence[Any]) -> np.ndarray:
    """A flat array that holds each item as it is."""
    return np.fromiter(items, object, len(items))


def stack_items(items: Sequence[Any]) -> np.ndarray:
    """One array if the items are numbers or arrays of one shape, and otherwise an array of objects."""
    if all(isinstance(each, np.ndarray | np.generic | int | float | complex | list | tuple) for each in items):
        try:
            stacked = np.array(items)
        except ValueError:  # different shapes
            return as_objects(items)
        if stacked.dtype.kind not in "US":  # which NumPy would also make of numbers that are mixed with strings
            return stacked
    return as_objects(items)


def join_rows(pieces: Sequence[Any]) -> Any:
    """The rows of several arrays, lists or DataFrames, end to end."""
    if all(isinstance(piece, list) for piece in pieces):
        return [row for piece in pieces for row in piece]
    if hasattr(pieces[0], "iloc"):
        import pandas

        return pandas.concat(pieces)
    if len({np.shape(piece)[1:] for piece in pieces}) == 1:
        return np.concatenate(pieces)
    return as_objects([row for piece in pieces for row in piece])
