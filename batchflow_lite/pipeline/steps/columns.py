"""The steps for columns: those that are fitted, their inverses, and `calendar_features`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from batchflow_lite.data.batch import Batch, declare
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.pipeline.steps.column_readers import Formats, Names, column_reader, read_columns
from batchflow_lite.tables.dates import calendar_feature
from batchflow_lite.tables.options import ColumnFormat
from batchflow_lite.tables.transforms import Fitted, PerTimeStep
from batchflow_lite.text.tokenization import Tokenization


class ColumnStep(Step):
    """A step that reads columns, and remembers how the training data had them."""

    sources: Names
    formats: Formats | None

    def for_dataset(self, dataset: Dataset | None) -> Self:
        """The step with the formats of this dataset, unless it has some already. With `None` it forgets them."""
        if dataset is None:
            return self._with(formats=None)
        known = {name: ColumnFormat(columns=column.names) for name, column in dataset.columns.items() if column.names}
        known |= dataset.table.formats if dataset.table else {}
        formats = {name: known[name]._asdict() for name in self.sources if name in known}
        return self._with(formats=self.formats or formats or None)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def _with(self, **fields: Any) -> Self:
        return replace(self, **fields)


class Link(NamedTuple):
    sources: Names
    destinations: Names
    function: Callable[[np.ndarray], np.ndarray]
    #: Whether the columns have a time axis.
    over_time: bool = False


def bind_links(step: Step, links: Sequence[Link], formats: Formats | None, context: BindContext) -> BoundStep:
    """A step that sets each link's destinations to its function of its sources."""
    reader, needs_dataset = column_reader(formats, context)
    read, written = [name for each in links for name in each[0]], tuple(name for each in links for name in each[1])
    for sources, destinations, *_ in links:
        context.lineage.update(dict.fromkeys(destinations, context.origins_of(sources)))

    def run(batch: Batch) -> Batch:
        results = [function(read_columns(batch, sources, reader, timed)) for sources, _, function, timed in links]
        own = batch.__dict__
        for (_, destinations, _, timed), values in zip(links, results, strict=True):
            if len(destinations) == 1:
                own[destinations[0]] = values
            elif values.shape[1 + timed :] == (len(destinations),):
                own.update(zip(destinations, np.moveaxis(values, -1, 0), strict=True))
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
class FittedStep(ColumnStep):
    """`encode`, `standardize`, `impute`, `transform` or `tokenize`, or the inverse of one."""

    kind: str
    #: Each a tuple of sources and a tuple of destinations.
    links: tuple[tuple[Names, Names], ...]
    options: dict[str, Any]
    #: What `fit` learnt for each link.
    fitted: tuple[Fitted, ...] | None = None
    is_inverse: bool = False
    formats: Formats | None = None

    @property
    def sources(self) -> Names:  # type: ignore[override]
        return tuple(name for sources, _ in self.links for name in sources)

    @property
    def is_pretrained(self) -> bool:
        """Whether it came fitted, so that `fit` leaves it as it is."""
        return "pretrained" in self.options

    def bind(self, context: BindContext) -> BoundStep:
        links = []
        for (sources, destinations), fitted in zip(self.links, self.learnt(), strict=True):
            over_time = isinstance(fitted, PerTimeStep)
            if self.is_inverse:
                links.append(Link(destinations, sources, fitted.backward(", ".join(destinations)), over_time))
            else:
                links.append(Link(sources, destinations, fitted.forward(", ".join(sources)), over_time))
            context.time_axes.update(dict.fromkeys(links[-1].destinations, over_time))
            if isinstance(fitted, Tokenization) and not self.is_inverse:
                context.tokenizers[destinations[0]] = fitted
        bound = bind_links(self, links, None if self.is_inverse else self.formats, context)
        if self.kind == "transform":  # nothing says that a transformer treats each row alone
            bound.rowwise = False
        return bound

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
class CalendarFeatures(ColumnStep):
    sources: Names
    features: Names
    cyclical: bool
    formats: Formats | None = None

    @property
    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        """The components that it makes, each with its shape for one date."""
        pairs = itertools.product(self.sources, self.features)
        return {f"{source}_{each}": (2,) if self.cyclical and each != "year" else () for source, each in pairs}

    def bind(self, context: BindContext) -> BoundStep:
        links = []
        for source, feature in itertools.product(self.sources, self.features):
            function = functools.partial(calendar_feature, name=source, feature=feature, cyclical=self.cyclical)
            links.append(Link((source,), (f"{source}_{feature}",), function))
        return bind_links(self, links, self.formats, context)

    def __repr__(self) -> str:
        options = {"cyclical": True} if self.cyclical else {}
        return f"calendar_features({describe_arguments((list(self.sources), list(self.features)), options)})"


def with_formats(steps: Sequence[Step], dataset: Dataset) -> tuple[Step, ...]:
    """The steps, each told how this dataset spelt the columns that it reads, unless it knows already."""
    return tuple(step.for_dataset(dataset) if isinstance(step, ColumnStep) else step for step in steps)
