"""Keeping missing values and shuffled columns from reaching a model, where they could pass for a prediction."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.sources import Column
from batchflow_lite.errors import ItemError
from batchflow_lite.expressions import Reader
from batchflow_lite.models.base import SAMPLE_WEIGHTS, TARGETS, HasFeatureNames, Mode
from batchflow_lite.models.fused.checks import describe_non_finite, first_non_finite
from batchflow_lite.tables.values import are_missing, missing_error


def with_finite_check(read_feeds: Reader, origins: set[str]) -> Reader:
    """`read_feeds`, with an error that names which of the `origins` a missing value came from."""
    suspects = sorted(origins)

    def read(batch: Batch) -> Any:
        feeds = read_feeds(batch)
        for name, values in _arrays(feeds):
            if bad := first_non_finite(values):
                raise missing_error(_first_missing_column(batch, suspects, bad[0]) or name, bad[1], bad[0])
        return feeds

    return read


def refuse_non_finite_inputs(args: Sequence[Any], feeds: Mapping[str, Any], rows: int) -> None:
    """For a model that makes no such check itself."""
    inputs = {name: each for name, each in feeds.items() if name not in (*TARGETS, *SAMPLE_WEIGHTS)}
    for name, values in (("inputs", tuple(args)), *inputs.items()):
        if bad := _find_non_finite(values, rows):
            advice = "If the model can take that, give it the attribute allow_nan = True."
            raise ItemError(f"cannot be predicted: {describe_non_finite(repr(name), bad[1])}. {advice}", bad[0])


def check_column_order(model: Any, mode: Mode, fed: Iterable[Column]) -> None:
    """Refuse a DataFrame with the columns that the model was trained on in another order. Training notes new ones."""
    for column in (each for each in fed if each.names and isinstance(model, HasFeatureNames)):
        order = trained_order(model, column.names)
        if order is None and mode == "train":
            model.feature_names = [*model.feature_names, column.names]
        elif order not in (None, column.names):
            raise ValueError(
                f"The columns of {column.name!r} are in another order than those that the model was trained on. "
                f"Give it as frame[{list(order or ())}]."
            )


def trained_order(model: Any, names: tuple[str, ...]) -> tuple[str, ...] | None:
    """The order in which a model knows these columns, if it does."""
    known = model.feature_names if isinstance(model, HasFeatureNames) else ()
    return next((each for each in known if set(each) == set(names)), None)


def _arrays(feeds: Mapping[Any, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in feeds.items():
        if isinstance(value, np.ndarray):
            yield name, value
        elif isinstance(value, tuple | dict):
            yield from (
                (name, each) for _, each in _arrays(value if isinstance(value, dict) else dict(enumerate(value)))
            )


def _find_non_finite(value: Any, rows: int, row: int | None = None) -> tuple[int, float] | None:
    """`first_non_finite` for tables and nested lists too. A number outside any `row` is an option, and may be any."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    if isinstance(value, np.ndarray) and value.dtype != object:
        bad = first_non_finite(value)
        return bad if bad is None or row is None else (row, bad[1])
    if isinstance(value, list | tuple | dict) or (isinstance(value, np.ndarray) and value.ndim):
        has_rows = row is None and not isinstance(value, tuple | dict) and len(value) == rows
        parts = enumerate(value.values() if isinstance(value, dict) else value)
        return next(filter(None, (_find_non_finite(each, rows, n if has_rows else row) for n, each in parts)), None)
    is_bad = isinstance(value, float | np.floating) and not math.isfinite(value)
    return (row, float(value)) if is_bad and row is not None else None


def _first_missing_column(batch: Batch, suspects: list[str], row: int) -> str | None:
    """The first of the columns that has no finite value in this row."""
    present = {name: np.asarray(getattr(batch, name))[row : row + 1] for name in suspects if name in batch.components}
    for name, values in present.items():
        if are_missing(values).any() or (values.dtype.kind == "f" and np.isinf(values).any()):
            return name
    return None
