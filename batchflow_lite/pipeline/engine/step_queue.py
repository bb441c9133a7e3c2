"""The model steps that wait, and the guards that run them before anyone can see the difference."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from batchflow_lite.data.batch import Batch, RunContext, number_of
from batchflow_lite.data.batch_factory import cut, snapshot
from batchflow_lite.expressions import Resource
from batchflow_lite.models.base import StepResults
from batchflow_lite.pipeline.core import State, run_all
from batchflow_lite.pipeline.core.variables import Access
from batchflow_lite.pipeline.engine.fusion import Segment
from batchflow_lite.pipeline.engine.interrupts import deferring_interrupts
from batchflow_lite.pipeline.engine.journal import Journal, is_mutable
from batchflow_lite.pipeline.engine.profile import Profile

#: About how long steps wait, so that the bar moves and Ctrl-C answers.
MAX_WAIT_SECONDS = 0.5
MAX_KEPT_BYTES = 64 * 2**20


class PendingSteps:
    """The steps of one segment that wait."""

    def __init__(self, segment: Segment, profile: Profile | None) -> None:
        self.call = call = segment.call
        self.put, self.flush = call.buffer.put, call.buffer.flush
        if profile is not None:
            self.put, self.flush = profile.timed(call.step, self.put), profile.timed(call.step, self.flush)
        self.kept, self.followers = segment.components_read, segment.followers
        self.needs_batches = bool(segment.followers) or any(kind is Resource.BATCH for kind, _ in call.storing.touches)
        #: How many of the queue's entries are its own.
        self.count = 0


class _Entry(NamedTuple):
    steps: PendingSteps
    #: The components that waiting steps read, of one batch or of several laid end to end.
    batch: Batch
    #: The size of each, if there are several.
    sizes: Sequence[int] | None
    #: The length of the journal when the entry was made.
    mark: int


class _Failure(NamedTuple):
    batch: Batch
    mark: int
    error: Exception
    #: How many steps of each segment an unfused run would have taken by then.
    taken: Mapping[PendingSteps, int]


class StepQueue:
    """Holds the pending steps of one run, and runs them all together."""

    def __init__(
        self, state: State, run: RunContext, segments: Sequence[Segment], profile: Profile | None, has_user_code: bool
    ) -> None:
        self.pending = [PendingSteps(segment, profile) for segment in segments]
        #: How many steps may wait. It follows their measured speed, which changes no result.
        self.limit = 1
        #: The number of the batch whose waiting step failed.
        self.failed_batch: int | None = None
        self._state, self._run, self._has_user_code = state, run, has_user_code
        self._guarded = {name for segment in segments for name in segment.variables}
        self._entries: list[_Entry] = []
        self._journal = Journal(state.variables.values)
        self._steps = self._bytes = 0
        self._opened = 0.0

    def entrance(self, steps: PendingSteps) -> Callable[[Batch], Batch]:
        """The function that takes the place of a segment."""
        read_feeds, buffer, kept = steps.call.read_feeds, steps.call.buffer, steps.kept

        def enter(batch: Batch) -> Batch:
            feeds = read_feeds(batch)
            remainder, size = snapshot(batch, kept)
            self.put(steps, remainder, feeds, None)
            self._bytes += size
            is_full = steps.count >= min(self.limit, buffer.capacity) or self._bytes > MAX_KEPT_BYTES
            if is_full or perf_counter() - self._opened > MAX_WAIT_SECONDS:
                self.flush()
            return batch

        return enter

    def put(self, steps: PendingSteps, batch: Batch, feeds: Mapping[str, Any], sizes: Sequence[int] | None) -> None:
        """Let a step wait, or several of these `sizes`."""
        call, is_first = steps.call, not steps.count
        if is_first:
            call.model.flush_pending(call.mode)  # another pipeline may hold steps of it
            call.model.set_pending(self.flush, call.mode)
            if not self._steps:
                self._opened, self._state.variables.watcher = perf_counter(), self._watch
        # The entry comes first: one without a step is harmless, should Ctrl-C fall between the two.
        self._entries.append(_Entry(steps, batch, sizes, len(self._journal)))
        steps.count += 1
        self._steps = max(self._steps, steps.count if sizes is None else len(sizes))
        if not steps.put(feeds, sizes):
            self._entries.pop()
            self.flush()
            self.put(steps, batch, feeds, sizes)
        elif is_first:
            call.model.flush_shared(call.mode)  # again, since the first step builds the model

    def flush_if_exposed(self) -> None:
        """Called before users' code, which could read a model or a list of results that they hold."""
        if self._steps and (any(each.count and each.call.model.exposed for each in self.pending) or self._is_held()):
            self.flush()

    def flush(self) -> None:
        """Run every step that waits, and raise the first failure."""
        if not self._steps:
            return
        with deferring_interrupts():
            count, entries = self._steps, self._entries
            self._steps, self._bytes, self._entries, self._state.variables.watcher = 0, 0, [], None
            results = self._run_models(entries, count)
            failure = self._deliver(entries, results)
            self.limit = max(1, int(count * MAX_WAIT_SECONDS / (perf_counter() - self._opened)))
            self._journal.undo(len(self._journal) if failure is None else failure.mark)
            if failure is not None:
                for steps in (each for each in reversed(results) if failure.taken[each] < results[each].done):
                    steps.call.buffer.rewind(failure.taken[steps])
                self.failed_batch, self._run.deferred_error = number_of(failure.batch), failure.error
                raise failure.error from failure.error.__cause__

    def _run_models(self, entries: list[_Entry], count: int) -> dict[PendingSteps, StepResults]:
        waiting = self.pending if len(self.pending) == 1 else list(dict.fromkeys(each.steps for each in entries))
        for steps in self.pending:
            steps.count = 0
            steps.call.model.set_pending(None, steps.call.mode)
        # A model may have run past a failure that is another model's or a later step's.
        results = {each: each.flush(len(waiting) > 1 or (each.needs_batches and count > 1)) for each in waiting}
        self._state.logs.update(("loss", each.loss) for each in results.values() if each.loss is not None)
        return results

    def _deliver(self, entries: list[_Entry], results: Mapping[PendingSteps, StepResults]) -> _Failure | None:
        """Store the results and run the steps that waited for them, in the order of an unfused run."""
        (steps, result), *others = results.items()
        if not others and not steps.needs_batches and result.error is None and entries:
            call, batch = steps.call, entries[0].batch
            for number in range(result.done if call.storing.writes else 0):
                call.store(batch, result.of_step(number, call.fetches))
            return None
        taken = dict.fromkeys(results, 0)
        for steps, batch, mark in _batches(entries):
            call, result, number = steps.call, results[steps], taken[steps]
            error = result.error if number == result.done else None
            if number < result.done:
                taken[steps] += 1
                try:
                    call.store(batch, result.of_step(number, call.fetches))
                    run_all(steps.followers, batch)
                except Exception as raised:
                    error = raised
            if error is not None:
                if not getattr(error, "__notes__", None):
                    call.step.annotate_error(error, batch)
                return _Failure(batch, mark, error, taken)
        return None

    def _is_held(self) -> bool:
        """Whether users keep a list or another object that the waiting steps will change."""
        values = self._state.variables.values
        return any(
            sys.getrefcount(values.get(name)) > _UNSHARED and is_mutable(values.get(name)) for name in self._guarded
        )

    def _watch(self, name: str, access: Access) -> None:
        """Run the steps before a variable is used, unless what ran ahead of a failure could be undone."""
        may_be_edited = access is Access.EDIT or (access is Access.READ and self._has_user_code)
        size = None if name in self._guarded or access is Access.OTHER else self._journal.add(name, may_be_edited)
        if size is None:
            self.flush()
        else:
            self._bytes += size


#: What `getrefcount` gives for a value that only its dict holds.
_UNSHARED = sys.getrefcount({"name": object()}.get("name")) + 1


def _batches(entries: list[_Entry]) -> Iterator[tuple[PendingSteps, Batch, int]]:
    for steps, batch, sizes, mark in entries:
        if sizes is None:
            yield steps, batch, mark
            continue
        for number, rows in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
            yield steps, cut(batch, steps.kept, slice(*rows), number), mark
