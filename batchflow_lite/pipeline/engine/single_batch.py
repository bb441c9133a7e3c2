"""Running a pipeline on one batch that is part of no run."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from batchflow_lite.data.actions import family, is_action
from batchflow_lite.data.batch import Batch, declare, run_of
from batchflow_lite.data.batch_factory import take_place_of
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.sources import as_array, frame_names, read_source
from batchflow_lite.errors import check_names
from batchflow_lite.pipeline.core import BindContext, BoundStep, State, bind_all, run_all
from batchflow_lite.pipeline.steps.actions import Action, find_function
from batchflow_lite.pipeline.steps.input_checks import trained_order
from batchflow_lite.rows import as_objects

_SCALARS = (str, int, float, bool, type(None), np.generic)


def execute(state: State, batch: Batch, has_own_data: bool = False) -> Batch:
    """Run the steps on this batch. Each thread takes bound steps of its own, so many can predict at once."""
    if not state.has_started:
        state.begin()
    outer = run_of(batch)
    is_nested = outer.pipeline is not None  # an action runs us on its batch, whose random stream goes on
    if is_nested:
        take_place_of(batch, batch, replace(outer, pipeline=state.pipeline))
    else:
        state.attach_single_batch(batch)
    idle = state.cached_steps.setdefault((type(batch), has_own_data), [])
    context, steps = _take(idle) or _bind(BindContext(state, type(batch), run_of(batch), has_own_data=has_own_data))
    try:
        return run_all(steps, batch)
    finally:
        idle.append((context, steps))
        if is_nested:
            take_place_of(batch, batch, outer)


def call(state: State, table: Any, columns: Mapping[str, Any]) -> Batch:
    """Run the steps on the columns of a DataFrame or a dict, and on those given by name."""
    data = columns if table is None else {**_columns_of(table), **columns}
    if any(hasattr(value, "columns") for value in data.values()):
        data = {name: _in_trained_order(state, name, value) for name, value in data.items()}
    return execute(state, batch_from(data, batch_class_for(state)), has_own_data=True)


def _columns_of(table: Any) -> Mapping[str, Any]:
    """Those of a mapping, of a pandas row, or of a pandas, Polars or Arrow table."""
    if isinstance(table, Mapping) or (hasattr(table, "iloc") and table.ndim == 1):
        return dict(table)
    if not hasattr(table, "columns"):
        raise TypeError(f"Give a DataFrame or a dict, or name the {type(table).__name__}: pipeline(features=array).")
    return {str(name).strip(): np.asarray(table[name]) for name in getattr(table, "column_names", table.columns)}


def _in_trained_order(state: State, name: str, frame: Any) -> Any:
    """A DataFrame that is one component, with the columns that a step or an estimator learnt from, in their order."""
    if not (names := frame_names(frame)):
        return frame
    learnt = [(getattr(step, "formats", None) or {}).get(name, {}).get("columns") for step in state.plan.walk()]
    if state.dataset is not None and name in state.dataset.columns:
        learnt.append(state.dataset.columns[name].names)
    learnt += [trained_order(state.model(each), names) for each in state.models.declarations]
    order = next(filter(None, learnt), names)
    check_names(f"column of {name!r}", order, names)
    return frame[list(order)]


def _take(idle: list[tuple[BindContext, list[BoundStep]]]) -> tuple[BindContext, list[BoundStep]] | None:
    try:
        context, steps = idle.pop()
    except IndexError:
        return None
    return None if context.has_stale_models else (context, steps)


def _bind(context: BindContext) -> tuple[BindContext, list[BoundStep]]:
    return context, [each for each in bind_all(context.state.plan.steps, context) if not each.is_noop]


def batch_from(data: Mapping[str, Any], batch_class: type[Batch]) -> Batch:
    """A batch with copies of these components. A scalar is one item."""
    if not data:
        raise TypeError("Call a pipeline with its data by name, as in pipeline(features=array).")
    if all(isinstance(value, _SCALARS) for value in data.values()):  # one raw row, as a server gets
        batch = batch_class(_one_row())
        components = {name: np.array([value]) for name, value in data.items()}
    else:
        arrays = {name: _as_rows(value) for name, value in data.items()}
        index = DatasetIndex(len(as_array(*next(iter(arrays.items())))))
        batch = batch_class(index)
        components = {
            name: column.take(index.positions) for name, column in read_source(arrays, list(arrays), (), index).items()
        }
    declare(batch, tuple(components))
    batch.__dict__.update(components)
    return batch


@functools.cache
def _one_row() -> DatasetIndex:
    return DatasetIndex(1)


def _as_rows(value: Any) -> Any:
    if isinstance(value, str | bytes | bytearray) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        value = [value]
    if isinstance(value, list | tuple) and value and all(isinstance(each, bytes | bytearray) for each in value):
        return as_objects([bytes(each) for each in value])  # NumPy's own type for bytes drops zeros at the end
    return value


def batch_class_for(state: State) -> type[Batch]:
    """The class of the pipeline's dataset or, for a template, the one that has its actions."""
    if state.dataset is not None or state.plan.batch_classes:
        return state.batch_class
    names = {step.name for step in state.plan.walk() if isinstance(step, Action) and not is_action(Batch, step.name)}
    names = {name for name in names if find_function(name, state.plan.namespaces) is None}
    suitable: list[type[Batch]]
    suitable = [each for each in family(Batch) if all(is_action(each, name) for name in names)] if names else []
    # The library's own classes with no components are only the parts of `ImagesBatch`.
    suitable = [each for each in suitable if each.components or not each.__module__.startswith("batchflow_lite.")]
    # A class that a notebook defines again replaces its namesake, and a subclass adds nothing that is needed.
    latest = {
        (each.__module__, each.__qualname__): each for each in suitable if not set(each.__bases__) & set(suitable)
    }
    if len(latest) > 1:
        found = ", ".join(each.__qualname__ for each in latest.values())
        raise TypeError(
            f"Several batch classes have these actions: {found}. Bind a dataset that has the batch class you want."
        )
    if not latest and any(map(_loads_images, state.plan.walk())):
        from batchflow_lite.images.batch import ImagesBatch

        return ImagesBatch
    return next(iter(latest.values()), Batch)


def _loads_images(step: Any) -> bool:
    return isinstance(step, Action) and step.name == "load" and str(step.kwargs.get("fmt")) == "image"
