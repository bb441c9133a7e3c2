"""The ways to run a step: eagerly, as a graph, or many in a compiled loop."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import tensorflow as tf

from batchflow_lite.errors import ItemError
from batchflow_lite.models.fused.buffer import MAX_INPUT_BYTES, aligned_empty
from batchflow_lite.models.fused.checks import RangeCheck
from batchflow_lite.models.fused.feeds import FeedSpec, numbers_in
from batchflow_lite.models.tf.compilation.graphs import feeds_tested_for_nan, lookup_checks, written_variables
from batchflow_lite.models.tf.compilation.step import StepFunction
from batchflow_lite.models.tf.internals import call_flat
from batchflow_lite.models.tf.quiet import quietly
from batchflow_lite.models.tf.training.microbatch import pad_rows, rows_of

MAX_STEPS = 1024
#: Results are cleared and copied whole at each call, even of one step, so they get less room.
MAX_RESULT_BYTES = 2**19
_SMALL_TENSOR = 2**14


class TFProgram:
    """Takes steps of any shape one by one. It checks the weights, and can undo the steps, once for them all."""

    capacity = 1
    sizes: tuple[int, ...] = ()
    checks: Collection[RangeCheck] = ()

    def __init__(self, step: StepFunction, description: str, state: Sequence[tf.Variable]) -> None:
        self.description = description
        self.feeds: Sequence[FeedSpec] = step.mapping.feeds
        self.finite_feeds: Collection[int] = numbers_in(step.mapping.inputs)
        self.errors: Sequence[str] = step.errors
        self._trains, self._state = step.trains, state
        weights = {id(each.value) for each in step.network.model.weights}
        #: The places in the state of the weights that must stay finite.
        self._weights = [n for n, each in enumerate(state) if id(each) in weights and each.dtype.is_floating]

    def allocate(self, rows: int) -> list[np.ndarray]:
        return [aligned_empty((rows, *each.row_shape), each.dtype) for each in self.feeds]

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        before, steps, count = self.snapshot(), [], len(self.feeds)
        try:
            for start in range(0, len(sizes) * count, count):
                steps.append(self._take_step(arrays[start : start + count]))
        except BaseException:
            self.restore(before)
            raise
        columns: list[Sequence[Any]] = list(zip(*steps, strict=True))
        if self._trains and not (np.isfinite(columns[0]).all() and self._has_finite_weights()):
            self.restore(before)
            columns[0] = np.full(len(sizes), np.nan).tolist()
        return columns

    def snapshot(self) -> list[tf.Tensor]:
        return list(map(_read, self._state))

    def restore(self, snapshot: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self._state, snapshot, strict=True):
            variable.assign(value, read_value=False)

    def _take_step(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        raise NotImplementedError

    def _has_finite_weights(self) -> bool:
        """A sum of squares reads a weight once and writes nothing. In 16 bits it would overflow."""
        weights = (_read(self._state[number]) for number in self._weights)
        wide = (tf.cast(each, tf.float32) if each.dtype.size < 4 else each for each in weights)
        return all(math.isfinite(tf.raw_ops.L2Loss(t=each)) for each in wide)


class EagerProgram(TFProgram):
    """Runs the step's Python code for each batch, as `compile(run_eagerly=True)` asks."""

    def __init__(self, step: StepFunction) -> None:
        super().__init__(step, "run eagerly, because it has run_eagerly=True", step.network.step_variables(step.trains))
        self._step = step

    def snapshot(self) -> list[tf.Tensor]:
        self._state = self._step.network.step_variables(self._trains)  # a model's own step builds its optimizers
        return super().snapshot()

    def _take_step(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        results = self._step(*(tf.constant(each, tf.string if each.dtype == object else None) for each in arrays))
        for check in self._step.checks:  # which are known only once the step has run
            if failure := check.first_failure(arrays[check.feed]):
                raise ItemError(failure[1], failure[0])
        return list(tf.nest.map_structure(lambda tensor: tensor.numpy(), results))


class GraphProgram(TFProgram):
    """Calls a traced step."""

    def __init__(self, step: StepFunction, trace: Any, description: str, capacity: int = MAX_STEPS) -> None:
        super().__init__(step, description, written_variables(trace.graph))
        self.capacity = capacity
        self.checks = list(step.checks | lookup_checks(trace.graph))
        self.finite_feeds = set(self.finite_feeds) - feeds_tested_for_nan(trace.graph)
        self._results = trace.structured_outputs
        self._device = step.network.devices[0] if step.network.devices else None
        self._function, self.captured = trace, trace.captured_inputs
        self._has_run = False

    def on(self, variables: Mapping[int, tf.Variable]) -> Self:
        """The same compiled function on other variables, given by the ids of the handles that they replace."""
        twin = copy.copy(self)
        twin.captured = [variables[id(each)].handle for each in self.captured]
        twin._state = [variables[id(each.handle)] for each in self._state]
        return twin

    def _take_step(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        with nullcontext() if self._has_run else quietly():  # the first call compiles any recurrent layers
            results = self._call(arrays)
        self._has_run = True
        return list(tf.nest.pack_sequence_as(self._results, [each.numpy() for each in results]))

    def _call(self, arrays: Sequence[np.ndarray]) -> Sequence[tf.Tensor]:
        # The tensors share the arrays' memory.
        tensors = [
            tf.constant(each, tf.string)
            if each.dtype == object
            else tf.experimental.dlpack.from_dlpack(each.__dlpack__())
            for each in arrays
        ]
        if self._device is None:
            return call_flat(self._function, [*tensors, *self.captured])
        with tf.device(self._device):
            return call_flat(self._function, [*tensors, *self.captured])


class LoopProgram(GraphProgram):
    """Takes many steps in one call. Its arrays have one shape and the step count is data, so it compiles once.

    Args:
        step: The step.
        traces: One for each size, or one that takes a shorter batch with padding.
        sizes: The batch sizes, largest first.
        obstacle: Why XLA is not to compile it, if anything.
    """

    def __init__(self, step: StepFunction, traces: Sequence[Any], sizes: tuple[int, ...], obstacle: str | None) -> None:
        input_bytes, result_bytes = _bytes_of(traces[0].inputs[: len(step.mapping.feeds)]), _bytes_of(flat(traces[0]))
        room = min(MAX_INPUT_BYTES // max(input_bytes, 1), MAX_RESULT_BYTES // max(result_bytes, 1))
        description = "compiled with XLA" if obstacle is None else f"compiled as a plain graph, because {obstacle}"
        super().__init__(step, traces[0], description, max(1, min(MAX_STEPS, room)))
        self._xla, self._traces, self.sizes = obstacle is None, traces, sizes
        self._pads = len(traces) < len(sizes)
        #: For each result, its number of rows at each batch size, if that varies.
        self._rows: list[dict[int, int] | None] = []
        for results in zip(*map(flat, traces), strict=True):
            counts = [each.shape[0] if each.shape.rank else 0 for each in results]
            counts = list(sizes) if self._pads and counts == [sizes[0]] else counts
            self._rows.append(dict(zip(sizes, counts, strict=True)) if len(set(counts)) > 1 else None)
        arrays = self.allocate(0)
        function = tf.function(
            self._atomic if self._trains else self._steps, jit_compile=self._xla or None, autograph=False
        )
        self._function = function.get_concrete_function(*(tf.TensorSpec(each.shape, each.dtype) for each in arrays))
        self.captured = self._function.captured_inputs
        if self._xla:
            self.run(arrays, [])  # XLA compiles now, so that a refusal comes before any step

    def allocate(self, rows: int) -> list[np.ndarray]:
        """An array for each feed, and last one for the size of each step, which a zero ends."""
        step_sizes = aligned_empty((self.capacity + 1,), np.dtype(np.int32))
        return [*super().allocate(self.capacity * max(self.sizes)), step_sizes]

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        count = len(sizes)
        arrays[-1][:count], arrays[-1][count] = sizes, 0
        before = None if self._xla else self.snapshot()
        try:
            results = self._call(arrays)
        except tf.errors.OpError:
            if before is not None:  # a plain graph can fail midway, before it could put its state back itself
                self.restore(before)
            raise
        columns = [self._unpad(number, each.numpy()[:count].copy(), sizes) for number, each in enumerate(results)]
        return self._regroup(columns)

    def _unpad(self, number: int, values: np.ndarray, sizes: Sequence[int]) -> Sequence[Any]:
        if (rows := self._rows[number]) is None or min(sizes, default=0) in (0, self.sizes[0]):
            return values  # type: ignore[return-value]
        return [value[: rows[size]] for value, size in zip(values, sizes, strict=True)]

    def _regroup(self, columns: list[Sequence[Any]]) -> list[Sequence[Any]]:
        """Give a result that is a list or dict of tensors its structure back, at each step."""
        if all(map(tf.is_tensor, self._results)):
            return columns
        remaining, grouped = iter(columns), []
        for result in self._results:
            own = [next(remaining) for _ in tf.nest.flatten(result)]
            nested = tf.nest.is_nested(result)
            grouped.append(
                [tf.nest.pack_sequence_as(result, each) for each in zip(*own, strict=True)] if nested else own[0]
            )
        return grouped

    def _atomic(self, *arrays: tf.Tensor) -> list[tf.Tensor]:
        before = self.snapshot()
        losses, *fetched = self._steps(*arrays)

        def undo() -> tf.Tensor:
            self.restore(before)
            return tf.constant(np.nan, losses.dtype, losses.shape)

        weights = [self._state[number] for number in self._weights]
        return [tf.cond(_are_finite([losses, *weights]), lambda: losses, undo), *fetched]

    def _steps(self, *arrays: tf.Tensor) -> list[tf.Tensor]:
        *feeds, step_sizes = arrays
        largest = flat(self._traces[0])

        def take_steps_of(size: int, trace: Any, state: Any) -> Any:
            def take_step(number: Any, row: Any, kept: list[tf.TensorArray]) -> Any:
                count, given = step_sizes[number], [rows_of(feed, row, size) for feed in feeds]
                if self._pads:
                    given = [_repeat_first_row(each, count) for each in given]
                if len(trace.structured_input_signature[0]) > len(feeds):
                    given.append(count if self._pads else tf.constant(size))
                results = tf.nest.flatten(trace(*given))
                padded = [
                    pad_rows(each, like.shape[0]) if like.shape.rank else each
                    for each, like in zip(results, largest, strict=True)
                ]
                written = [array.write(number, each) for array, each in zip(kept, padded, strict=True)]
                return number + 1, row + count, written

            def goes_on(number: Any, *_: Any) -> tf.Tensor:
                return step_sizes[number] > 0 if self._pads else step_sizes[number] == size

            return tf.while_loop(goes_on, take_step, state, parallel_iterations=1)

        def take_each_size(*state: Any) -> Any:
            # A loop for each size, since a branch in one loop would copy the weights at every step.
            for size, trace in zip(self.sizes, self._traces, strict=False):
                state = take_steps_of(size, trace, state)
            return state

        start = (0, 0, [tf.TensorArray(each.dtype, self.capacity, element_shape=each.shape) for each in largest])
        if len(self._traces) == 1:
            end = take_each_size(*start)
        else:
            end = tf.while_loop(lambda number, *_: step_sizes[number] > 0, take_each_size, start, parallel_iterations=1)
        return [array.stack() for array in end[2]]


def can_loop(traces: Sequence[Any]) -> bool:
    """Whether the steps' results fit in arrays: numbers, in shapes that differ only in their first axis."""
    return all(
        each.shape.is_fully_defined()
        and (each.dtype.is_numeric or each.dtype.is_bool)
        and each.shape[1:] == like.shape[1:]
        for trace in traces
        for each, like in zip(flat(trace), flat(traces[0]), strict=True)
    )


def flat(trace: Any) -> list[tf.Tensor]:
    """A traced step's results, as a flat list."""
    return list(tf.nest.flatten(trace.structured_outputs))


def _repeat_first_row(rows: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Put it in place of those past `count`, which may hold anything."""
    is_real = tf.reshape(tf.range(rows.shape[0]) < count, (-1, *[1] * (rows.shape.rank - 1)))
    return tf.where(is_real, rows, rows[:1])


def _read(variable: tf.Variable) -> tf.Tensor:
    # Eagerly, `read_value` takes several times as long. A write copies a buffer that this still holds.
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _are_finite(tensors: Sequence[Any]) -> tf.Tensor:
    # Each reduction is a kernel to compile and to launch, so small tensors share one.
    flattened = [tf.cast(tf.reshape(each, [-1]), tensors[0].dtype) for each in tensors]
    small = [each for each in flattened if each.shape[0] <= _SMALL_TENSOR]
    parts = [tf.concat(small, 0), *(each for each in flattened if each.shape[0] > _SMALL_TENSOR)]
    zeros = [(each - each)[None] for each in parts]  # NaN where a value is not finite
    return tf.add_n([tf.matmul(each, each, transpose_b=True)[0, 0] for each in zeros]) == 0


def _bytes_of(tensors: Sequence[tf.Tensor]) -> int:
    return sum(each.shape.num_elements() * each.dtype.size for each in tensors)
