"""The run loop. `run`, `gen_batch`, `next_batch`, `collect` and validation all turn this one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchflow_lite.data.actions import warn_if_redefined
from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.making import batch_maker
from batchflow_lite.data.schedule import Schedule, Walk
from batchflow_lite.display.progress import Bar
from batchflow_lite.errors import SkipBatchException, StopPipeline
from batchflow_lite.models.protocol import FusableModel
from batchflow_lite.parallel.turns import await_turn
from batchflow_lite.pipeline.callback import Callback, RunInfo
from batchflow_lite.pipeline.options import read_prefetch
from batchflow_lite.pipeline.plan import Setting, Step
from batchflow_lite.pipeline.profile import BETWEEN, OTHER, WAITING, Profile
from batchflow_lite.pipeline.program import Program
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import run_all

if TYPE_CHECKING:
    from batchflow_lite.pipeline.prefetch import Prefetcher


class _Discard(Exception):
    """Passed to the writers of files, so that they leave the earlier ones in place."""


class Run:
    """One pass of a pipeline through a schedule of batches.

    Args:
        state: The pipeline's state.
        steps: The steps for each batch.
        options: Users' options.
        callbacks: Those that the options ask for. They come after the plan's.
        default_epochs: The length of the run where the options give none.
        yields: Whether the batches go to the user, so that each must be finished before the next.
        continues: Whether this goes on with the last run, in batches of another size.
    """

    def __init__(
        self,
        state: State,
        steps: tuple[Step, ...],
        options: Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
        default_epochs: int | None = 1,
        yields: bool = False,
        continues: bool = False,
    ) -> None:
        await_turn()
        dataset = state.dataset
        if dataset is None:
            raise ValueError("This pipeline has no dataset. Bind one with `dataset >> pipeline`.")
        warn_if_redefined(dataset.batch_class)
        schedule = Schedule.from_options(options, default_epochs)
        depth, target = read_prefetch(options)
        cursor = replace(state.cursor) if continues else state.cursor.next_run()
        walk = Walk(dataset.index.positions, schedule, cursor)
        state.run = _context(state, walk)  # a model's config may read the run's length
        if schedule.seed is not None:
            state.models.seed(schedule.seed)
        for resumed in filter(None, (each.resume_from(schedule) for each in callbacks)):
            walk = Walk(dataset.index.positions, schedule, resumed)
        self.state, self.walk = state, walk
        state.cursor, state.run = walk.cursor, (context := _context(state, walk))
        if not continues:
            state.begin()

        setting = Setting(state, state.batch_class, context, dataset.index, at_end=None if yields else [])
        self._files = ExitStack()
        can_write = options.get("checkpoint") is None and (walk.total is not None or not yields)
        setting.files = self._files if can_write else None
        setting.columns += dataset.columns.values()
        state.profile = profile = Profile() if options.get("profile") else None
        self.program = Program(steps, setting, not yields and options.get("fuse", True), target, profile)
        state.program = self.program
        for name in state.models.declarations:
            state.model(name)  # so that a pipeline that only declares a model can share it
        self._callbacks = [*state.callbacks, *callbacks]
        self._begin_callbacks(RunInfo(walk, options.get("fuse", True), continues))
        self._make = batch_maker(dataset, state.batch_class, context)
        self._prefetcher: Prefetcher | None = None
        if target is not None and self.program.ahead:
            from batchflow_lite.pipeline import prefetch

            self._prefetcher = prefetch.Prefetcher(self.program.ahead, setting, walk, depth, target, profile)
            self._make = self._prefetcher.take if profile is None else profile.timed(WAITING, self._prefetcher.take)
        self._next = self._take_or_finish
        if profile is not None:
            self._call_due = profile.timed(BETWEEN, self._call_due) if self._callbacks else self._call_due  # type: ignore[method-assign]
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
            queue.flush()  # a failure in here came first, so it replaces the error under way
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
            self._finish(is_batch_whole=False)
            return None
        if batch is None:
            self._finish(is_batch_whole=True)
        return batch

    def _take(self) -> Batch | None:
        walk, program = self.walk, self.program
        while True:
            if program.regroups and (ready := program.regrouped(walk)):
                with suppress(SkipBatchException):
                    return run_all(ready[1], ready[0])
                continue
            ahead = self._call_due() if self._callbacks else math.inf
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
                    program.queue.flush_if_exposed()
                try:
                    batch = run_all(program.steps, self._make(taken, number))
                except SkipBatchException:
                    batch = None
            if self._bar is not None:
                self._bar.show(walk.done)
            if batch is not None:
                return batch

    def _begin_callbacks(self, run: RunInfo) -> None:
        for spec, callback in itertools.zip_longest(self.state.plan.callbacks, self._callbacks):
            try:
                callback.on_run_begin(run)
            except Exception as error:
                if spec is not None:
                    spec.blame(error)
                raise

    def _call_due(self) -> float:
        """Call the callbacks that are due, and give the number of batches until the next one, or 0 to stop."""
        done, ahead = self.walk.done, math.inf
        for callback in self._callbacks:
            due = callback.due()
            if due <= done:
                self.program.queue.flush()
                callback.on_due()
                due = max(callback.due(), done + 1)
            ahead = 0 if callback.wants_stop else min(ahead, due - done)
        return ahead

    def _finish(self, is_batch_whole: bool) -> None:
        self._is_over = True
        self._end_workers()
        self.program.queue.flush()
        for callback in self._callbacks if is_batch_whole else ():
            callback.on_last_batch()
        for model in self.program.setting.trained:
            if isinstance(model, FusableModel):
                model.finish_training()
        for callback in self._callbacks:
            callback.on_run_end()
        self._close_bar(is_complete=True)
        self._files.close()
        if last_steps := (*(self.program.setting.at_end or ()), *self.state.plan.after):
            self.state.run_once(last_steps, self.state.latest_batch("after"))

    def _end_workers(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()

    def _close_bar(self, is_complete: bool) -> None:
        if self._bar is not None:
            self._bar.close(self.walk.done, is_complete)
            self._bar = None


def _context(state: State, walk: Walk) -> RunContext:
    cursor = walk.cursor
    return RunContext(cursor.seed, state.pipeline, state.dataset, cursor.first_batch, walk.total, walk.batch_sizes)
