"""Telling which components of a batch of windows have a time axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from batchflow_lite.data.batch import Batch, set_component
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.expressions import B, Effects, Resource
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.prepass import read_every_batch


def time_steps_of(dataset: Dataset | None) -> Mapping[str, int]:
    return {} if dataset is None else dataset.time_steps


def time_axis_test(time_steps: Mapping[str, int], context: BindContext) -> Callable[[str, np.ndarray], bool]:
    """Tells whether a component's second axis is time.

    The dataset and the earlier steps say so for theirs. One that users' code made has it if it is as long as a
    window, and is refused unless it also grows with the window.
    """
    derived = [name for name, origins in context.lineage.items() if origins <= time_steps.keys()]
    known, lengths = dict.fromkeys((*time_steps, *derived), True) | context.time_axes, set(time_steps.values())
    check = functools.cache(functools.partial(_check_grows, list(context.earlier), context))
    has_windows = bool(time_steps_of(context.run.dataset))

    def has_time_axis(name: str, values: np.ndarray) -> bool:
        if values.ndim < 2 or name in known:
            return values.ndim > 1 and known[name]
        if has_windows and (width := values.shape[1]) in lengths - {1}:
            check(name, width)
        return values.shape[1] in lengths

    return has_time_axis


def _check_grows(earlier: Sequence[BoundStep], context: BindContext, name: str, width: int) -> None:
    """Make the component once more, from windows that are one step longer."""
    problem = (
        f"Cannot tell whether the second axis of {name!r} holds time steps or features: it has {width} values, like "
        "a window, but it does not grow when the windows do. For time steps, take the length from the shape of a "
        "column, or add the column before calling `windows`. For features, store each in a component of its own."
    )
    steps = [_Lengthen().bind(context), *earlier]
    try:
        shape = next(read_every_batch(context.state, B(name), steps, max(context.run.batch_sizes, default=1), np.shape))
    except Exception as error:
        raise ValueError(problem) from error
    if shape[1:2] == (width,):
        raise ValueError(problem)


@dataclass(frozen=True, eq=False, repr=False)
class _Lengthen(Step):
    """Repeats the last step of each window."""

    def bind(self, context: BindContext) -> BoundStep:
        dataset = context.run.dataset
        names = [name for name in time_steps_of(dataset) if not dataset.columns[name].error]

        def run(batch: Batch) -> Batch:
            for name in names:
                values = getattr(batch, name)
                set_component(batch, name, np.concatenate([values, values[:, -1:]], axis=1))
            return batch

        return BoundStep(self, run, Effects(writes={(Resource.BATCH, name) for name in names}))

    def __repr__(self) -> str:
        return "lengthening the windows"
