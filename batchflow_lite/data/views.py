"""A dataset and a batch as a notebook shows them."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.batch import Batch, index_of
from batchflow_lite.display.html import PREVIEW_ROWS, Table, card, counted, preview, summarize

if TYPE_CHECKING:
    from batchflow_lite.data.dataset import Dataset

#: A view cuts longer cells short.
_NOTE_WIDTH = 160
_HEADER = "name", "type", "shape of an item"


def show_dataset(dataset: Dataset) -> str:
    first = dataset.index.positions[:PREVIEW_ROWS]
    columns = {name: column.take(first) for name, column in dataset.columns.items() if not column.error}
    components = [_describe(name, each) for name, each in columns.items()]
    components += [(name, "cannot be read", "") for name, column in dataset.columns.items() if column.error]
    absent = [name for name in dataset.batch_class.components if name not in dataset.columns]
    components += [(name, "not preloaded", "") for name in absent]
    parts = {name: getattr(dataset, name) for name in ("train", "test", "validation")}
    sizes = [f"{name} {len(each):,}" for name, each in parts.items() if each is not None]
    sizes += [f"{len(dataset._folds)} folds"] * bool(dataset._folds)
    summary = f"of {counted(len(dataset))}, in batches of {dataset.batch_class.__name__}"
    shown = preview(dataset.index.root.indices[first], dataset.batch_class._for_display(columns))
    notes = [*dataset.table.errors.values(), *dataset.table.notes] if dataset.table else []
    reading = Table("Reading", ["note"], [[part] for note in notes for part in textwrap.wrap(note, _NOTE_WIDTH)])
    tables = Table("Components", _HEADER, components), reading, shown
    return card(type(dataset).__name__, "; ".join([summary, *sizes]), *tables)


def show_batch(batch: Batch) -> str:
    rows, others = {}, []
    for name in batch.components:
        if getattr(batch._columns.get(name), "error", None) or (value := getattr(batch, name)) is None:
            continue
        has_rows = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if has_rows and len(value) == len(batch):
            rows[name] = value[:PREVIEW_ROWS]
        else:
            others.append((name, summarize(value), ""))
    components = Table("Components", _HEADER, [*(_describe(name, each) for name, each in rows.items()), *others])
    shown = preview(index_of(batch).indices, batch._for_display(rows))  # type: ignore[arg-type]
    return card(type(batch).__name__, f"of {counted(len(batch))}", components, shown)


def _describe(name: str, values: Any) -> tuple[str, str, str]:
    if not isinstance(values, np.ndarray):
        return name, "list", ""
    return name, "text" if values.dtype.kind in "UT" else str(values.dtype), str(values.shape[1:]) * (values.ndim > 1)
