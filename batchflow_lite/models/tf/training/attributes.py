"""What a Keras model with its own step holds besides its weights: methods, optimizers, metrics and other variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.models.tf import internals

_STEP_METHODS = ("train_step", "compute_loss", "test_step", "predict_step")


def overrides(model: keras.Model, method: str) -> bool:
    """Whether the model has this method in another form than `keras.Model`'s."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def own_methods(model: keras.Model) -> frozenset[str]:
    """The methods that `fit`, `evaluate` and `predict` call, and that the model overrides."""
    return frozenset(method for method in _STEP_METHODS if overrides(model, method))


def can_call(model: keras.Model) -> bool:
    """A model with its own `train_step` need not have a `call`."""
    return bool(type(model).call is not keras.Model.call)


def held(model: keras.Model, kind: Any) -> dict[str, Any]:
    """The objects of this kind in the attributes of the model and its layers, each by a name that says where it is."""
    found: dict[str, Any] = {}
    for number, layer in enumerate((model, *internals.layers_in(model))):
        for name, value in sorted(internals.users_attributes(layer).items()):
            place = f"layer {number - 1}/{name}" if number else name
            found |= {path: each for path, each in _leaves(place, value) if isinstance(each, kind)}
    return found


def other_optimizers(model: keras.Model) -> dict[str, Any]:
    """The optimizers that the model and its layers hold, apart from `model.optimizer`."""
    return {name: each for name, each in held(model, keras.optimizers.Optimizer).items() if name != "optimizer"}


def other_variables(model: keras.Model) -> dict[str, Any]:
    """The variables that outlast a step and are no weights, such as those of a metric that `fit` never resets."""
    listed = {id(each) for each in (*model.variables, *model.metrics_variables)}
    kinds = keras.Metric, tf.random.Generator, tf.Variable, keras.Variable
    return {
        f"{name}/{number}": variable
        for name, each in held(model, kinds).items()
        for number, variable in enumerate(_variables_of(each))
        if id(variable) not in listed
    }


def get_builds(layer: keras.Layer) -> list[Any]:
    """The shapes for which a layer was built, and then the same for each layer directly inside it."""
    has_build = type(layer).build not in (keras.Layer.build, keras.Model.build)
    return [layer.get_build_config() if has_build else None, *map(get_builds, internals.layers_in(layer, False))]


def build_from(layer: keras.Layer, builds: list[Any]) -> None:
    """The reverse of `get_builds`. Keras itself builds only the layers that `call` reaches."""
    if builds[0] and not layer.built:
        layer.build_from_config(builds[0])
    for each, its_builds in zip(internals.layers_in(layer, False), builds[1:], strict=False):
        build_from(each, its_builds)


def _variables_of(value: Any) -> list[Any]:
    if isinstance(value, keras.Metric):
        return list(value.variables)
    return [value.state if isinstance(value, tf.random.Generator) else value]


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping | list | tuple):
        yield path, value
        return
    for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _leaves(f"{path}/{key}", each)
