"""What training changes in a `TFModel`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from batchflow_lite.models.fused.feeds import FeedSpec
from batchflow_lite.models.tf.internals import optimized_weights
from batchflow_lite.models.tf.network import Network
from batchflow_lite.models.tf.training import attributes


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
        "keeps_masks": network.keeps_masks,
    }
    if (optimizer := network.current_optimizer) is not None:
        state |= _state_of(optimizer, model)
    if network.own_methods:
        state["own_steps"] = {
            "builds": attributes.get_builds(model),
            "optimizers": {name: _state_of(each, model) for name, each in network.other_optimizers.items()},
            "variables": {name: each.numpy() for name, each in attributes.other_variables(model).items()},
            "random": network.seed_generator.state.numpy(),
        }
    return state


def build_for(network: Network, state: Mapping[str, Any]) -> None:
    """Build the model for the feeds that `state` was made with, unless it is built."""
    if state and not network.first_feeds:
        feeds = [FeedSpec(name, key, shape, np.dtype(dtype)) for name, key, shape, dtype in state["feeds"]]
        network.first_feeds, network.first_size = feeds, state.get("batch_size")
        if not network.is_built:
            _ = network.connect(feeds) if feeds else network.model
    if "own_steps" in state and network.own_methods:
        with network.building("weights"):
            attributes.build_from(network.model, state["own_steps"]["builds"])
        network.finish_building()


def set_state(network: Network, state: Mapping[str, Any]) -> None:
    """The reverse of `get_state`. Any part but `feeds` and `random` may be left out."""
    if not state:
        return
    build_for(network, state)
    model = network.model
    if state.get("keeps_masks"):
        network.keep_masks()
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
        if network.has_own_training and not model.run_eagerly:
            network.applied_weights = network.optimized
    if "own_steps" in state:
        pairs += _pairs_of_own_steps(network, state["own_steps"])
    for variable, value in pairs:
        variable.assign(value)


def get_trainable(network: Network) -> list[bool]:
    """The `trainable` flag of the model, then of each layer, then of each weight."""
    return [bool(each.trainable) for each in _freezable(network)]


def _state_of(optimizer: Any, model: keras.Model) -> dict[str, Any]:
    numbers = {id(weight): number for number, weight in enumerate(model.weights)}
    return {
        "optimized": [numbers[id(weight)] for weight in optimized_weights(optimizer)],
        "optimizer": [each.numpy() for each in optimizer.variables],
    }


def _pairs_of_own_steps(network: Network, state: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each further variable of a model with its own steps, and its value. The optimizers are built to have them."""
    variables, weights = attributes.other_variables(network.model), network.model.weights
    pairs = [(variables[name], value) for name, value in state["variables"].items()]
    for name, optimizer in network.other_optimizers.items():
        saved = state["optimizers"][name]
        if saved["optimized"] and not optimizer.built:
            with network.on_device():
                optimizer.build([weights[number] for number in saved["optimized"]])
        pairs += zip(optimizer.variables, saved["optimizer"], strict=True)
    return [*pairs, (network.seed_generator.state, state["random"])]


def _freezable(network: Network) -> list[Any]:
    return [network.model, *network.layers, *network.model.weights]  # setting one also sets those inside it


def _random_state(model: keras.Model) -> list[Any]:
    """The seed generators' variables, which `.keras` files leave out."""
    others = set(map(id, [*model.weights, *model.metrics_variables]))
    return [variable for variable in model.variables if id(variable) not in others]
