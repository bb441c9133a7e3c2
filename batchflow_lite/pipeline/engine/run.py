"""The run loop. `run`, `gen_batch`, `next_batch`, `collect` and validation all use it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from batchflow_lite.data.actions import warn_if_redefined
from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.batch_factory import batch_factory
from batchflow_lite.data.schedule import BatchIterator, read_count
from batchflow_lite.data.streams.dataset import StreamDataset
from batchflow_lite.data.streams.iterator import StreamIterator
from batchflow_lite.display.progress import Bar
from batchflow_lite.errors import SkipBatchException, StopPipeline
from batchflow_lite.models.base import FusableModel
from batchflow_lite.parallel.ordering import wait_in_order
from batchflow_lite.pipeline.core import BindContext, Callback, RunInfo, State, Step, run_all
from batchflow_lite.pipeline.engine.bound_plan import BoundPlan
from batchflow_lite.pipeline.engine.profile import BETWEEN, OTHER, WAITING, Profile
from batchflow_lite.pipeline.engine.sampling import read_schedule

if TYPE_CHECKING:
    from batchflow_lite.pipeline.engine.prefetch import Prefetcher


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
        wait_in_order()
        dataset = state.dataset
        if dataset is None:
            raise ValueError("This pipeline has no dataset. Bind one with `dataset >> pipeline`.")
        warn_if_redefined(dataset.batch_class)
        depth, target = _read_prefetch(options)
        cursor = replace(state.cursor) if continues else state.cursor.next_run()
        if isinstance(dataset, StreamDataset):
            iterator: BatchIterator = StreamIterator(dataset._stream, options, default_epochs, cursor)
        else:
            iterator = BatchIterator(dataset.index.positions, read_schedule(state, options, default_epochs), cursor)
        schedule = iterator.schedule
        state.run = _run_context(state, iterator)  # a model's config may read the run's length
        if schedule.seed is not None:
            state.models.seed(schedule.seed)
        for resumed in filter(None, (each.resume_from(schedule) for each in callbacks)):
            iterator = BatchIterator(dataset.index.positions, schedule, resumed)
        self.state, self.iterator = state, iterator
        state.cursor, state.run = iterator.cursor, (run := _run_context(state, iterator))
        if not continues:
            state.begin()

        context = BindContext(state, state.batch_class, run, dataset.index, at_end=None if yields else [])
        self._files = ExitStack()
        can_write = options.get("checkpoint") is None and (iterator.total is not None or not yields)
        context.files = self._files if can_write else None
        context.columns += dataset.columns.values()
        self._callbacks = [each for each in (*state.callbacks, *callbacks) if each.prepare(context)]
        self.profile = profile = Profile() if options.get("profile") else None
        self.bound_plan = BoundPlan(steps, state, context, not yields and options.get("fuse", True), target, profile)
        for name in state.models.declarations:
            state.model(name)  # so that a pipeline that only declares a model can share it
        self._begin_callbacks(RunInfo(iterator, options.get("fuse", True), continues))
        self._make = batch_factory(dataset, state.batch_class, run)
        self._prefetcher: Prefetcher | None = None
        if target is not None and self.bound_plan.prefetched:
            from batchflow_lite.pipeline.engine import prefetch

            self._prefetcher = prefetch.Prefetcher(
                self.bound_plan.prefetched, context, iterator, depth, target, profile
            )
            self._make = self._prefetcher.take if profile is None else profile.timed(WAITING, self._prefetcher.take)
        self._next = self._take_or_finish
        if profile is not None:
            self._call_due = profile.timed(BETWEEN, self._call_due) if self._callbacks else self._call_due  # type: ignore[method-assign]
            self._next = profile.timed(OTHER, self._next)
        self._bar = Bar(iterator.total, iterator.done, state.logs) if options.get("bar") else None
        self._is_over = False

    def advance(self) -> Batch | None:
        """Run up to the next batch that is not skipped, and return it, or `None` at the end."""
        if self._is_over:
            return None
        wait_in_order()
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
        queue = self.bound_plan.queue
        try:
            self._end_workers()
            queue.flush()  # a failure in here came first, so it replaces the error under way
        finally:
            if queue.failed_batch is not None:
                self.iterator.seek(queue.failed_batch + 1 - self.iterator.cursor.first_batch)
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
        iterator, bound_plan = self.iterator, self.bound_plan
        while True:
            if bound_plan.regroups and (ready := bound_plan.regrouped(iterator)):
                with suppress(SkipBatchException):
                    return run_all(ready[1], ready[0])
                continue
            ahead = self._call_due() if self._callbacks else math.inf
            if not ahead:
                return None
            number = iterator.cursor.batch
            if bound_plan.reads_in_bulk:
                positions, sizes = iterator.take_many(int(min(bound_plan.room, ahead)))
                if not sizes:
                    return None
                batch: Batch | None = self._make(positions, number)
                if not bound_plan.run_in_bulk(batch, sizes):  # type: ignore[arg-type]
                    iterator.seek(number - iterator.cursor.first_batch)
                    continue
            else:
                taken = iterator.take_one()
                if taken is None:
                    return None
                if bound_plan.has_own_constructor:
                    bound_plan.queue.flush_if_exposed()
                try:
                    batch = run_all(bound_plan.steps, self._make(taken, number))
                except SkipBatchException:
                    batch = None
            if self._bar is not None:
                self._bar.show(iterator.done)
            if batch is not None:
                return batch

    def _begin_callbacks(self, run: RunInfo) -> None:
        for spec, callback in itertools.zip_longest(self.state.plan.callbacks, self._callbacks):
            try:
                callback.on_run_begin(run)
            except Exception as error:
                if spec is not None:
                    spec.annotate_error(error)
                raise

    def _call_due(self) -> float:
        """Call the callbacks that are due, and give the number of batches until the next one, or 0 to stop."""
        done, ahead, called = self.iterator.done, math.inf, []
        for callback in self._callbacks:
            due = callback.next_step()
            if due <= done:
                self.bound_plan.queue.flush()
                callback.on_step()
                called.append(callback)
                due = max(callback.next_step(), done + 1)
            ahead = 0 if callback.wants_stop else min(ahead, due - done)
        if called and ahead and self._has_batches_left():
            for callback in called:
                callback.on_continue()
        return ahead

    def _has_batches_left(self) -> bool:
        cursor, schedule = self.iterator.cursor, self.iterator.schedule
        return self.iterator.done != schedule.n_iters and cursor.epoch - cursor.first_epoch != schedule.n_epochs

    def _finish(self, is_batch_whole: bool) -> None:
        self._is_over = True
        self._end_workers()
        self.bound_plan.queue.flush()
        for callback in self._callbacks if is_batch_whole else ():
            callback.on_last_batch()
        for model in self.bound_plan.context.trained:
            if isinstance(model, FusableModel):
                model.finish_training()
        for callback in self._callbacks:
            callback.on_training_end()
        for callback in self._callbacks:
            callback.on_run_end()
        self._close_bar(is_complete=True)
        self._files.close()
        if last_steps := (*(self.bound_plan.context.at_end or ()), *self.state.plan.after):
            self.state.run_once(last_steps, self.state.placeholder_batch("after"))

    def _end_workers(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()

    def _close_bar(self, is_complete: bool) -> None:
        if self._bar is not None:
            self._bar.close(self.iterator.done, is_complete)
            self._bar = None


def _run_context(state: State, iterator: BatchIterator) -> RunContext:
    cursor, sizes, buckets = iterator.cursor, iterator.batch_sizes, iterator.schedule.lengths is not None
    return RunContext(cursor.seed, state.pipeline, state.dataset, cursor.first_batch, iterator.total, sizes, buckets)


def _read_prefetch(options: Mapping[str, Any]) -> tuple[int, str | None]:
    """How many batches to prepare ahead, and in what workers, if any. A `target` alone means one for each core."""
    depth, target = read_count(options, "prefetch", least=0), options.get("target")
    if not depth and target is None:
        return 0, None
    from batchflow_lite.parallel.executor import count_cores, max_workers, read_target

    target = read_target(target or "threads")
    return (
        (0, None) if depth == 0 else (depth or (count_cores() if target == "threads" else max_workers(target)), target)
    )
