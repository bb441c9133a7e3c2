"""`Callback`: something that happens between batches, when no step waits."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from batchflow_lite.data.schedule import BatchIterator, Cursor, Schedule
from batchflow_lite.pipeline.core.plan import BindContext, PlanNode


class RunInfo(NamedTuple):
    """What a callback is told of a run."""

    iterator: BatchIterator
    fuse: bool
    #: Whether this goes on with the last run, in batches of another size.
    continues: bool


class Callback:
    """A callback of the plan lives as long as its pipeline, and one of a run's options as long as that run."""

    #: Whether the run should end here.
    wants_stop = False

    def resume_from(self, schedule: Schedule) -> Cursor | None:
        """The position that the run must start from, if any. It is asked before the run changes anything."""
        return None

    def prepare(self, context: BindContext) -> bool:
        """Called before the steps are bound. It says whether the callback has anything to do in this run."""
        return True

    def on_run_begin(self, run: RunInfo) -> None:
        """Called before the first batch."""

    def next_step(self) -> float:
        """After how many of the run's batches to call `on_step` next."""
        return math.inf

    def on_step(self) -> None:
        """Called with every step so far applied."""

    def on_continue(self) -> None:
        """Called after `on_step`, and after any checkpoint of that step, if more batches follow."""

    def on_last_batch(self) -> None:
        """Called when the last batch is done whole, before the models get their final weights."""

    def on_training_end(self) -> None:
        """Called when the models have their final weights, and before any callback replaces those."""

    def on_run_end(self) -> None:
        """Called when the run has reached its end, or `StopPipeline` has ended it."""

    def on_models_reset(self) -> None:
        """Called when the pipeline's models are replaced."""

    def settings(self) -> dict[str, Any]:
        """What must be the same for a checkpoint to be this run's, and is not in the plan, by name."""
        return {}

    def get_state(self) -> Any:
        """What a checkpoint must hold of it, or `None`."""
        return None

    def set_state(self, state: Any) -> None:
        """The reverse of `get_state`."""


class CallbackSpec(PlanNode):
    """A callback as the user wrote it."""

    @abstractmethod
    def create(self, state: Any) -> Callback:
        """The callback for the pipeline that has this `State`."""
