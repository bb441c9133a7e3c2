"""The steps for columns: those that are fitted, their inverses and `stack`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch, declare, set_component
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe, describe_arguments
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.column_readers import Formats, Names, column_reader, read_columns
from batchflow_lite.tables.options import ColumnFormat
from batchflow_lite.tables.transforms import Fitted
from batchflow_lite.tables.values import as_matrix


def _mapping(
    step: Step,
    links: Sequence[tuple[Names, Names, Callable[..., np.ndarray]]],
    formats: Formats | None,
    context: BindContext,
) -> BoundStep:
    """A step that sets each link's destinations to its function of its sources."""
    reader, needs_dataset = column_reader(formats, context)
    read, written = [name for each in links for name in each[0]], tuple(name for each in links for name in each[1])
    for sources, destinations, _ in links:
        context.lineage.update(dict.fromkeys(destinations, context.origins_of(sources)))

    def run(batch: Batch) -> Batch:
        results = [function(read_columns(batch, sources, reader)) for sources, _, function in links]
        own = batch.__dict__
        for (_, destinations, _), values in zip(links, results, strict=True):
            if len(destinations) == 1:
                own[destinations[0]] = values
            elif values.shape[1:] == (len(destinations),):
                own.update(zip(destinations, values.T, strict=True))
            else:
                raise ValueError(
                    f"Cannot put rows of shape {values.shape[1:]} in {destinations}. Give one name as `dst`."
                )
        if not all(map(batch.components.__contains__, written)):
            declare(batch, written)
        return batch

    effects = Effects({(Resource.BATCH, name) for name in read}, {(Resource.BATCH, name) for name in written})
    return BoundStep(step, run, effects, can_wait=not needs_dataset, rowwise=True)


@dataclass(frozen=True, eq=False, repr=False)
class FittedStep(Step):
    """`encode`, `standardize`, `impute` or `transform`, or the inverse of one."""

    kind: str
    #: Each a tuple of sources and a tuple of destinations.
    links: tuple[tuple[Names, Names], ...]
    options: dict[str, Any]
    #: What `fit` learnt for each link.
    fitted: tuple[Fitted, ...] | None = None
    is_inverse: bool = False
    formats: Formats | None = None

    @property
    def sources(self) -> Names:
        return tuple(name for sources, _ in self.links for name in sources)

    def bind(self, context: BindContext) -> BoundStep:
        links = []
        for (sources, destinations), fitted in zip(self.links, self.learnt(), strict=True):
            if self.is_inverse:
                links.append((destinations, sources, fitted.backward(", ".join(destinations))))
            else:
                links.append((sources, destinations, fitted.forward(", ".join(sources))))
        bound = _mapping(self, links, None if self.is_inverse else self.formats, context)
        if self.kind == "transform":  # nothing says that a transformer treats each row alone
            bound.rowwise = False
        return bound

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def learnt(self) -> tuple[Fitted, ...]:
        if self.fitted is None:
            raise RuntimeError(
                f"{self!r} is not fitted. Use the pipeline that `fit` returns: fitted = pipeline.fit(dataset)."
            )
        return self.fitted

    def inverse(self) -> FittedStep:
        self.learnt()
        return replace(self, is_inverse=not self.is_inverse)

    def __repr__(self) -> str:
        sources, destinations = ([name for link in self.links for name in link[side]] for side in (0, 1))
        named = {name: value for name, value in self.options.items() if value is not None}
        named |= {} if sources == destinations else {"dst": destinations}
        return f"{self.kind}({describe_arguments((sources,), named)}){'.inverse()' * self.is_inverse}"


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Step):
    sources: Names
    destination: str
    formats: Formats | None = None

    def bind(self, context: BindContext) -> BoundStep:
        sources, destination = self.sources, self.destination
        read, needs_dataset = column_reader(self.formats, context)
        context.lineage[destination] = context.origins_of(sources)

        def run(batch: Batch) -> Batch:
            set_component(batch, destination, as_matrix({name: read(batch, name) for name in sources}, np.float32))
            return batch

        effects = Effects({(Resource.BATCH, name) for name in sources}, {(Resource.BATCH, destination)})
        return BoundStep(self, run, effects, can_wait=not needs_dataset, rowwise=True)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def __repr__(self) -> str:
        return f"stack({describe(list(self.sources))}, dst={self.destination!r})"


def with_formats(steps: Sequence[Step], dataset: Dataset) -> tuple[Step, ...]:
    """The steps, each told how this dataset spelt the columns that it reads, unless it knows already."""
    known = {name: ColumnFormat(columns=column.names) for name, column in dataset.columns.items() if column.names}
    known |= dataset.table.formats if dataset.table else {}
    return tuple(
        replace(step, formats={name: known[name]._asdict() for name in step.sources if name in known} or None)
        if isinstance(step, FittedStep | Stack) and step.formats is None
        else step
        for step in steps
    )
