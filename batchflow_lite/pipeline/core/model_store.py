"""A pipeline's models: its own, shared and imported."""

from __future__ import annotations

from typing import Any

from batchflow_lite.errors import UnknownNameError, nearest, unknown
from batchflow_lite.models.base import Seedable
from batchflow_lite.parallel.ordering import wait_in_order
from batchflow_lite.pipeline.core.plan import Declaration, PipelineState
from batchflow_lite.rng import derive_seed


class ModelDeclaration(Declaration):
    """Says where a model comes from."""

    def declare(self, state: PipelineState) -> None:
        state.models.declare(state.evaluate_constant(self.name, "A model's name"), self)

    def obtain(self, name: str, state: PipelineState) -> Any:
        """The model, for a pipeline that does not have it yet."""
        raise NotImplementedError

    def is_made(self) -> bool:
        """Whether the model exists before any pipeline asks for it."""
        return True

    def other_pipeline(self, state: PipelineState) -> Any:
        """The pipeline that owns the model, if it is another."""
        return None

    def is_same(self, other: ModelDeclaration) -> bool:
        return other is self


class ModelStore:
    """Models by name, each obtained when it is first used."""

    def __init__(self, state: PipelineState) -> None:
        self._state = state
        self._seed: int | None = None
        self.declarations: dict[str, ModelDeclaration] = {}
        self.held: dict[str, Any] = {}
        #: For each model, the expressions that it was built from.
        self.read_once: dict[str, list[Any]] = {}

    def declare(self, name: str, declaration: ModelDeclaration) -> None:
        earlier = self.declarations.setdefault(name, declaration)
        if not earlier.is_same(declaration):
            raise ValueError(f"There are two models called {name!r}: from {earlier.origin} and {declaration.origin}.")

    def get(self, name: str) -> Any:
        wait_in_order()
        if name in self.held:
            return self.held[name]
        declaration = self._declaration(name)
        try:
            model = declaration.obtain(name, self._state)
        except Exception as error:
            declaration.annotate_error(error)
            raise
        if declaration.other_pipeline(self._state) is None:
            self.held[name] = model  # an import is not kept, so it follows the other pipeline's resets and loads
            self._reseed(name)
        return model

    def is_made(self, name: str) -> bool:
        """Whether the model has a life outside its declaration, so that importing it makes sense."""
        return name in self.held or self._declaration(name).is_made()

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
