"""Keras's callbacks: which of them act on each batch, what they count, and calling them on a `TFModel`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
from keras import callbacks as built_in

from batchflow_lite.errors import check_names
from batchflow_lite.models.base import HasState
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.compiled_metrics import overrides
from batchflow_lite.models.tf.model import TFModel
from batchflow_lite.patching import replaced

_BATCH_HOOKS = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}
#: The built-in callbacks that a run can resume, and the attributes that they change.
_COUNTERS: dict[type, tuple[str, ...]] = {
    built_in.EarlyStopping: ("best", "wait", "best_epoch", "best_weights", "stopped_epoch"),
    built_in.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    built_in.ModelCheckpoint: ("best", *internals.BATCH_COUNTERS[built_in.ModelCheckpoint]),
    built_in.TensorBoard: internals.BATCH_COUNTERS[built_in.TensorBoard],
    built_in.History: ("epoch", "history"),
    built_in.LearningRateScheduler: (),
    built_in.CSVLogger: (),
    built_in.ProgbarLogger: (),
    built_in.TerminateOnNaN: (),
}
_SET_THE_RATE = (built_in.ReduceLROnPlateau, built_in.LearningRateScheduler)
_MONITORS = (built_in.EarlyStopping, built_in.ReduceLROnPlateau, built_in.ModelCheckpoint)
#: The start of an epoch only sets their clocks, so one that is resumed halfway can start again for them.
_TIME_EPOCHS = (built_in.ModelCheckpoint, built_in.TensorBoard, built_in.ProgbarLogger)


class CallbackGroup:
    """The callbacks of one run."""

    def __init__(self, callbacks: Any) -> None:
        self.callbacks = keras.tree.flatten(callbacks)
        self.has_begun = False
        for each in self.callbacks:
            if not isinstance(each, built_in.Callback):
                raise TypeError(f"Expected Keras callbacks, found {each!r}. To call a function, use `every`.")
            if isinstance(each, built_in.BackupAndRestore):
                raise TypeError("BackupAndRestore works only in `fit`. To resume a run, give it `checkpoint=folder`.")
        self.setting_the_rate = [type(each).__name__ for each in self.callbacks if isinstance(each, _SET_THE_RATE)]

    def acting_on_batches(self, phase: str) -> list[Any]:
        """Those that must be called for each batch of `'train'` or `'test'`."""
        return [each for each in self.callbacks if any(_acts_in(each, hook) for hook in _BATCH_HOOKS[phase])]

    def attach(self, model: TFModel) -> None:
        self._owner = model

    @property
    def has_loss(self) -> bool:
        losses = self._owner.config.get("loss"), getattr(self._model, "loss", None)
        return any(each is not None for each in losses) or overrides(self._model, "test_step", "compute_loss")

    @property
    def wants_stop(self) -> bool:
        return bool(self._model.stop_training)

    def begin(self, params: Mapping[str, Any], saved: list[Any] | None, is_mid_epoch: bool, epoch: int) -> None:
        """Begin training, or go on from what `get_state` gave."""
        self._model = self._from_owner("model")
        self._model.stop_training = False
        with ExitStack() as resuming:
            for each, state in zip(self.callbacks, saved or (), strict=False):
                if isinstance(each, built_in.CSVLogger):
                    _drop_later_rows(each, state["file size"])
                    resuming.enter_context(replaced(each, "append", True))
            self.call("set_params", dict(params))
            self.call("set_model", self._model)
            self.call("on_train_begin", {})
        for each, state in zip(self.callbacks, saved or (), strict=False):
            vars(each).update(state["counters"])
            if isinstance(each, HasState):
                each.set_state(state["own"])
        self.has_begun = True
        if is_mid_epoch:
            self.call("on_epoch_begin", epoch, {}, only=[each for each in self.callbacks if type(each) in _TIME_EPOCHS])

    def call(self, hook: str, *args: Any, only: list[Any] | None = None) -> None:
        """Call a method of each callback. Meanwhile the Keras model has the optimizer that really trains it."""
        with replaced(self._model, "optimizer", self._from_owner("optimizer")):
            for each in self.callbacks if only is None else only:
                getattr(each, hook)(*args)

    def end_epoch(self, epoch: int, logs: dict[str, Any], directions: Mapping[str, bool | None], strict: bool) -> None:
        """`directions` says for which logs higher is better. If `strict`, the logs have all that they ever will."""
        with replaced(self._model, "optimizer", self._from_owner("optimizer")):
            for each in self.callbacks:
                is_monitor = isinstance(each, _MONITORS) and getattr(each, "save_best_only", True)
                if is_monitor and strict:  # Keras would only warn, and never stop or always save
                    check_names(f"monitor of {type(each).__name__}", [each.monitor], [*logs, "learning_rate"])
                with ExitStack() as stack:
                    if isinstance(each, _MONITORS) and each.mode == "auto" and directions.get(each.monitor) is not None:
                        stack.enter_context(replaced(each, "mode", "max" if directions[each.monitor] else "min"))
                    each.on_epoch_end(epoch, logs)

    def check_can_resume(self) -> None:
        for each in self.callbacks:
            if type(each) not in _COUNTERS and not isinstance(each, HasState):
                raise TypeError(
                    f"A checkpoint cannot hold what {type(each).__name__} has counted, so the run could not resume. "
                    "Give it the methods get_state() and set_state(state), or run without `checkpoint`."
                )

    def settings(self) -> dict[str, Any]:
        """Each callback's class and, if it can change what is trained, its arguments."""
        found = {}
        for number, each in enumerate(self.callbacks, 1):
            only_logs = type(each) in _COUNTERS and not isinstance(each, (built_in.EarlyStopping, *_SET_THE_RATE))
            kinds = [] if only_logs else type(each).__mro__
            names = {name for kind in kinds for name in inspect.signature(kind.__init__).parameters} - {"verbose"}  # type: ignore[misc]
            arguments = {name: vars(each)[name] for name in sorted(names) if name in vars(each)}
            if isinstance(each, _MONITORS) and arguments:
                arguments["min_delta"] = abs(each.min_delta)  # Keras changes its sign at the first epoch
            found[f"{type(each).__name__}, number {number} of `callbacks`"] = type(each), arguments
        return found

    def get_state(self) -> list[Any]:
        return [
            {
                "counters": {
                    name: getattr(each, name) for kind in type(each).__mro__ for name in _COUNTERS.get(kind, ())
                },
                "own": each.get_state() if isinstance(each, HasState) else None,
                "file size": _size_of(each.filename) if isinstance(each, built_in.CSVLogger) else None,
            }
            for each in self.callbacks
        ]

    def _from_owner(self, name: str) -> Any:
        """Callbacks run only when no step waits, so their use of the model need not keep steps from waiting."""
        exposed, value = self._owner.exposed, getattr(self._owner, name)
        self._owner.exposed = exposed
        return value


def _acts_in(callback: Any, hook: str) -> bool:
    """Whether this method does anything. Some built-in ones do only under an option."""
    owner = next(each for each in (callback, *type(callback).__mro__) if hook in vars(each))
    if owner is built_in.ModelCheckpoint:
        return bool(callback.save_freq != "epoch")
    if owner is built_in.TensorBoard:
        return bool(callback.update_freq != "epoch" or internals.is_profiling(callback))
    return owner not in (built_in.Callback, built_in.TerminateOnNaN)  # a pipeline never takes a step that gives NaN


def _size_of(path: str) -> int:
    return Path(path).stat().st_size if Path(path).is_file() else 0


def _drop_later_rows(logger: built_in.CSVLogger, size: int) -> None:
    """The epochs after a checkpoint will be logged again. A file that is appended to may have others' rows."""
    if not logger.append and _size_of(logger.filename) > size:
        os.truncate(logger.filename, size)
