"""What a `.keras` file lacks to bring back a model with its own steps."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.training import attributes
from batchflow_lite.patching import replaced

#: A file keeps these only if `__init__` or `build` makes them.
_STRUCTURE = (keras.Layer, keras.Variable, tf.Variable, keras.random.SeedGenerator, tf.random.Generator)
#: Keras passes these to `__init__`, whether or not it takes them.
_OF_ANY_LAYER = ("name", "trainable", "dtype")


def with_arguments(model: keras.Model) -> AbstractContextManager[None]:
    """In this block a model with no `get_config` gives the attributes that are named as the arguments of `__init__`.

    Keras records plain arguments by itself, but not the networks that a GAN or an autoencoder is usually given.
    """
    try:
        model.get_config()
    except NotImplementedError:
        parameters = inspect.signature(model.__init__).parameters.values()
        names = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        if all(hasattr(model, name) for name in names):
            return replaced(model, "get_config", lambda: {name: getattr(model, name) for name in names})
    return nullcontext()


def rebuilding(kind: Any, builds: list[Any]) -> AbstractContextManager[None]:
    """In this block Keras loads this class with its networks as arguments, and with all of its layers built."""
    from_config, parameters = kind.from_config, inspect.signature(kind.__init__).parameters
    takes_objects = from_config.__func__ is keras.Model.from_config.__func__

    def rebuild(config: dict[str, Any]) -> keras.Model:
        if takes_objects and "output_layers" not in config:  # which a functional model has, and reads itself
            config = {name: keras.saving.deserialize_keras_object(each) for name, each in config.items()}
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                config = {
                    name: each for name, each in config.items() if name in parameters or name not in _OF_ANY_LAYER
                }
        model = from_config(config)
        attributes.build_from(model, builds)
        return model

    return replaced(kind, "from_config", staticmethod(rebuild))


def settings_of(model: keras.Model) -> dict[str, Any]:
    """The model's own attributes, apart from `optimizer` and those that hold its layers and variables."""
    held = internals.users_attributes(model)
    return {
        name: value
        for name, value in held.items()
        if name != "optimizer" and not _holds(value, (*_STRUCTURE, keras.KerasTensor)) and not _is_of_graph(model, name)
    }


def check_is_whole(model: keras.Model, copy: keras.Model) -> None:
    """Refuse a model that has layers, variables or steps which the copy read back from its file has not."""
    held = internals.users_attributes(model)
    lost = [name for name, each in held.items() if _holds(each, _STRUCTURE) and getattr(copy, name, None) is None]
    lost += sorted(attributes.own_methods(model) & held.keys())
    if lost:
        raise TypeError(
            f"The model would load without its `{lost[0]}`, so it was not saved. "
            "Give a model its layers and variables in `__init__`, and write its steps in its class."
        )


def _is_of_graph(model: keras.Model, name: str) -> bool:
    """A functional model keeps its graph in private attributes."""
    return isinstance(model, keras.Function | keras.Sequential) and name.startswith("_")


def _holds(value: Any, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(each, kinds) for each in keras.tree.flatten(value))
