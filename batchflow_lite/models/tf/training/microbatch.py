"""Dividing a batch: what allows it, and computing gradients a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from batchflow_lite.models.tf.internals import count_added_losses, layers_in, mask_of
from batchflow_lite.models.tf.training.optimizers import map_values
from batchflow_lite.models.tf.training.outputs import Output

DIVIDED = "With several devices or 'microbatch'"
#: Keras divides these by the batch size, which makes an activity's a mean over items.
_ADDITIVE_REGULARIZERS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class BackwardPass(NamedTuple):
    loss: tf.Tensor
    output: Any
    gradients: list[Any]


def check_can_be_divided(model: keras.Model, outputs: Iterable[Output], tensors: Any, is_microbatch: bool) -> None:
    """Refuse a model, just called on a part of a batch, unless the parts add up to the whole batch's step."""
    for loss in (loss for each in outputs for loss in each.losses):
        if loss.is_mean_over_items is False:
            raise ValueError(f"{DIVIDED}, the loss must be a mean over items, and this {loss.name} is not.")
    if any(mask_of(each) is not None for each in tf.nest.flatten(tensors)):
        raise ValueError(f"{DIVIDED}, the parts of a masked output cannot be weighed. Use a smaller batch instead.")
    for layer in (model, *layers_in(model)):
        if count_added_losses(layer) and type(layer.activity_regularizer) not in _ADDITIVE_REGULARIZERS:
            raise ValueError(f"{DIVIDED}, the loss must be a mean over items, and what {layer.name} adds may not be.")
        if is_microbatch and isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            raise ValueError(
                f"With 'microbatch', {layer.name} would normalize each piece and not the batch. "
                "Freeze it, use layer or group normalization, or use a smaller batch."
            )


def accumulate_gradients(
    backward: Callable[[list[tf.Tensor]], BackwardPass], tensors: Sequence[tf.Tensor], piece: int
) -> BackwardPass:
    """`backward` on a piece of the batch at a time, so that only one piece's activations are in memory."""
    size = tensors[0].shape[0]
    whole, rest = divmod(size, piece)

    def take_piece(start: Any, rows: int) -> tuple[BackwardPass, list[tf.Tensor], list[tf.Tensor]]:
        """The pass, the tensors to sum over the pieces, and those to lay end to end."""
        loss, output, gradients = backward([rows_of(each, start, rows) for each in tensors])
        gradients = [map_values(lambda values: values * (rows / size), each) for each in gradients]
        sparse = [(each.values, each.indices) for each in gradients if isinstance(each, tf.IndexedSlices)]
        dense = [each for each in gradients if isinstance(each, tf.Tensor)]
        return BackwardPass(loss, output, gradients), [loss * (rows / size), *dense], tf.nest.flatten([output, sparse])

    def add_piece(number: Any, totals: list[tf.Tensor], arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
        with tf.control_dependencies(totals):
            _, values, parts = take_piece(number * piece, piece)
        written = [array.write(number, each) for array, each in zip(arrays, parts, strict=True)]
        return number + 1, list(map(tf.add, totals, values)), written

    first, totals, parts = take_piece(0, piece)
    start = 1, totals, [tf.TensorArray(each.dtype, whole).write(0, each) for each in parts]
    _, totals, arrays = tf.while_loop(lambda number, *_: number < whole, add_piece, start, parallel_iterations=1)
    joined = [
        tf.reshape(array.stack(), (-1, *keras.ops.shape(like)[1:])) for array, like in zip(arrays, parts, strict=True)
    ]
    if rest:
        with tf.control_dependencies(totals):
            _, values, parts = take_piece(whole * piece, rest)
        totals, joined = (
            list(map(tf.add, totals, values)),
            [tf.concat(each, 0) for each in zip(joined, parts, strict=True)],
        )

    summed, laid = iter(totals), iter(joined)
    output = tf.nest.map_structure(lambda like: tf.ensure_shape(next(laid), (size, *like.shape[1:])), first.output)

    def gradient_like(like: Any) -> Any:
        if isinstance(like, tf.IndexedSlices):
            return tf.IndexedSlices(next(laid), next(laid), like.dense_shape)
        return None if like is None else next(summed)

    return BackwardPass(next(summed), output, list(map(gradient_like, first.gradients)))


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
