"""`validate_model`: scoring a model as it trains, stopping early, and restoring its best weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from batchflow_lite.data.schedule import read_count
from batchflow_lite.expressions.names import Variable
from batchflow_lite.expressions.tree import describe
from batchflow_lite.models.base import final_weights, get_weights, set_weights
from batchflow_lite.models.metrics.best import BestScore
from batchflow_lite.pipeline.core import Callback, CallbackSpec, RunInfo, State
from batchflow_lite.pipeline.engine.accumulators import is_higher_better
from batchflow_lite.pipeline.engine.scoring import Scorer, as_asked


@dataclass(frozen=True, eq=False, repr=False)
class Validate(CallbackSpec):
    name: Any
    pipeline: Any
    save_to: Any
    metric: Any
    maximize: bool | None
    patience: Any
    min_delta: Any
    restore_best: bool
    every: Any
    batch_size: Any

    def create(self, state: State) -> Callback:
        return Validation(self, state)

    def __repr__(self) -> str:
        return f"validate_model({describe(self.name)}, metric={describe(self.metric)})"


class ValidationListener(Protocol):
    def after_batch(self) -> None:
        """Called first, while the model has the weights that it trains with."""

    def before_validation(self, scorer: Scorer) -> Sequence[Callback]:
        """It gives the callbacks for the pass over the validation data."""

    def after_validation(self, scores: dict[str, float]) -> None: ...


class Validation(Callback):
    """The best score outlives a run, so that a later run never replaces better weights."""

    def __init__(self, spec: Validate, state: State) -> None:
        self._spec, self._state = spec, state
        self.on_models_reset()

    def on_models_reset(self) -> None:
        self._best, self._weights = BestScore(), None

    def get_state(self) -> dict[str, Any]:
        return {"best": self._best.loss, "waited": self._best.waited, "weights": self._weights}

    def set_state(self, state: dict[str, Any]) -> None:
        self._best, self._weights = BestScore(state["best"], state["waited"]), state["weights"]

    def on_run_begin(self, run: RunInfo) -> None:
        spec, state, self._iterator, self._fuse = self._spec, self._state, run.iterator, run.fuse
        name, self._metrics, self._patience, self._min_delta, self._every, batch_size = state.evaluate_constant(
            (spec.name, spec.metric, spec.patience, spec.min_delta, spec.every, spec.batch_size),
            "An option of validate_model",
        )
        read_count({"every": self._every}, "every", least=1)
        read_count({"patience": self._patience}, "patience", least=0)
        if self._min_delta < 0:
            raise ValueError(f"Expected `min_delta` of zero or more, found {self._min_delta}.")
        self.scorer = scorer = Scorer(state, name, state.evaluate(spec.pipeline), self._metrics)
        self.listeners: list[ValidationListener] = []
        #: The first metric decides which weights are best.
        self.watched = next(iter(scorer.metrics))
        #: For each metric, whether higher is better, if that is known.
        self.directions = {key: is_higher_better(each) for key, each in scorer.metrics.items()}
        if spec.maximize is not None:
            self.directions[self.watched] = spec.maximize
        if self.directions[self.watched] is None:
            raise TypeError(f"Specify whether a higher {self.watched!r} is better: maximize=True or False.")
        self._sign = -1 if self.directions[self.watched] else 1
        self._batch_size = batch_size or scorer.options.get("batch_size") or run.iterator.schedule.batch_size
        self._store = state.binder().writer(spec.save_to)
        self._due = run.iterator.next_multiple(self._every)
        if not run.continues:
            self._best.waited = 0

    @property
    def wants_stop(self) -> bool:  # type: ignore[override]
        return self._patience is not None and self._best.waited >= max(self._patience, 1)

    def next_step(self) -> float:
        return self._due

    def on_step(self) -> None:
        self._due = self._iterator.next_multiple(self._every)
        spec, state, model = self._spec, self._state, self.scorer.model
        for listener in self.listeners:
            listener.after_batch()
        with final_weights(model):
            callbacks = [each for listener in self.listeners for each in listener.before_validation(self.scorer)]
            try:
                scores = self.scorer(self._batch_size, self._fuse, callbacks)
            except Exception as error:
                spec.annotate_error(error)
                raise
            for listener in self.listeners:
                listener.after_validation(scores)
            if self._best.update(self._sign * scores[self.watched], self._min_delta):
                self._weights = get_weights(model) if spec.restore_best else None
        self._store(state.placeholder_batch("validation"), as_asked(scores, self._metrics))
        if isinstance(spec.save_to, Variable):
            name = state.evaluate_constant(spec.save_to._name, "A variable's name")
            state.variables.stored_at.setdefault(name, []).append(state.cursor.batch)
        state.logs.update((f"validation {key}", scores[key]) for key in self.scorer.metrics)

    def on_training_end(self) -> None:
        """Score any steps since the last validation."""
        if self._iterator.done >= self._due or self._iterator.done != self._iterator.previous_multiple(self._every):
            self.on_step()

    def on_run_end(self) -> None:
        if self._weights is not None:
            set_weights(self.scorer.model, self._weights)
