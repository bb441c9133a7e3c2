"""Checks of a step's feeds. XLA drops such checks, so they are made in NumPy before the step runs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class RangeCheck(NamedTuple):
    """A limit on the values of the feed with this number."""

    feed: int
    highest: int
    whole: bool
    #: A value outside the limit that stands for no label.
    ignored: int | None = None
    noun: str = "label"

    def first_failure(self, values: np.ndarray) -> tuple[int, str] | None:
        """The first row with a value outside the limit, and what is wrong with it."""
        values = values if self.ignored is None else np.where(values == self.ignored, 0, values)
        fractional = values != np.floor(values) if self.whole and values.dtype.kind == "f" else np.False_
        if values.min() >= 0 and values.max() <= self.highest and not fractional.any():
            return None
        bad = ~((values >= 0) & (values <= self.highest)) | fractional
        where = np.unravel_index(bad.argmax(), bad.shape)
        expected = f"{'a whole number' if self.whole else 'a value'} from 0 to {self.highest}"
        return int(where[0]), f"has the {self.noun} {values[where]!s}, but the model expects {expected}."


def first_non_finite(values: np.ndarray) -> tuple[int, float] | None:
    """The first row with a NaN or an infinity, and that value."""
    if values.dtype.kind != "f" or not values.ndim or math.isfinite(np.vdot(values, values)):
        return None
    bad = np.argwhere(~np.isfinite(values))
    return (int(bad[0, 0]), float(values[tuple(bad[0])])) if len(bad) else None  # or else only the sum overflowed


def describe_non_finite(feed: object, value: float) -> str:
    return f"the feed {feed} has {'a missing value (NaN)' if math.isnan(value) else 'an infinite value'}"
