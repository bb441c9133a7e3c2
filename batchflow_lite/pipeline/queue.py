"""The model steps that wait, and the guards that run them before anyone can see the difference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.making import cut, snapshot
from batchflow_lite.models.protocol import Outcome, result_of
from batchflow_lite.pipeline.fusion import Segment
from batchflow_lite.pipeline.interrupts import deferring_interrupts
from batchflow_lite.pipeline.profile import Profile
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import run_all

#: About how long steps wait, in seconds, so that the bar moves and Ctrl-C answers.
_PATIENCE = 0.1
MOST_KEPT_BYTES = 64 * 2**20


class _Entry(NamedTuple):
    #: The components that waiting steps read, of one batch or of several laid end to end.
    batch: Batch
    #: The size of each, if there are several.
    sizes: Sequence[int] | None
    #: The length of the journal when the entry was made.
    mark: int


class _Failure(NamedTuple):
    batch_number: int
    mark: int
    error: Exception


class Lane:
    """The waiting steps of one segment."""

    def __init__(self, segment: Segment, profile: Profile | None) -> None:
        self.call = call = segment.call
        self.put, self.flush = call.window.put, call.window.flush
        if profile is not None:
            self.put, self.flush = profile.timed(call.step, self.put), profile.timed(call.step, self.flush)
        self.kept = segment.components_read
        self.entries: list[_Entry] = []
        self._followers = segment.followers
        self._needs_batches = bool(segment.followers) or any(kind == "B" for kind, _ in self.call.storing.touches)

    def deliver(self, outcome: Outcome) -> _Failure | None:
        """Store the results and run the followers, batch by batch, up to any failure."""
        entries, self.entries = self.entries, []
        call, step = self.call, 0
        try:
            if self._needs_batches:
                for step, (batch, _) in zip(range(outcome.done), self._batches(entries), strict=False):
                    self._finish(batch, result_of(outcome, step, call.fetches))
            elif call.storing.writes:
                batch = entries[0].batch
                for step in range(outcome.done):
                    call.store(batch, result_of(outcome, step, call.fetches))
            step, error = outcome.done, outcome.error
        except Exception as raised:
            error = raised
        if error is None:
            return None
        batch, mark = next(itertools.islice(self._batches(entries), step, None))
        if not getattr(error, "__notes__", None):
            call.step.blame(error, batch)
        return _Failure(batch._number, mark, error)

    def _finish(self, batch: Batch, result: Any) -> None:
        self.call.store(batch, result)
        run_all(self._followers, batch)

    def _batches(self, entries: list[_Entry]) -> Iterator[tuple[Batch, int]]:
        for batch, sizes, mark in entries:
            if sizes is None:
                yield batch, mark
                continue
            for step, rows in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
                yield cut(batch, self.kept, slice(*rows), step), mark


class Queue:
    """Holds the lanes of one run, and drains them all together."""

    def __init__(self, state: State, run: RunContext, segments: Sequence[Segment], profile: Profile | None) -> None:
        self.lanes = [Lane(segment, profile) for segment in segments]
        #: How many steps may wait. It follows their measured speed, which changes no result.
        self.limit = 1
        #: The number of the batch whose waiting step failed.
        self.failed_batch: int | None = None
        self._state = state
        self._run = run
        self._guarded = {name for segment in segments for name in segment.variables}
        #: Other variables as they were before each use, to undo what ran ahead of a step that fails.
        self._journal: list[tuple[str, Any, int | None]] = []
        self._steps = self._bytes = 0
        self._opened = 0.0

    def entrance(self, lane: Lane) -> Callable[[Batch], Batch]:
        """The function that takes the place of a lane's steps."""
        read_feeds, window, kept = lane.call.read_feeds, lane.call.window, lane.kept

        def enter(batch: Batch) -> Batch:
            feeds = read_feeds(batch)
            remainder, size = snapshot(batch, kept)
            self.put(lane, remainder, feeds, None)
            self._bytes += size
            is_full = len(lane.entries) >= min(self.limit, window.capacity) or self._bytes > MOST_KEPT_BYTES
            if is_full or perf_counter() - self._opened > _PATIENCE:
                self.drain()
            return batch

        return enter

    def put(self, lane: Lane, batch: Batch, feeds: Mapping[str, Any], sizes: Sequence[int] | None) -> None:
        """Let a step wait, or several of these `sizes`."""
        model = lane.call.model
        if not lane.entries:
            model.settle()  # another pipeline may hold steps of it
            if not self._steps:
                self._opened = perf_counter()
        # The entry comes first: one without a step is harmless, should Ctrl-C fall between the two.
        lane.entries.append(_Entry(batch, sizes, len(self._journal)))
        self._steps = max(self._steps, len(lane.entries) if sizes is None else len(sizes))
        model.waiting, self._state.variables.watcher = self.drain, self._watch
        if not lane.put(feeds, sizes):
            lane.entries.pop()
            self.drain()
            self.put(lane, batch, feeds, sizes)

    def drain_if_exposed(self) -> None:
        """Called before users' code, which could read a Keras model that they hold."""
        for lane in self.lanes:
            if lane.entries and lane.call.model.exposed:
                self.drain()

    def drain(self) -> None:
        """Run every step that waits, and raise the first failure."""
        if not self._steps:
            return
        with deferring_interrupts():
            steps, self._steps, self._bytes = self._steps, 0, 0
            self._state.variables.watcher = None
            failures = [failure for lane in self.lanes if (failure := self._flush(lane))]
            self.limit = max(1, int(steps * _PATIENCE / (perf_counter() - self._opened)))
            journal, self._journal = self._journal, []
            if failures:
                failure = min(failures, key=lambda each: each.batch_number)
                self._undo(journal[failure.mark :])
                self.failed_batch, self._run.deferred_error = failure.batch_number, failure.error
                raise failure.error from failure.error.__cause__

    def _flush(self, lane: Lane) -> _Failure | None:
        if not lane.entries:
            return None
        lane.call.model.waiting = None
        outcome = lane.flush()
        if outcome.loss is not None:
            self._state.readings["loss"] = outcome.loss
        return lane.deliver(outcome)

    def _watch(self, name: str, can_undo: bool) -> None:
        if name in self._guarded or not can_undo:
            self.drain()
        else:
            value = self._state.variables.values[name]
            self._journal.append((name, value, len(value) if type(value) is list else None))

    def _undo(self, journal: list[tuple[str, Any, int | None]]) -> None:
        for name, value, length in reversed(journal):
            self._state.variables.values[name] = value
            if length is not None:
                del value[length:]
