"""What training changes in a `TFModel`, and what tells it from another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from batchflow_lite.models.tf.feeds import Slot
from batchflow_lite.models.tf.parts import Parts, layers_in
from batchflow_lite.models.tf.settings import KEYS

_PLAIN = (str, int, float, bool, type(None))
#: Parts of Keras configs that differ between two makings of one model.
_INCIDENTAL = ("name", "shared_object_id", "build_config", "module", "registered_name")


def get_state(parts: Parts) -> dict[str, Any]:
    """Copies of the weights, random state and optimizer state, and the feeds that the network is built for."""
    if not parts.is_built:
        return {}
    state = {
        "feeds": [(*slot[:3], slot.dtype.str) for slot in parts.first_slots],
        "weights": parts.network.get_weights(),
        "random": [each.numpy() for each in _random_state(parts.network)],
    }
    if parts.optimized:
        places = {id(weight): number for number, weight in enumerate(parts.network.weights)}
        state["optimized"] = [places[id(weight)] for weight in parts.optimized]
        state["optimizer"] = [each.numpy() for each in parts.optimizer.variables]
    return state


def build_for(parts: Parts, state: Mapping[str, Any]) -> None:
    """Build the network for the feeds that `state` was made with, unless it is built."""
    if state and not parts.first_slots:
        parts.first_slots = [Slot(name, key, shape, np.dtype(dtype)) for name, key, shape, dtype in state["feeds"]]
        if not parts.is_built:
            _ = parts.wire(parts.first_slots) if parts.first_slots else parts.network


def set_state(parts: Parts, state: Mapping[str, Any]) -> None:
    """The reverse of `get_state`. The weights may be left out."""
    if not state:
        return
    build_for(parts, state)
    if "weights" in state:
        parts.network.set_weights(state["weights"])
    pairs = list(zip(_random_state(parts.network), state["random"], strict=True))
    if "optimizer" in state:
        weights = parts.network.weights
        optimizer = parts.optimizer_for([weights[number] for number in state["optimized"]])
        pairs += zip(optimizer.variables, state["optimizer"], strict=True)
    for variable, value in pairs:
        variable.assign(value)


def fingerprint(parts: Parts) -> dict[str, Any]:
    """The layers and the settings of training, without the names that Keras makes up."""
    if not parts.is_built:
        return {}
    facts: dict[str, Any] = {}
    for number, layer in enumerate(layers_in(parts.network)):
        facts |= _describe(f"layer {number}", layer)
    facts |= {f"shape of weight {number}": tuple(each.shape) for number, each in enumerate(parts.network.weights)}
    settings = {key: parts.config.get(key) for key in KEYS if key not in ("output", "predictions", "device")}
    for key, value in (settings | {"loss": parts.loss}).items():
        facts |= _describe(key, value)
    _ = parts.optimizer
    return facts | _describe("the optimizer's settings", parts.optimizer_settings)


def _describe(label: str, value: Any) -> dict[str, Any]:
    if isinstance(value, _PLAIN):
        return {label: value}
    if isinstance(value, Mapping | list | tuple):
        is_keras_config = isinstance(value, dict)  # a `Config` is the user's, and its names are meant
        pairs: Any = value.items() if isinstance(value, Mapping) else enumerate(value)
        pairs = [pair for pair in pairs if not (is_keras_config and pair[0] in _INCIDENTAL)]
        parts = {name: each for key, part in pairs for name, each in _describe(f"{label}/{key}", part).items()}
        return {label: "set" if is_keras_config else sorted(str(key) for key, _ in pairs), **parts}
    facts = {label: getattr(value, "__name__", type(value).__name__)}
    # The configs of users' layers may fail or vary, and a nested model is described through its layers.
    is_stable = type(value).__module__.startswith("keras.") and not isinstance(value, keras.Model | keras.layers.Lambda)
    return _describe(label, value.get_config()) | facts if is_stable and hasattr(value, "get_config") else facts


def _random_state(network: keras.Model) -> list[Any]:
    """The seed generators' variables, which `.keras` files leave out."""
    others = set(map(id, [*network.weights, *network.metrics_variables]))
    return [variable for variable in network.variables if id(variable) not in others]
