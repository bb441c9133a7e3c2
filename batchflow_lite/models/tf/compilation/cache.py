"""Letting models of one architecture share compiled programs, each with its own variables."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import keras

from batchflow_lite.models.tf import fingerprint as model_fingerprint
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.compilation.programs import GraphProgram
from batchflow_lite.models.tf.network import Network
from batchflow_lite.rng import digest

MAX_PROGRAMS = 32
#: A kept program keeps its first model's variables in memory. Larger models gain little by sharing anyway.
MAX_WEIGHTS = 2_000_000

_programs: OrderedDict[str, tuple[GraphProgram, dict[int, int]]] = OrderedDict()


def signature(network: Network, trains: bool, request: Any) -> str | None:
    """A digest that two steps share only if they compile to the same program, or `None` if that is unknown."""
    model, config = network.model, network.config
    operations = [config.get("predictions"), config.get("output")]
    if (
        not all(map(model_fingerprint.is_standard, model_fingerprint.parts_in(model)))
        or not all(map(model_fingerprint.is_standard, model_fingerprint.settings_in(network, also=operations)))
        or network.strategy is not None
        or network.own_methods
        or model.count_params() > MAX_WEIGHTS
    ):
        return None
    facts = model_fingerprint.describe_layers(network)
    if trains:
        facts |= model_fingerprint.describe_optimizer(network)
        numbers = {id(each): number for number, each in enumerate(model.weights)}
        facts["optimized"] = [numbers.get(id(each)) for each in network.optimized]
        if isinstance(internals.rate_of(network.optimizer), keras.Variable):  # its value is no part of the program
            facts.pop(f"{model_fingerprint.OPTIMIZER}/learning_rate", None)
    request = request, operations, network.chosen_inputs
    # Keras numbers its names through the whole process, so only those that something refers to count.
    used = repr((request, config.get("inputs"), network.loss, network.loss_weights))
    names = [*(each.name for each in getattr(model, "inputs", None) or ()), *getattr(model, "output_names", ())]
    names += [each.name for each in network.layers]  # their outputs may be fetched
    facts["names"] = [name if name in used else None for name in names]
    facts["trainable"] = [each.trainable for each in model.weights]
    facts["masking"] = [each.supports_masking for each in network.layers]
    context = network.devices, network.follows_loss_weights, keras.config.epsilon(), keras.config.floatx()
    return digest(repr((facts, request, context)))


def get(key: str | None, network: Network, trains: bool) -> GraphProgram | None:
    """The program that another model compiled for this signature, on this model's variables."""
    if key is None or key not in _programs:
        return None
    _programs.move_to_end(key)
    program, places = _programs[key]
    variables = _variables(network, trains)
    return program.on({handle: variables[place] for handle, place in places.items()})


def put(key: str | None, program: GraphProgram, network: Network, trains: bool) -> None:
    if key is not None:
        places = {id(each.handle): place for place, each in enumerate(_variables(network, trains))}
        if places.keys() >= set(map(id, program.captured)):
            _programs[key] = program, places
            if len(_programs) > MAX_PROGRAMS:
                _programs.popitem(last=False)


def _variables(network: Network, trains: bool) -> list[Any]:
    model = network.model
    of_metrics = set(map(id, model.metrics_variables))
    own = [each for each in model.variables if id(each) not in of_metrics]
    return [each.value for each in (*own, *(network.optimizer.variables if trains else ()))]
