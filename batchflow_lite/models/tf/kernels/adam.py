"""Adam as one operation, in place of two dozen of Keras's, and with no dense gradient for an embedding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from keras.optimizers import Adam, AdamW

from batchflow_lite.models.tf.internals import adam_slots, is_in_xla, materialized

#: A smaller weight gains less from a flat update than its further kernels cost.
MIN_FLAT_SIZE = 2**13


def update_step(original: Callable[..., Any], optimizer: Any, gradient: Any, variable: Any, learning_rate: Any) -> None:
    """Stands in for `Adam.update_step`."""
    if not _is_plain(optimizer, gradient, variable):
        original(optimizer, gradient, variable, learning_rate)
        return
    betas, slots = (optimizer.beta_1, optimizer.beta_2), adam_slots(optimizer, variable)
    if isinstance(gradient, tf.IndexedSlices):
        # The rows go into the moments first, scaled up by the decay that follows. As in Keras, an id that a batch
        # repeats adds each of its squares.
        for slot, beta, values in zip(slots, betas, (gradient.values, tf.square(gradient.values)), strict=True):
            slot.scatter_add(tf.IndexedSlices(values * ((1 - beta) / beta), gradient.indices))
        gradient = tf.zeros(variable.shape)
    step, rate = tf.cast(optimizer.iterations + 1, tf.float32), tf.cast(learning_rate, tf.float32)
    if is_in_xla() and math.prod(variable.shape) >= MIN_FLAT_SIZE:
        rate *= tf.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
        _update_flat([variable, *slots], gradient, rate, betas, optimizer.epsilon)
        return
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=slots[0].handle,
        v=slots[1].handle,
        beta1_power=betas[0] ** step,
        beta2_power=betas[1] ** step,
        lr=rate,
        beta1=betas[0],
        beta2=betas[1],
        epsilon=optimizer.epsilon,
        grad=gradient,
    )


def _update_flat(variables: Sequence[Any], gradient: Any, rate: Any, betas: Sequence[float], epsilon: float) -> None:
    """XLA vectorizes only along the last axis, and badly if that is short, as an embedding's is."""
    weight, first, second, gradient = materialized([tf.reshape(each, [-1]) for each in (*variables, gradient)])
    first += (gradient - first) * (1 - betas[0])
    second += (tf.square(gradient) - second) * (1 - betas[1])
    weight -= first * rate / (tf.sqrt(second) + epsilon)
    for variable, value in zip(variables, materialized([weight, first, second]), strict=True):
        variable.assign(tf.reshape(value, variable.shape))


def _is_plain(optimizer: Any, gradient: Any, variable: Any) -> bool:
    return bool(
        type(optimizer) in (Adam, AdamW)
        and not optimizer.amsgrad
        and all(isinstance(each, float) and each > 0 for each in (optimizer.beta_1, optimizer.beta_2))
        and isinstance(gradient, tf.Tensor | tf.IndexedSlices)
        and gradient.dtype == variable.dtype == "float32"
    )
