"""`Callback`: something that happens between batches, when no step waits."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from batchflow_lite.data.schedule import BatchIterator, Cursor, Schedule
from batchflow_lite.pipeline.core.plan import PlanNode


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

    def on_run_begin(self, run: RunInfo) -> None:
        """Called before the first batch."""

    def next_step(self) -> float:
        """After how many of the run's batches to call `on_step` next."""
        return math.inf

    def on_step(self) -> None:
        """Called with every step so far applied."""

    def on_last_batch(self) -> None:
        """Called when the last batch is done whole, before the models get their final weights."""

    def on_run_end(self) -> None:
        """Called when the run has reached its end, or `StopPipeline` has ended it."""

    def on_models_reset(self) -> None:
        """Called when the pipeline's models are replaced."""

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
