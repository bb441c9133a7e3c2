"""`validate_model`: scoring a model as it trains, stopping early, and restoring its best weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchflow_lite.data.schedule import read_count
from batchflow_lite.expressions.names import Variable
from batchflow_lite.expressions.tree import describe
from batchflow_lite.models.base import final_weights, get_weights, set_weights
from batchflow_lite.models.metrics.best import BestScore
from batchflow_lite.pipeline.core import Callback, CallbackSpec, RunInfo, State
from batchflow_lite.pipeline.engine.scoring import Scorer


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
        name, metric, self._patience, self._min_delta, self._every, batch_size = state.evaluate_constant(
            (spec.name, spec.metric, spec.patience, spec.min_delta, spec.every, spec.batch_size),
            "An option of validate_model",
        )
        read_count({"every": self._every}, "every", least=1)
        read_count({"patience": self._patience}, "patience", least=0)
        if self._min_delta < 0:
            raise ValueError(f"Expected `min_delta` of zero or more, found {self._min_delta}.")
        self._score = scorer = Scorer(state, name, state.evaluate(spec.pipeline), metric)
        maximize = scorer.higher_is_better if spec.maximize is None else spec.maximize
        if maximize is None:
            raise TypeError("With a function as `metric`, say whether higher is better: maximize=True or False.")
        self._sign = -1 if maximize else 1
        self._batch_size = batch_size or scorer.options.get("batch_size") or run.iterator.schedule.batch_size
        self._store = state.binder().writer(spec.save_to)
        self._label = f"validation {getattr(metric, '__name__', getattr(metric, 'name', metric))}"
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
        spec, state, model = self._spec, self._state, self._score.model
        with final_weights(model):
            try:
                score = self._score(self._batch_size, self._fuse)
            except Exception as error:
                spec.annotate_error(error)
                raise
            if self._best.update(self._sign * score, self._min_delta):
                self._weights = get_weights(model) if spec.restore_best else None
        self._store(state.placeholder_batch("validation"), score)
        if isinstance(spec.save_to, Variable):
            name = state.evaluate_constant(spec.save_to._name, "A variable's name")
            state.variables.stored_at.setdefault(name, []).append(state.cursor.batch)
        state.logs[self._label] = score

    def on_run_end(self) -> None:
        """Score any steps since the last validation, and put the best weights in place."""
        if self._iterator.done >= self._due or self._iterator.done != self._iterator.previous_multiple(self._every):
            self.on_step()
        if self._weights is not None:
            set_weights(self._score.model, self._weights)
