"""Batch normalization and Adam as TensorFlow's fused kernels, each in place of a dozen of Keras's operations.

They are for plain graphs on a CPU. XLA fuses Keras's operations itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras.layers import BatchNormalization
from keras.optimizers import Adam, AdamW

from batchflow_lite.models.tf.internals import adam_slots, replaced_while_tracing

#: The kernel raises a smaller epsilon to this.
_MIN_EPSILON = 1.001e-5


@contextmanager
def fused_kernels() -> Iterator[None]:
    """Trace with the forms in this module."""
    with (
        replaced_while_tracing(BatchNormalization, "call", _normalize),
        replaced_while_tracing(Adam, "update_step", _adam),
    ):
        yield


def _adam(original: Callable[..., Any], optimizer: Any, gradient: Any, variable: Any, learning_rate: Any) -> None:
    is_dense = isinstance(gradient, tf.Tensor) and gradient.dtype == variable.dtype == "float32"
    if type(optimizer) not in (Adam, AdamW) or optimizer.amsgrad or not is_dense:
        original(optimizer, gradient, variable, learning_rate)
        return
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    momentum, velocity = adam_slots(optimizer, variable)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=momentum.handle,
        v=velocity.handle,
        beta1_power=optimizer.beta_1**step,
        beta2_power=optimizer.beta_2**step,
        lr=tf.cast(learning_rate, tf.float32),
        beta1=optimizer.beta_1,
        beta2=optimizer.beta_2,
        epsilon=optimizer.epsilon,
        grad=gradient,
    )


def _normalize(original: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if mask is not None or tf.is_tensor(training) or not _is_plain(layer, inputs):
        return original(layer, inputs, training=training, mask=mask)
    mean, variance = layer.moving_mean.value, layer.moving_variance.value
    scale = layer.gamma.value if layer.scale else tf.ones(mean.shape)
    offset = layer.beta.value if layer.center else tf.zeros(mean.shape)
    normalize = tf.compat.v1.nn.fused_batch_norm
    if not (training and layer.trainable):
        return normalize(inputs, scale, offset, mean, variance, layer.epsilon, is_training=False)[0]
    outputs, batch_mean, unbiased = normalize(inputs, scale, offset, epsilon=layer.epsilon)
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
    biased = unbiased * (count - 1) / count  # which is the one that Keras keeps
    for moving, value in ((layer.moving_mean, batch_mean), (layer.moving_variance, biased)):
        moving.assign(moving.value * layer.momentum + value * (1 - layer.momentum))
    return outputs


def _is_plain(layer: Any, inputs: Any) -> bool:
    return bool(
        type(layer) is BatchNormalization
        and len(inputs.shape) == 4
        and layer.axis in (-1, 3)
        and inputs.dtype == layer.compute_dtype == layer.variable_dtype == "float32"
        and layer.epsilon >= _MIN_EPSILON
        and not (layer.synchronized or getattr(layer, "renorm", False))
    )
