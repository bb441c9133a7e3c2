"""The arguments of Kur's layers, checked without TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchflow_lite.spec.nodes import Node

MAX_UNITS = 2**24
_MERGES = ("concat", "add", "multiply", "average")
_BORDERS = ("same", "valid")
_ACTIVATIONS = (
    "none", "linear", "relu", "leakyrelu", "elu", "selu", "gelu", "silu", "swish", "tanh", "sigmoid", "hard_sigmoid",
    "softmax", "softplus", "softsign",
)  # fmt: skip
_TYPES = ("float32", "float64", "int32", "int64")

Options = dict[str, Any]


def _size(node: Node) -> int:
    return int(node.integer(maximum=MAX_UNITS))


def _sizes(node: Node) -> list[int]:
    return [_size(each) for each in node.items() or [node]]


def _axis(node: Node, default: Any) -> int:
    return int(node.integer(default, minimum=-16, maximum=16))


def _window(args: Node, border: str) -> Options:
    size, strides = _sizes(args.get("size")), [_size(each) for each in args.get("strides").items()] or [1]
    if len(size) > 3:
        raise args.get("size").expected("one to three sizes")
    if len(strides) not in (1, len(size)):
        raise args.get("strides").expected(f"one stride or {len(size)}")
    strides *= len(size) // len(strides)
    return {"size": size, "strides": strides, "border": args.get("border").choice(_BORDERS, border)}


def _input(args: Node) -> Options:
    args = args.with_keys("shape", "type")
    shape = [
        None if each.value == "None" else each.integer(None, maximum=MAX_UNITS) for each in args.get("shape").items()
    ]
    return {"shape": shape or None, "type": args.get("type").choice(_TYPES, "float32")}


def _dense(args: Node) -> Options:
    args = args.with_keys("size", "flatten", short="size")
    return {"size": _sizes(args.get("size")), "flatten": args.get("flatten").flag(False)}


def _convolution(args: Node) -> Options:
    args = args.with_keys("kernels", "size", "strides", "border", "activation", "separable")
    return _window(args, "same") | {
        "kernels": _size(args.get("kernels")),
        "activation": args.get("activation").choice(_ACTIVATIONS, "none"),
        "separable": args.get("separable").flag(False),
    }


def _pool(args: Node) -> Options:
    args = args.with_keys("size", "strides", "type", "border", short="size")
    return _window(args, "valid") | {"type": args.get("type").choice(("max", "average"), "max")}


def _recurrent(args: Node) -> Options:
    args = args.with_keys("size", "type", "sequence", "bidirectional", "merge", "outer_activation")
    is_bidirectional = args.get("bidirectional").flag(False)
    if args.get("merge").value is not None and not is_bidirectional:
        raise args.get("merge").error("'merge' needs `bidirectional: yes`.")
    if args.get("merge").choice(_MERGES, None) == "concat" and _size(args.get("size")) < 2:
        raise args.get("size").error("With `merge: concat` the two directions share the size, so it must be 2 or more.")
    return {
        "size": _size(args.get("size")),
        "type": args.get("type").choice(("gru", "lstm"), "gru"),
        "sequence": args.get("sequence").flag(True),
        "bidirectional": is_bidirectional,
        "merge": args.get("merge").choice(_MERGES, "average" if is_bidirectional else None),
        "outer_activation": args.get("outer_activation").choice(_ACTIVATIONS, "relu"),
    }


def _activation(args: Node) -> Options:
    args = args.with_keys("type", "alpha", short="type")
    kind = args.get("type").choice(_ACTIVATIONS, "none")
    if args.get("alpha").value is not None and kind != "leakyrelu":
        raise args.get("alpha").error("'alpha' only applies to leakyrelu.")
    return {"type": kind, "alpha": args.get("alpha").number(0.3 if kind == "leakyrelu" else None)}


def _batch_normalization(args: Node) -> Options:
    args = args.with_keys("axis", "momentum")
    return {"axis": _axis(args.get("axis"), -1), "momentum": args.get("momentum").number(0.99, below=1)}


def _dropout(args: Node) -> Options:
    args = args.with_keys("fraction", "independent", short="fraction")
    return {"fraction": args.get("fraction").number(below=1), "independent": args.get("independent").flag(True)}


def _embedding(args: Node) -> Options:
    args = args.with_keys("vocab_size", "size")
    return {"vocab_size": _size(args.get("vocab_size")), "size": _size(args.get("size"))}


def _merge(args: Node) -> Options:
    args = args.with_keys("mode", "axis", short="mode")
    return {"mode": args.get("mode").choice(_MERGES, "concat"), "axis": _axis(args.get("axis"), -1)}


def _dimension(args: Node) -> Options:
    return {
        "dimension": args.with_keys("dimension", short="dimension").get("dimension").integer(minimum=-16, maximum=16)
    }


def _transpose(args: Node) -> Options:
    args = args.with_keys("axes", "include_batch", short="axes")
    axes = [each.integer(minimum=0) for each in args.get("axes").items()]
    if not axes or sorted(axes) != list(range(len(axes))):
        raise args.get("axes").expected("each axis once, counted from 0")
    if not args.get("include_batch").flag(False):
        return {"axes": axes}
    if axes[0]:
        raise args.get("axes").error("The batch's axis must stay first, so that each item has a result of its own.")
    return {"axes": [axis - 1 for axis in axes[1:]]}


def _nothing(args: Node) -> Options:
    return args.with_keys().entries()


#: For each layer, the function that gives its arguments in their long form, with defaults.
LAYERS: dict[str, Callable[[Node], Options]] = {
    "input": _input,
    "output": _nothing,
    "dense": _dense,
    "convolution": _convolution,
    "pool": _pool,
    "recurrent": _recurrent,
    "activation": _activation,
    "batch_normalization": _batch_normalization,
    "dropout": _dropout,
    "embedding": _embedding,
    "flatten": _nothing,
    "merge": _merge,
    "expand": _dimension,
    "squeeze": _dimension,
    "transpose": _transpose,
    "repeat": lambda args: {"count": _size(args.with_keys("count", short="count").get("count"))},
    "reuse": lambda args: {"target": args.with_keys("target", short="target").get("target").string()},
}
