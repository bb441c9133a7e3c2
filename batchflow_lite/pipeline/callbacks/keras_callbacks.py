"""`run(callbacks=[...])`: calling Keras's callbacks at the moments at which `fit` does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from batchflow_lite.pipeline.callbacks.epochs import EpochLogs
from batchflow_lite.pipeline.core import BindContext, Callback, RunInfo, State
from batchflow_lite.pipeline.engine.scoring import Scorer
from batchflow_lite.pipeline.steps.models import trained_models

if TYPE_CHECKING:
    from batchflow_lite.models.tf.callbacks import CallbackGroup


def _group_of(callbacks: Any) -> CallbackGroup:
    from batchflow_lite.models.tf.callbacks import CallbackGroup

    return CallbackGroup(callbacks)


def describe_callbacks(callbacks: Any) -> tuple[list[str], str | None]:
    """A line for each callback, and how they prevent fusion, if they do."""
    if not callbacks:
        return [], None
    group = _group_of(callbacks)
    training, test = group.acting_on_batches("train"), group.acting_on_batches("test")
    lines = [
        f"{type(each).__name__}, "
        + ("on each batch" if each in training else "on each validation batch" if each in test else "between epochs")
        for each in group.callbacks
    ]
    return lines, f"the callback {type(training[0]).__name__} acts on each batch" if training else None


class KerasCallbacks(Callback):
    """The callbacks of one run. They begin when the model has its weights, which may be at its first batch."""

    def __init__(self, state: State, callbacks: Any) -> None:
        self._state, self._group = state, _group_of(callbacks)
        self._per_batch = self._group.acting_on_batches("train")
        #: The number of the epoch, and the step at which it began. That is `None` between epochs.
        self._epoch = 0
        self._start: int | None = None
        self._last_logs: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        self._is_batch_open = False

    def settings(self) -> dict[str, Any]:
        self._group.check_can_resume()
        return self._group.settings()

    def prepare(self, context: BindContext) -> bool:
        from batchflow_lite.models.tf import TFModel

        models = trained_models(self._state)
        if len(models) != 1 or not isinstance(model := next(iter(models.values())), TFModel):
            found = ", ".join(f"{name!r}, a {type(each).__name__}" for name, each in models.items()) or "none"
            raise TypeError(
                f"Keras's callbacks need a pipeline that trains one Keras model, and this one trains {found}. "
                "For any model there are validate_model, `every` and the decay 'plateau'."
            )
        self._model, self._logs = model, _Logs(self._state, next(iter(models)), self._group, self)
        self._group.attach(model)
        for setter in self._group.setting_the_rate:
            self._logs.refuse_fed_rate(setter)
        context.listeners.setdefault(self._logs.name, []).append(self._logs)
        return True

    def on_run_begin(self, run: RunInfo) -> None:
        self._iterator = run.iterator
        self._due, self._epoch_end = run.iterator.done, run.iterator.next_multiple(None)
        self._logs.listen_to_validations()

    def next_step(self) -> float:
        return self._due

    def on_step(self) -> None:
        done = self._iterator.done
        if self._group.has_begun:
            self.end_batch()
            if done >= self._epoch_end:
                self._end_epoch()
            self.wants_stop = self._group.wants_stop
        self._epoch_end = self._iterator.next_multiple(None)
        # Until the callbacks have begun, any batch may be the one that builds the model.
        self._due = done + 1 if self._per_batch or not self._group.has_begun else self._epoch_end

    def on_continue(self) -> None:
        if self._model.count_weights() is not None:
            self.begin_batch()

    def on_last_batch(self) -> None:
        if self._saved is not None:  # the run was resumed at its end
            self._begin()

    def on_training_end(self) -> None:
        if self._group.has_begun and self._start is not None:
            self.end_batch()
            self._end_epoch()

    def on_run_end(self) -> None:
        if self._group.has_begun:
            self._group.call("on_train_end", self._last_logs)

    def get_state(self) -> dict[str, Any]:
        return self._saved or {
            "callbacks": self._group.get_state() if self._group.has_begun else None,
            "position": (self._epoch, self._start, self.wants_stop),
            "logs": self._logs.get_state(),
            "last logs": self._last_logs,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._saved, self._last_logs = state, state["last logs"]
        self._epoch, self._start, self.wants_stop = state["position"]
        self._logs.set_state(state["logs"])

    def begin_batch(self, is_taken: bool = False) -> None:
        """`is_taken` means that the run has counted this batch already."""
        done = self._iterator.done - is_taken
        if not self._group.has_begun:
            self._begin()
        if self._start is None:
            self._group.call("on_epoch_begin", self._epoch, {})
            self._start = done
        if self._per_batch:
            self._group.call("on_train_batch_begin", done - self._start, {}, only=self._per_batch)
            self._is_batch_open = True

    def end_batch(self) -> None:
        if self._is_batch_open and self._start is not None:
            self._is_batch_open, number = False, self._iterator.done - 1 - self._start
            self._group.call("on_train_batch_end", number, self._logs.training, only=self._per_batch)

    def _begin(self) -> None:
        iterator, saved = self._iterator, None if self._saved is None else self._saved["callbacks"]
        steps = iterator.epoch_batches
        epochs = (
            iterator.schedule.n_epochs if None in (iterator.total, steps) else math.ceil((iterator.total or 0) / steps)
        )
        self._group.begin({"verbose": 0, "epochs": epochs, "steps": steps}, saved, self._start is not None, self._epoch)
        self._saved = None

    def _end_epoch(self) -> None:
        logs = self._logs
        self._last_logs = logs.values
        self._group.end_epoch(self._epoch, self._last_logs, logs.directions, logs.is_complete)
        self._epoch, self._start = self._epoch + 1, None
        logs.reset()


class _Logs(EpochLogs):
    """It also calls the hooks that fall within a step or a validation."""

    def __init__(self, state: State, name: str, group: CallbackGroup, owner: KerasCallbacks) -> None:
        super().__init__(state, name)
        self._group, self._owner = group, owner
        self._per_batch = group.acting_on_batches("test")

    def before_step(self, build: Callable[[], object]) -> None:
        if not self._group.has_begun:
            build()
            self._owner.begin_batch(is_taken=True)

    def after_batch(self) -> None:
        self._owner.end_batch()

    def before_validation(self, scorer: Scorer) -> Sequence[Callback]:
        super().before_validation(scorer)
        if not self._group.has_begun:
            return ()
        scorer.log_as_fit(self._group.has_loss)
        self._group.call("on_test_begin", {})
        return [_TestBatches(self._group, self._per_batch, scorer)] if self._per_batch else ()

    def after_validation(self, scores: dict[str, float]) -> None:
        super().after_validation(scores)
        if self._group.has_begun:
            self._group.call("on_test_end", dict(scores))


class _TestBatches(Callback):
    """Calls the hooks of each validation batch."""

    def __init__(self, group: CallbackGroup, callbacks: list[Any], scorer: Scorer) -> None:
        self._group, self._callbacks, self._scorer, self._due = group, callbacks, scorer, 0

    def next_step(self) -> float:
        return self._due

    def on_step(self) -> None:
        if self._due:
            self._group.call("on_test_batch_end", self._due - 1, self._scorer.loss_so_far(), only=self._callbacks)
        self._due += 1

    def on_continue(self) -> None:
        self._group.call("on_test_batch_begin", self._due - 1, {}, only=self._callbacks)
