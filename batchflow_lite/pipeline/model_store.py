"""A pipeline's models: its own, shared and imported."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from batchflow_lite.config import Config
from batchflow_lite.errors import UnknownNameError, nearest, unknown
from batchflow_lite.expressions.tree import describe, describe_arguments
from batchflow_lite.models.protocol import FusableModel, Model, Seedable
from batchflow_lite.models.sklearn import SklearnModel
from batchflow_lite.parallel.turns import await_turn
from batchflow_lite.pipeline.model_config import ConfigValue, read_model_config
from batchflow_lite.pipeline.plan import Declaration
from batchflow_lite.rng import derive_seed

if TYPE_CHECKING:
    from batchflow_lite.pipeline.state import State


class ModelDeclaration(Declaration):
    """Says where a model comes from."""

    def declare(self, state: State) -> None:
        state.models.declare(state.fixed(self.name, "A model's name"), self)

    def obtain(self, name: str, state: State) -> Any:
        """The model, for a pipeline that does not have it yet."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class InitModel(ModelDeclaration):
    mode: str
    model: Any
    name: Any
    #: A `Config`, or an expression that gives one.
    config: Any
    #: Holds a static model and what its config read, for every pipeline that has this declaration.
    shared: list[Any] = field(default_factory=list)

    def obtain(self, name: str, state: State) -> Any:
        if not self.shared:
            source = state.fixed(self.model, "A model")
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

    def __repr__(self) -> str:
        return f"init_model({describe_arguments((self.mode, self.model, self.name), {})})"


@dataclass(frozen=True, eq=False, repr=False)
class ImportModel(ModelDeclaration):
    name: Any
    source: Any

    def obtain(self, name: str, state: State) -> Any:
        source = state.evaluate(self.source)
        if not is_pipeline(source):
            return as_model(source, Config())
        if not source._state.models.is_made(name):
            raise ValueError(
                f"The pipeline to import {name!r} from has not run, so the model is untrained. Run it first. "
                "If it is a template, import from the pipeline that `<<` or `>>` returned."
            )
        return source._state.model(name)

    def __repr__(self) -> str:
        return f"import_model({describe(self.name)})"


class ModelStore:
    """Models by name, each obtained when it is first used."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._seed: int | None = None
        self.declarations: dict[str, ModelDeclaration] = {}
        self.held: dict[str, Any] = {}
        #: For each model, the expressions that it was built from.
        self.read_once: dict[str, list[ConfigValue]] = {}

    def declare(self, name: str, declaration: ModelDeclaration) -> None:
        earlier = self.declarations.setdefault(name, declaration)
        same_import = isinstance(earlier, ImportModel) and earlier.source is getattr(declaration, "source", None)
        if earlier is not declaration and not same_import:
            raise ValueError(f"There are two models called {name!r}: from {earlier.origin} and {declaration.origin}.")

    def get(self, name: str) -> Any:
        await_turn()
        if name in self.held:
            return self.held[name]
        declaration = self._declaration(name)
        try:
            model = declaration.obtain(name, self._state)
        except Exception as error:
            declaration.blame(error)
            raise
        if not (isinstance(declaration, ImportModel) and is_pipeline(self._state.evaluate(declaration.source))):
            self.held[name] = model  # an import is not kept, so it follows the other pipeline's resets and loads
            self._reseed(name)
        return model

    def is_made(self, name: str) -> bool:
        """Whether the model has a life outside its declaration, so that importing it makes sense."""
        if name in self.held:
            return True
        declaration = self._declaration(name)
        return not isinstance(declaration, InitModel) or bool(declaration.shared) or _is_instance(declaration.model)

    def replace(self, name: str, declaration: ModelDeclaration) -> None:
        """Let a name stand for another model from now on."""
        self.declarations[name] = declaration
        self.held.pop(name, None)
        self.read_once.pop(name, None)

    def seed(self, seed: int) -> None:
        """Fix the initial weights and random state of models that are not built yet."""
        self._seed = seed
        for name in self.held:
            self._reseed(name)

    def _reseed(self, name: str) -> None:
        if self._seed is not None and isinstance(self.held[name], Seedable):
            self.held[name].reseed(derive_seed(self._seed, "model", str(name)))

    def _declaration(self, name: str) -> ModelDeclaration:
        if name not in self.declarations:
            advice = "" if nearest(name, self.declarations) else " Add it with init_model or import_model."
            raise UnknownNameError(unknown("model", name, self.declarations) + advice)
        return self.declarations[name]


def as_model(source: Any, config: Config) -> Any:
    """A `Model` from one, its class, a Keras model, or a function that returns a Keras model."""
    if isinstance(source, Model):
        if inspect.isclass(source):
            return source(config) if config or inspect.signature(source).parameters else source()
        if config:
            raise TypeError(f"{describe(source)} is built already, so it cannot take a config.")
        return source
    if hasattr(source, "get_params"):
        return SklearnModel({**config, "estimator": source() if inspect.isclass(source) else source})
    if not callable(source):
        raise TypeError(
            "Expected a class with `train` and `predict`, a Keras model, or a function that returns one, "
            f"found {describe(source)}."
        )
    from batchflow_lite.models.tf import TFModel

    return TFModel(config, source)


def is_pipeline(value: Any) -> bool:
    return hasattr(type(value), "_state")


def _is_instance(source: Any) -> bool:
    return not inspect.isclass(source) and (isinstance(source, Model) or hasattr(type(source), "trainable_weights"))
