"""The run loop. `run`, `gen_batch`, `next_batch` and `collect` all turn this one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.making import batch_maker
from batchflow_lite.data.schedule import Schedule, Walk
from batchflow_lite.display.progress import Bar
from batchflow_lite.errors import SkipBatchException, StopPipeline
from batchflow_lite.models.protocol import FusableModel
from batchflow_lite.pipeline.plan import Setting, Step
from batchflow_lite.pipeline.program import Program
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import run_all


class Run:
    """One pass of a pipeline through a schedule of batches.

    Args:
        state: The pipeline's state.
        steps: The steps for each batch.
        options: Users' options.
        default_epochs: The length of the run where the options give none.
        fuse: Whether model steps may wait, so that the batches returned are not finished.
        continues: Whether this goes on with the last run, in batches of another size.
    """

    def __init__(
        self,
        state: State,
        steps: tuple[Step, ...],
        options: Mapping[str, Any],
        default_epochs: int | None,
        fuse: bool,
        continues: bool = False,
    ) -> None:
        dataset = state.dataset
        if dataset is None:
            raise ValueError("This pipeline has no dataset. Bind one with `dataset >> pipeline`.")
        schedule = Schedule.from_options(options, default_epochs)
        cursor = state.cursor if continues else state.cursor.next_run()
        self.walk = Walk(dataset.index.positions, schedule, cursor)
        self.state = state
        state.cursor = cursor
        if schedule.seed is not None:
            state.models.seed(schedule.seed)
        if not continues:
            state.begin()

        context = RunContext(
            cursor.seed, state.pipeline, dataset, cursor.first_batch, self.walk.total, self.walk.batch_sizes
        )
        setting = Setting(state, dataset.batch_class, context, dataset.index, columns=list(dataset.columns.values()))
        self.program = Program(steps, setting, fuse)
        for name in state.models.declarations:
            state.model(name)  # so that a pipeline that only declares a model can lend it
        self._make = batch_maker(dataset, context)
        self._bar = Bar(self.walk.total, state.readings) if options.get("bar") else None
        self._is_over = False

    @property
    def has_stale_models(self) -> bool:
        """Whether a model was reset or loaded since the steps were bound."""
        return any(self.state.model(name) is not model for name, model in self.program.setting.models.items())

    def advance(self) -> Batch | None:
        """Run up to the next batch that is not skipped, and return it, or `None` at the end."""
        if self._is_over:
            return None
        try:
            batch = self._take()
        except StopPipeline:
            batch = None
        except BaseException:
            self.abandon()
            raise
        if batch is None:
            self._finish()
        return batch

    def complete(self) -> None:
        """Run to the end."""
        while self.advance() is not None:
            pass

    def abandon(self) -> None:
        """Leave the state whole when the run does not reach its end."""
        self._settle(is_complete=False)

    def _take(self) -> Batch | None:
        walk, program = self.walk, self.program
        while True:
            number = walk.cursor.batch
            if program.joins:
                positions, sizes = walk.take_many(program.room)
                if not sizes:
                    return None
                batch: Batch | None = self._make(positions, number)
                if not program.run_joined(batch, sizes):  # type: ignore[arg-type]
                    walk.seek(number - walk.cursor.first_batch)
                    continue
            else:
                taken = walk.take_one()
                if taken is None:
                    return None
                if program.constructs_batches:
                    program.queue.drain_if_exposed()
                try:
                    batch = run_all(program.steps, self._make(taken, number))
                except SkipBatchException:
                    batch = None
            if self._bar is not None:
                self._bar.show(walk.done)
            if batch is not None:
                return batch

    def _finish(self) -> None:
        self._is_over = True
        self._settle(is_complete=True)
        for model in self.program.setting.trained:
            if isinstance(model, FusableModel):
                model.finish_training()
        self.state.run_once(self.state.plan.after)

    def _settle(self, is_complete: bool) -> None:
        queue = self.program.queue
        try:
            queue.drain()  # a failure in here came first, so it replaces the error under way
        finally:
            if queue.failed_batch is not None:
                self.walk.seek(queue.failed_batch + 1 - self.walk.cursor.first_batch)
            if self._bar is not None:
                self._bar.close(self.walk.done, is_complete and queue.failed_batch is None)
                self._bar = None
