"""The `predictions` and `output` configs: what a step can fetch besides the loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.tf.losses import activation_of, align, fits, masked_mean

ACCURACY = "accuracy"


def _is_binary(output: tf.Tensor) -> bool:
    """Whether each unit is a yes or a no of its own. The step marks an output whose loss says so."""
    is_single = output.shape.rank == 1 or output.shape[-1] == 1
    return bool(is_single or getattr(output, "is_binary", False) or activation_of(output) == "Sigmoid")


def _proba(output: tf.Tensor) -> tf.Tensor:
    if activation_of(output) is not None:
        return output
    return tf.sigmoid(output) if _is_binary(output) else tf.nn.softmax(output)


def _labels(output: tf.Tensor) -> tf.Tensor:
    if not _is_binary(output):
        return tf.argmax(output, -1)
    positive = tf.cast(_proba(output) >= 0.5, tf.int64)
    return positive[..., 0] if output.shape.rank > 1 and output.shape[-1] == 1 else positive


def accuracy(targets: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """The share of a batch's labels that are predicted."""
    predicted = _labels(output)
    if not _is_binary(output) and fits(targets, output):
        targets = tf.argmax(align(targets, output), -1)
    return masked_mean(tf.cast(tf.cast(align(targets, predicted), tf.int64) == predicted, tf.float32), output)


_BUILT_IN: dict[str, Any] = {
    "proba": _proba,
    "labels": _labels,
    "sigmoid": tf.sigmoid,
    "softplus": tf.nn.softplus,
    ACCURACY: ACCURACY,  # needs the targets too, so the step applies it
}


def read_operations(predictions: Any, output: Any) -> dict[str, Callable[[tf.Tensor], tf.Tensor] | str]:
    """Functions of the network's output, by the name under which each is fetched."""
    operations = _BUILT_IN | {"predictions": tf.identity if predictions is None else _find(predictions)}
    for prefix, listed in output.items() if isinstance(output, Mapping) else [("ops", output)]:
        for each in listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]:
            name = each if isinstance(each, str) else getattr(each, "__name__", "<lambda>")
            if prefix != "ops":  # {'odds': f} is fetched as 'odds'; {'raw': [f, g]} as 'raw_f' and 'raw_g'
                name = f"{prefix}_{name}" if isinstance(listed, list | tuple) else prefix
            operations[name] = _find(each)
    return operations


def _find(operation: Any) -> Any:
    if callable(operation):
        return operation
    check_names("output", [operation], _BUILT_IN)
    return _BUILT_IN[operation]
