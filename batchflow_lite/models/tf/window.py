"""Steps that wait in a compiled program's buffers."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from batchflow_lite.errors import DivergenceError, ItemError
from batchflow_lite.models.protocol import Mode, Outcome
from batchflow_lite.models.tf.compiler import Compiler
from batchflow_lite.models.tf.feeds import Layout, flatten_feeds, unneeded_for_prediction
from batchflow_lite.models.tf.loops import Program


class TFWindow:
    """The `Window` of a `TFModel`."""

    _program: Program

    def __init__(self, compiler: Compiler, mode: Mode, fetches: tuple[str, ...], batch_sizes: tuple[int, ...]) -> None:
        self._compiler = compiler
        self._mode = mode
        self._fetches = tuple(dict.fromkeys(("loss", *fetches) if mode == "train" else fetches))
        self._asked = [self._fetches.index(name) for name in fetches]
        self._batch_sizes = batch_sizes
        parts = compiler.parts
        only_outputs = mode == "predict" and all(callable(parts.operations.get(name)) for name in fetches)
        self._skipped = unneeded_for_prediction(parts.specs) if only_outputs else set()
        self._layout: Layout = []
        self._revision: tuple[Any, ...] = ()
        self._buffers: list[np.ndarray] = []
        self._sizes: list[int] = []
        self._rows = 0
        self.capacity = 1

    def put(self, feeds: Mapping[str, Any], sizes: Sequence[int] | None = None) -> bool:
        layout, arrays, rows = flatten_feeds(feeds, self._skipped)
        sizes = (rows,) if sizes is None else sizes
        fits = layout == self._layout and sizes[0] in self._program.sizes
        if self._sizes:
            if not fits or len(self._sizes) + len(sizes) > self.capacity:
                return False
        elif not fits or self._revision != self._compiler.parts.revision():
            self._choose_program(layout, sizes[0])
        start, end = self._rows, self._rows + rows
        for buffer, array in zip(self._buffers, arrays, strict=False):
            buffer[start:end] = array
        self._rows = end
        self._sizes += sizes
        return True

    def flush(self) -> Outcome:
        sizes, self._sizes, self._rows = self._sizes, [], 0
        if not sizes:
            return Outcome(0, [])
        count, error = self._check(sizes)
        results, failure = self._attempt(sizes[:count]) if count else ([], None)
        if failure is not None:
            results, count, error = self._replay(sizes[:count]) if count > 1 else ([], 0, failure)
        if not count:
            return Outcome(0, [], None, error)
        loss = float(results[0][-1]) if self._program.trains else None
        return Outcome(count, [results[number] for number in self._asked], loss, error)

    def _choose_program(self, layout: Layout, size: int) -> None:
        self._program, slots = self._compiler.program(self._mode, self._fetches, layout, size, self._batch_sizes)
        self._buffers = self._program.allocate(slots, size)
        self._layout, self._revision = layout, self._compiler.parts.revision()
        self.capacity = self._program.capacity

    def _check(self, sizes: list[int]) -> tuple[int, Exception | None]:
        """How many steps come before the first bad label or id, and the error for it."""
        checks, rows = self._program.checks, sum(sizes)
        failures = [found for each in checks if (found := each.first_failure(self._buffers[each.slot][:rows]))]
        if not failures:
            return len(sizes), None
        row, problem = min(failures)
        starts = list(itertools.accumulate(sizes, initial=0))
        step = bisect.bisect_right(starts, row) - 1
        return step, ItemError(problem, row - starts[step])

    def _attempt(self, sizes: list[int]) -> tuple[list[Sequence[Any]], Exception | None]:
        try:
            results = self._program.run(self._buffers, sizes)
        except tf.errors.OpError as error:
            return [], error
        if self._program.trains and not math.isfinite(results[0][0]):
            return [], self._diverged(sizes[0])
        return results, None

    def _replay(self, sizes: list[int]) -> tuple[list[Sequence[Any]], int, Exception | None]:
        """Find the step that made a call fail, by taking the steps one at a time."""
        steps, row, error = [], 0, None
        for size in sizes:
            for buffer in self._buffers[: len(self._layout)]:
                buffer[:size] = buffer[row : row + size]
            results, error = self._attempt([size])
            if error is not None:
                break
            steps.append([values[0] for values in results])
            row += size
        return [list(values) for values in zip(*steps, strict=True)], len(steps), error

    def _diverged(self, rows: int) -> DivergenceError:
        """The error for the step at the start of the buffers."""
        step = int(self._compiler.parts.optimizer.iterations) + 1
        cause = "A lower learning rate or scaled inputs may help."
        for (name, *_), buffer in zip(self._layout, self._buffers, strict=False):
            if buffer.dtype.kind == "f" and not np.isfinite(buffer[:rows]).all():
                cause = f"The feed {name!r} has a missing or infinite value in this batch."
        return DivergenceError(
            f"The loss or the weights became NaN or infinite at training step {step}. "
            f"The model keeps the weights from before it. {cause}"
        )
