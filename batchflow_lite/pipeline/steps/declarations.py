"""`init_variable`, `init_model` and `import_model`."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass, field
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.display.completion import offer
from batchflow_lite.expressions.binder import has_expression
from batchflow_lite.expressions.tree import describe, describe_arguments
from batchflow_lite.models.base import FusableModel, Model
from batchflow_lite.models.frameworks import is_for_torch, is_torch_module
from batchflow_lite.models.sklearn import SklearnModel
from batchflow_lite.pipeline.core import BasePipeline, ModelDeclaration, state_of
from batchflow_lite.pipeline.core.plan import Declaration, PipelineState
from batchflow_lite.pipeline.steps.model_config import read_model_config


@dataclass(frozen=True, eq=False, repr=False)
class InitVariable(Declaration):
    name: Any
    default: Any = None
    #: `None` or `False`; `True` for the default; a function; or a value.
    on_each_run: Any = None

    def __post_init__(self) -> None:
        offer("V", [self.name])

    def declare(self, state: PipelineState) -> None:
        resets = self.on_each_run is not None and self.on_each_run is not False
        value = self.on_each_run if resets and self.on_each_run is not True else self.default

        def initial() -> Any:
            if resets and callable(value) and not has_expression(value):
                return value()
            if hasattr(type(value), "acquire"):  # a lock, which is there to be shared
                return value
            return copy.deepcopy(state.evaluate(value))  # so that no pipeline changes the plan's own list

        state.variables.declare(state.evaluate_constant(self.name, "A variable's name"), initial, resets)

    def __repr__(self) -> str:
        return f"init_variable({describe(self.name)})"


@dataclass(frozen=True, eq=False, repr=False)
class InitModel(ModelDeclaration):
    mode: str
    model: Any
    name: Any
    #: A `Config`, or an expression that gives one.
    config: Any
    #: Holds a static model and what its config read, for every pipeline that has this declaration.
    shared: list[Any] = field(default_factory=list)

    def obtain(self, name: str, state: PipelineState) -> Any:
        if not self.shared:
            source = state.evaluate_constant(self.model, "A model")
            if self.mode == "dynamic" and _is_instance(source):
                raise TypeError(
                    f"Each pipeline builds its own 'dynamic' model, but {describe(source)} is built already. "
                    "Pass a function or a class that makes it, or use 'static' to train this one in place."
                )
            config = read_model_config(self.config, state)
            model = as_model(source, config.values)
            if config.live_feeds:
                if not isinstance(model, FusableModel):
                    raise TypeError(
                        f"{type(model).__name__} reads its config once, so it cannot follow "
                        f"{describe(config.live_feeds)}. Give that to train_model as an argument."
                    )
                model.live_feeds = config.live_feeds
            if self.mode == "dynamic":
                state.models.read_once[name] = config.read_once
                return model
            self.shared.extend([model, config.read_once])
        model, state.models.read_once[name] = self.shared
        return model

    def is_made(self) -> bool:
        return bool(self.shared) or _is_instance(self.model)

    def __repr__(self) -> str:
        return f"init_model({describe_arguments((self.mode, self.model, self.name), {})})"


@dataclass(frozen=True, eq=False, repr=False)
class ImportModel(ModelDeclaration):
    name: Any
    source: Any

    def obtain(self, name: str, state: PipelineState) -> Any:
        source = state.evaluate(self.source)
        if not isinstance(source, BasePipeline):
            return as_model(source, Config())
        if not state_of(source).models.is_made(name):
            raise ValueError(
                f"The pipeline to import {name!r} from has not run, so the model is untrained. Run it first. "
                "If it is a template, import from the pipeline that `<<` or `>>` returned."
            )
        return state_of(source).model(name)

    def other_pipeline(self, state: PipelineState) -> Any:
        return source if isinstance(source := state.evaluate(self.source), BasePipeline) else None

    def is_same(self, other: ModelDeclaration) -> bool:
        return isinstance(other, ImportModel) and other.source is self.source

    def __repr__(self) -> str:
        return f"import_model({describe(self.name)})"


def as_model(source: Any, config: Config) -> Any:
    """A `Model` from one, its class, an estimator, a Keras model, a PyTorch module, or a function that makes either."""
    if isinstance(source, Model) and not is_torch_module(source):
        if inspect.isclass(source):
            return source(config) if config or inspect.signature(source).parameters else source()
        if config:
            raise TypeError(f"{describe(source)} is built already, so it cannot take a config.")
        return source
    if hasattr(source, "get_params") and not is_torch_module(source):
        return SklearnModel({**config, "estimator": source() if inspect.isclass(source) else source})
    if not callable(source):
        raise TypeError(
            "Expected a class with `train` and `predict`, a Keras model, a PyTorch module, "
            f"or a function that returns one, found {describe(source)}."
        )
    if is_for_torch(source, config):
        from batchflow_lite.models.torch import TorchModel

        return TorchModel(config, source)
    from batchflow_lite.models.tf import TFModel

    return TFModel(config, source)


def _is_instance(source: Any) -> bool:
    is_network = hasattr(type(source), "trainable_weights") or is_torch_module(source)
    return not inspect.isclass(source) and (is_network or isinstance(source, Model))
