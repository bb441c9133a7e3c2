"""What tells one network from another. Checkpoints and the cache of programs both go by this."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from batchflow_lite.config import Config
from batchflow_lite.fingerprint import Fingerprint, fingerprint, is_from_keras, is_keras_object
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.config import KEYS
from batchflow_lite.models.tf.network import Network
from batchflow_lite.models.tf.training import attributes
from batchflow_lite.models.tf.training.optimizers import chosen_optimizer, inner_optimizer
from batchflow_lite.references import class_members, is_user_code

_PLAIN = (str, int, float, bool, type(None))
#: Parts of Keras configs that differ between two makings of one model.
_INCIDENTAL = ("name", "shared_object_id", "build_config", "module", "registered_name")
_LAYER_PARTS = (keras.Operation, keras.Initializer, keras.Regularizer, keras.constraints.Constraint)
#: These do not change what training computes.
_NOT_TRAINING = ("output", "predictions", "device", "jit_compile")
#: Keras's layers of these families compute what their config and their variables say. Others hold more.
_FAMILIES = re.compile(
    r"keras\..*\.(activations|attention|convolutional|core|merging|models|normalization|pooling|regularization"
    r"|rescaling|reshaping|rnn)\b"
)
OPTIMIZER = "the optimizer's settings"


def describe_layers(network: Network) -> dict[str, Any]:
    """The layers, how they are connected, and the loss, as plain values without the names that Keras makes up."""
    model = network.model
    facts: dict[str, Any] = {}
    for number, layer in enumerate(network.layers):
        facts |= _describe(f"layer {number}", layer)
    for number, weight in enumerate(model.weights):
        facts[f"shape of weight {number}"] = tuple(weight.shape)
        facts |= _describe(f"weight {number}/rules", [weight.dtype, weight.regularizer, weight.constraint])
    settings = {key: network.config.get(key) for key in KEYS if key not in _NOT_TRAINING and key != "optimizer"}
    for key, value in (settings | {"loss": network.loss}).items():
        facts |= _describe(key, _with_names(value))
    facts |= _describe("compile/loss_weights", network.loss_weights)
    return facts | {"layers/connections": fingerprint(_connections(network))}


def describe_optimizer_config(network: Network) -> dict[str, Any]:
    return _describe("optimizer", network.config.get("optimizer"))


def describe_optimizer(network: Network) -> dict[str, Any]:
    flags = excluded_from_weight_decay(network.optimizer, network.model)
    excluded = [number for number, is_excluded in enumerate(flags) if is_excluded]
    return _describe(OPTIMIZER, network.optimizer_settings) | {f"{OPTIMIZER}/no weight decay": excluded}


def users_code(network: Network) -> str | None:
    """The fingerprint of the user's own layers, losses and other code in a network, or `None` if it has none."""
    model = network.model
    own = list(filter(_is_users, (*parts_in(model), *settings_in(network))))
    # A layer's variables and sublayers are described elsewhere, so only its other attributes count.
    described = [(type(each), _settings_of(each)) if is_keras_object(each) else each for each in own]
    described += _own_step_settings(network) if network.own_methods else []
    return Fingerprint(described, ignored=[model, *network.layers, *model.variables]).digest if described else None


def _own_step_settings(network: Network) -> list[Any]:
    """The optimizers, losses and metrics that a model's own steps may use, and any step that is set on the object."""
    model = network.model
    held = attributes.held(model, (keras.Optimizer, keras.Loss, keras.Metric))
    held.pop("optimizer", None)  # described as any model's
    found: list[Any] = [vars(model).get(method) for method in sorted(network.own_methods)]
    for name, each in held.items():
        found += [_describe(name, each), *((type(each), _settings_of(each)) if _is_users(each) else ())]
        if isinstance(each, keras.Optimizer):
            rate = internals.rate_of(inner_optimizer(each))
            found += [excluded_from_weight_decay(each, model), rate if _is_users(rate) else None]
    return found


def excluded_from_weight_decay(optimizer: Any, model: keras.Model) -> list[bool]:
    """For each weight, whether the optimizer was told not to decay it. Its config does not say."""
    return [internals.is_excluded_from_weight_decay(inner_optimizer(optimizer), each) for each in model.weights]


def settings_in(network: Network, also: Sequence[Any] = ()) -> list[Any]:
    """The values, functions and objects that say how the model is trained."""
    optimizer = inner_optimizer(chosen_optimizer(network.config, network.model)[0])
    rate = internals.rate_of(optimizer) if isinstance(optimizer, keras.optimizers.Optimizer) else None
    settings = [network.config.get(key) for key in KEYS if key not in _NOT_TRAINING]
    rules = [(each.regularizer, each.constraint) for each in network.model.weights]
    return _leaves([settings, network.loss, optimizer, rate, rules, also])


def is_standard(value: Any) -> bool:
    """Whether it is a plain value, or Keras's own and described by its config."""
    if isinstance(value, keras.Layer):
        return bool(_FAMILIES.match(type(value).__module__)) and type(value) is not keras.layers.Lambda
    module = getattr(value, "__module__", None) or type(value).__module__
    return module in ("builtins", "numpy") or (
        is_from_keras(value) and "<locals>" not in getattr(value, "__qualname__", "")
    )


def parts_in(model: keras.Model) -> list[Any]:
    """The model, its layers at any depth, and the functions, initializers and the like that they hold."""
    found, seen = [model], {id(model)}
    for holder in found:
        items = vars(holder).items() if isinstance(holder, _LAYER_PARTS) else ()
        # Keras keeps its own wrappers of these methods, and `compile`'s settings, on each instance.
        held = [value for name, value in items if not hasattr(type(holder), name) and name != "loss"]
        held += getattr(holder, "operations", []) if isinstance(holder, keras.Function) else []
        while held:
            each = held.pop()
            if isinstance(each, list | tuple | dict):
                held += each.values() if isinstance(each, dict) else each
            elif (isinstance(each, _LAYER_PARTS) or inspect.isfunction(each)) and id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return found


def _with_names(value: Any) -> Any:
    """A setting with each dict that lies in a list as a `Config`, since the `name` in it is the user's choice."""
    if isinstance(value, Config):
        return Config({key: _with_names(each) for key, each in value.items()})
    if isinstance(value, list | tuple):
        return [Config(each) if isinstance(each, dict) and "name" in each else _with_names(each) for each in value]
    return value


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return [leaf for each in (value.values() if isinstance(value, Mapping) else value) for leaf in _leaves(each)]
    return [value]


def _is_users(value: Any) -> bool:
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    return isinstance(value, functools.partial) or is_user_code(value if is_code else type(value))


def _settings_of(value: Any) -> dict[str, Any]:
    """An object's attributes that hold settings, with its name and what Keras keeps on it left out."""
    classes = filter(is_user_code, type(value).__mro__)
    methods = [inspect.unwrap(each) for kind in classes for each in class_members(kind).values() if callable(each)]
    named = {name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names}
    held = {name: _leaves(each) for name, each in vars(value).items() if not hasattr(type(value), name)}
    return {
        name: leaves
        for name, leaves in held.items()
        if name not in ("name", "built", "output_names")
        and (all(map(_is_setting, leaves)) if name in named else name[0] != "_" and all(map(_is_data, leaves)))
    }


def _is_setting(value: Any) -> bool:
    """Whether it is data, or any other object but the layers, variables and tensors that a network is made of."""
    return _is_data(value) or not (is_keras_object(value) or type(value).__module__.startswith("tensorflow."))


def _is_data(value: Any) -> bool:
    is_constant = hasattr(type(value), "__array__") and not hasattr(type(value), "assign")
    return isinstance(value, _PLAIN) or (is_constant and not isinstance(value, keras.KerasTensor))


def _connections(network: Network) -> list[Any]:
    """Which layer holds which layers and weights, and for functional models what each call is given."""
    model = network.model
    numbers = {id(each): number for number, each in enumerate((*network.layers, *model.weights))}
    found: list[Any] = [[numbers[id(each)] for each in layer.weights] for layer in network.layers]
    for holder in (model, *network.layers):
        if isinstance(holder, keras.Function):
            found.append(_calls(holder, numbers))
        elif isinstance(holder, keras.Sequential):
            found.append([numbers.get(id(each)) for each in holder.layers])
    return found


def _calls(model: keras.Function, layer_numbers: Mapping[int, int]) -> list[Any]:
    tensors = {id(each): number for number, each in enumerate(model.inputs)}

    def numbered(value: Any) -> Any:
        is_tensor = isinstance(value, keras.KerasTensor)
        return f"tensor {tensors.setdefault(id(value), len(tensors))}" if is_tensor else value

    calls = []
    for operation, args, kwargs, outputs in internals.calls_in(model):
        if not isinstance(operation, keras.layers.InputLayer):
            what = layer_numbers.get(id(operation), (type(operation).__name__, _settings_of(operation)))
            given = {name: each for name, each in kwargs.items() if each is not None}
            calls.append((what, keras.tree.map_structure(numbered, [list(args), given, list(outputs)])))
    return [*calls, keras.tree.map_structure(numbered, [model.input, model.output])]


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
    if _is_data(value):
        return facts | {f"{label}/values": fingerprint(value)}
    if isinstance(value, keras.layers.Lambda):  # a user's function is part of `users_code`
        function = None if _is_users(value.function) else value.function
        return facts | {f"{label}/function": fingerprint((function, dict(value.arguments)))}
    # The configs of users' layers may fail or vary, and a nested model is described through its layers.
    is_stable = is_from_keras(type(value)) and not isinstance(value, keras.Model)
    return _describe(label, value.get_config()) | facts if is_stable and hasattr(value, "get_config") else facts
