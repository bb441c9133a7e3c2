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
#: About the most that the inputs of the waiting steps take.
MAX_INPUT_BYTES = 16 * 2**20
_MAX_LAYOUTS = 1024
_ALIGNMENT = 64


class Program(Protocol):
    """Runs steps on arrays of rows. A training call is atomic: all of its steps count, or none."""

    #: How many steps one call can take.
    capacity: int
    #: The batch sizes that its arrays serve. With none, each step has arrays of its own, after the last step's.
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
        self._programs: dict[Any, Program] = {}
        self.capacity = 1

    def put(self, feeds: Mapping[str, Any], sizes: Sequence[int] | None = None) -> bool:
        layout, arrays, rows = flatten_feeds(feeds, self._unused)
        sizes = (rows,) if sizes is None else sizes
        fits = layout == self._layout and sizes[0] in self._program.sizes
        if self._sizes:
            fits = fits or (not self._program.sizes and self._program_for(layout, sizes[0]) is self._program)
            if not fits or len(self._sizes) + len(sizes) > self.capacity:
                return False
        elif not fits or self._revision != self._backend.revision():
            self._choose_program(layout, sizes[0])
        if self._program.sizes:
            start, end = self._rows, self._rows + rows
            for own, array in zip(self._arrays, arrays, strict=False):
                own[start:end] = array
            self._rows = end
        else:
            self._copy_each_step(arrays, sizes)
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
            error = self._diverged(self._arrays_of(count, sizes))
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

    def _program_for(self, layout: Layout, size: int) -> Program:
        if (key := (*layout, size)) not in self._programs:
            self._programs[key] = self._backend.program(self._mode, self._fetches, layout, size, self._batches)
        return self._programs[key]

    def _choose_program(self, layout: Layout, size: int) -> None:
        if self._revision != self._backend.revision() or len(self._programs) > _MAX_LAYOUTS:
            self._programs.clear()
        self._program = program = self._program_for(layout, size)
        self._layout, self._revision = layout, self._backend.revision()
        self._arrays = program.allocate(size) if program.sizes else []
        step_bytes = size * sum(math.prod(shape) * dtype.itemsize for *_, shape, dtype in layout)
        self.capacity = (
            program.capacity if program.sizes else min(program.capacity, 1 + MAX_INPUT_BYTES // max(1, step_bytes))
        )

    def _copy_each_step(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            for feed, array in zip(self._program.feeds, arrays, strict=True):
                self._arrays.append(aligned_empty((end - start, *array.shape[1:]), feed.dtype))
                self._arrays[-1][:] = array[start:end] if array.ndim else array

    def _arrays_of(self, step: int, sizes: list[int]) -> list[np.ndarray]:
        """That step's rows of each feed."""
        count = len(self._layout)
        if not self._program.sizes:
            return self._arrays[step * count : (step + 1) * count]
        start = sum(sizes[:step])
        return [each[start : start + sizes[step]] for each in self._arrays[:count]]

    def _check(self, sizes: list[int]) -> tuple[int, Exception | None]:
        """How many steps come before the first bad label, id or input, and the error for it."""
        if self._program.sizes:
            failure = self._first_failure(self._arrays, sum(sizes), 0)
        else:
            starts = itertools.accumulate(sizes, initial=0)
            found = (self._first_failure(self._arrays_of(n, sizes), size, next(starts)) for n, size in enumerate(sizes))
            failure = next(filter(None, found), None)
        if failure is None:
            return len(sizes), None
        row, problem, diverges = failure
        ends = list(itertools.accumulate(sizes))
        step = bisect.bisect_right(ends, row)
        return step, DivergenceError() if diverges else ItemError(problem, row - ends[step] + sizes[step])

    def _first_failure(self, arrays: list[np.ndarray], rows: int, start: int) -> tuple[int, str, bool] | None:
        """The first bad row, counted from `start`; its problem; and whether it would make training diverge."""
        program = self._program
        failures = [
            (start + found[0], found[1], False)
            for each in program.checks
            if (found := each.first_failure(arrays[each.feed][:rows]))
        ]
        for number in program.finite_feeds:
            if missing := first_non_finite(arrays[number][:rows]):
                problem = f"cannot be predicted: {describe_non_finite(program.feeds[number], missing[1])}."
                failures.append((start + missing[0], problem, self._mode == "train"))
        return min(failures, key=lambda each: each[0], default=None)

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
        steps, error = [], None
        spare = self._program.allocate(sizes[0]) if self._program.sizes else []
        for number, size in enumerate(sizes):
            arrays = self._arrays_of(number, sizes)
            for copy, array in zip(spare, arrays, strict=False):
                copy[:size] = array
            results, error = self._attempt(spare or arrays, [size])
            if error is not None:
                break
            steps.append([values[0] for values in results])
        return [list(values) for values in zip(*steps, strict=True)], len(steps), error

    def _diverged(self, arrays: list[np.ndarray]) -> DivergenceError:
        """The error for the step on these rows, which says whether an item or the weights are at fault."""
        feeds, size = self._program.feeds, len(arrays[0])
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


def aligned_empty(shape: tuple[Any, ...], dtype: np.dtype) -> np.ndarray:
    """An array that a framework can use without a copy."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
