"""Whether a traced step treats each item of its batch alone, so that rows of padding change nothing for the others."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_DECLARED = "dependence on items"
_ELEMENTWISE = frozenset(
    "Abs Add AddN AddV2 BiasAdd BroadcastTo Cast ClipByValue Cos DivNoNan Elu EnsureShape Equal Erf Erfc Exp Expm1 "  # noqa: SIM905
    "Floor FloorDiv FloorMod Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p "
    "LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal Relu "
    "Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Softplus Softsign Sqrt Square SquaredDifference StopGradient "
    "Sub Tanh ZerosLike".split()
)
#: Row-major order keeps an item's values together.
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_PER_ROW = (
    "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D", "ResizeBilinear",
    "ResizeNearestNeighbor", "Pad", "PadV2", "MirrorPad", "Slice", "Tile",
)  # fmt: skip
#: For the operations that work along some axes, which of their inputs gives those.
_AXES_INPUT = {
    **dict.fromkeys(("All", "Any", "ArgMax", "ArgMin", "Cumsum", "Max", "Mean", "Min", "Prod", "ReverseV2", "Sum"), 1),
    **{"ConcatV2": -1, "Split": 0, "SplitV": 2},
}


class Dependence(enum.Enum):
    """How a tensor depends on the items."""

    #: It is the same with and without the padding.
    NONE = enum.auto()
    #: Its first axis has the items in order, and each part depends on its own item.
    BY_ITEM = enum.auto()
    #: In any other way, or in one that is not known.
    MIXED = enum.auto()


def declare(dependence: Dependence, outputs: Any, inputs: Any) -> None:
    """State how these outputs depend on the items, provided that no input is mixed."""
    if tf.executing_eagerly():
        return
    outputs, inputs = (
        [each for each in tf.nest.flatten(part, True) if tf.is_tensor(each)] for part in (outputs, inputs)
    )
    tf.compat.v1.get_default_graph().add_to_collection(_DECLARED, (dependence, outputs, inputs))


def treats_items_alone(graph: Any, feeds: Sequence[tf.Tensor]) -> bool:
    """Whether each result is a row for each item or the same for any padding, and no variable takes in the padding."""
    size, found = feeds[0].shape[0], {each.name: Dependence.BY_ITEM for each in feeds}
    declared = {
        output.name: (dependence, inputs)
        for dependence, outputs, inputs in graph.get_collection(_DECLARED)
        for output in outputs
        if output.graph is graph
    }

    def of(tensor: tf.Tensor) -> Dependence:
        return found.get(tensor.name, Dependence.NONE)

    for operation in graph.get_operations():  # each comes after its inputs
        varying = [number for number, each in enumerate(operation.inputs) if of(each) is not Dependence.NONE]
        if not varying:
            continue
        if operation.type != "ResourceGather" and any(each.dtype == tf.resource for each in operation.inputs):
            return False
        is_alone = all(of(operation.inputs[number]) is Dependence.BY_ITEM for number in varying)
        is_alone = is_alone and _keeps_items_apart(operation, varying, size)
        for output in operation.outputs:
            found[output.name] = Dependence.BY_ITEM if is_alone else Dependence.MIXED
            dependence, inputs = declared.get(output.name, (None, ()))
            if dependence and Dependence.MIXED not in map(of, inputs):
                found[output.name] = dependence
    return all(
        of(each) is (Dependence.BY_ITEM if each.shape[:1] == [size] else Dependence.NONE) for each in graph.outputs
    )


def _keeps_items_apart(operation: tf.Operation, varying: list[int], size: int) -> bool:
    """`varying` has the numbers of the inputs whose first axis is the items."""
    kind, inputs, outputs = operation.type, operation.inputs, operation.outputs
    if not outputs or not all(each.shape.rank and each.shape.is_fully_defined() for each in outputs):
        return False
    if kind in _RESHAPES:
        return varying == [0] and outputs[0].shape[0] % size == 0
    first = inputs[varying[0]].shape
    if any(each.shape[0] != first[0] for each in (*outputs, *(inputs[number] for number in varying))):
        return False
    if kind in _ELEMENTWISE or (kind == "BatchMatMulV2" and outputs[0].shape.rank > 2):
        return all(inputs[number].shape.rank == outputs[0].shape.rank for number in varying)
    if kind in _AXES_INPUT:
        axes = tf.get_static_value(inputs[_AXES_INPUT[kind]])
        return axes is not None and bool(np.all(axes % first.rank))
    if kind == "Einsum":
        operands, result = operation.get_attr("equation").decode().split("->")
        return all(operands.split(",")[number][0] == result[0] != "." for number in varying)
    return bool(_leaves_first_axis(operation, varying))


def _leaves_first_axis(operation: tf.Operation, varying: list[int]) -> Any:
    """For the other operations, given that the axis is as long before them as after."""
    attribute, rank, is_first = operation.get_attr, operation.inputs[varying[0]].shape.rank, varying == [0]

    def constant(number: int) -> list[int]:
        value = tf.get_static_value(operation.inputs[number])
        return [] if value is None else np.ravel(value).tolist()

    match operation.type:
        case "Softmax" | "LogSoftmax":
            return rank > 1
        case "MatMul":
            return is_first and not attribute("transpose_a")
        case "Transpose":
            return is_first and constant(1)[:1] == [0]
        case "Pack" | "Unpack" | "OneHot":
            return attribute("axis") % (rank if operation.type == "Unpack" else rank + 1)
        case "ResourceGather":
            return not attribute("batch_dims")
        case "GatherV2" if constant(2) and not attribute("batch_dims"):
            return varying == [0 if constant(2)[0] % operation.inputs[0].shape.rank else 1]
        case "StridedSlice":
            drops_or_adds = attribute("shrink_axis_mask") | attribute("new_axis_mask")
            named = len(constant(3)) - attribute("new_axis_mask").bit_count() - 1
            if attribute("ellipsis_mask") & 1:
                return is_first and constant(3) and named < rank
            return is_first and constant(3)[:1] == [1] and not drops_or_adds & 1
    return is_first and operation.type in _PER_ROW
