"""Dividing a batch: what allows it, and computing gradients a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from batchflow_lite.models.tf.internals import count_added_losses, layers_in, mask_of
from batchflow_lite.models.tf.training.outputs import Output

DIVIDED = "With several devices or 'microbatch'"
#: Keras divides these by the batch size, which makes an activity's a mean over items.
_ADDITIVE_REGULARIZERS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class BackwardPass(NamedTuple):
    loss: tf.Tensor
    output: Any
    gradients: list[Any]


def check_can_be_divided(model: keras.Model, outputs: Iterable[Output], tensors: Any, in_pieces: bool) -> None:
    """Refuse a model, just called on a part of a batch, unless the parts add up to the whole batch's step."""
    for loss in (each.loss for each in outputs if each.loss is not None):
        if loss.is_mean_over_items is False:
            raise ValueError(f"{DIVIDED}, the loss must be a mean over items, and this {loss.name} is not.")
    if any(mask_of(each) is not None for each in tf.nest.flatten(tensors)):
        raise ValueError(f"{DIVIDED}, the parts of a masked output cannot be weighed. Use a smaller batch instead.")
    for layer in (model, *layers_in(model)):
        if count_added_losses(layer) and type(layer.activity_regularizer) not in _ADDITIVE_REGULARIZERS:
            raise ValueError(f"{DIVIDED}, the loss must be a mean over items, and what {layer.name} adds may not be.")
        if in_pieces and isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            raise ValueError(
                f"With 'microbatch', {layer.name} would normalize each piece and not the batch. "
                "Freeze it, use layer or group normalization, or use a smaller batch."
            )


def in_pieces(
    backward: Callable[[list[tf.Tensor]], BackwardPass], tensors: Sequence[tf.Tensor], piece: int
) -> BackwardPass:
    """`backward` on a piece of the batch at a time, so that only one piece's activations are in memory."""
    size = tensors[0].shape[0]
    whole, rest = divmod(size, piece)
    used: list[bool] = []

    def take_piece(start: Any, rows: int) -> tuple[list[tf.Tensor], Any]:
        loss, output, gradients = backward([rows_of(each, start, rows) for each in tensors])
        used[:] = [each is not None for each in gradients]
        values = [loss, *(tf.convert_to_tensor(each) for each in gradients if each is not None)]
        return [each * (rows / size) for each in values], output

    def add_piece(number: Any, start: Any, rows: int, totals: Any, outputs: Any) -> tuple[Any, Any]:
        with tf.control_dependencies(totals):
            values, output = take_piece(start, rows)
        placed = tf.nest.map_structure(lambda kept, new: kept.write(number, pad_rows(new, piece)), outputs, output)
        return [total + value for total, value in zip(totals, values, strict=True)], placed

    totals, first = take_piece(0, piece)
    count = whole + (rest > 0)
    outputs = tf.nest.map_structure(lambda each: tf.TensorArray(each.dtype, count).write(0, each), first)
    _, totals, outputs = tf.while_loop(
        lambda number, *_: number < whole,
        lambda number, *state: (number + 1, *add_piece(number, number * piece, piece, *state)),
        (1, totals, outputs),
        parallel_iterations=1,
    )
    if rest:
        totals, outputs = add_piece(whole, whole * piece, rest, totals, outputs)

    def join(kept: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
        return tf.reshape(kept.stack(), (count * piece, *keras.ops.shape(like)[1:]))[:size]

    gradients = iter(totals[1:])
    output = tf.nest.map_structure(join, outputs, first)
    return BackwardPass(totals[0], output, [next(gradients) if is_used else None for is_used in used])


def rows_of(tensor: tf.Tensor, start: Any, count: int) -> tf.Tensor:
    """`tensor[start : start + count]`, with a shape that is known even where `start` is not."""
    row_shape = list(tensor.shape[1:])
    rows = tf.slice(
        tensor, [start] + [0] * len(row_shape), [count, *(-1 if each is None else each for each in row_shape)]
    )
    return tf.ensure_shape(rows, [count, *row_shape])


def pad_rows(tensor: tf.Tensor, rows: int) -> tf.Tensor:
    """The tensor with rows of zeros added, up to `rows`."""
    if tensor.shape[0] == rows:
        return tensor
    return tf.pad(tensor, [[0, rows - tensor.shape[0]]] + [[0, 0]] * (tensor.shape.rank - 1))
