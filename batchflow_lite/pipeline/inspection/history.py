"""Variables as histories on one axis of training steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchflow_lite.pipeline.core import State


def history_names(state: State) -> list[str]:
    """The variables that hold lists of numbers, or of dicts of numbers."""
    values = {name: state.variables.get(name) for name in state.variables.names}
    return [name for name, each in values.items() if _is_numbers(each) or _is_scores(each)]


def histories(state: State, names: Sequence[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each variable, the steps at which its values were stored, and a row of numbers for each."""
    names = names or history_names(state)
    if not names:
        raise ValueError("There is no history to plot. Store one with save_to=V('loss', mode='a'), and run.")
    found: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name in names:
        values = state.variables.get(name)
        if not isinstance(values, list) or not values:
            raise ValueError(f"The variable {name!r} holds no history. Store it with V({name!r}, mode='a'), and run.")
        try:
            rows = np.array(values if _is_numbers(values) else [_flatten(each) for each in values], float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The variable {name!r} must hold the same number of values at each step.") from error
        steps = state.variables.stored_at.get(name, [])[-len(values) :]
        if len(steps) != len(values):  # one for each batch, up to the latest
            last = max(state.cursor.batch, len(values))
            steps = list(range(last - len(values) + 1, last + 1))
        if _is_scores(values):
            found |= {f"{name}: {key}": (np.array(steps), rows[:, [n]]) for n, key in enumerate(values[0])}
        else:
            found[name] = np.array(steps), rows.reshape(len(values), -1)
    return found


def _is_numbers(values: Any) -> bool:
    return isinstance(values, list) and bool(values) and isinstance(values[0], int | float | np.number)


def _is_scores(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and bool(first) and all(isinstance(each, float) for each in first.values())


def _flatten(value: Any) -> np.ndarray:
    parts = list(value.values()) if isinstance(value, Mapping) else value
    return np.concatenate([_flatten(each) for each in parts]) if isinstance(parts, list | tuple) else np.ravel(value)
