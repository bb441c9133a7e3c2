"""An argument with a value for each item."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np


class PerItem:
    """What an action receives for `P(...)` or `PP(...)`. Parallel and image actions give each item its own value."""

    def __init__(self, values: Any) -> None:
        self.values = getattr(values, "iloc", values)
        self._length = len(values)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: Any) -> Any:
        return self.values[row]

    def __iter__(self) -> Iterator[Any]:
        yield from self.values[:]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values[:], dtype, copy=copy)

    def __repr__(self) -> str:
        return f"P({self.values[:]!r})"


def for_row(value: Any, row: int) -> Any:
    """One item's value of an argument."""
    return value[row] if isinstance(value, PerItem) else value
