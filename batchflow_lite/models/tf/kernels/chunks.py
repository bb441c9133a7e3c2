"""Sequences of any number and length as chunks of one shape, since XLA compiles each shape anew."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

Tensors = list[tf.Tensor]


class Chunks:
    """Each chunk has some consecutive time steps of some items. Items are left out of those where they are masked.

    Args:
        mask: For each time step and item, whether it is real.
        steps: The time steps in a chunk.
        rows: The items in a chunk.
        keeps_tail: Keep an item in all the chunks after its first, even where it is masked.
    """

    def __init__(self, mask: tf.Tensor, steps: int, rows: int, keeps_tail: bool) -> None:
        self._length, self._items = length, items = tf.unstack(tf.shape(mask))
        padded = tf.pad(tf.cast(mask, tf.int32), [[0, -length % steps], [0, 0]])
        is_kept = tf.reduce_max(tf.reshape(padded, (-(-length // steps), steps, items)), 1)
        is_kept = tf.minimum(tf.cumsum(is_kept), 1) if keeps_tail else is_kept
        counts = -(-tf.reduce_sum(is_kept, 1) // rows)
        self._count = tf.reduce_sum(counts)
        places = tf.cumsum(counts, exclusive=True)[:, None] * rows + tf.cumsum(is_kept, 1, exclusive=True)
        places = tf.where(is_kept > 0, places, -1)

        def by_chunk(numbers: tf.Tensor) -> tf.Tensor:
            """The number of each row of each chunk, which is -1 where no item fills it."""
            placed = tf.math.unsorted_segment_sum(
                tf.broadcast_to(numbers + 1, tf.shape(places)), places, self._count * rows
            )
            return tf.reshape(placed - 1, (-1, 1, rows))

        item = by_chunk(tf.range(items))
        time = by_chunk(tf.range(0, length, steps)[:, None]) + tf.range(steps)[:, None]
        is_real = (item >= 0) & (time < length)
        #: For each chunk, its rows among the states. One past the last item stands for no item.
        self._rows = item[:, 0] % (items + 1)
        #: For each chunk, its positions among all the time steps of all the items. One past the last is no position.
        self._positions = tf.ensure_shape(tf.where(is_real, time * items + item, length * items), (None, steps, rows))
        self._mask = tf.gather(_with_zero_row(mask[..., None]), self._positions)

    def scan(
        self,
        function: Callable[[Tensors, Tensors, tf.Tensor], tuple[Tensors, Tensors, Tensors]],
        states: Tensors,
        sequences: Sequence[tf.Tensor | tf.TensorArray],
        reverse: bool,
    ) -> tuple[Tensors, list[tf.Tensor | tf.TensorArray], Tensors]:
        """Call `function(states, sequences, mask)` on each chunk. It returns new states, sequences and terms to sum.

        Its first sequence is joined again, with zeros where no chunk was. The others stay in chunks, for another scan.
        """
        sources = [each if isinstance(each, tf.TensorArray) else _with_zero_row(each) for each in sequences]

        def take(number: tf.Tensor, states: Tensors) -> tuple[Tensors, Tensors, Tensors]:
            rows, positions, mask = (tf.gather(each, number) for each in (self._rows, self._positions, self._mask))
            chunk = [
                each.read(number) if isinstance(each, tf.TensorArray) else tf.gather(each, positions)
                for each in sources
            ]
            new, values, terms = function([tf.gather(each, rows) for each in states], chunk, mask)
            pairs = zip(states, new, strict=True)
            return [tf.tensor_scatter_nd_update(old, rows[:, None], each) for old, each in pairs], values, terms

        states = list(map(_with_zero_row, states))
        specs = [tf.TensorSpec((None, each.shape[1]), each.dtype) for each in states]
        traced = tf.function(take, autograph=False).get_concrete_function(tf.TensorSpec((), tf.int32), specs)

        def body(done: tf.Tensor, states: Tensors, arrays: list[tf.TensorArray], sums: Tensors) -> tuple[object, ...]:
            number = self._count - 1 - done if reverse else done
            states, values, terms = traced(number, states)
            arrays = [array.write(number, each) for array, each in zip(arrays, values, strict=True)]
            return done + 1, states, arrays, [total + each for total, each in zip(sums, terms, strict=True)]

        _, values, terms = traced.structured_outputs
        start = (
            0,
            [tf.raw_ops.PlaceholderWithDefault(input=each, shape=(None, each.shape[1])) for each in states],
            [tf.TensorArray(each.dtype, self._count, element_shape=each.shape) for each in values],
            [tf.zeros(each.shape, each.dtype) for each in terms],
        )
        _, states, (first, *others), sums = tf.while_loop(
            lambda done, *_: done < self._count, body, start, parallel_iterations=1
        )
        joined = tf.math.unsorted_segment_sum(first.stack(), self._positions, self._length * self._items + 1)
        joined = tf.reshape(joined[:-1], (self._length, self._items, values[0].shape[-1]))
        return [each[:-1] for each in states], [joined, *others], sums


def _with_zero_row(values: tf.Tensor) -> tf.Tensor:
    return tf.pad(as_matrix(values), [[0, 1], [0, 0]])


def as_matrix(values: tf.Tensor) -> tf.Tensor:
    """A matrix with the last axis as its columns."""
    return tf.reshape(values, (-1, values.shape[-1]))
