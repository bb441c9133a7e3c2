"""Running a pipeline on one batch that is part of no run."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from batchflow_lite.data.actions import family, is_action
from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.pipeline.plan import Setting
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import Action, bind_all, find_function, run_all


def execute(state: State, batch: Batch, has_own_data: bool = False) -> Batch:
    """Run the steps on this batch. Each call binds them anew, so threads can share a pipeline that only predicts."""
    if not state.has_started:
        state.begin()
    host = batch._run
    is_nested = batch._run.pipeline is not None  # an action runs us on its batch, whose random stream goes on
    if is_nested:
        batch._run = copy.copy(batch._run)
        batch._run.pipeline = state.pipeline
    else:
        state.enrol_lone(batch)
    try:
        setting = Setting(state, type(batch), batch._run, has_own_data=has_own_data)
        return run_all(bind_all(state.plan.steps, setting), batch)
    finally:
        if is_nested:
            batch._run = host


def batch_from(data: Mapping[str, Any], batch_class: type[Batch]) -> Batch:
    """A batch with these components. A scalar is one item."""
    if not data:
        raise TypeError("Call a pipeline with its data by name, as in pipeline(features=array).")
    arrays = {name: [value] if _is_scalar(value) else value for name, value in data.items()}
    dataset = Dataset.from_arrays(batch_class=batch_class, **arrays)
    batch = batch_class(dataset.index, dataset=dataset)
    for name in data:
        getattr(batch, name)  # copied now, since the caller may reuse the arrays
    return batch


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def batch_class_for(state: State) -> type[Batch]:
    """The class of the pipeline's dataset or, for a template, the one that has its actions."""
    if state.dataset is not None or state.plan.batch_classes:
        return state.batch_class
    names = {step.name for step in state.plan.walk() if isinstance(step, Action) and not is_action(Batch, step.name)}
    names = {name for name in names if find_function(name, state.plan.namespaces) is None}
    suitable = [each for each in family(Batch) if all(is_action(each, name) for name in names)] if names else []
    # A class that a notebook defines again replaces its namesake, and a subclass adds nothing that is needed.
    latest = {
        (each.__module__, each.__qualname__): each for each in suitable if not set(each.__bases__) & set(suitable)
    }
    if len(latest) > 1:
        found = ", ".join(each.__qualname__ for each in latest.values())
        raise TypeError(f"Several batch classes have these actions: {found}. Bind a dataset of the one you mean.")
    return next(iter(latest.values()), Batch)
