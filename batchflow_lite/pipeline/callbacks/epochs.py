"""The logs of one model's epoch, under the names that Keras's `fit` gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from batchflow_lite.models.base import FusableModel, name_feeds
from batchflow_lite.pipeline.callbacks.validation import Validation
from batchflow_lite.pipeline.core import Callback, State
from batchflow_lite.pipeline.engine.scoring import Scorer
from batchflow_lite.pipeline.steps.models import training_steps


class EpochLogs:
    """Listens to a model's training steps and validations."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self.name = state, name
        self._validations: list[Validation] = []
        self.reset()

    def reset(self) -> None:
        #: For each fetch, its sum over the items and their number.
        self._sums: dict[str, tuple[float, int]] = {}
        self._scores: dict[str, float] = {}
        self._heard: set[int] = set()

    def listen_to_validations(self) -> None:
        validations = (each for each in self._state.callbacks if isinstance(each, Validation))
        self._validations = [each for each in validations if each.scorer.name == self.name]
        for each in self._validations:
            each.listeners.append(self)

    @property
    def training(self) -> dict[str, float]:
        """The means over the epoch's items so far."""
        return {name: total / items for name, (total, items) in self._sums.items()}

    @property
    def values(self) -> dict[str, float]:
        """Those means, and the latest scores of this epoch."""
        return self.training | self._scores

    @property
    def is_complete(self) -> bool:
        """Whether every validation has given its scores in this epoch."""
        return len(self._heard) == len(self._validations)

    @property
    def default_monitor(self) -> str:
        return f"val_{self._validations[0].watched}" if self._validations else "loss"

    @property
    def directions(self) -> dict[str, bool | None]:
        """Whether higher is better, for the logs of which that is known."""
        known: dict[str, bool | None] = {name: name == "accuracy" for name in (*self._sums, "val_loss")}
        for validation in reversed(self._validations):
            known |= {f"val_{name}": each for name, each in validation.directions.items()}
        return known

    def refuse_fed_rate(self, setter: str) -> None:
        """A rate that is fed at each step would silently replace one that a callback sets."""
        state, model = self._state, self._state.model(self.name)
        steps = (each for each in training_steps(state.plan) if state.evaluate(each.name) == self.name)
        fed = [name for each in steps for name in name_feeds((), each.feeds)]
        if "learning_rate" in (*fed, *(model.live_feeds if isinstance(model, FusableModel) else ())):
            raise ValueError(f"The learning rate cannot follow both an expression and {setter}. Give one.")

    def before_step(self, build: Callable[[], object]) -> None:
        pass

    def after_steps(self, name: str, values: Iterable[Any], sizes: Iterable[int]) -> None:
        total, items = self._sums.get(name, (0.0, 0))
        for value, size in zip(values, sizes, strict=True):  # in order, so that fusion changes no bit
            total += value * size
            items += size
        self._sums[name] = total, items

    def after_batch(self) -> None:
        pass

    def before_validation(self, scorer: Scorer) -> Sequence[Callback]:
        self._number = [each.scorer for each in self._validations].index(scorer)
        return ()

    def after_validation(self, scores: dict[str, float]) -> None:
        """Where two validations have a metric of one name, the first gives it."""
        earlier = self._validations[: self._number]
        taken = {name for each in earlier for name in each.scorer.metrics}
        if earlier:  # what is computed only for the logs is the first one's alone
            taken |= scores.keys() - self._validations[self._number].scorer.metrics.keys()
        self._scores |= {f"val_{name}": each for name, each in scores.items() if name not in taken}
        self._heard.add(self._number)

    def get_state(self) -> dict[str, Any]:
        return {"sums": self._sums, "scores": self._scores, "heard": self._heard}

    def set_state(self, state: dict[str, Any]) -> None:
        self._sums, self._scores, self._heard = state["sums"], state["scores"], state["heard"]
