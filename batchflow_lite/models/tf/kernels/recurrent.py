"""Recurrent layers with one matrix product in each time step, forward and backward.

The product with the inputs is taken for all time steps before the loop, and the weights' gradients after it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from keras import layers

from batchflow_lite.models.tf.internals import gradient_order, materialized
from batchflow_lite.models.tf.kernels.chunks import Chunks, Tensors, as_matrix
from batchflow_lite.models.tf.kernels.dependence import Dependence, declare

#: A plain graph compiles this many time steps, and repeats them for a sequence of any length.
CHUNK_STEPS = 16
#: From this many products in a time step, a masked batch is taken in parts, since its long items often fit in one.
MIN_PRODUCTS_TO_DIVIDE, PARTS, MIN_PART_ROWS = 2**21, 4, 16
#: Later batches may be larger than the first.
MIN_CHUNK_ROWS = 8
_LAYERS = (layers.LSTM, layers.GRU, layers.SimpleRNN, layers.RNN)
_CELLS = (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell)


class Cell(NamedTuple):
    """What a cell does after its two matrix products."""

    kind: type
    activation: Callable[[tf.Tensor], tf.Tensor]
    recurrent_activation: Callable[[tf.Tensor], tf.Tensor]

    def gates(self, projected: tf.Tensor, recurrent: tf.Tensor) -> Tensors:
        """All that `advance` needs of the two products. Only a GRU needs them apart."""
        return [projected, recurrent] if self.kind is layers.GRUCell else [projected + recurrent]

    def advance(self, gates: Tensors, states: Tensors, mask: tf.Tensor | None = None) -> Tensors:
        if self.kind is layers.LSTMCell:
            write, forget, candidate, output = tf.split(gates[0], 4, axis=1)
            gate = self.recurrent_activation
            carry = gate(forget) * states[1] + gate(write) * self.activation(candidate)
            new = [gate(output) * self.activation(carry), carry]
        elif self.kind is layers.GRUCell:
            inputs, recurrent = (tf.split(each, 3, axis=1) for each in gates)
            keep, reset = (self.recurrent_activation(inputs[number] + recurrent[number]) for number in (0, 1))
            new = [keep * states[0] + (1 - keep) * self.activation(inputs[2] + reset * recurrent[2])]
        else:
            new = [self.activation(gates[0])]
        return new if mask is None else [tf.where(mask, each, old) for each, old in zip(new, states, strict=True)]


def inner_loop(
    batch_size: int | None,
    original: Callable[..., Any],
    layer: Any,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    """Stands in for `RNN.inner_loop`. In a plain graph, give the usual `batch_size` to have XLA compile the loop."""
    if not _is_plain(layer, sequences, mask, training):
        return original(layer, sequences, initial_state, mask, training)
    cell, states = layer.cell, [tf.convert_to_tensor(each) for each in tf.nest.flatten(initial_state)]
    kernel, recurrent_kernel = map(tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel))
    bias = tf.convert_to_tensor(cell.bias) if cell.use_bias else tf.zeros(kernel.shape[1], kernel.dtype)
    order = gradient_order([sequences, *states, kernel, recurrent_kernel, bias])
    if order > 1:
        return original(layer, sequences, initial_state, mask, training)
    given = [sequences, mask, states]
    if training and cell.dropout:
        sequences *= cell.get_dropout_mask(sequences[:, 0])[:, None]
    sequences = _time_major(sequences, layer.go_backwards)
    mask = None if mask is None else _time_major(tf.cast(mask, tf.bool)[..., None], layer.go_backwards)
    bias, *recurrent_bias = tf.unstack(bias) if bias.shape.rank == 2 else [bias]
    passes = _passes(layer, sequences, mask, batch_size, has_gradient=order == 1)
    weights = [kernel, bias, recurrent_kernel, *recurrent_bias]
    outputs, *states = _recur(passes, sequences, mask, states, weights, has_gradient=order == 1)
    last = states[0]
    if mask is not None:  # a masked step repeats the output before it, which is zero until the first real step
        is_zeroed = layer.zero_output_for_mask
        outputs = tf.where(mask if is_zeroed else tf.cumsum(tf.cast(mask, tf.int32)) > 0, outputs, 0)
        last = tf.where(mask[-1] if is_zeroed else tf.reduce_any(mask, 0), last, 0)
    results = last, tf.transpose(outputs, (1, 0, 2)), states
    declare(Dependence.BY_ITEM, results, given)
    return results


def _is_plain(layer: Any, sequences: Any, mask: Any, training: Any) -> bool:
    cell = layer.cell
    return bool(
        type(layer) in _LAYERS
        and type(cell) in _CELLS
        and getattr(cell, "reset_after", True)
        and getattr(cell, "implementation", 2) == 2
        and not (cell.recurrent_dropout or layer.unroll or tf.is_tensor(training))
        and isinstance(sequences, tf.Tensor)
        and sequences.shape.rank == 3
        and sequences.dtype == cell.compute_dtype == cell.variable_dtype
        and (mask is None or (isinstance(mask, tf.Tensor) and mask.shape.rank == 2))
        and all(
            getattr(getattr(cell, name, tf.tanh), "__module__", "").startswith(("keras.", "tensorflow."))
            and not isinstance(getattr(cell, name, None), layers.Layer)
            for name in ("activation", "recurrent_activation")
        )
    )


def _time_major(values: tf.Tensor, reverse: bool) -> tf.Tensor:
    values = tf.transpose(values, (1, 0, 2))
    return tf.reverse(values, [0]) if reverse else values


def _recur(
    passes: Sequence[Callable[..., Scanned]],
    sequences: tf.Tensor,
    mask: tf.Tensor | None,
    states: Tensors,
    weights: Tensors,
    has_gradient: bool,
) -> Tensors:
    """The output at each time step, and the last states."""
    forward, backward = passes

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def recur(*tensors: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
        inputs, *others = map(tf.stop_gradient, tensors)  # or the tape would differentiate the loop as well
        first, own = others[: len(states)], others[len(states) :]
        last, (outputs, *saved), _ = forward(own, first, [inputs], mask)

        def gradient(of_outputs: tf.Tensor, *of_last: tf.Tensor) -> Tensors:
            upstream = [tf.convert_to_tensor(each) for each in (of_outputs, *of_last)]
            of_first, of_inputs, of_weights = backward(own, upstream[1:], [inputs, upstream[0], *saved], mask)
            return [tf.raw_ops.PreventGradient(input=each) for each in (*of_inputs, *of_first, *of_weights)]

        return [outputs, *last], gradient

    if has_gradient:
        return list(recur(sequences, *states, *weights))
    last, outputs, _ = forward(weights, states, [sequences], mask)
    return [*outputs, *last]


#: The states after a run of time steps, what it gives for each step, and what it sums over them.
Scanned = tuple[Tensors, Tensors, Tensors]


def _forward(
    cell: Cell, saves: bool, weights: Tensors, states: Tensors, sequences: Tensors, mask: tf.Tensor | None
) -> Scanned:
    """Gives each step's output and, if it `saves`, the states before that step and its gates."""
    kernel, bias, recurrent_kernel, *recurrent_bias = weights

    def step(states: Tensors, projected: tf.Tensor, *mask: tf.Tensor) -> tuple[Tensors, Tensors]:
        gates = cell.gates(projected + bias, sum(recurrent_bias, states[0] @ recurrent_kernel))
        new = cell.advance(gates, states, *mask)
        return new, [new[0], *states, *gates] if saves else new[:1]

    return *_scan(step, states, [_project(sequences[0], kernel), *([] if mask is None else [mask])]), []


def _backward(
    cell: Cell, _: bool, weights: Tensors, upstream: Tensors, sequences: Tensors, mask: tf.Tensor | None
) -> Scanned:
    """Gives the gradients of the first states, of the inputs and of the weights."""
    (kernel, _, recurrent_kernel, *recurrent_bias), count = weights, len(upstream)
    inputs, of_outputs, *saved = sequences
    transposed = tf.transpose(recurrent_kernel)

    def step(upstream: Tensors, of_output: tf.Tensor, *rest: tf.Tensor) -> tuple[Tensors, Tensors]:
        states, gates = list(rest[:count]), list(rest[count : len(saved)])
        new = cell.advance(gates, states, *rest[len(saved) :])
        found = tf.gradients(new, states + gates, [upstream[0] + of_output, *upstream[1:]])
        through_kernel = found[-1] @ transposed
        of_output = through_kernel if found[0] is None else found[0] + through_kernel
        return [of_output, *found[1:count]], found[count:]

    of_first, of_gates = _scan(step, upstream, [of_outputs, *saved, *([] if mask is None else [mask])], reverse=True)
    of_projected, of_recurrent = as_matrix(of_gates[0]), as_matrix(of_gates[-1])
    of_weights = [
        tf.matmul(as_matrix(inputs), of_projected, transpose_a=True),
        tf.reduce_sum(of_projected, 0),
        tf.matmul(as_matrix(saved[0]), of_recurrent, transpose_a=True),
        *(tf.reduce_sum(of_recurrent, 0) for _ in recurrent_bias),
    ]
    return of_first, [_project(of_gates[0], tf.transpose(kernel))], of_weights


def _project(values: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(values)
    projected = tf.reshape(as_matrix(values) @ kernel, (shape[0], shape[1], kernel.shape[1]))
    return tf.ensure_shape(projected, (*values.shape[:2], kernel.shape[1]))


def _scan(
    step: Callable[..., tuple[Tensors, Tensors]], states: Tensors, sequences: Sequence[tf.Tensor], reverse: bool = False
) -> tuple[Tensors, Tensors]:
    """Call `step(states, *rows)` along the first axis. It returns new states and some values, which are stacked."""
    length = sequences[0].shape[0] or tf.shape(sequences[0])[0]
    specs = [tf.TensorSpec(each.shape[1:], each.dtype) for each in sequences]
    shapes = [tf.TensorSpec(each.shape, each.dtype) for each in states]
    traced = tf.function(step, autograph=False).get_concrete_function(shapes, *specs)

    def body(number: tf.Tensor, states: Tensors, arrays: list[tf.TensorArray]) -> Any:
        time = length - 1 - number if reverse else number
        # XLA does not vectorize a kernel into which it has fused a slice at a computed place.
        new, values = traced(states, *materialized([tf.gather(each, time) for each in sequences]))
        new = [tf.ensure_shape(each, old.shape) for each, old in zip(new, states, strict=True)]
        return number + 1, new, [array.write(time, each) for array, each in zip(arrays, values, strict=True)]

    arrays = [tf.TensorArray(each.dtype, length, element_shape=each.shape) for each in traced.structured_outputs[1]]
    _, states, arrays = tf.while_loop(
        lambda number, *_: number < length, body, (0, states, arrays), parallel_iterations=1
    )
    return states, [each.stack() for each in arrays]


@functools.lru_cache(maxsize=32)
def _compiled(function: Callable[..., Scanned], cell: Cell, saves: bool) -> Callable[..., Scanned]:
    """One for all layers, so that those of one shape compile once."""
    return tf.function(  # type: ignore[no-any-return]
        lambda *tensors: function(cell, saves, *tensors), jit_compile=True, autograph=False
    )


def _in_chunks(
    compiled: Callable[..., Scanned],
    chunks: Chunks,
    reverse: bool,
    weights: Tensors,
    states: Tensors,
    sequences: Tensors,
    mask: tf.Tensor | None,
) -> Scanned:
    last, (joined, *saved), sums = chunks.scan(functools.partial(compiled, weights), states, sequences, reverse)
    last = [tf.ensure_shape(each, old.shape) for each, old in zip(last, states, strict=True)]
    return last, [tf.ensure_shape(joined, (*sequences[0].shape[:2], None)), *saved], sums


def _passes(
    layer: Any, sequences: tf.Tensor, mask: tf.Tensor | None, batch_size: int | None, has_gradient: bool
) -> list[Callable[..., Scanned]]:
    """The forward and the backward pass."""
    own = layer.cell
    cell = Cell(type(own), own.activation, getattr(own, "recurrent_activation", own.activation))
    if not batch_size:
        return [functools.partial(each, cell, has_gradient) for each in (_forward, _backward)]
    compiled = [_compiled(each, cell, has_gradient) for each in (_forward, _backward)]
    if sequences.shape.is_fully_defined():
        return compiled
    rows = max(MIN_CHUNK_ROWS, batch_size)
    if mask is not None and rows * math.prod(own.recurrent_kernel.shape) >= MIN_PRODUCTS_TO_DIVIDE:
        rows = min(rows, max(MIN_PART_ROWS, math.ceil(rows / PARTS)))
    is_real = tf.ones(tf.shape(sequences)[:2], tf.bool) if mask is None else mask[..., 0]
    repeats_outputs = layer.return_sequences and not layer.zero_output_for_mask
    chunks = Chunks(is_real, sequences.shape[0] or CHUNK_STEPS, rows, keeps_tail=repeats_outputs)
    return [
        functools.partial(_in_chunks, each, chunks, reverse)
        for reverse, each in zip((False, True), compiled, strict=True)
    ]
