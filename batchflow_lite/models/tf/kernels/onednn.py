"""oneDNN's kernels for convolutions, on the CPUs where TensorFlow has them but leaves them off."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from batchflow_lite.models.tf import internals

_OPERATIONS = (
    "Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput",
    "Conv3D", "Conv3DBackpropFilterV2", "Conv3DBackpropInputV2",
    "DepthwiseConv2dNative", "DepthwiseConv2dNativeBackpropFilter", "DepthwiseConv2dNativeBackpropInput",
    "FusedBatchNormV3", "FusedBatchNormGradV3",
)  # fmt: skip
#: For fewer values than this, the others take less time than oneDNN needs to start. Full convolutions always gain.
MIN_VALUES = 2**17


def onednn_kernels(batch_size: int) -> AbstractContextManager[Any]:
    """Trace with those kernels where they pay, for batches of about this size. If oneDNN is on, it picks them."""
    if internals.uses_onednn():
        return nullcontext()
    return internals.with_onednn_operations(_available(), functools.partial(_pays, batch_size))


@functools.cache
def _available() -> frozenset[str]:
    return frozenset(filter(internals.register_onednn_operation, _OPERATIONS))


def is_small(tensor: tf.Tensor, batch_size: int) -> bool:
    """Whether it has too few values for oneDNN to pay, if an axis of unknown length has `batch_size`."""
    return math.prod(size or batch_size for size in (tensor.shape if tensor.shape.rank else ())) < MIN_VALUES


def _pays(batch_size: int, name: str, inputs: Sequence[tf.Tensor], attributes: Mapping[str, Any]) -> bool:
    is_large = not all(is_small(each, batch_size) for each in inputs)
    return _is_plain(attributes) and (is_large or name.startswith("Conv"))


def _is_plain(attributes: Mapping[str, Any]) -> bool:
    def text(name: str, default: bytes) -> bytes:
        return attributes[name].s if name in attributes else default

    return bool(
        attributes["T"].type == tf.float32.as_datatype_enum
        and text("data_format", b"NHWC").endswith(b"C")
        and text("padding", b"SAME") in (b"SAME", b"VALID")
        and ("dilations" not in attributes or set(attributes["dilations"].list.i) == {1})
    )
