"""What training changes in a `TFModel`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from batchflow_lite.models.fused.feeds import FeedSpec
from batchflow_lite.models.tf.network import Network


def get_state(network: Network) -> dict[str, Any]:
    """Copies of all variables, what is frozen, and the feeds that the model is built for."""
    if not network.is_built:
        return {}
    model = network.model
    state = {
        "feeds": [(*feed[:3], feed.dtype.str) for feed in network.first_feeds],
        "batch_size": network.first_size,
        "weights": model.get_weights(),
        "random": [each.numpy() for each in _random_state(model)],
        "layer_states": [each.numpy() for each in network.layer_states],
        "trainable": get_trainable(network),
    }
    if (optimizer := network.current_optimizer) is not None:
        numbers = {id(weight): number for number, weight in enumerate(model.weights)}
        state["optimized"] = [numbers[id(weight)] for weight in network.optimized]
        state["optimizer"] = [each.numpy() for each in optimizer.variables]
    return state


def build_for(network: Network, state: Mapping[str, Any]) -> None:
    """Build the model for the feeds that `state` was made with, unless it is built."""
    if state and not network.first_feeds:
        feeds = [FeedSpec(name, key, shape, np.dtype(dtype)) for name, key, shape, dtype in state["feeds"]]
        network.first_feeds, network.first_size = feeds, state.get("batch_size")
        if not network.is_built:
            _ = network.connect(feeds) if feeds else network.model


def set_state(network: Network, state: Mapping[str, Any]) -> None:
    """The reverse of `get_state`. Any part but `feeds` and `random` may be left out."""
    if not state:
        return
    build_for(network, state)
    model = network.model
    if "weights" in state:
        model.set_weights(state["weights"])
    if "trainable" in state and state["trainable"] != get_trainable(network):
        for each, is_trainable in zip(_freezable(network), state["trainable"], strict=True):
            each.trainable = is_trainable
    pairs = list(zip(_random_state(model), state["random"], strict=True))
    if "layer_states" in state:
        pairs += zip(network.layer_states, state["layer_states"], strict=True)
    if "optimizer" in state:
        weights = model.weights
        optimizer = network.optimizer_for([weights[number] for number in state["optimized"]])
        pairs += zip(optimizer.variables, state["optimizer"], strict=True)
    for variable, value in pairs:
        variable.assign(value)


def get_trainable(network: Network) -> list[bool]:
    """The `trainable` flag of the model, then of each layer, then of each weight."""
    return [bool(each.trainable) for each in _freezable(network)]


def _freezable(network: Network) -> list[Any]:
    return [network.model, *network.layers, *network.model.weights]  # setting one also sets those inside it


def _random_state(model: keras.Model) -> list[Any]:
    """The seed generators' variables, which `.keras` files leave out."""
    others = set(map(id, [*model.weights, *model.metrics_variables]))
    return [variable for variable in model.variables if id(variable) not in others]
