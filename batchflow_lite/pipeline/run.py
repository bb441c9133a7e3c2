"""The run loop. `run`, `gen_batch`, `next_batch`, `collect` and validation all turn this one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Protocol

from batchflow_lite.data.actions import warn_if_redefined
from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.making import batch_maker
from batchflow_lite.data.schedule import Schedule, Walk
from batchflow_lite.display.progress import Bar
from batchflow_lite.errors import SkipBatchException, StopPipeline
from batchflow_lite.models.protocol import FusableModel
from batchflow_lite.parallel.turns import await_turn
from batchflow_lite.pipeline.checkpoint import Checkpoints
from batchflow_lite.pipeline.combining import Merge, Rebatch
from batchflow_lite.pipeline.intervals import Interval
from batchflow_lite.pipeline.options import read_prefetch
from batchflow_lite.pipeline.plan import Setting, Step
from batchflow_lite.pipeline.profile import BETWEEN, OTHER, WAITING, Profile
from batchflow_lite.pipeline.program import Program
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import run_all
from batchflow_lite.pipeline.validation import Progress, Validator

if TYPE_CHECKING:
    from batchflow_lite.pipeline.prefetch import Prefetcher


class _Discard(Exception):
    """Passed to the writers of files, so that they leave the earlier ones in place."""


class Visitor(Protocol):
    """Something that happens between batches, when no step waits."""

    @property
    def wants_stop(self) -> bool:
        """Whether the run should end here."""

    def due(self) -> float:
        """After how many of the run's batches to `visit` next."""

    def visit(self) -> None: ...


class Run:
    """One pass of a pipeline through a schedule of batches.

    Args:
        state: The pipeline's state.
        steps: The steps for each batch.
        options: Users' options.
        default_epochs: The length of the run where the options give none.
        yields: Whether the batches go to the user, so that each must be finished before the next.
        continues: Whether this goes on with the last run, in batches of another size.
        checkpoints: Where to resume from and save to.
    """

    def __init__(
        self,
        state: State,
        steps: tuple[Step, ...],
        options: Mapping[str, Any],
        default_epochs: int | None = 1,
        yields: bool = False,
        continues: bool = False,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        await_turn()
        dataset = state.dataset
        if dataset is None:
            raise ValueError("This pipeline has no dataset. Bind one with `dataset >> pipeline`.")
        warn_if_redefined(dataset.batch_class)
        schedule = Schedule.from_options(options, default_epochs)
        depth, target = read_prefetch(options)
        if checkpoints is not None and any(isinstance(step, Merge | Rebatch) for step in state.plan.walk()):
            raise TypeError("A checkpoint cannot hold the batches that `merge` or `rebatch` has under way.")
        if schedule.seed is not None:
            state.models.seed(schedule.seed)
        resumed = None if checkpoints is None else checkpoints.check(state, schedule)
        cursor = resumed or (state.cursor if continues else state.cursor.next_run())
        self.walk = walk = Walk(dataset.index.positions, schedule, cursor)
        self.state = state
        state.cursor = cursor
        if not continues:
            state.begin()

        context = RunContext(cursor.seed, state.pipeline, dataset, cursor.first_batch, walk.total, walk.batch_sizes)
        setting = Setting(state, state.batch_class, context, dataset.index, at_end=None if yields else [])
        self._files = ExitStack()
        setting.files = self._files if checkpoints is None and (walk.total is not None or not yields) else None
        setting.columns += dataset.columns.values()
        state.profile = profile = Profile() if options.get("profile") else None
        self.program = Program(steps, setting, not yields and options.get("fuse", True), target, profile)
        state.program = self.program
        for name in state.models.declarations:
            state.model(name)  # so that a pipeline that only declares a model can lend it
        if checkpoints is not None:
            checkpoints.start(walk)
        self._checkpoints = checkpoints
        self._validators = self._make_validators(options.get("fuse", True))
        intervals = [Interval(each, state, walk) for each in state.plan.intervals]
        self._visitors: list[Visitor] = [*self._validators, *intervals, *filter(None, [checkpoints])]
        self._plot: Visitor | None = None
        if options.get("plot"):
            from batchflow_lite.pipeline.live import LivePlot

            self._visitors.append(plot := LivePlot(options["plot"], state, walk))
            self._plot = plot
        self._make = batch_maker(dataset, state.batch_class, context)
        self._prefetcher: Prefetcher | None = None
        if target is not None and self.program.ahead:
            from batchflow_lite.pipeline import prefetch

            self._prefetcher = prefetch.Prefetcher(self.program.ahead, setting, walk, depth, target, profile)
            self._make = self._prefetcher.take if profile is None else profile.timed(WAITING, self._prefetcher.take)
        self._next = self._take_or_finish
        if profile is not None:
            self._visit = profile.timed(BETWEEN, self._visit) if self._visitors else self._visit  # type: ignore[method-assign]
            self._next = profile.timed(OTHER, self._next)
        self._bar = Bar(walk.total, walk.done, state.readings) if options.get("bar") else None
        self._is_over = False

    def advance(self) -> Batch | None:
        """Run up to the next batch that is not skipped, and return it, or `None` at the end."""
        if self._is_over:
            return None
        await_turn()
        try:
            return self._next()
        except BaseException:
            self.abandon(keep_files=False)
            raise

    def complete(self) -> None:
        """Run to the end."""
        while self.advance() is not None:
            pass

    def abandon(self, keep_files: bool = True) -> None:
        """Leave the state whole when the run does not reach its end."""
        queue = self.program.queue
        try:
            self._end_workers()
            queue.drain()  # a failure in here came first, so it replaces the error under way
        finally:
            if queue.failed_batch is not None:
                self.walk.seek(queue.failed_batch + 1 - self.walk.cursor.first_batch)
            self._close_bar(is_complete=False)
            with suppress(_Discard), self._files:
                if not keep_files:
                    raise _Discard

    def _take_or_finish(self) -> Batch | None:
        try:
            batch = self._take()
        except StopPipeline:
            batch, self._checkpoints = None, None  # a batch that was cut short is no place to go on from
        if batch is None:
            self._finish()
        return batch

    def _take(self) -> Batch | None:
        walk, program = self.walk, self.program
        while True:
            if program.regroups and (ready := program.regrouped(walk)):
                with suppress(SkipBatchException):
                    return run_all(ready[1], ready[0])
                continue
            ahead = self._visit() if self._visitors else math.inf
            if not ahead:
                return None
            number = walk.cursor.batch
            if program.joins:
                positions, sizes = walk.take_many(int(min(program.room, ahead)))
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

    def _visit(self) -> float:
        """Call the visitors that are due, and give the number of batches until the next one, or 0 to stop."""
        done, ahead = self.walk.done, math.inf
        for visitor in self._visitors:
            due = visitor.due()
            if due <= done:
                self.program.queue.drain()
                visitor.visit()
                due = max(visitor.due(), done + 1)
            ahead = 0 if visitor.wants_stop else min(ahead, due - done)
        return ahead

    def _finish(self) -> None:
        self._is_over = True
        self._end_workers()
        self.program.queue.drain()
        if self._checkpoints is not None:
            self._checkpoints.save()  # before the changes below, which a longer run would not have made
        for model in self.program.setting.trained:
            if isinstance(model, FusableModel):
                model.finish_training()
        for validator in self._validators:
            validator.finish()
        self._close_bar(is_complete=True)
        if self._plot is not None:
            self._plot.visit()
        self._files.close()
        self.state.run_once((*(self.program.setting.at_end or ()), *self.state.plan.after))

    def _end_workers(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()

    def _close_bar(self, is_complete: bool) -> None:
        if self._bar is not None:
            self._bar.close(self.walk.done, is_complete)
            self._bar = None

    def _make_validators(self, fuse: bool) -> list[Validator]:
        def run_other(other: State, steps: tuple[Step, ...], options: Mapping[str, Any]) -> None:
            Run(other, steps, {**options, "fuse": fuse}).complete()

        validators = []
        for number, written in enumerate(self.state.plan.validations):
            progress = self.state.progress.setdefault(number, Progress())
            try:
                validators.append(Validator(written, progress, self.state, self.walk, run_other))
            except Exception as error:
                written.blame(error)
                raise
        return validators
