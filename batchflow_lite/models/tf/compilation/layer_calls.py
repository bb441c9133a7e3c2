"""Changing how layers are called during one step: recording their outputs, and Monte Carlo dropout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.network import Network
from batchflow_lite.patching import replaced


def find_layers(model: keras.Model, path: str) -> list[keras.Layer]:
    """The layers with this name at any depth. `'outer/inner'` looks only inside the layer called `outer`."""
    found = [model]
    for name in path.split("/"):
        found = [each for outer in found for each in internals.layers_in(outer) if each.name == name]
    return list(dict.fromkeys(found))


@contextmanager
def recording(layers: Mapping[str, keras.Layer], outputs: dict[str, list[Any]]) -> Iterator[None]:
    """Note in `outputs` what each of these layers returns at each call in this block, unless it has an entry."""
    graph, calls = tf.compat.v1.get_default_graph(), dict[str, list[Any]]()

    def record(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            if tf.compat.v1.get_default_graph() is graph:  # a tensor cannot leave a loop or a branch
                calls.setdefault(name, []).append(output)
            return output

        return recorded

    with ExitStack() as patches:
        for name, layer in layers.items():
            patches.enter_context(replaced(layer, "call", record(name, layer.call)))
        yield
    outputs.update(calls | outputs)


@contextmanager
def keeping_weights(network: Network) -> Iterator[None]:
    """In this block a call with `training=True` draws random numbers as in training, but changes no weight.

    Batch normalization uses its moving statistics, so that an item's prediction does not depend on its batch.
    """
    with ExitStack() as changes:
        for layer in network.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                changes.enter_context(internals.as_frozen(layer))
        scope = changes.enter_context(keras.StatelessScope(collect_losses=True))
        yield
    weights = set(map(id, network.model.weights))
    for variable in (*network.model.variables, *network.layer_states, *network.seed_states):
        is_state = isinstance(variable, keras.Variable) and id(variable) not in weights
        if is_state and (value := scope.get_current_value(variable)) is not None:
            variable.assign(value)
