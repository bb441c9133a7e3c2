"""Steps that wait in a compiled program's arrays."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from batchflow_lite.errors import DivergenceError, ItemDivergenceError, ItemError
from batchflow_lite.models.base import BatchInfo, Mode, StepResults
from batchflow_lite.models.fused.checks import RangeCheck, describe_non_finite, first_non_finite
from batchflow_lite.models.fused.feeds import FeedSpec, Layout, flatten_feeds

#: With item losses above this, it is the weights that have diverged.
MAX_PLAUSIBLE_LOSS = 1e12


class Program(Protocol):
    """Runs steps on arrays of rows. A training call is atomic: all of its steps count, or none."""

    #: How many steps one call can take.
    capacity: int
    #: The batch sizes that its arrays serve. With none, each batch gets arrays of its own.
    sizes: tuple[int, ...]
    feeds: Sequence[FeedSpec]
    checks: Collection[RangeCheck]
    #: The numbers of the feeds that must be finite.
    finite_feeds: Collection[int]
    #: What a step may find wrong with its values. If there are any, a last result gives the number of one, from 1.
    errors: Sequence[str]

    def allocate(self, rows: int) -> list[np.ndarray]:
        """Arrays for steps, the first of which has this many rows. They begin with one for each feed."""

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        """Run steps of these sizes from the start of the arrays, and give each result's value at each step.

        In training the first result is the loss, which is NaN if the steps were undone.
        """

    def snapshot(self) -> Any:
        """The values of the variables that its steps change."""

    def restore(self, snapshot: Any) -> None: ...


class Backend(Protocol):
    """A model's programs."""

    def program(self, mode: Mode, fetches: tuple[str, ...], layout: Layout, size: int, batches: BatchInfo) -> Program:
        """The program for a batch of this layout and size."""

    def revision(self) -> Any:
        """A program is good while this stays equal."""

    def unused_feeds(self, mode: Mode, fetches: Sequence[str]) -> Collection[str]:
        """The feeds that such a step does not read."""

    def count_steps(self) -> int:
        """How many training steps the model has taken."""

    def item_losses(self, feeds: Sequence[FeedSpec], arrays: Sequence[np.ndarray]) -> np.ndarray | None:
        """Each item's own loss, NaN if its gradients are not finite. `None` if items cannot be taken alone."""


class StepBuffer:
    """The `Buffer` of any model that has a `Backend`."""

    _program: Program

    def __init__(self, backend: Backend, mode: Mode, fetches: Sequence[str], batches: BatchInfo) -> None:
        self._backend, self._mode, self._batches = backend, mode, batches
        self._fetches = tuple(dict.fromkeys(("loss", *fetches) if mode == "train" else fetches))
        self._asked = [self._fetches.index(name) for name in fetches]
        self._unused = backend.unused_feeds(mode, fetches)
        self._layout: Layout = []
        self._revision: Any = None
        self._arrays: list[np.ndarray] = []
        self._sizes: list[int] = []
        self._rows = 0
        self._before: tuple[Any, list[int]] = None, []
        self.capacity = 1

    def put(self, feeds: Mapping[str, Any], sizes: Sequence[int] | None = None) -> bool:
        layout, arrays, rows = flatten_feeds(feeds, self._unused)
        sizes = (rows,) if sizes is None else sizes
        fits = layout == self._layout and sizes[0] in self._program.sizes
        if self._sizes:
            if not fits or len(self._sizes) + len(sizes) > self.capacity:
                return False
        elif not fits or self._revision != self._backend.revision():
            self._choose_program(layout, sizes[0])
        start, end = self._rows, self._rows + rows
        for own, array in zip(self._arrays, arrays, strict=False):
            own[start:end] = array
        self._rows = end
        self._sizes += sizes
        return True

    def flush(self, can_rewind: bool = False) -> StepResults:
        sizes, self._sizes, self._rows = self._sizes, [], 0
        if not sizes:
            return StepResults(0, [])
        self._before = self._program.snapshot() if can_rewind else None, sizes
        count, error = self._check(sizes)
        results, failure = self._attempt(self._arrays, sizes[:count]) if count else ([], None)
        if failure is not None:
            results, count, error = self._replay(sizes[:count]) if count > 1 else ([], 0, failure)
        if isinstance(error, DivergenceError) and not isinstance(error, ItemError):
            error = self._diverged(sum(sizes[:count]), sizes[count])
        if not count:
            return StepResults(0, [], None, error)
        loss = float(results[0][-1]) if self._mode == "train" else None
        return StepResults(count, [results[number] for number in self._asked], loss, error)

    def rewind(self, steps: int) -> None:
        snapshot, sizes = self._before
        if snapshot:
            self._program.restore(snapshot)
            if steps:
                self._program.run(self._arrays, sizes[:steps])

    def _choose_program(self, layout: Layout, size: int) -> None:
        self._program = self._backend.program(self._mode, self._fetches, layout, size, self._batches)
        self._arrays = self._program.allocate(size)
        self._layout, self._revision = layout, self._backend.revision()
        self.capacity = self._program.capacity

    def _check(self, sizes: list[int]) -> tuple[int, Exception | None]:
        """How many steps come before the first bad label, id or input, and the error for it."""
        program, rows = self._program, sum(sizes)
        failures = [
            (*found, False) for each in program.checks if (found := each.first_failure(self._arrays[each.feed][:rows]))
        ]
        for number in program.finite_feeds:
            if missing := first_non_finite(self._arrays[number][:rows]):
                problem = f"cannot be predicted: {describe_non_finite(program.feeds[number], missing[1])}."
                failures.append((missing[0], problem, self._mode == "train"))
        if not failures:
            return len(sizes), None
        row, problem, diverges = min(failures, key=lambda each: each[0])
        starts = list(itertools.accumulate(sizes, initial=0))
        step = bisect.bisect_right(starts, row) - 1
        return step, DivergenceError() if diverges else ItemError(problem, row - starts[step])

    def _attempt(self, arrays: list[np.ndarray], sizes: list[int]) -> tuple[list[Sequence[Any]], Exception | None]:
        try:
            results = self._program.run(arrays, sizes)
        except Exception as error:
            return [], error
        if self._program.errors and (found := max(results[-1])):
            return [], ValueError(self._program.errors[found - 1])
        if self._mode == "train" and not math.isfinite(results[0][0]):
            return [], DivergenceError()
        return results, None

    def _replay(self, sizes: list[int]) -> tuple[list[Sequence[Any]], int, Exception | None]:
        """Find the step that made a call fail, by taking the steps one at a time."""
        steps, row, error = [], 0, None
        spare = self._program.allocate(sizes[0])
        for size in sizes:
            for copy, array in zip(spare, self._arrays[: len(self._layout)], strict=False):
                copy[:size] = array[row : row + size]
            results, error = self._attempt(spare, [size])
            if error is not None:
                break
            steps.append([values[0] for values in results])
            row += size
        return [list(values) for values in zip(*steps, strict=True)], len(steps), error

    def _diverged(self, start: int, size: int) -> DivergenceError:
        """The error for the step on these rows, which says whether an item or the weights are at fault."""
        feeds = self._program.feeds
        arrays = [each[start : start + size] for each in self._arrays[: len(feeds)]]
        when = f"NaN or infinite at training step {self._backend.count_steps() + 1}"
        kept = "The model keeps the weights from before that step."
        for feed, array in zip(feeds, arrays, strict=True):
            if missing := first_non_finite(array):
                problem = f"makes the loss {when}: {describe_non_finite(feed, missing[1])}. {kept}"
                return ItemDivergenceError(problem, missing[0])
        losses = self._backend.item_losses(feeds, arrays)
        finite = np.empty(0) if losses is None else losses[np.isfinite(losses)]
        if losses is not None and 0 < len(finite) < size and np.median(np.abs(finite)) < MAX_PLAUSIBLE_LOSS:
            problem = f"makes the loss or its gradient {when}, while other items of its batch do not. {kept}"
            return ItemDivergenceError(problem, int(np.isfinite(losses).argmin()))
        return DivergenceError(
            f"The loss or the weights became {when}. {kept} A lower learning rate or scaled inputs may help."
        )
