"""oneDNN's kernels for convolutions, on the CPUs where TensorFlow has them but leaves them off."""

from __future__ import annotations

import functools
from collections.abc import Mapping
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


def onednn_kernels() -> AbstractContextManager[Any]:
    """Trace with those kernels. Where oneDNN is on, TensorFlow picks them itself."""
    return nullcontext() if internals.uses_onednn() else internals.with_onednn_operations(_available(), _is_plain)


@functools.cache
def _available() -> frozenset[str]:
    return frozenset(filter(internals.register_onednn_operation, _OPERATIONS))


def _is_plain(attributes: Mapping[str, Any]) -> bool:
    def text(name: str, default: bytes) -> bytes:
        return attributes[name].s if name in attributes else default

    return bool(
        attributes["T"].type == tf.float32.as_datatype_enum
        and text("data_format", b"NHWC").endswith(b"C")
        and text("padding", b"SAME") in (b"SAME", b"VALID")
        and ("dilations" not in attributes or set(attributes["dilations"].list.i) == {1})
    )
