"""A graph of Kur's layers as a Keras model."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchflow_lite.models.tf import TFModel  # first, since it imports TensorFlow quietly

# isort: split
import keras
from keras import layers

from batchflow_lite.errors import SpecError
from batchflow_lite.spec.graph import Graph, Layer

MAX_WEIGHTS = 10**9
_MERGES = {"add": "Add", "multiply": "Multiply", "average": "Average"}
_DIRECTIONS = {"add": "sum", "multiply": "mul", "average": "ave", "concat": "concat"}
_ACTIVATIONS = {"none": "linear", "leakyrelu": "leaky_relu"}

Shape = tuple[int | None, ...]


def make_model(graph: Graph, shapes: Mapping[str, Shape], config: Mapping[str, Any], seed: int | None) -> TFModel:
    """The model, built. Its inputs and outputs are dicts by name."""
    model = TFModel(config, lambda: _Builder(shapes).build(graph))
    model._network.has_sorted_losses = True
    if seed is not None:
        model.reseed(seed)
    _ = model.model
    return model


class _Builder:
    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        #: For each of Kur's layers, the Keras layers or operations that it applies in order.
        self._made: dict[str, list[Any]] = {}
        self._weights = 0

    def build(self, graph: Graph) -> keras.Model:
        tensors = self._connect(graph.layers, {})
        outputs = {name: tensors[name] for name in graph.outputs}
        return keras.Model({name: tensors[name] for name in graph.inputs}, outputs, name="model")

    def _connect(self, chain: Sequence[Layer], tensors: dict[str, Any]) -> dict[str, Any]:
        for layer in chain:
            if outside := [name for name in layer.inputs if name not in tensors]:
                raise layer.node.error(f"The layer {outside[0]!r} is on the other side of a `parallel`.")
            inputs = [tensors[name] for name in layer.inputs]
            try:
                tensors[layer.name] = self._apply(layer, inputs)
            except (ValueError, TypeError, IndexError) as error:
                if isinstance(error, SpecError):
                    raise
                shapes = " and ".join(str(each.shape[1:]) for each in inputs)
                cause = re.sub(r"\x1b\[\d+m|Exception encountered.*|Arguments received[\s\S]*", "", str(error)).strip()
                raise layer.node.error(
                    f"This {layer.kind} layer cannot take items of shape {shapes}. {cause}"
                ) from error
        return tensors

    def _apply(self, layer: Layer, inputs: list[Any]) -> Any:
        name = layer.name.replace("/", "_")
        if layer.kind == "input":
            return keras.Input(self._shapes[layer.name], dtype=layer.options["type"], name=name)
        if layer.kind == "reuse":
            steps = self._made[layer.options["target"]]
        elif layer.kind == "parallel":
            element = keras.Input(inputs[0].shape[2:])
            inner = self._connect(layer.inner, {layer.inputs[0]: element})[layer.inner[-1].name]
            steps = [layers.TimeDistributed(keras.Model(element, inner), name=name)]
        else:
            self._weights += _count_weights(layer, inputs[0].shape)
            if self._weights > MAX_WEIGHTS:
                raise layer.node.error(f"With this layer the model has more than {MAX_WEIGHTS:,} weights.")
            steps = _KINDS[layer.kind](inputs, name, **layer.options)
        self._made[layer.name] = steps
        for step in steps if layer.is_frozen and layer.kind != "reuse" else ():
            step.trainable = False
        outputs: Any = inputs if len(inputs) > 1 else inputs[0]
        for step in steps:
            outputs = step(outputs)
        if "softmax" in (layer.options.get("type"), layer.options.get("activation")) and outputs.shape[-1] == 1:
            raise ValueError("A softmax of one value is always 1. For two classes use `sigmoid`, or two units.")
        if any(size is not None and size < 1 for size in outputs.shape):
            raise ValueError("The output would be empty.")
        return outputs


def _count_weights(layer: Layer, shape: Shape) -> int:
    """Roughly, before they take any memory."""
    options, channels = layer.options, shape[-1] or 1
    if layer.kind == "dense":
        sizes = [math.prod(size or 1 for size in shape[1:]) if options["flatten"] else channels, *options["size"]]
        return sum(map(math.prod, zip(sizes, sizes[1:], strict=False)))  # noqa: RUF007
    if layer.kind == "convolution":
        return int(math.prod(options["size"]) * channels * options["kernels"])
    if layer.kind == "recurrent":
        return int(4 * options["size"] * (options["size"] + channels))
    return int(options["vocab_size"] * options["size"]) if layer.kind == "embedding" else channels


def _dense(inputs: Any, name: str, size: list[int], flatten: bool) -> list[Any]:
    names = [*(f"{name}.{number}" for number in range(len(size) - 1)), name]
    first = [layers.Flatten()] * flatten
    return first + [layers.Dense(units, name=each) for units, each in zip(size, names, strict=True)]


def _spatial(kind: str, inputs: Any, size: list[int]) -> Any:
    if len(inputs[0].shape) != len(size) + 2:
        raise ValueError(f"A size of {size} needs {len(size)} axes and then one of channels, which `expand: -1` adds.")
    return getattr(layers, f"{kind}{len(size)}D")


def _convolution(
    inputs: Any, name: str, kernels: int, size: Any, strides: Any, border: str, activation: str, separable: bool
) -> Any:
    if separable and len(size) == 3:
        raise ValueError("A separable convolution has one or two axes.")
    kind = _spatial("SeparableConv" if separable else "Conv", inputs, size)
    return [kind(kernels, size, strides, border, activation=_ACTIVATIONS.get(activation, activation), name=name)]


def _recurrent(
    inputs: Any, name: str, size: int, type: str, sequence: bool, bidirectional: bool, merge: Any, outer_activation: str
) -> Any:
    activation = _ACTIVATIONS.get(outer_activation, outer_activation)
    size = size // 2 if merge == "concat" else size  # Kur's size is that of both directions together
    layer = getattr(layers, type.upper())(size, activation, return_sequences=sequence, name=name)
    return [layers.Bidirectional(layer, _DIRECTIONS[merge], name=name) if bidirectional else layer]


def _merge(inputs: Any, name: str, mode: str = "concat", axis: int = -1) -> list[Any]:
    if len(inputs) == 1:
        return [layers.Identity(name=name)]
    if mode != "concat":
        return [getattr(layers, _MERGES[mode])(name=name)]
    return [layers.Concatenate(_past_batch(axis, inputs), name=name)]


def _past_batch(axis: int, inputs: Any, added: int = 0) -> int:
    """Kur counts axes without that of the batch."""
    rank = len(inputs[0].shape) - 1 + added
    if not -rank <= axis < rank:
        raise ValueError(f"There is no axis {axis}.")
    return axis % rank + 1


def _reshape(operation: Callable[..., Any], added: int, inputs: Any, name: str, dimension: int) -> list[Any]:
    shape = operation(inputs[0], _past_batch(dimension, inputs, added)).shape[1:]
    return [layers.Reshape([-1 if size is None else size for size in shape], name=name)]


def _dropout(inputs: Any, name: str, fraction: float, independent: bool) -> list[Any]:
    shared = None if independent else (None, *[1] * (len(inputs[0].shape) - 2), None)  # whole channels drop
    return [layers.Dropout(fraction, shared, name=name)]


_KINDS: dict[str, Callable[..., list[Any]]] = {
    "output": _merge,
    "dense": _dense,
    "convolution": _convolution,
    "pool": lambda inputs, name, size, strides, border, type: [
        _spatial(f"{type.title()}Pooling", inputs, size)(size, strides, border, name=name)
    ],
    "recurrent": _recurrent,
    "activation": lambda inputs, name, type, alpha: [
        layers.Activation(_ACTIVATIONS.get(type, type), name=name)
        if alpha is None
        else layers.LeakyReLU(alpha, name=name)
    ],
    "batch_normalization": lambda inputs, name, axis, momentum: [layers.BatchNormalization(axis, momentum, name=name)],
    "dropout": _dropout,
    "embedding": lambda inputs, name, vocab_size, size: [layers.Embedding(vocab_size, size, name=name)],
    "flatten": lambda inputs, name: [layers.Flatten(name=name)],
    "merge": _merge,
    "expand": functools.partial(_reshape, keras.ops.expand_dims, 1),
    "squeeze": functools.partial(_reshape, keras.ops.squeeze, 0),
    "transpose": lambda inputs, name, axes: [layers.Permute([axis + 1 for axis in axes], name=name)],
    "repeat": lambda inputs, name, count: [layers.RepeatVector(count, name=name)],
}
