"""The parts of datasets, plans and pipelines that their fingerprints cover."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.files import FilesIndex
from batchflow_lite.data.series.columns import WindowedColumn
from batchflow_lite.data.series.dataset import WindowDataset
from batchflow_lite.data.sources import Column
from batchflow_lite.data.streams.dataset import StreamDataset
from batchflow_lite.expressions.binder import Bindable
from batchflow_lite.fingerprint import file_digest, fingerprint, parts_of
from batchflow_lite.pipeline.core import BasePipeline, Plan, PlanNode, State, state_of
from batchflow_lite.samplers import Sampler

#: Rows are hashed in chunks of about this many bytes, so that a mapped table is never in memory whole.
CHUNK_BYTES = 2**24


@parts_of.register(PlanNode)
@parts_of.register(Bindable)
@parts_of.register(Plan)
def _(node: Any) -> Any:
    """As the user wrote it, with none of the library's own names, so that a later version gives the same."""
    if not dataclasses.is_dataclass(node):
        return repr(node)
    fields = [each for each in dataclasses.fields(node) if each.compare and each.name not in ("origin", "shared")]
    values = [value for each in fields if (value := getattr(node, each.name)) is not each.default and value is not None]
    # Addresses and the order of a set differ in each process. The values cover what is cut.
    return "" if isinstance(node, Plan) else re.sub(r" at 0x\w+|\{.*\}", "", repr(node)), values


@parts_of.register
def _(sampler: Sampler) -> Any:
    """Without its own generator, which is made at its first draw."""
    return type(sampler), {name: each for name, each in vars(sampler).items() if name != "_own"}


@parts_of.register
def _(dataset: Dataset) -> Any:
    return dataset_content(dataset), [_items(each) for each in _parts(dataset)]


@parts_of.register
def _(state: State) -> Any:
    return state.dataset, state.plan, state.config, state.variables.values, state.models.held, state.options


@parts_of.register
def _(pipeline: BasePipeline) -> Any:
    return state_of(pipeline)


def dataset_content(dataset: Dataset) -> Any:
    """The dataset's own items, with their values and the content of their files."""
    if isinstance(dataset, StreamDataset):  # which counts by the code and the objects that make it
        return dataset.batch_class, dataset._stream.source, dataset._stream.names, dataset._attributes()
    positions = np.sort(dataset.index.positions)
    columns = {name: _column_content(each, positions) for name, each in dataset.columns.items() if not each.error}
    paths = map(Path, dataset.index.fullpaths if isinstance(dataset.index, FilesIndex) else ())
    files = [file_digest(each) for path in paths for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    content = dataset.batch_class, dataset.indices, columns, files, dataset._attributes()
    if isinstance(dataset, WindowDataset):  # its times and groups decide its later splits
        return *content, dataset._series.ranks, dataset._series.group_starts
    return content


def _column_content(column: Column, positions: np.ndarray) -> Any:
    if isinstance(windows := column.values, WindowedColumn):  # each row once, and not once for each window
        series = np.arange(len(windows.source.values)) if windows.rows is None else windows.rows
        return windows.steps, windows.starts[positions], _column_content(windows.source, series)
    rows = max(1, CHUNK_BYTES // max(1, getattr(column.take(positions[:1]), "nbytes", 1)))
    return [fingerprint(column.take(positions[start : start + rows])) for start in range(0, len(positions), rows)]


def _parts(dataset: Dataset) -> Iterator[Dataset | None]:
    yield from (dataset.train, dataset.test, dataset.validation, *dataset._folds)


def _items(dataset: Dataset | None) -> Any:
    return None if dataset is None else (dataset.indices, [_items(each) for each in _parts(dataset)])
