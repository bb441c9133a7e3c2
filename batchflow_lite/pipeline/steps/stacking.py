"""`stack` and its inverse."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from batchflow_lite.data.batch import Batch, set_component
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.column_readers import Formats, Names, column_reader
from batchflow_lite.pipeline.steps.columns import ColumnStep
from batchflow_lite.pipeline.steps.models import ModelStep
from batchflow_lite.pipeline.steps.time_axes import time_axis_test, time_steps_of
from batchflow_lite.tables.values import as_matrix, as_sequences


@dataclass(frozen=True, eq=False, repr=False)
class Stack(ColumnStep):
    sources: Names
    destination: str
    formats: Formats | None = None
    #: The `time_steps` of the windows that it was fitted on.
    time_steps: dict[str, int] | None = None

    def for_dataset(self, dataset: Dataset | None) -> Self:
        time_steps = None if dataset is None else self.time_steps or dict(dataset.time_steps) or None
        return replace(super().for_dataset(dataset), time_steps=time_steps)

    def bind(self, context: BindContext) -> BoundStep:
        sources, destination = self.sources, self.destination
        read, needs_dataset = column_reader(self.formats, context)
        time_steps = {**(self.time_steps or {}), **time_steps_of(context.run.dataset)}
        has_time_axis, may_have_time = (
            time_axis_test(time_steps, context),
            time_steps or any(context.time_axes.values()),
        )
        context.lineage[destination] = context.origins_of(sources)
        known = [context.time_axes.get(name, name in time_steps or None) for name in sources]
        if any(known) or None not in known:
            context.time_axes[destination] = any(known)
        step = _CopyingStack(**vars(self)) if _is_edited_before_inverse(self, context) else self
        copies = [_copy_name(destination)] * isinstance(step, _CopyingStack)

        def run(batch: Batch) -> Batch:
            columns = {name: read(batch, name) for name in sources}
            timed = [name for name in sources if has_time_axis(name, columns[name])] if may_have_time else ()
            stacked = as_sequences(columns, timed, np.float32) if timed else as_matrix(columns, np.float32)
            set_component(batch, destination, stacked)
            for name in copies:
                vars(batch)[name] = stacked.copy()
            return batch

        effects = Effects(
            {(Resource.BATCH, name) for name in sources}, {(Resource.BATCH, name) for name in (destination, *copies)}
        )
        return BoundStep(step, run, effects, can_wait=not needs_dataset, rowwise=True)

    def __repr__(self) -> str:
        return f"stack({describe(list(self.sources))}, dst={self.destination!r})"


class _CopyingStack(Stack):
    """Keeps a copy of its matrix for the inverse, also in a worker process, which does not see the later steps."""


@dataclass(frozen=True, eq=False, repr=False)
class Unstack(Step):
    """Splits a stacked matrix, such as a model's several targets, into its columns. A batch may have none."""

    stack: Stack
    #: For each column, the shape of its part of a row.
    row_shapes: tuple[tuple[int, ...], ...]

    def bind(self, context: BindContext) -> BoundStep:
        name, names = self.stack.destination, self.stack.sources
        ends = np.cumsum([math.prod(shape) for shape in self.row_shapes]).tolist()
        # A prediction that a model stored in one of the columns is newer than the matrix.
        storer = context.binder()
        for step in context.state.plan.walk():
            if isinstance(step, ModelStep):
                storer.writer(step.save_to)
        written = set(names) - (storer.effects.names_written(Resource.BATCH) - {name}) - _stored_after(name, context)
        context.lineage.update(dict.fromkeys(written, context.origins_of([name])))

        def run(batch: Batch) -> Batch:
            if (stacked := getattr(batch, name, None)) is None:
                return batch
            stacked = np.reshape(stacked, (-1, 1)) if np.ndim(stacked) == 1 else np.asarray(stacked)
            if stacked.shape[-1] != ends[-1]:
                raise ValueError(f"Expected {ends[-1]} values in a row of {name!r} for {names}, found {stacked.shape}.")
            parts, copy = np.split(stacked, ends[:-1], -1), vars(batch).get(_copy_name(name))
            originals = [None] * len(names) if copy is None else np.split(copy, ends[:-1], -1)
            for column, part, original, shape in zip(names, parts, originals, self.row_shapes, strict=True):
                if column not in written:
                    continue
                if original is not None and not _holds(values := getattr(batch, column), original):
                    if not (_holds(part, original) or _holds(values, part)):
                        raise ValueError(
                            f"Both {column!r} and {name!r} have changed since they were stacked, so the inverse of "
                            "`stack` cannot tell which to keep. Store one of the results under another name."
                        )
                else:
                    set_component(batch, column, part.reshape(*part.shape[:-1], *shape).copy())
            return batch

        read = {name}
        if any(_copy_name(name) in each.effects.names_written(Resource.BATCH) for each in context.earlier):
            read |= {_copy_name(name), *written}
        effects = Effects({(Resource.BATCH, each) for each in read}, {(Resource.BATCH, each) for each in written})
        return BoundStep(self, run, effects, can_wait=True, rowwise=True)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{self.stack!r}.inverse()"


def _copy_name(name: str) -> str:
    """Where a batch keeps a matrix as it was stacked, so that the inverse can tell what has changed since."""
    return f"_{name}_as_stacked"


def _is_edited_before_inverse(stack: Stack, context: BindContext) -> bool:
    """Whether a step between this one and its inverse may store in one of the columns."""
    later = itertools.dropwhile(lambda step: step is not stack, context.state.plan.walk())
    may_edit = False
    for step in later:
        if isinstance(step, Unstack) and step.stack.destination == stack.destination:
            return may_edit and stack.destination not in stack.sources
        may_edit |= not isinstance(step, ColumnStep | ModelStep | Unstack)
    return False


def _stored_after(name: str, context: BindContext) -> set[str]:
    """The components that users' steps have stored in since a model stored this matrix."""
    stored: set[str] = set()
    for bound in reversed(context.earlier):
        written = bound.effects.names_written(Resource.BATCH)
        if name in written:
            return stored if isinstance(bound.step, ModelStep) else set()
        if not isinstance(bound.step, ColumnStep | Unstack):
            stored |= written
    return set()


def _holds(values: Any, part: np.ndarray) -> bool:
    """Whether these values, once stacked, would be this part of a matrix."""
    values = np.asarray(values, np.float32)
    if part.ndim == 3 and values.size * part.shape[1] == part.size:  # it was repeated at every time step
        part = part[:, 0]
    return values.size == part.size and np.allclose(values.ravel(), part.ravel(), atol=1e-6, equal_nan=True)
