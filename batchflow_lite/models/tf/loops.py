"""Compiled loops over a step. A call that trains is atomic: all of its steps count, or none."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from batchflow_lite.models.tf.feeds import RangeCheck, Slot
from batchflow_lite.models.tf.graphs import lookup_checks, written_variables
from batchflow_lite.models.tf.step import Step, pad_rows, rows_of

_MOST_STEPS = 1024
_MOST_INPUT_BYTES = 16 * 2**20
#: Results are cleared and copied whole at each call, even of one step, so they get less room.
_MOST_RESULT_BYTES = 2**19
_ALIGNMENT = 64
_SMALL_TENSOR = 2**14


class Program:
    """Runs a step on buffers of rows. This base takes one step of any shape at a time, as a plain graph."""

    #: How many steps one call can take.
    capacity = 1
    #: The batch sizes that its buffers serve. With none, each batch gets buffers of its own.
    sizes: tuple[int, ...] = ()
    _xla = False

    def __init__(self, step: Step, traces: Sequence[Any], weights: Sequence[Any], description: str) -> None:
        self.description = description
        self.trains = step.trains
        self.checks: list[RangeCheck] = list(step.checks | lookup_checks(traces[0].graph))
        self._traces = traces
        self._results = traces[0].structured_outputs
        self._state = written_variables(traces[0].graph) if step.trains else []
        written = set(map(id, self._state))
        self._weights = [each.value for each in weights if id(each.value) in written and each.value.dtype.is_floating]

    def compile(self, slots: Sequence[Slot]) -> None:
        """Make the function that `run` calls."""
        specs = self._traces[0].structured_input_signature[0]
        self._set_function(lambda *tensors: tf.nest.flatten(self._traces[0](*tensors)), specs)

    def on(self, variables: Mapping[int, tf.Variable]) -> Self:
        """The same compiled function on other variables, given by the ids of the handles that they replace."""
        twin = copy.copy(self)
        twin.captured = [variables[id(each)].handle for each in self.captured]
        twin._state = [variables[id(each.handle)] for each in self._state]
        return twin

    def allocate(self, slots: Sequence[Slot], rows: int) -> list[np.ndarray]:
        """Buffers for steps, the first of which has this many rows."""
        return [_aligned_empty((rows, *slot.row_shape), slot.dtype) for slot in slots]

    def run(self, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        """Run steps of these sizes from the start of the buffers, and give each result's value at each step."""
        results = [each.numpy() for each in self._call(buffers)]
        return [[each] for each in tf.nest.pack_sequence_as(self._results, results)]

    def _set_function(self, steps: Callable[..., list[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> None:
        def atomic(*tensors: tf.Tensor) -> list[tf.Tensor]:
            before = [variable.read_value() for variable in self._state]
            losses, *fetched = steps(*tensors)

            def undo() -> tf.Tensor:
                for variable, value in zip(self._state, before, strict=True):
                    variable.assign(value, read_value=False)
                return tf.constant(np.nan, losses.dtype, losses.shape)

            return [tf.cond(_are_finite([losses, *self._weights]), lambda: losses, undo), *fetched]

        function = tf.function(atomic if self.trains else steps, jit_compile=self._xla or None, autograph=False)
        self._function = function.get_concrete_function(*specs)
        self.captured = self._function.captured_inputs

    def _call(self, arrays: Sequence[np.ndarray]) -> Sequence[tf.Tensor]:
        # The tensors share the arrays' memory, and the flat call skips 70 µs of argument matching.
        tensors = [
            tf.constant(each, tf.string)
            if each.dtype == object
            else tf.experimental.dlpack.from_dlpack(each.__dlpack__())
            for each in arrays
        ]
        # A plain graph can fail midway, before it could put its state back itself.
        before = [] if self._xla else [each.read_value() for each in self._state]
        try:
            results: Sequence[tf.Tensor] = self._function.inference_fn.call_flat(*tensors, *self.captured)
        except tf.errors.OpError:
            for variable, value in zip(self._state, before, strict=False):
                variable.assign(value)
            raise
        return results


class Loop(Program):
    """Takes many steps in one call. Buffers have one shape and the step count is data, so it compiles once."""

    def __init__(self, step: Step, traces: Sequence[Any], weights: Sequence[Any], obstacle: str | None) -> None:
        description = "compiled with XLA" if obstacle is None else f"compiled as a plain graph, because {obstacle}"
        super().__init__(step, traces, weights, description)
        self._xla = obstacle is None
        self.sizes = tuple(trace.inputs[0].shape[0] for trace in traces)
        #: For each batch size, the shape of each result.
        self._shapes = {
            size: [tuple(each.shape) for each in flat(trace)] for size, trace in zip(self.sizes, traces, strict=True)
        }

    def compile(self, slots: Sequence[Slot]) -> None:
        input_bytes, result_bytes = _bytes_of(self._traces[0].inputs[: len(slots)]), _bytes_of(flat(self._traces[0]))
        room = min(_MOST_INPUT_BYTES // max(input_bytes, 1), _MOST_RESULT_BYTES // max(result_bytes, 1))
        self.capacity = max(1, min(_MOST_STEPS, room))
        buffers = self.allocate(slots, 0)
        specs = [tf.TensorSpec(each.shape, tf.as_dtype(each.dtype)) for each in buffers]
        self._set_function(self._steps, specs)
        if self._xla:
            self.run(buffers, [])  # XLA compiles now, so that a refusal comes before any step

    def allocate(self, slots: Sequence[Slot], rows: int) -> list[np.ndarray]:
        """A buffer for each slot, and last one for the size of each step, which a zero ends."""
        step_sizes = _aligned_empty((self.capacity + 1,), np.dtype(np.int32))
        return [*super().allocate(slots, self.capacity * max(self.sizes)), step_sizes]

    def run(self, buffers: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        count = len(sizes)
        buffers[-1][:count], buffers[-1][count] = sizes, 0
        results = self._call(buffers)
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

    def _steps(self, *buffers: tf.Tensor) -> list[tf.Tensor]:
        *feeds, step_sizes = buffers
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
    """Whether the steps' results fit in buffers: numbers, in shapes that differ only in their first axis."""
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
