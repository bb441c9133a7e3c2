"""The steps for columns: those that are fitted, their inverses, `stack` and `dump`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch, declare, set_component
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.sources import Column
from batchflow_lite.errors import UnknownNameError, check_names, import_extra, nearest
from batchflow_lite.expressions import Effects
from batchflow_lite.expressions.tree import describe, describe_arguments
from batchflow_lite.pipeline.plan import Bound, Setting, Step
from batchflow_lite.tables.options import ColumnFormat, format_of
from batchflow_lite.tables.transforms import Fitted
from batchflow_lite.tables.values import as_matrix

Names = tuple[str, ...]
ColumnReader = Callable[[Batch, str], np.ndarray]
#: The fields of a `ColumnFormat` for each source, as the data that a step was fitted on had it.
Formats = dict[str, dict[str, Any]]


def read_column(batch: Batch, name: str) -> np.ndarray:
    values = getattr(batch, name, None)
    if type(values) is np.ndarray:
        return values
    if values is None or (name not in batch.components and name not in batch.__dict__ and name != "indices"):
        table = getattr(batch._run.dataset, "table", None)
        hint = "".join(f"Did you mean {each!r}?" for each in nearest(name, set(batch.components) - {name}))
        raise UnknownNameError(
            f"The column {name!r} is missing from {table.name if table else 'the data'}. {hint}".strip()
        )
    return np.asarray(values)


def read_columns(batch: Batch, names: Names, read: ColumnReader = read_column) -> np.ndarray:
    """One column as it is, or several as a matrix."""
    if len(names) == 1:
        return read(batch, names[0])
    columns = {name: read(batch, name) for name in names}
    if all(each.dtype.kind in "fiub" for each in columns.values()):
        return as_matrix(columns, float)
    return np.column_stack([each.astype(object) for each in columns.values()])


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


def _reader(formats: Formats | None, setting: Setting) -> tuple[ColumnReader, bool]:
    """Reads each raw column as the training data's was, so that no row's result depends on the rest of its file.

    The flag says whether it needs the batch's dataset.
    """
    dataset, readers, needs_dataset = setting.run.dataset, {}, False
    for name, fields in (formats or {}).items():
        if name in setting.lineage:
            continue
        form, read = ColumnFormat(**fields), functools.partial(read_column, name=name)
        column = None if dataset is None else dataset.columns.get(name)
        if column is not None and (instead := _as_trained(dataset, column, form)) is not None:
            readers[name] = read = functools.partial(_read_instead, column, instead, dataset.index.root)
            needs_dataset = True
        elif column is not None and dataset.table and name in dataset.table.formats and not form.missing:
            continue  # its own file has been read in the same way
        if form.missing or form.kind == "M" or (form.kind == "f" and (form.decimal or form.strip or form.thousands)):
            readers[name] = functools.partial(_read_parsed, read, form)
    if not readers:
        return read_column, False
    return lambda batch, name: readers[name](batch) if name in readers else read_column(batch, name), needs_dataset


def _as_trained(dataset: Dataset, column: Column, form: ColumnFormat) -> Callable[[np.ndarray], np.ndarray] | None:
    """A stand-in for `column.take`, if this dataset has the column in another order or type."""
    if column.names and form.columns and column.names != form.columns:
        check_names(f"column of {column.name!r}", form.columns, column.names)
        order = list(map(column.names.index, form.columns))
        return lambda positions: column.take(positions)[:, order]
    spelling = dataset.table.spelling_for(column.name, column.values, form) if dataset.table else None
    return None if spelling is None else spelling.take


def _read_instead(column: Column, take: Callable[[np.ndarray], np.ndarray], root: Any, batch: Batch) -> np.ndarray:
    if column.name in vars(batch) or batch._whole.root is not root:
        values = read_column(batch, column.name)
        if column.error or batch._whole.root is not root:
            return values
        raw = column.take(batch._positions)
        if not np.array_equal(values, raw, equal_nan=values.dtype.kind == raw.dtype.kind == "f"):
            return values  # an action has changed it
    return take(batch._positions)


def _read_parsed(read: Callable[[Batch], np.ndarray], form: ColumnFormat, batch: Batch) -> np.ndarray:
    values = read(batch)
    if values.dtype.kind in "fiub" and not form.missing:
        return values
    if form.kind == "f" and form.decimal == "." and not form.missing:
        with suppress(TypeError, ValueError):  # Python reads these as the file did, and needs no Arrow
            return values.astype(float)
    return import_extra("batchflow_lite.tables.cells", "tables").parse_as(values, form)  # type: ignore[no-any-return]


def _mapping(
    step: Step,
    links: Sequence[tuple[Names, Names, Callable[..., np.ndarray]]],
    formats: Formats | None,
    setting: Setting,
) -> Bound:
    """A step that sets each link's destinations to its function of its sources."""
    reader, needs_dataset = _reader(formats, setting)
    read, written = [name for each in links for name in each[0]], tuple(name for each in links for name in each[1])
    for sources, destinations, _ in links:
        setting.lineage.update(dict.fromkeys(destinations, setting.origins_of(sources)))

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

    effects = Effects({("B", name) for name in read}, {("B", name) for name in written})
    return Bound(step, run, effects, can_wait=not needs_dataset, rowwise=True)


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

    def bind(self, setting: Setting) -> Bound:
        links = []
        for (sources, destinations), fitted in zip(self.links, self.learnt(), strict=True):
            if self.is_inverse:
                links.append((destinations, sources, fitted.backward(", ".join(destinations))))
            else:
                links.append((sources, destinations, fitted.forward(", ".join(sources))))
        bound = _mapping(self, links, None if self.is_inverse else self.formats, setting)
        if self.kind == "transform":  # nothing says that a transformer treats each row alone
            bound.rowwise = False
        return bound

    def suits_workers(self, batch_class: type[Batch]) -> bool:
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

    def bind(self, setting: Setting) -> Bound:
        sources, destination = self.sources, self.destination
        read, needs_dataset = _reader(self.formats, setting)
        setting.lineage[destination] = setting.origins_of(sources)

        def run(batch: Batch) -> Batch:
            set_component(batch, destination, as_matrix({name: read(batch, name) for name in sources}, np.float32))
            return batch

        effects = Effects({("B", name) for name in sources}, {("B", destination)})
        return Bound(self, run, effects, can_wait=not needs_dataset, rowwise=True)

    def suits_workers(self, batch_class: type[Batch]) -> bool:
        return True

    def __repr__(self) -> str:
        return f"stack({describe(list(self.sources))}, dst={self.destination!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Dump(Step):
    path: Any
    fmt: str | None
    components: Names | None
    options: dict[str, Any]

    def bind(self, setting: Setting) -> Bound:
        return self._bind_images(setting) if self.fmt == "image" else self._bind_table(setting)

    def _bind_images(self, setting: Setting) -> Bound:
        binder = setting.binder()
        call = binder.caller((self.path, self.fmt, self.components or "images"), self.options)
        binder.effects.reads.add(("B", None))

        def run(batch: Any) -> Batch:
            if not hasattr(batch, "dump"):
                raise TypeError("To write images, make the dataset with batch_class=ImagesBatch.")
            return call(batch.dump, batch)  # type: ignore[no-any-return]

        return Bound(self, run, binder.effects)

    def _bind_table(self, setting: Setting) -> Bound:
        from batchflow_lite.tables.writing import Write, writing

        check_names("argument of dump", self.options, ["dst", "fmt", "components"])
        path = setting.binder().fixed(self.path, "The path of `dump`")
        fmt = format_of(path, self.fmt)
        if setting.files is None:
            raise TypeError("`dump` writes one file for a whole run, so it needs a run with an end and no checkpoint.")
        files = setting.files
        opened: list[Write] = []

        def run(batch: Batch) -> Batch:
            columns = {name: read_column(batch, name) for name in self.components or batch.components}
            if not opened:
                opened.append(files.enter_context(writing(path, fmt)))
            opened[0](columns)
            return batch

        reads = {("B", name) for name in self.components or (None,)}
        return Bound(self, run, Effects(reads), can_wait=self.components is not None)

    def __repr__(self) -> str:
        return f"dump({describe(self.path)})"
