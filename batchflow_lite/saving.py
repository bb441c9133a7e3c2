"""`save` and `load`: a pipeline with its variables and models, and none of its data, in one file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from batchflow_lite.data.batch_factory import has_code
from batchflow_lite.data.schedule import SCHEDULE_OPTIONS
from batchflow_lite.expressions import Resource
from batchflow_lite.expressions.binder import has_expression
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.pipeline.core import ModelDeclaration, Plan, State, Step, state_of
from batchflow_lite.pipeline.core.plan import Declaration
from batchflow_lite.pipeline.engine.single_batch import batch_class_for
from batchflow_lite.pipeline.serialization.model_files import SaveModel
from batchflow_lite.pipeline.serialization.registry import REGISTRY
from batchflow_lite.pipeline.steps.actions import Action, Group
from batchflow_lite.pipeline.steps.columns import with_formats
from batchflow_lite.pipeline.steps.declarations import ImportModel, InitModel, InitVariable
from batchflow_lite.pipeline.steps.dump import Dump
from batchflow_lite.storage import archive


def save(pipeline: Pipeline, path: str | os.PathLike[str]) -> None:
    """Write a pipeline's steps, config, variables and models, imported ones too, to one file.

    Its dataset is left out, and so are the steps that only bring in data or write files: `load`, `dump`,
    `validate_model` and `save_model`. If saving fails, an earlier file at `path` is unchanged.

    Args:
        pipeline: The pipeline.
        path: The file to write.

    Examples:
        >>> save(Pipeline().update(B.y, B.x * 2), "double.bfl")
        >>> (load("double.bfl") << Dataset.from_arrays(x=[1, 2])).collect(B.y)
        array([2, 4])
    """
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"Expected save(pipeline, path), found {type(pipeline).__name__} in place of the pipeline.")
    state = state_of(pipeline)
    plan, batch_class = state.plan, batch_class_for(state)
    steps, config = plan.for_class(batch_class), state.config.copy()
    config.pop(_unused_keys(state), None)
    content: dict[str, Any] = {
        "declarations": _declarations(state),
        **{part: _without_data(getattr(steps, part), state) for part in ("before", "steps", "after")},
        "namespaces": plan.namespaces,
        "batch_classes": (batch_class,) if has_code(batch_class) else (),
        "config": config,
        "options": _schedule_of(state.options),
        "variables": {name: state.variables.get(name) for name in state.variables.names},
        "stored_at": state.variables.stored_at,
        "cursor": state.cursor,
    }
    if state.dataset is not None:
        content["steps"] = with_formats(content["steps"], state.dataset)
    data = list(_data_of(state))

    def describe_data(value: Any) -> str | None:
        is_data = isinstance(value, np.ndarray) and any(np.may_share_memory(value, each) for each in data)
        return "an array of the dataset" if is_data else REGISTRY.describe_data(value)

    archive.write(path, "pipeline", content, replace(REGISTRY, describe_data=describe_data))


def load(path: str | os.PathLike[str], *, trust: bool = False) -> Pipeline:
    """Read a saved pipeline. Built-in steps and Keras models load without running any code from the file.

    Args:
        path: A file that `save` wrote.
        trust: Let the file run any code. One with users' own classes or functions needs it.

    Returns:
        A template that can be called or bound to a dataset.

    Examples:
        >>> save(Pipeline().init_variable("threshold", 0.5), "settings.bfl")
        >>> load("settings.bfl").v("threshold")
        0.5
    """
    content = archive.read(path, "pipeline", REGISTRY, trust)
    parts = ("declarations", "before", "steps", "after", "namespaces", "batch_classes")
    plan = Plan(**{part: content[part] for part in parts})
    pipeline: Pipeline = state_of(Pipeline(config=content["config"])).with_plan(plan)
    state = state_of(pipeline)
    state.options.update(_schedule_of(content["options"]))
    state.variables.values.update(content["variables"])
    state.variables.stored_at, state.cursor = content["stored_at"], content["cursor"]
    return pipeline


def _declarations(state: State) -> tuple[Declaration, ...]:
    """The variables, and each model as it is now, or how to make it if it has not been made."""
    declared = [each for each in state.plan.declarations if not isinstance(each, ModelDeclaration)]
    names = {state.evaluate_constant(each.name, "A variable's name") for each in declared}
    declared += [InitVariable(name) for name in state.variables.names if name not in names]
    for name, declaration in state.models.declarations.items():
        if isinstance(declaration, InitModel) and not state.models.is_made(name):
            declared.append(declaration)
        else:
            declared.append(ImportModel(name, state.model(name), origin=declaration.origin))
    return tuple(declared)


def _source_of(step: Step, state: State) -> Any:
    return step.data_source(batch_class_for(state)) if isinstance(step, Action) else None


def _data_of(state: State) -> Iterator[np.ndarray]:
    """The arrays that the pipeline runs on, and those of the pipelines that it imports models from."""
    sources = [column.values for column in state.dataset.columns.values()] if state.dataset is not None else []
    for source in (_source_of(step, state) for step in state.plan.walk()):
        sources += source.values() if isinstance(source, dict) else source if isinstance(source, tuple) else [source]
    yield from (each for each in sources if isinstance(each, np.ndarray))
    for declaration in state.models.declarations.values():
        if (other := declaration.other_pipeline(state)) is not None:
            yield from _data_of(state_of(other))


def _without_data(steps: tuple[Step, ...], state: State) -> tuple[Step, ...]:
    kept = []
    for step in steps:
        source = _source_of(step, state)
        is_given = not has_expression(source) or any(key in state.config for key in _config_keys(source, state))
        if not isinstance(step, SaveModel | Dump) and (source is None or not is_given):
            kept.append(replace(step, steps=_without_data(step.steps, state)) if isinstance(step, Group) else step)
    return tuple(kept)


def _unused_keys(state: State) -> list[Any]:
    """The config keys that only what is left out reads: sources, other pipelines, and the makers of models."""
    unused = [_source_of(step, state) for step in state.plan.walk()]
    unused += [each.pipeline for each in state.plan.validations]
    for name, each in state.models.declarations.items():
        if isinstance(each, ImportModel | InitModel) and state.models.is_made(name):
            unused.append(each.source if isinstance(each, ImportModel) else each.model)
    return _config_keys(unused, state)


def _config_keys(value: Any, state: State) -> list[Any]:
    return list(state.binder().effects_of(value).names_read(Resource.CONFIG) - {None})


def _schedule_of(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in (*SCHEDULE_OPTIONS, "bar", "fuse")}
