"""The value for each item that `run(bucket_by=)` and `run(weights=)` go by."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from batchflow_lite.data.schedule import Schedule
from batchflow_lite.errors import ItemError
from batchflow_lite.expressions import B, Expression
from batchflow_lite.models.base import TARGETS, name_feeds
from batchflow_lite.pipeline.core import State, Step, bind_all
from batchflow_lite.pipeline.steps.combining import Merge, Rebatch
from batchflow_lite.pipeline.steps.dump import Dump
from batchflow_lite.pipeline.steps.models import training_steps
from batchflow_lite.pipeline.steps.padding import PadSequences
from batchflow_lite.pipeline.steps.prepass import read_every_batch, scratch_context
from batchflow_lite.rows import join_rows
from batchflow_lite.tables.values import are_missing, as_numbers, is_missing

_OWN_WEIGHTS = "Give each item a weight in a component, and name that as `weights`."


def read_schedule(state: State, options: Mapping[str, Any], default_epochs: int | None) -> Schedule:
    """The schedule that users' options ask for, with each item's length and weight where it needs them."""
    assert state.dataset is not None
    schedule = Schedule.from_options(options, default_epochs)
    bucket_by, weights = options.get("bucket_by"), options.get("weights")
    if (bucket_by is None and weights is None) or not len(state.dataset):
        return schedule
    for option, name in {"bucket_by": bucket_by, "weights": weights}.items():
        if not isinstance(name, str | None):
            raise TypeError(f"Expected the name of a component as `{option}`, found {type(name).__name__}.")
    size = schedule.batch_size
    try:
        if bucket_by is not None:
            schedule = replace(schedule, lengths=_read(state, bucket_by, size, _lengths, is_length=True))
        if weights is not None:
            schedule = replace(schedule, replace=True, weights=_weights(state, weights, size))
    except ItemError as error:
        error.item = state.dataset.indices.item(error.row) if error.item is None else error.item
        raise
    return schedule


def refuse_new_buckets(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse options that would put the items of an epoch that has begun in other buckets."""
    changed = [name for name in ("bucket_by", "batch_size") if before.get(name) != now.get(name)]
    if changed and (before.get("bucket_by") or now.get("bucket_by")):
        raise ValueError(
            f"Cannot change `{changed[0]}` in the middle of an epoch that is bucketed by length, because some items "
            "would be repeated and others skipped. Finish the epoch first, or call reset('iter')."
        )


def _lengths(values: np.ndarray) -> np.ndarray:
    """A number stands for itself, as in a column of durations."""
    if values.dtype.kind in "fiub":
        return values if values.ndim == 1 else np.full(len(values), values.shape[1])
    return np.array(
        [0 if is_missing(each) else len(each) if isinstance(each, Sized) else each for each in values.tolist()]
    )


def _weights(state: State, name: str, batch_size: int) -> np.ndarray:
    if name == "balanced":
        _, classes, counts = np.unique(_classes(state, batch_size), return_inverse=True, return_counts=True)
        return 1 / counts[classes]
    weights = as_numbers(_read(state, name, batch_size), name).astype(float)
    if weights.size != len(weights):
        raise ValueError(f"Expected one weight for each item in {name!r}, found the shape {weights.shape}.")
    weights = weights.ravel()
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise ItemError(f"has {weights[bad][0]} in {name!r}, which is not a weight of 0 or more.", int(bad.argmax()))
    if not weights.any():
        raise ValueError(f"All the weights in {name!r} are 0, so no item can be drawn.")
    return weights


def _classes(state: State, batch_size: int) -> np.ndarray:
    """Each item's class, from the targets that the pipeline trains on."""
    feeds = [name_feeds(step.args[:2], step.feeds) for step in training_steps(state.plan)]
    targets = [each[name] for each in feeds for name in TARGETS if name in each] if feeds else ["labels"]
    if len(set(map(repr, targets))) != 1 or not isinstance(targets[0], str | Expression):
        raise ValueError(f"weights='balanced' needs one expression as the targets of train_model. {_OWN_WEIGHTS}")
    labels = _read(state, name := targets[0], batch_size)
    if (missing := are_missing(labels)).any():
        raise ItemError(f"has no class in {name!r}.", int(missing.nonzero()[0][0]))
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return np.asarray(labels.argmax(1))
    if labels.size != len(labels) or (labels.dtype.kind == "f" and (labels % 1).any()):
        raise ValueError(f"weights='balanced' needs one class for each item, which {name!r} is not. {_OWN_WEIGHTS}")
    return labels.ravel()


def _read(
    state: State,
    source: str | Expression,
    batch_size: int,
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    is_length: bool = False,
) -> np.ndarray:
    """A value for every item, as the steps before the first model leave it. A length is that before any padding."""
    assert state.dataset is not None
    ends = (Merge, Rebatch, PadSequences) if is_length else (Merge, Rebatch)

    def is_preparing(step: Step) -> bool:
        return not any(each.uses_model or isinstance(each, ends) for each in step.walk())

    steps = tuple(each for each in itertools.takewhile(is_preparing, state.plan.steps) if not isinstance(each, Dump))
    earlier = bind_all(steps, scratch_context(state))
    if is_length and source in state.dataset.columns:  # users' code may be what pads it
        earlier = list(itertools.takewhile(lambda each: not each.effects.runs_user_code, earlier))
    expression = B(source) if isinstance(source, str) else source
    pieces = list(read_every_batch(state, expression, earlier, batch_size, lambda each: convert(np.asarray(each))))
    if (found := sum(map(len, pieces))) != (items := len(state.dataset)):
        raise ValueError(f"Expected a value of {source!r} for each of the {items} items, found {found}.")
    return join_rows(pieces)  # type: ignore[no-any-return]
