"""A pipeline as a notebook shows it. Showing one builds no model and reads no source."""

from __future__ import annotations

from typing import Any

from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.streams.dataset import StreamDataset
from batchflow_lite.display.html import Table, card, counted
from batchflow_lite.models.base import FusableModel
from batchflow_lite.pipeline.core import State
from batchflow_lite.pipeline.engine.bound_plan import BoundPlan
from batchflow_lite.pipeline.inspection.explain import notes_on


def show_pipeline(state: State, last_run: BoundPlan | None) -> str:
    plan, notes = state.plan, {} if last_run is None else notes_on(last_run)
    steps: list[list[Any]] = [["before", repr(each), ""] for each in plan.before]
    steps += [[n + 1, repr(each), "\n".join(notes.get(n, ()))] for n, each in enumerate(plan.steps)]
    steps += [["between batches", repr(each), ""] for each in plan.callbacks]
    steps += [["after", repr(each), ""] for each in plan.after]
    header = ["", "step", "in the last run" if notes else ""]
    values = state.variables.values
    variables = [
        (name, state.variables.get(name) if name in values else "not used yet") for name in state.variables.names
    ]
    models = [
        (name, repr(each), _size_of(state.models.held.get(name))) for name, each in state.models.declarations.items()
    ]
    summary = "with no dataset" if state.dataset is None else f"on {_extent(state.dataset)}"
    summary += f"; {counted(state.cursor.batch, 'batch', 'batches')} run" if state.has_started else "; not run yet"
    return card(
        "Pipeline",
        summary,
        Table("Steps", header, steps),
        Table("Variables", ["name", "value"], variables),
        Table("Models", ["name", "from", ""], models),
        Table("Config", ["key", "value"], list(state.config.flatten().items())),
    )


def _size_of(model: Any) -> str:
    count = model.count_weights() if isinstance(model, FusableModel) else None
    return "" if count is None else f"{count:,} weights"


def _extent(dataset: Dataset) -> str:
    return "a stream" if isinstance(dataset, StreamDataset) else counted(len(dataset))
