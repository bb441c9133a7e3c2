"""Forms for a plain graph on a CPU, where each of Keras's operations is a pass over memory. XLA fuses those itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras.layers import RNN, BatchNormalization
from keras.optimizers import Adam

from batchflow_lite.models.tf.internals import replaced_while_tracing
from batchflow_lite.models.tf.kernels import adam, recurrent
from batchflow_lite.models.tf.kernels.onednn import onednn_kernels

#: The kernel raises a smaller epsilon to this.
_MIN_EPSILON = 1.001e-5


@contextmanager
def fused_kernels(batch_size: int | None) -> Iterator[None]:
    """Trace with these forms. Given the usual `batch_size`, XLA compiles the time loops of recurrent layers."""
    with (
        replaced_while_tracing(BatchNormalization, "call", _normalize),
        replaced_while_tracing(Adam, "update_step", adam.update_step),
        replaced_while_tracing(RNN, "inner_loop", functools.partial(recurrent.inner_loop, batch_size)),
        onednn_kernels(),
    ):
        yield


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
