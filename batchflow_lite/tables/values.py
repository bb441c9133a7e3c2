"""Reading a batch's column as numbers, and finding its missing values."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from batchflow_lite.errors import ItemError

#: Missing among numbers or dates. In a column of text they are words: NA is Namibia.
NO_VALUE = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>")
#: A float keeps every digit of a number that has no more.
MAX_EXACT_DIGITS = 15
_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(NO_VALUE, math.nan)}


def read_number(value: Any) -> float:
    """A number, or a string that spells one, as from a web form."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word is not None and word.removeprefix("-").isdecimal() and len(word) < sys.float_info.max_10_exp:
        return int(word)  # a float would merge long ids
    return _WORDS[word] if word in _WORDS else float(value)


def is_missing(value: Any) -> bool:
    """For `None`, NaN, pandas' NA and blank strings."""
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def are_missing(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "OUT":
        return np.fromiter(map(is_missing, values.flat), bool, values.size).reshape(values.shape)
    return np.isnan(values) if values.dtype.kind in "fMm" else np.zeros(values.shape, bool)


def as_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """A column as numbers, with NaN for a missing one."""
    if values.dtype.kind in "fiub":
        return values
    if values.dtype.kind not in "OUT":
        raise TypeError(f"The column {name!r} holds {values.dtype} values. Convert them to numbers in an action first.")
    numbers = np.empty(values.shape)
    for place, value in np.ndenumerate(values):
        try:
            numbers[place] = np.nan if is_missing(value) else read_number(value)
        except (TypeError, ValueError):
            shown = str(value) if isinstance(value, str) else value
            problem = f"has {shown!r} in the column {name!r}, which cannot be converted to a number."
            raise ItemError(problem, place[0]) from None
    return numbers


def as_matrix(columns: dict[str, np.ndarray], dtype: Any) -> np.ndarray:
    """Columns of numbers side by side, each with as many places as its rows have values."""
    parts = []
    for name, values in columns.items():
        numbers = values if values.dtype.kind in "fiub" else as_numbers(values, name)
        parts.append(numbers if numbers.ndim == 2 else numbers.reshape(len(numbers), -1))
    return np.concatenate(parts, axis=1, dtype=dtype, casting="unsafe")


def as_sequences(columns: dict[str, np.ndarray], timed: Collection[str], dtype: Any) -> np.ndarray:
    """As `as_matrix` at each time step of the `timed` columns. The others are repeated at every step."""
    lengths = {name: columns[name].shape[1] for name in timed}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Stacked columns must have the same number of time steps, but these have {lengths}.")
    parts, steps = [], max(lengths.values())
    for name, values in columns.items():
        numbers = as_numbers(values, name)
        numbers = numbers if name in timed else np.repeat(numbers[:, None], steps, 1)
        parts.append(numbers.reshape(len(numbers), steps, math.prod(numbers.shape[2:])))
    return np.concatenate(parts, axis=2, dtype=dtype, casting="unsafe")


def flatten_sequences(values: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps of all items end to end, and each item's length."""
    if values.ndim > 1 and values.dtype.kind in "fiub":
        items, steps, *step_shape = values.shape
        return values.reshape(items * steps, *step_shape), np.full(items, steps)
    sequences = values.tolist()
    if set(map(type, sequences)) != {np.ndarray}:
        sequences = [_as_sequence(each, name, row) for row, each in enumerate(sequences)]
    lengths = np.fromiter(map(len, sequences), np.intp, len(sequences))
    # An empty list has no type and no shape of its own, so it must not decide those of the others.
    flat = np.concatenate(list(filter(len, sequences)) or sequences[:1] or [np.empty(0)])
    if flat.dtype.kind not in "fiub":
        raise TypeError(f"Expected sequences of numbers in {name!r}, found values such as {flat[:3].tolist()}.")
    return flat, lengths


def _as_sequence(item: Any, name: str, row: int) -> np.ndarray:
    sequence = np.asarray([] if is_missing(item) else item)
    if not sequence.ndim:
        advice = f" Convert text to token ids with tokenize({name!r}) first." if isinstance(item, str) else ""
        raise ItemError(f"has {item!r:.50} in {name!r}, which is not a sequence of numbers.{advice}", row)
    return sequence


def is_ragged(values: np.ndarray) -> bool:
    """Whether it holds a sequence as an object for each item."""
    return values.dtype == object and values.ndim == 1 and any(map(np.ndim, values))


def missing_error(name: str, value: Any, row: int) -> ItemError:
    shown = "an infinite" if isinstance(value, float | np.floating) and math.isinf(value) else "a missing"
    advice = f"Fill it with impute({name!r}) first, or leave such rows out with from_table(dropna=[{name!r}])."
    return ItemError(f"has {shown} value ({value}) in the column {name!r}. {advice}", row)
