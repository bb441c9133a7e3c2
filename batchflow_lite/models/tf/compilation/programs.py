"""The ways to run a step: eagerly, as a graph, or many in a compiled loop."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from batchflow_lite.errors import ItemError
from batchflow_lite.models.fused.checks import RangeCheck
from batchflow_lite.models.fused.feeds import FeedSpec, numbers_in
from batchflow_lite.models.tf.compilation.graphs import feeds_tested_for_nan, lookup_checks, written_variables
from batchflow_lite.models.tf.compilation.step import StepFunction
from batchflow_lite.models.tf.internals import call_flat
from batchflow_lite.models.tf.training.microbatch import pad_rows, rows_of

MAX_STEPS = 1024
MAX_INPUT_BYTES = 16 * 2**20
#: Results are cleared and copied whole at each call, even of one step, so they get less room.
MAX_RESULT_BYTES = 2**19
_ALIGNMENT = 64
_SMALL_TENSOR = 2**14


class TFProgram:
    """What every `Program` of a `TFModel` has. This base takes one step at a time."""

    capacity = 1
    sizes: tuple[int, ...] = ()
    checks: Collection[RangeCheck] = ()

    def __init__(self, step: StepFunction, description: str, state: Sequence[tf.Variable]) -> None:
        self.description = description
        self.feeds: Sequence[FeedSpec] = step.mapping.feeds
        self.finite_feeds: Collection[int] = numbers_in(step.mapping.inputs)
        self.errors: Sequence[str] = step.errors
        self._trains, self._state = step.trains, state
        written = set(map(id, state))
        weights = (each.value for each in step.network.model.weights)
        self._weights = [each for each in weights if id(each) in written and each.dtype.is_floating]

    def for_feeds(self, feeds: Sequence[FeedSpec]) -> Self:
        """The same program, with arrays of these shapes in place of its open ones."""
        twin = copy.copy(self)
        twin.feeds = feeds
        return twin

    def allocate(self, rows: int) -> list[np.ndarray]:
        return [_aligned_empty((rows, *each.row_shape), each.dtype) for each in self.feeds]

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        raise NotImplementedError

    def snapshot(self) -> list[tf.Tensor]:
        # Eagerly, `read_value` takes several times as long. A write copies a buffer that this still holds.
        return [tf.raw_ops.ReadVariableOp(resource=each.handle, dtype=each.dtype) for each in self._state]

    def restore(self, snapshot: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self._state, snapshot, strict=True):
            variable.assign(value, read_value=False)


class EagerProgram(TFProgram):
    """Runs the step's Python code for each batch, as `compile(run_eagerly=True)` asks."""

    def __init__(self, step: StepFunction) -> None:
        super().__init__(step, "run eagerly, because it has run_eagerly=True", step.network.step_variables(step.trains))
        self._step = step

    def snapshot(self) -> list[tf.Tensor]:
        self._state = self._step.network.step_variables(self._trains)  # a model's own step builds its optimizers
        return super().snapshot()

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        before = self.snapshot()
        try:
            results = self._step(*(tf.constant(each, tf.string if each.dtype == object else None) for each in arrays))
            for check in self._step.checks:  # which are known only once the step has run
                if failure := check.first_failure(arrays[check.feed]):
                    raise ItemError(failure[1], failure[0])
        except BaseException:
            self.restore(before)
            raise
        if self._trains and not _are_finite([results[0][None], *self._weights]):
            self.restore(before)
            results[0] = tf.constant(np.nan)
        return [[each] for each in tf.nest.map_structure(lambda tensor: tensor.numpy(), results)]


class GraphProgram(TFProgram):
    """Takes one step of any shape at a time, as a plain graph."""

    _xla = False

    def __init__(self, step: StepFunction, traces: Sequence[Any], description: str) -> None:
        graph = traces[0].graph
        super().__init__(step, description, written_variables(graph))
        self.checks = list(step.checks | lookup_checks(graph))
        self.finite_feeds = set(self.finite_feeds) - feeds_tested_for_nan(graph)
        self._traces, self._results = traces, traces[0].structured_outputs
        self._device = step.network.devices[0] if step.network.devices else None
        self._compile()

    def on(self, variables: Mapping[int, tf.Variable]) -> Self:
        """The same compiled function on other variables, given by the ids of the handles that they replace."""
        twin = copy.copy(self)
        twin.captured = [variables[id(each)].handle for each in self.captured]
        twin._state = [variables[id(each.handle)] for each in self._state]
        return twin

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        results = [each.numpy() for each in self._call(arrays)]
        return [[each] for each in tf.nest.pack_sequence_as(self._results, results)]

    def _compile(self) -> None:
        specs = self._traces[0].structured_input_signature[0]
        self._set_function(lambda *tensors: tf.nest.flatten(self._traces[0](*tensors)), specs)

    def _set_function(self, steps: Callable[..., list[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> None:
        def atomic(*tensors: tf.Tensor) -> list[tf.Tensor]:
            before = self.snapshot()
            losses, *fetched = steps(*tensors)

            def undo() -> tf.Tensor:
                self.restore(before)
                return tf.constant(np.nan, losses.dtype, losses.shape)

            return [tf.cond(_are_finite([losses, *self._weights]), lambda: losses, undo), *fetched]

        function = tf.function(atomic if self._trains else steps, jit_compile=self._xla or None, autograph=False)
        self._function = function.get_concrete_function(*specs)
        self.captured = self._function.captured_inputs

    def _call(self, arrays: Sequence[np.ndarray]) -> Sequence[tf.Tensor]:
        # The tensors share the arrays' memory.
        tensors = [
            tf.constant(each, tf.string)
            if each.dtype == object
            else tf.experimental.dlpack.from_dlpack(each.__dlpack__())
            for each in arrays
        ]
        # A plain graph can fail midway, before it could put its state back itself.
        before = None if self._xla else self.snapshot()
        try:
            if self._device is None:
                return call_flat(self._function, [*tensors, *self.captured])
            with tf.device(self._device):
                return call_flat(self._function, [*tensors, *self.captured])
        except tf.errors.OpError:
            if before is not None:
                self.restore(before)
            raise


class LoopProgram(GraphProgram):
    """Takes many steps in one call. Its arrays have one shape and the step count is data, so it compiles once."""

    def __init__(self, step: StepFunction, traces: Sequence[Any], obstacle: str | None) -> None:
        self._xla = obstacle is None
        self.sizes = tuple(trace.inputs[0].shape[0] for trace in traces)
        #: For each batch size, the shape of each result.
        self._shapes = {
            size: [tuple(each.shape) for each in flat(trace)] for size, trace in zip(self.sizes, traces, strict=True)
        }
        description = "compiled with XLA" if obstacle is None else f"compiled as a plain graph, because {obstacle}"
        super().__init__(step, traces, description)

    def _compile(self) -> None:
        first = self._traces[0]
        input_bytes, result_bytes = _bytes_of(first.inputs[: len(self.feeds)]), _bytes_of(flat(first))
        room = min(MAX_INPUT_BYTES // max(input_bytes, 1), MAX_RESULT_BYTES // max(result_bytes, 1))
        self.capacity = max(1, min(MAX_STEPS, room))
        arrays = self.allocate(0)
        self._set_function(self._steps, [tf.TensorSpec(each.shape, tf.as_dtype(each.dtype)) for each in arrays])
        if self._xla:
            self.run(arrays, [])  # XLA compiles now, so that a refusal comes before any step

    def allocate(self, rows: int) -> list[np.ndarray]:
        """An array for each feed, and last one for the size of each step, which a zero ends."""
        step_sizes = _aligned_empty((self.capacity + 1,), np.dtype(np.int32))
        return [*super().allocate(self.capacity * max(self.sizes)), step_sizes]

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        count = len(sizes)
        arrays[-1][:count], arrays[-1][count] = sizes, 0
        results = self._call(arrays)
        columns = [self._unpad(number, each.numpy()[:count].copy(), sizes) for number, each in enumerate(results)]
        return self._regroup(columns)

    def _unpad(self, number: int, values: np.ndarray, sizes: Sequence[int]) -> Sequence[Any]:
        if self._shapes[self.sizes[0]][number] == self._shapes[self.sizes[-1]][number] or self.sizes[-1] not in sizes:
            return values  # type: ignore[return-value]
        return [value[: self._shapes[size][number][0]] for value, size in zip(values, sizes, strict=True)]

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

    def _steps(self, *arrays: tf.Tensor) -> list[tf.Tensor]:
        *feeds, step_sizes = arrays
        largest = flat(self._traces[0])

        def take_steps_of(size: int, trace: Any, state: Any) -> Any:
            def take_step(number: Any, row: Any, kept: list[tf.TensorArray]) -> Any:
                results = tf.nest.flatten(trace(*(rows_of(feed, row, size) for feed in feeds)))
                padded = [
                    pad_rows(each, like.shape[0]) if like.shape.rank else each
                    for each, like in zip(results, largest, strict=True)
                ]
                return (
                    number + 1,
                    row + size,
                    [array.write(number, each) for array, each in zip(kept, padded, strict=True)],
                )

            return tf.while_loop(lambda number, *_: step_sizes[number] == size, take_step, state, parallel_iterations=1)

        def take_each_size(*state: Any) -> Any:
            # A loop for each size, since a branch in one loop would copy the weights at every step.
            for size, trace in zip(self.sizes, self._traces, strict=True):
                state = take_steps_of(size, trace, state)
            return state

        start = (0, 0, [tf.TensorArray(each.dtype, self.capacity, element_shape=each.shape) for each in largest])
        if len(self.sizes) == 1:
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


def _are_finite(tensors: Sequence[Any]) -> tf.Tensor:
    # Each reduction is a kernel to compile and to launch, so small tensors share one.
    flattened = [tf.cast(tf.reshape(each, [-1]), tensors[0].dtype) for each in tensors]
    small = [each for each in flattened if each.shape[0] <= _SMALL_TENSOR]
    parts = [tf.concat(small, 0), *(each for each in flattened if each.shape[0] > _SMALL_TENSOR)]
    zeros = [(each - each)[None] for each in parts]  # NaN where a value is not finite
    return tf.add_n([tf.matmul(each, each, transpose_b=True)[0, 0] for each in zeros]) == 0


def _bytes_of(tensors: Sequence[tf.Tensor]) -> int:
    return sum(each.shape.num_elements() * each.dtype.size for each in tensors)


def _aligned_empty(shape: tuple[Any, ...], dtype: np.dtype) -> np.ndarray:
    """An array that TensorFlow can use without a copy."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
