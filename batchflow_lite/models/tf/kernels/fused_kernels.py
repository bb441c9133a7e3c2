"""Forms for a plain graph on a CPU, where each of Keras's operations is a pass over memory. XLA fuses those itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras.layers import RNN, BatchNormalization
from keras.optimizers import Adam

from batchflow_lite.models.tf.internals import ResourceVariable, gradient_order, replaced_while_tracing
from batchflow_lite.models.tf.kernels import adam, recurrent
from batchflow_lite.models.tf.kernels.convolution import Convolution
from batchflow_lite.models.tf.kernels.onednn import is_small, onednn_kernels

#: The kernel raises a smaller epsilon to this.
_MIN_EPSILON = 1.001e-5


@contextmanager
def fused_kernels(batch_size: int, xla: bool) -> Iterator[None]:
    """Trace with these forms, for batches of about this size. With `xla`, that compiles recurrent layers' loops."""
    with (
        replaced_while_tracing(BatchNormalization, "call", functools.partial(_normalize, batch_size)),
        replaced_while_tracing(Adam, "update_step", adam.update_step),
        replaced_while_tracing(RNN, "inner_loop", functools.partial(recurrent.inner_loop, batch_size if xla else None)),
        replaced_while_tracing(tf.nn, "convolution", functools.partial(_convolution, batch_size)),
        replaced_while_tracing(ResourceVariable, "scatter_add", functools.partial(_in_order, "scatter_nd_add")),
        replaced_while_tracing(ResourceVariable, "scatter_sub", functools.partial(_in_order, "scatter_nd_sub")),
        onednn_kernels(batch_size),
    ):
        yield


def _in_order(method: str, _: Any, variable: Any, sparse_delta: tf.IndexedSlices, *args: Any, **kwargs: Any) -> Any:
    """TensorFlow shares a large sparse update among threads, so the sums for a repeated id would vary by run."""
    indices = tf.convert_to_tensor(sparse_delta.indices)
    rows = tf.concat([tf.shape(indices), tf.shape(variable)[1:]], 0)
    updates = tf.broadcast_to(tf.convert_to_tensor(sparse_delta.values, variable.dtype), rows)
    return getattr(variable, method)(indices[..., None], updates)


def _convolution(batch_size: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A matrix product where only one place of the kernel meets the image, since that needs no reordering."""
    given = Convolution(*args, **kwargs)
    if not given.is_pointwise:
        return original(*args, **kwargs)
    images, kernel = given.input, tf.convert_to_tensor(given.filters)
    if not is_small(images, batch_size) and not gradient_order([images, kernel]):
        return original(*args, **kwargs)  # which is fused with the normalization and the activation after it
    *window, channels, units = kernel.shape
    if set(window) != {1}:
        kernel = kernel[tuple((width - 1) // 2 for width in window)]
    if set(given.steps) != {1}:
        images = images[(slice(None), *(slice(None, None, step) for step in given.steps))]
    product = tf.reshape(images, (-1, channels)) @ tf.reshape(kernel, (channels, units))
    return tf.ensure_shape(tf.reshape(product, (-1, *images.shape[1:-1], units)), (*images.shape[:-1], units))


def _normalize(
    batch_size: int, original: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    is_plain = mask is None and not tf.is_tensor(training) and _is_plain(layer, inputs)
    if not is_plain or (is_small(inputs, batch_size) and not (training and layer.trainable)):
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
