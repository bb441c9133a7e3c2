"""`conv_block`: a stack of Keras layers from a string of letters."""

from __future__ import annotations

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import keras
from keras import layers

from batchflow_lite.errors import check_names

_DEFAULTS = {
    "kernel_size": 3, "strides": 1, "padding": "same", "dilation_rate": 1, "use_bias": True, "activation": "relu",
    "pool_size": 2, "pool_strides": None, "momentum": 0.9, "factor": 2,
}  # fmt: skip
_OPTIONS = (*_DEFAULTS, "filters", "units", "dropout_rate")
#: One value of these is never a tuple.
_SINGLE = ("filters", "units", "dropout_rate", "activation")
#: BatchFlow 0.10's names.
_SYNONYMS = {"channels": "filters", "features": "units", "stride": "strides", "pool_stride": "pool_strides"}
_JOINS = {"+": layers.Add, "*": layers.Multiply, ".": layers.Concatenate, "|": layers.Concatenate}
_from_layouts: weakref.WeakSet[keras.Layer] = weakref.WeakSet()


def _spatial(name: str, rank: int) -> Any:
    if not hasattr(layers, name.format(rank)):
        raise ValueError(f"Keras has no {name.format(rank)}. Items need spatial axes, and then an axis of channels.")
    return getattr(layers, name.format(rank))


def _convolution(name: str) -> Callable[..., Any]:
    return lambda rank, filters, kernel_size, strides, padding, dilation_rate, use_bias: [
        _spatial(name, rank)(filters, kernel_size, strides, padding, dilation_rate=dilation_rate, use_bias=use_bias)
    ]


def _pooling(name: str) -> Callable[..., Any]:
    return lambda rank, pool_size, pool_strides, padding: [_spatial(name, rank)(pool_size, pool_strides, padding)]


#: For each letter, a function that makes its layers. Its parameters after the first are the options that it takes.
_LETTERS: dict[str, Callable[..., list[Any]]] = {
    "c": _convolution("Conv{}D"),
    "t": _convolution("Conv{}DTranspose"),
    "C": _convolution("SeparableConv{}D"),
    "w": lambda rank, kernel_size, strides, padding: [
        _spatial("DepthwiseConv{}D", rank)(kernel_size, strides, padding)
    ],
    "f": lambda rank, units, use_bias: [*[layers.Flatten()] * (rank > 0), layers.Dense(units, use_bias=use_bias)],
    "n": lambda rank, momentum: [layers.BatchNormalization(momentum=momentum)],
    "l": lambda rank: [layers.LayerNormalization()],
    "a": lambda rank, activation: [layers.Activation(activation)],
    "p": _pooling("MaxPooling{}D"),
    "v": _pooling("AveragePooling{}D"),
    "P": lambda rank: [_spatial("GlobalMaxPooling{}D", rank)()],
    "V": lambda rank: [_spatial("GlobalAveragePooling{}D", rank)()],
    "d": lambda rank, dropout_rate: [layers.Dropout(dropout_rate)],
    "D": lambda rank, dropout_rate: [layers.AlphaDropout(dropout_rate)],
    "N": lambda rank, factor: [_spatial("UpSampling{}D", rank)(factor)],
    "b": lambda rank, factor: [layers.UpSampling2D(factor, interpolation="bilinear")],
}


def conv_block(inputs: keras.KerasTensor, layout: str = "", **options: object) -> Any:
    """Apply a stack of layers. The manual's page on architectures lists the letters and the options.

    Args:
        inputs: The tensor to start from.
        layout: A letter for each layer, such as `'cna'` for convolution, normalization and activation.
        **options: Each is one value for all the layers that take it, or a list with a value for each.

    Returns:
        The output of the last layer.

    Examples:
        >>> from batchflow_lite.models.tf.blocks.conv_block import conv_block
        >>> conv_block(keras.Input((8, 8, 1)), "cna cnap f", filters=[16, 32], units=10).shape
        (None, 10)
    """
    letters = layout.replace(" ", "")
    options = {_SYNONYMS.get(name, name): value for name, value in options.items()}
    options |= {name: list(each) for name, each in options.items() if name in _SINGLE and isinstance(each, tuple)}
    check_names("letter of the layout", letters, [*_LETTERS, "R", *_JOINS])
    check_names("option of conv_block", options, _OPTIONS)
    uses = Counter(name for letter in letters for name in _options_of(letter))
    for name, value in options.items():
        if not uses[name]:
            raise ValueError(f"No layer of the layout {layout!r} takes {name!r}.")
        if isinstance(value, list) and len(value) != uses[name]:
            raise ValueError(f"The layout {layout!r} has {uses[name]} layers that take {name!r}, but found {value}.")
    if missing := [name for name in uses if name not in options and name not in _DEFAULTS]:
        raise TypeError(f"The layout {layout!r} needs {missing[0]!r}.")
    options = _DEFAULTS | options
    values = {name: iter(each if isinstance(each, list) else [each] * uses[name]) for name, each in options.items()}

    outputs, branches = inputs, []
    for letter in letters:
        if letter == "R":
            branches.append(outputs)
        elif letter in _JOINS:
            if not branches:
                raise ValueError(f"In the layout {layout!r}, {letter!r} has no 'R' before it to join.")
            outputs = _JOINS[letter]()([outputs, _shortcut(branches.pop(), outputs, any_channels=letter in ".|")])
        else:
            if letter in "ctCwpv" and len(outputs.shape) == 2:
                raise ValueError(
                    f"In the layout {layout!r}, {letter!r} is given flat items, of shape {outputs.shape[1:]}."
                )
            arguments = [next(values[name]) for name in _options_of(letter)]
            for layer in _LETTERS[letter](len(outputs.shape) - 2, *arguments):
                _from_layouts.add(layer)
                outputs = layer(outputs)
    if branches:
        raise ValueError(f"The layout {layout!r} has an 'R' with no '+', '*' or '.' to end it.")
    return outputs


def guesses_signals(made: Iterable[keras.Layer]) -> bool:
    """Whether a layout made layers for signals, and no layer of the user's own shows that the items are signals."""
    for_signals = [each for each in made if "1D" in type(each).__name__ or isinstance(each, layers.RNN)]
    return bool(for_signals) and all(each in _from_layouts for each in for_signals)


def _options_of(letter: str) -> list[str]:
    return list(inspect.signature(_LETTERS[letter]).parameters)[1:] if letter in _LETTERS else []


def _shortcut(start: keras.KerasTensor, end: keras.KerasTensor, any_channels: bool) -> keras.KerasTensor:
    """`start`, through a 1 × 1 convolution or a dense layer if that is needed for the shape of `end`."""
    if start.shape[:-1] == end.shape[:-1] and (any_channels or start.shape[-1] == end.shape[-1]):
        return start
    if len(start.shape) == 2:
        return layers.Dense(end.shape[-1])(start)
    sizes = zip(start.shape[1:-1], end.shape[1:-1], strict=True)
    strides = [round(before / after) if before and after else 1 for before, after in sizes]
    layer = _spatial("Conv{}D", len(strides))(end.shape[-1], 1, strides)
    _from_layouts.add(layer)
    return layer(start)
