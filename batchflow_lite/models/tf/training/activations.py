"""Telling from a traced output whether it holds probabilities, by following the range of its values."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from batchflow_lite.models.tf.internals import has_logits

#: These keep each row of values together.
_RESHAPES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "StopGradient")
#: Their values lie within those of their first input.
_SELECTIONS = ("Transpose", "StridedSlice", "Slice", "Split", "Unpack", "GatherV2", "Tile", "Mean", "Max", "Min")
_POOLS = ("AvgPool", "MaxPool", "ResizeBilinear", "ResizeNearestNeighbor")
_JOINS = ("Pack", "ConcatV2", "SelectV2")
_PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv", "Sum")
_ARITHMETIC = ("AddV2", "Sub", "Mul", "RealDiv", "Neg")
_FIXED_RANGES = {"Tanh": (-1, 1), "Relu6": (0, 6), "Relu": (0, math.inf), "Exp": (0, math.inf)}
MAX_DEPTH = 30
_ROUNDING = 1e-6
#: How far from 1 probabilities may sum, in half precision too.
TOLERANCE = 0.02


class OutputRange(NamedTuple):
    """What is known of a tensor's values."""

    low: float = -math.inf
    high: float = math.inf
    #: `'Softmax'` and `'Sigmoid'`, if the values are computed from those.
    sources: frozenset[str] = frozenset()
    #: It is a softmax or a sigmoid, at most reshaped.
    is_direct: bool = False
    #: It comes from a layer with no activation.
    is_linear: bool = False
    #: It is a constant, or one sigmoid scaled and shifted by constants, so its values do span the range.
    is_exact: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether all values lie from 0 to 1."""
        return self.low >= -_ROUNDING and self.high <= 1 + _ROUNDING

    @property
    def looks_like_probabilities(self) -> bool:
        """A weighted sum of probabilities is not provably bounded, so this may be a guess."""
        if self.is_exact and self.high > 1 + TOLERANCE:
            return False
        is_mixture = "Softmax" in self.sources or (bool(self.sources) and self.high < math.inf)
        return self.is_bounded or (self.low >= -_ROUNDING and is_mixture)


def activation_of(output: tf.Tensor) -> OutputRange:
    if tf.executing_eagerly():
        is_softmax = has_logits(output) and output.shape[-1] > 1 and np.allclose(np.sum(output, -1), 1, atol=1e-2)
        return _direct("Softmax" if is_softmax else "Sigmoid") if has_logits(output) else OutputRange()
    known: dict[str, OutputRange] = {}

    def visit(tensor: tf.Tensor, depth: int) -> OutputRange:
        if tensor.name not in known:
            floats = (each for each in tensor.op.inputs if each.dtype.is_floating)
            is_followed = depth < MAX_DEPTH and tensor.op.type not in ("Softmax", "Sigmoid", *_FIXED_RANGES)
            known[tensor.name] = _combine(tensor, [visit(each, depth + 1) for each in floats if is_followed])
        return known[tensor.name]

    return visit(output, 0)


def _direct(kind: str) -> OutputRange:
    return OutputRange(0, 1, frozenset([kind]), is_direct=True, is_exact=kind == "Sigmoid")


def _combine(tensor: tf.Tensor, inputs: list[OutputRange]) -> OutputRange:
    kind = tensor.op.type
    if kind == "Softmax" and tensor.shape[-1] == 1:
        return OutputRange(1, 1, frozenset([kind]), is_direct=True)
    if kind in ("Softmax", "Sigmoid"):
        return _direct(kind)
    if kind in _FIXED_RANGES:
        return OutputRange(*_FIXED_RANGES[kind])
    if kind == "Const" and (values := tf.get_static_value(tensor)).size:
        return OutputRange(float(values.min()), float(values.max()), is_exact=True)
    if not inputs:
        return OutputRange(0, 1) if kind == "Cast" and tensor.op.inputs[0].dtype.is_bool else OutputRange()
    if kind in _RESHAPES:
        return inputs[0]
    if kind == "RealDiv" and _is_normalization(tensor.op) and inputs[0].low >= 0:
        return OutputRange(0, 1, frozenset(["Softmax"]))
    low, high = _range(kind, inputs)
    is_linear = low == -math.inf and (kind.startswith(_PRODUCTS) or any(each.is_linear for each in inputs))
    # What a layer with weights makes of probabilities is no longer made of them.
    sources = frozenset().union(*(each.sources for each in inputs)) if low > -math.inf else frozenset()
    is_exact = kind in _ARITHMETIC + _SELECTIONS + _POOLS and all(each.is_exact for each in inputs)
    is_exact &= sum(bool(each.sources) for each in inputs) <= 1
    return OutputRange(low, high, sources, is_linear=is_linear and kind != "RealDiv", is_exact=is_exact)


def _is_normalization(division: tf.Operation) -> bool:
    above, below = division.inputs
    return bool(below.op.type == "Sum" and below.op.inputs[0] is above)


def _range(kind: str, inputs: list[OutputRange]) -> tuple[float, float]:
    lows, highs = [each.low for each in inputs], [each.high for each in inputs]
    if kind in _SELECTIONS + _POOLS + _JOINS:
        return min(lows), max(highs)
    if kind in ("AddV2", "AddN", "BiasAdd"):
        return sum(lows), sum(highs)
    if kind in ("Maximum", "Minimum"):
        choose = max if kind == "Maximum" else min
        return choose(lows), choose(highs)
    if kind == "Sub" and len(inputs) == 2:
        return lows[0] - highs[1], highs[0] - lows[1]
    if kind == "Neg":
        return -highs[0], -lows[0]
    if kind == "RealDiv" and (lows[1] >= 0 or highs[1] < 0):  # a product with the reciprocal
        kind, (lows[1], highs[1]) = "Mul", (1 / each if each else math.inf for each in (highs[1], lows[1]))
    if kind == "Mul":
        corners = [a * b if a and b else 0 for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
        return min(corners), max(corners)
    if kind.startswith(_PRODUCTS) and min(lows) >= 0:  # sums of some number of terms
        return 0, np.finfo(np.float32).max.item() if max(highs) < math.inf else math.inf
    return -math.inf, math.inf
