"""Telling from an output's autograd graph whether it holds probabilities."""

from __future__ import annotations

from typing import Any

import torch

#: These only move or pick values.
_SELECTIONS = (
    "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward", "Clone", "ToCopy",
    "Alias", "Expand", "Select", "Slice", "Index",
)  # fmt: skip
#: Of probabilities, these may or may not give probabilities.
_ARITHMETIC = (
    "AddBackward", "Sub", "Rsub", "Mul", "Div", "Sum", "Mean", "Max", "Amax", "Clamp", "Cat", "Stack", "Where",
    "MaskedFill", "Upsample", "AvgPool", "AdaptiveAvgPool",
)  # fmt: skip
#: Nothing shows what these compute: the graph is missing, or was compiled.
_OPAQUE = ("NoneType", "CompiledFunction", "CppFunction")
#: How far probabilities may stray, in half precision too.
TOLERANCE = 0.02
_SOURCES = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid", "ExpBackward0": "unknown"}


def activation_of(output: torch.Tensor) -> str:
    """`'softmax'`, `'sigmoid'`, `'linear'`, or `'unknown'` for what may or may not be probabilities."""
    node = output.grad_fn
    while _name(node).startswith(_SELECTIONS):
        node = node.next_functions[0][0]
    if _name(node) in _SOURCES:
        return _SOURCES[_name(node)]
    if _name(node).startswith(_OPAQUE):
        return "unknown" if output.min() >= 0 and output.max() <= 1 else "linear"
    pending, ends = [node], set()
    for each in pending:
        if _name(each).startswith(_SELECTIONS + _ARITHMETIC):
            pending += [earlier for earlier, _ in each.next_functions if earlier not in pending]
        elif _name(each) not in ("NoneType", "AccumulateGrad"):  # constants and weights
            ends.add(_name(each))
    return "unknown" if ends and ends <= _SOURCES.keys() else "linear"


def _name(node: Any) -> str:
    return type(node).__name__
