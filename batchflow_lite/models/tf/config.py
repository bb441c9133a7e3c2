"""The keys of a `TFModel` config, and its `inputs`."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.models.fused.feeds import InputConfig

BLOCKS = ("initial_block", "body", "head")
#: The keys that `TFModel` reads itself.
KEYS = (
    "inputs", "loss", "loss_weights", "optimizer", "decay", "predictions", "output",
    "clip_norm", "clip_value", "microbatch", "frozen", "mixed_precision", "device", "jit_compile",
)  # fmt: skip


def apply_input_config(tensor: Any, config: InputConfig) -> Any:
    """A fed tensor after the `dtype` and `transform` of its config."""
    if config.dtype is not None:
        tensor = keras.ops.cast(tensor, tf.as_dtype(config.dtype).name)
    if config.transform == "ohe":
        labels = tensor[..., 0] if len(tensor.shape) > 1 and tensor.shape[-1] == 1 else tensor
        return keras.ops.one_hot(keras.ops.cast(labels, "int32"), config.classes)
    return config.transform(tensor) if callable(config.transform) else tensor
