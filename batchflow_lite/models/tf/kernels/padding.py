"""Running a short batch as a full one, whose further rows repeat its first and count for nothing."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.kernels.dependence import Dependence, declare
from batchflow_lite.models.tf.training.losses import broadcast_to_rank


class Padding:
    """Says which rows of a traced batch are real. If all are, its forms give what the plain ones do.

    Args:
        count: How many rows are real.
        size: How many rows there are.
    """

    def __init__(self, count: tf.Tensor, size: int) -> None:
        self._count, self._size, self._is_real = count, size, tf.range(size) < count

    def weigh(self, output: tf.Tensor, weights: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The output and the sample weights with which a mean over items is that over the real ones."""
        if (mask := internals.mask_of(output)) is not None:
            mask = tf.cast(mask, tf.bool)
            real = tf.reshape(self._is_real, (-1, *[1] * (mask.shape.rank - 1)))
            return internals.with_logits(internals.with_mask(tf.identity(output), mask & real), output), weights
        factors = self._factors(output.dtype)
        if weights is None:
            return output, factors
        weights = tf.cast(weights, output.dtype)
        return output, weights * broadcast_to_rank(factors, weights)

    def in_batch_normalization(self) -> AbstractContextManager[Any]:
        """In this block, batch normalization takes its statistics from the real rows."""
        return internals.with_batch_moments(self._moments)

    def _moments(self, original: Callable[..., Any], layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
        axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]
        if mask is not None or 0 not in axes or inputs.shape[0] != self._size:
            return original(layer, inputs, mask)
        factors = broadcast_to_rank(self._factors(inputs.dtype), inputs)
        mean = tf.reduce_mean(inputs * factors, axes, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(inputs, tf.stop_gradient(mean)) * factors, axes)
        declare(Dependence.NONE, [mean, variance], inputs)
        return tf.reshape(mean, variance.shape), variance

    def _factors(self, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(self._is_real, dtype) * (self._size / tf.cast(self._count, dtype))
