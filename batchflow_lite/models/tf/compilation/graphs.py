"""What a traced step contains: what it writes, what it looks up, and whether XLA suits it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from batchflow_lite.models.fused.checks import RangeCheck

#: XLA would drop these, run them wrongly, or ignore their seed.
_UNSAFE = frozenset(
    "Assert CheckNumerics PrintV2 PyFunc PyFuncStateless EagerPyFunc RandomUniform RandomUniformInt "  # noqa: SIM905
    "RandomStandardNormal TruncatedNormal RandomShuffle Multinomial".split()
)
_SLOW_ON_CPU = ("Conv2D", "Conv3D", "DepthwiseConv2d", "MaxPoolGrad", "MaxPool3DGrad")
_LOOKUPS = ("GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd")
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")
_PASSES_IDS = ("Cast", "Identity", "Reshape", "Squeeze", "ExpandDims")


def xla_obstacle(graph: tf.Graph, on_cpu: bool) -> str | None:
    """Why this step should run as a plain graph, if it should."""
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    for kind in sorted({node.op for node in nodes}):
        if kind in _UNSAFE:
            return f"XLA does not keep the meaning of {kind}"
        if on_cpu and kind.startswith(_SLOW_ON_CPU):
            return f"XLA runs this {kind} slowly on a CPU"
    for lookup, check in _lookups(graph):
        if check is None:
            return f"XLA would not check the ids that {lookup.name} looks up"
    return None


def lookup_checks(graph: tf.Graph) -> set[RangeCheck]:
    """Limits for the feeds that go straight into an embedding."""
    return {check for _, check in _lookups(graph) if check is not None}


def feeds_tested_for_nan(graph: Any) -> set[int]:
    """The numbers of the feeds whose missing values the model looks for itself."""
    feeds = {tensor.name: number for number, tensor in enumerate(graph.inputs)}
    tested = [each.inputs[0] for each in graph.get_operations() if each.type in ("IsNan", "IsFinite", "IsInf")]
    for tensor in tested:
        tested += tensor.op.inputs if tensor.op.type in (*_PASSES_IDS, "StridedSlice", "GatherV2", "ConcatV2") else []
    return {feeds[each.name] for each in tested if each.name in feeds}


def written_variables(graph: Any) -> list[tf.Variable]:
    """The variables that a step may change."""
    variables = {id(each.handle): each for each in graph.variables}
    uses = ((variables.get(id(outer)), inner) for outer, inner in graph.captures)
    return [each for each, use in uses if each is not None and any(op.type not in _READS for op in use.consumers())]


def _lookups(graph: Any) -> Iterator[tuple[tf.Operation, RangeCheck | None]]:
    """The forward pass's lookups by computed ids, each with its check if the ids are a feed."""
    feeds = {tensor.name: number for number, tensor in enumerate(graph.inputs)}
    for operation in graph.get_operations():
        if operation.type not in _LOOKUPS or operation.name.startswith("gradient_tape/"):
            continue
        ids = _origin(operation.inputs[1])
        if tf.get_static_value(ids) is not None:
            continue
        rows = _table_rows(operation)
        known = ids.name in feeds and rows is not None
        yield operation, RangeCheck(feeds[ids.name], rows - 1, True, noun="embedding id") if known else None  # type: ignore[operator]


def _origin(ids: tf.Tensor) -> tf.Tensor:
    while True:
        operation = ids.op
        if operation.type in _PASSES_IDS:
            ids = operation.inputs[0]
        elif operation.type == "SelectV2" and _wraps_negatives(operation):
            ids = operation.inputs[2]
        else:
            return ids


def _wraps_negatives(select: tf.Operation) -> bool:
    """Whether this is Keras's `where(ids < 0, ids + rows, ids)`."""
    condition = select.inputs[0].op
    return bool(
        condition.type == "Less"
        and condition.inputs[0] is select.inputs[2]
        and tf.get_static_value(condition.inputs[1]) == 0
    )


def _table_rows(lookup: tf.Operation) -> int | None:
    if lookup.type == "GatherV2" and not lookup.get_attr("batch_dims"):
        axis = tf.get_static_value(lookup.inputs[2])
        return None if axis is None else lookup.inputs[0].shape[int(axis)]
    return None
