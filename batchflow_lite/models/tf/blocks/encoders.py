"""Using an image classifier, such as those of `keras.applications`, as the way down of a `UNet`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras
from keras import layers

from batchflow_lite.models.config import look_up, name_and_options
from batchflow_lite.models.tf import internals

_Maker: TypeAlias = str | Callable[..., keras.Model]
Encoder: TypeAlias = keras.Model | _Maker | tuple[_Maker, Mapping[str, object]] | Mapping[str, object] | None

#: Stands for a side that is not known, when the scales of the feature maps are found.
_SAMPLE_SIDE = 512


def encode(inputs: keras.KerasTensor, encoder: Encoder) -> list[keras.KerasTensor]:
    """The encoder's last feature map at each scale, from the size of the images down. Its layer is named `encoder`."""
    if len(inputs.shape) != 4:
        raise ValueError(f"An encoder takes images with an axis of channels, but the items are {inputs.shape[1:]}.")
    model = _make(encoder, inputs.shape[1:])
    is_grey = inputs.shape[-1] == 1 and model.inputs[0].shape[-1] == 3
    maps = _last_at_each_scale(model)
    found = keras.Model(model.inputs[0], maps, name="encoder")(
        layers.Concatenate()([inputs] * 3) if is_grey else inputs
    )
    return [inputs, *keras.tree.flatten(found)]


def _make(encoder: Any, shape: tuple[int | None, ...]) -> keras.Model:
    make, options = name_and_options(encoder, "body/encoder")
    if isinstance(make, str):
        make = look_up("encoder", make, dict(inspect.getmembers(keras.applications, inspect.isfunction)))
    if isinstance(make, keras.Model):
        model = _copy(make)
    else:
        shape = (*shape[:-1], 3 if shape[-1] == 1 else shape[-1])
        defaults, parameters = {"include_top": False, "input_shape": shape}, inspect.signature(make).parameters
        model = make(**{name: value for name, value in defaults.items() if name in parameters} | options)
    if not isinstance(model, keras.Function) or len(model.outputs) != 1 or len(model.outputs[0].shape) != 4:
        raise ValueError("An encoder must be a functional model that ends in one feature map. Give include_top=False.")
    return model


def _copy(model: keras.Model) -> keras.Model:
    """A config may serve many models, and none may start from what another has learned."""
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    for layer in internals.layers_in(copy):
        if isinstance(layer, layers.Normalization):  # which computes with constants made from its weights
            layer.finalize_state()
    return copy


def _last_at_each_scale(model: keras.Model) -> list[keras.KerasTensor]:
    """For each halving of the images, the last feature map of that size."""
    maps = [
        each
        for operation, _, _, outputs in internals.calls_in(model)
        for each in outputs
        if len(each.shape) == 4 and not isinstance(operation, layers.InputLayer | layers.ZeroPadding2D)
    ]
    shape = [size or _SAMPLE_SIDE for size in model.inputs[0].shape[1:]]
    sized = keras.Function(model.inputs, maps).compute_output_spec([keras.KerasTensor((None, *shape))])
    levels = [round(math.log2(shape[0] / each.shape[1])) for each in sized]
    by_level = dict(zip(levels, maps, strict=True))  # of which the smallest may be pooled, as in attention
    return [by_level[level] for level in sorted(by_level) if 0 < level <= levels[-1]]
