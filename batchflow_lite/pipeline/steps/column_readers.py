"""Reading a batch's columns as the data that a step was fitted on had them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch, positions_in, run_of
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.sources import Column
from batchflow_lite.errors import UnknownNameError, check_names, import_extra, nearest
from batchflow_lite.pipeline.core import BindContext
from batchflow_lite.tables.options import ColumnFormat
from batchflow_lite.tables.values import as_matrix, as_sequences

Names = tuple[str, ...]
ColumnReader = Callable[[Batch, str], np.ndarray]
#: The fields of a `ColumnFormat` for each source, as the data that a step was fitted on had it.
Formats = dict[str, dict[str, Any]]


def read_column(batch: Batch, name: str) -> np.ndarray:
    values = getattr(batch, name, None)
    if type(values) is np.ndarray:
        return values
    if values is None or (name not in batch.components and name not in batch.__dict__ and name != "indices"):
        table = getattr(run_of(batch).dataset, "table", None)
        hint = "".join(f"Did you mean {each!r}?" for each in nearest(name, set(batch.components) - {name}))
        raise UnknownNameError(
            f"The column {name!r} is missing from {table.name if table else 'the data'}. {hint}".strip()
        )
    return np.asarray(values)


def read_columns(batch: Batch, names: Names, read: ColumnReader = read_column, over_time: bool = False) -> np.ndarray:
    """One column as it is, or several as a matrix, which with `over_time` has a row for each item and time step."""
    if len(names) == 1:
        return read(batch, names[0])
    columns = {name: read(batch, name) for name in names}
    if all(each.dtype.kind in "fiub" for each in columns.values()):
        is_timed = over_time and all(each.ndim > 1 for each in columns.values())
        return as_sequences(columns, names, float) if is_timed else as_matrix(columns, float)
    return (np.dstack if over_time else np.column_stack)([each.astype(object) for each in columns.values()])


def column_reader(formats: Formats | None, context: BindContext) -> tuple[ColumnReader, bool]:
    """Reads each raw column as the training data's was, so that no row's result depends on the rest of its file.

    The flag says whether it needs the batch's dataset.
    """
    dataset, readers, needs_dataset = context.run.dataset, {}, False
    for name, fields in (formats or {}).items():
        if name in context.lineage:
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


def _read_instead(column: Column, take: Callable[[np.ndarray], np.ndarray], index: Any, batch: Batch) -> np.ndarray:
    positions = positions_in(batch, index)
    if column.name in vars(batch) or positions is None:
        values = read_column(batch, column.name)
        if column.error or positions is None:
            return values
        raw = column.take(positions)
        if not np.array_equal(values, raw, equal_nan=values.dtype.kind == raw.dtype.kind == "f"):
            return values  # an action has changed it
    return take(positions)


def _read_parsed(read: Callable[[Batch], np.ndarray], form: ColumnFormat, batch: Batch) -> np.ndarray:
    values = read(batch)
    if values.dtype.kind in "fiub" and not form.missing:
        return values
    if form.kind == "f" and form.decimal == "." and not form.missing:
        with suppress(TypeError, ValueError):  # Python reads these as the file did, and needs no Arrow
            return values.astype(float)
    parsed: np.ndarray = import_extra("batchflow_lite.tables.cells", "tables").parse_as(values.ravel(), form)
    return parsed.reshape(values.shape)
