"""Letting models of one architecture share compiled programs, each with its own variables."""

from __future__ import annotations

import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from batchflow_lite.models.tf.files import users_objects
from batchflow_lite.models.tf.loops import Program
from batchflow_lite.models.tf.parts import Parts, layers_in
from batchflow_lite.models.tf.settings import KEYS

_MOST_PROGRAMS = 32
#: A kept program keeps its first model's variables in memory. Larger models gain little by sharing anyway.
_MOST_WEIGHTS = 2_000_000
#: Keras's layers of these families compute what their config and their variables say. Others hold more.
_FAMILIES = re.compile(
    r"keras\..*\.(activations|attention|convolutional|core|merging|models|normalization|pooling|regularization"
    r"|rescaling|reshaping|rnn)\b"
)

_programs: OrderedDict[str, tuple[Program, dict[int, int]]] = OrderedDict()


def signature(parts: Parts, trains: bool, request: Any) -> str | None:
    """Text that is the same for two steps only if they compile to the same program, or `None` if that is not known."""
    network = parts.network
    layers = [network, *layers_in(network)]
    is_standard = all(
        _FAMILIES.match(type(each).__module__) and type(each) is not keras.layers.Lambda for each in layers
    )
    # These may be set on a variable, of which a layer's config then says nothing.
    rules = [rule for each in network.weights for rule in (each.constraint, each.regularizer)]
    if (
        not is_standard
        or not all(each is None or type(each).__module__.startswith("keras.") for each in rules)
        or parts.strategy is not None
        or network.count_params() > _MOST_WEIGHTS
        or users_objects(network)
    ):
        return None
    settings = {key: parts.config.get(key) for key in KEYS if key != "optimizer"}
    settings |= {"loss": parts.loss, "loss_weights": parts.loss_weights, "chosen": parts.chosen_inputs}
    if trains:
        optimizer = settings["optimizer"] = parts.optimizer.get_config() | {"class": type(parts.optimizer).__name__}
        is_yours = not type(parts.optimizer).__module__.startswith("keras.")
        if is_yours or (optimizer.get("weight_decay") and network.compiled):  # it may exempt some weights
            return None
        del optimizer["name"]
        if isinstance(optimizer.get("learning_rate"), float):  # it is a variable
            del optimizer["learning_rate"]
    try:
        used = json.dumps([settings, repr(request)], default=_plain)
        # Keras numbers its names through the whole process. Those that nothing refers to mean nothing.
        names = {each.name: f"#{number}" for number, each in enumerate(_named(network)) if not _is_meant(each, used)}
        graph = json.dumps(_renamed(network.get_config(), names), default=_plain)
    except (TypeError, NotImplementedError):
        return None
    weights = [(each.trainable, each.dtype, tuple(each.shape)) for each in network.weights]
    return repr((used, graph, weights, [each and (type(each), each.get_config()) for each in rules]))


def recall(key: str | None, parts: Parts, trains: bool) -> Program | None:
    """The program that another model compiled for this signature, on this model's variables."""
    if key is None or key not in _programs:
        return None
    _programs.move_to_end(key)
    program, places = _programs[key]
    variables = _variables(parts, trains)
    return program.on({handle: variables[place] for handle, place in places.items()})


def remember(key: str | None, program: Program, parts: Parts, trains: bool) -> None:
    if key is not None:
        places = {id(each.handle): place for place, each in enumerate(_variables(parts, trains))}
        if places.keys() >= set(map(id, program.captured)):
            _programs[key] = program, places
            if len(_programs) > _MOST_PROGRAMS:
                _programs.popitem(last=False)


def _variables(parts: Parts, trains: bool) -> list[Any]:
    network = parts.network
    of_metrics = set(map(id, network.metrics_variables))
    own = [each for each in network.variables if id(each) not in of_metrics]
    return [each.value for each in (*own, *(parts.optimizer.variables if trains else ()))]


def _named(network: keras.Model) -> list[Any]:
    """The network with its layers and operations at any depth, inputs included."""
    found = [network, *network._flatten_layers(False)]
    found += [each for holder in found if isinstance(holder, keras.Function) for each in holder.operations]
    return list({id(each): each for each in found}.values())


def _is_meant(layer: Any, used: str) -> bool:
    return f'"{layer.name}"' in used or f"'{layer.name}'" in used or f"/{layer.name}'" in used


def _renamed(config: Any, names: Mapping[str, str], is_name: bool = False) -> Any:
    """A config with these names in place of its layers' own. A layer may be called `relu`, so the key must say so."""
    if isinstance(config, dict):
        kept = {key: each for key, each in config.items() if key not in ("shared_object_id", "build_config")}
        keys = ("name", "keras_history", "input_layers", "output_layers")
        return {key: _renamed(each, names, is_name or key in keys) for key, each in kept.items()}
    if isinstance(config, list | tuple):
        return [_renamed(each, names, is_name) for each in config]
    return names.get(config, config) if is_name and isinstance(config, str) else config


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if type(value).__module__.startswith("keras.") and hasattr(value, "get_config"):
        return [type(value).__name__, value.get_config()]
    raise TypeError("It is the user's own, and may compute anything.")
