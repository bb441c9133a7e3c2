"""The decay `'plateau'`: lowering a model's learning rate when a score has stopped improving."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Expression
from batchflow_lite.models.base import HasLearningRate, is_plateau
from batchflow_lite.models.metrics.best import BestScore
from batchflow_lite.pipeline.callbacks.epochs import EpochLogs
from batchflow_lite.pipeline.core import BindContext, Callback, RunInfo, State
from batchflow_lite.pipeline.steps.declarations import InitModel
from batchflow_lite.pipeline.steps.models import trained_models


@dataclass(frozen=True)
class _Options:
    """Those of Keras's `ReduceLROnPlateau`."""

    monitor: str | None = None
    factor: float = 0.1
    patience: int = 10
    mode: str = "auto"
    min_delta: float = 1e-4
    cooldown: int = 0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        check_names("mode of the decay 'plateau'", [self.mode], ("auto", "min", "max"))
        if not 0 < self.factor < 1:
            raise ValueError(f"Expected a `factor` between 0 and 1 for the decay 'plateau', found {self.factor!r}.")


class _Plateau:
    """One model's count of epochs with no improvement."""

    def __init__(self, state: State, name: str, options: _Options) -> None:
        self.logs, self.options = EpochLogs(state, name), options
        self.best, self.cooldown = BestScore(), 0

    def end_epoch(self, model: HasLearningRate) -> None:
        logs, options = self.logs, self.options
        monitor, values = options.monitor or logs.default_monitor, logs.values
        if logs.is_complete and not values:
            raise ValueError("The decay 'plateau' has no metric to monitor. Add validate_model, or fetch 'loss'.")
        check_names("monitor of the decay 'plateau'", [monitor] * logs.is_complete, values)
        maximize = logs.directions.get(monitor) if options.mode == "auto" else options.mode == "max"
        logs.reset()
        if monitor not in values:
            return
        if maximize is None:
            raise ValueError(f"Specify whether a higher {monitor!r} is better: give the decay 'mode': 'max' or 'min'.")
        self.cooldown = max(0, self.cooldown - 1)
        is_better = self.best.update(-values[monitor] if maximize else values[monitor], abs(options.min_delta))
        if self.cooldown:
            self.best.waited = 0
        elif not is_better and self.best.waited >= options.patience and model.learning_rate > options.min_lr:
            model.learning_rate = max(model.learning_rate * options.factor, options.min_lr)
            self.best.waited, self.cooldown = 0, options.cooldown


class ReduceOnPlateau(Callback):
    """Serves all of a pipeline's models that have this decay. Like an optimizer, it goes on from run to run."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._plateaus: dict[str, _Plateau] = {}

    def on_models_reset(self) -> None:
        self._plateaus = {}

    def prepare(self, context: BindContext) -> bool:
        for name, model in trained_models(self._state).items():
            if name not in self._plateaus and is_plateau(decay := _decay_of(self._state, name, model)):
                if not hasattr(type(model), "learning_rate") and "learning_rate" not in vars(model):
                    raise TypeError(f"The decay 'plateau' sets `learning_rate`, which {type(model).__name__} lacks.")
                self._plateaus[name] = _Plateau(self._state, name, _read_options(decay))
        for name, each in self._plateaus.items():
            each.logs.refuse_fed_rate("a `decay`")
            context.listeners.setdefault(name, []).append(each.logs)
        return bool(self._plateaus)

    def on_run_begin(self, run: RunInfo) -> None:
        self._iterator, self._due = run.iterator, run.iterator.next_multiple(None)
        for each in self._plateaus.values():
            each.logs.listen_to_validations()
            if not run.continues:
                each.logs.reset()

    def next_step(self) -> float:
        return self._due

    def on_step(self) -> None:
        self._due = self._iterator.next_multiple(None)
        for name, each in self._plateaus.items():
            each.end_epoch(self._state.model(name))

    def get_state(self) -> dict[str, Any] | None:
        return {
            name: (each.best.loss, each.best.waited, each.cooldown, each.logs.get_state())
            for name, each in self._plateaus.items()
        } or None

    def set_state(self, state: dict[str, Any]) -> None:
        for name, each in self._plateaus.items():
            each.best.loss, each.best.waited, each.cooldown, logs = state[name]
            each.logs.set_state(logs)


def _decay_of(state: State, name: str, model: Any) -> Any:
    """From the model's own config or, if it keeps none, from the one that it was made with."""
    if isinstance(config := getattr(model, "config", None), Mapping):
        return config.get("decay")
    declaration = state.models.declarations[name]
    if not isinstance(declaration, InitModel):
        return None
    config = declaration.config
    return state.evaluate((Config(state.evaluate(config)) if isinstance(config, Expression) else config).get("decay"))


def _read_options(decay: Any) -> _Options:
    given = {} if isinstance(decay, str) else decay if isinstance(decay, Mapping) else dict(*decay[1:])
    options = {name: each for name, each in given.items() if name != "name"}
    check_names("option of the decay 'plateau'", options, [each.name for each in fields(_Options)])
    return _Options(**options)
