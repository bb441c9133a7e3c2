"""`stack` and its inverse."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from batchflow_lite.data.batch import Batch, set_component
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.column_readers import Formats, Names, column_reader, time_axis_test, time_steps_of
from batchflow_lite.pipeline.steps.columns import ColumnStep
from batchflow_lite.pipeline.steps.models import ModelStep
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

        def run(batch: Batch) -> Batch:
            columns = {name: read(batch, name) for name in sources}
            timed = [name for name in sources if has_time_axis(name, columns[name])] if may_have_time else ()
            stacked = as_sequences(columns, timed, np.float32) if timed else as_matrix(columns, np.float32)
            set_component(batch, destination, stacked)
            return batch

        effects = Effects({(Resource.BATCH, name) for name in sources}, {(Resource.BATCH, destination)})
        return BoundStep(self, run, effects, can_wait=not needs_dataset, rowwise=True)

    def __repr__(self) -> str:
        return f"stack({describe(list(self.sources))}, dst={self.destination!r})"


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
        written = set(names) - (storer.effects.names_written(Resource.BATCH) - {name})
        context.lineage.update(dict.fromkeys(written, context.origins_of([name])))

        def run(batch: Batch) -> Batch:
            if (stacked := getattr(batch, name, None)) is None:
                return batch
            stacked = np.reshape(stacked, (-1, 1)) if np.ndim(stacked) == 1 else np.asarray(stacked)
            if stacked.shape[-1] != ends[-1]:
                raise ValueError(f"Expected {ends[-1]} values in a row of {name!r} for {names}, found {stacked.shape}.")
            for column, part, shape in zip(names, np.split(stacked, ends[:-1], -1), self.row_shapes, strict=True):
                if column in written:
                    set_component(batch, column, part.reshape(*part.shape[:-1], *shape).copy())
            return batch

        effects = Effects({(Resource.BATCH, name)}, {(Resource.BATCH, each) for each in written})
        return BoundStep(self, run, effects, can_wait=True, rowwise=True)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{self.stack!r}.inverse()"
