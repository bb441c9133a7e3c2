"""A saved pipeline's results for the rows of a table, as another table."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchflow_lite.data.dataset import Dataset
from batchflow_lite.errors import import_extra
from batchflow_lite.expressions import B, Resource
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.pipeline.core import state_of
from batchflow_lite.pipeline.inspection.explain import dry_run
from batchflow_lite.pipeline.steps.models import ModelStep, training_steps
from batchflow_lite.saving import load
from batchflow_lite.tables.options import format_of

_BATCH_SIZE = 1024


def predict_table(saved: str, table: str, output: str, options: Mapping[str, Any], trust: bool, bar: bool) -> None:
    """Write the table's own columns as they were read, and after them what the model and the later steps store."""
    fmt = format_of(output, None)
    if Path(output).exists() and any(Path(each).exists() and Path(output).samefile(each) for each in (table, saved)):
        raise FileExistsError(f"{output} is an input file, and would be overwritten. Choose another output path.")
    dataset = Dataset.from_table(table, **options)
    pipeline = dataset >> load(saved, trust=trust)
    if training_steps(state_of(pipeline).plan):
        raise ValueError(f"{saved} trains its model. Save a pipeline that has predict_model in its place.")
    names = _result_names(pipeline)
    if not names:
        raise ValueError(f"{saved} stores no result in the batch. Give its predict_model a save_to=B('name').")
    rows, results = pipeline.collect((B.indices, {name: B(name) for name in names}), _BATCH_SIZE, bar=bar)
    assert dataset.table is not None
    # A column that could not be read is passed on as it is spelt.
    columns = {
        name: (dataset.table.spelling(name) if column.error else column).take(rows)
        for name, column in dataset.columns.items()
    }
    for name, value in results.items():
        for key, each in _as_columns(name, value).items():
            while key in columns:
                key = f"predicted_{key}"
            columns[key] = each
    with import_extra("batchflow_lite.tables.writing", "tables").writing(output, fmt) as write:
        write(columns)


def _as_columns(name: str, value: Any) -> dict[str, Any]:
    """A result as named columns."""
    if isinstance(value, tuple):
        return {f"{name}_{number}": each for number, each in enumerate(value)}
    return value if isinstance(value, dict) else {name: value}


def _result_names(pipeline: Pipeline) -> list[str]:
    steps = dry_run(state_of(pipeline)).bound
    with_model = (n for n, each in enumerate(steps) if any(isinstance(step, ModelStep) for step in each.step.walk()))
    writes = (write for each in steps[next(with_model, 0) :] for write in sorted(each.effects.writes, key=str))
    return list(dict.fromkeys(name for kind, name in writes if kind is Resource.BATCH))
