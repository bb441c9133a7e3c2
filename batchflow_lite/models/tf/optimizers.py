"""The `optimizer`, `decay` and clipping configs as a Keras optimizer."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras

from batchflow_lite.config import Config
from batchflow_lite.errors import check_names
from batchflow_lite.models.tf.settings import look_up, name_and_options

_schedules = keras.optimizers.schedules


def _classes(module: Any, base: type) -> dict[str, Any]:
    members = inspect.getmembers(module, inspect.isclass)
    return {name: each for name, each in members if issubclass(each, base) and each is not base}


_OPTIMIZERS = _classes(keras.optimizers, keras.optimizers.Optimizer) | {
    "GradientDescent": keras.optimizers.SGD,
    "Momentum": functools.partial(keras.optimizers.SGD, momentum=0.9),
}
_DECAYS = _classes(_schedules, _schedules.LearningRateSchedule) | {
    "exp": _schedules.ExponentialDecay,
    "invtime": _schedules.InverseTimeDecay,
    "const": _schedules.PiecewiseConstantDecay,
    "poly": _schedules.PolynomialDecay,
    "cos": _schedules.CosineDecay,
    "cosine": _schedules.CosineDecay,
}


def chosen_optimizer(config: Config, network: keras.Model) -> tuple[Any, dict[str, Any]]:
    """The optimizer that the config names, or else that of the network's `compile`, and the config's options."""
    kind, options = name_and_options(config.get("optimizer"), "optimizer")
    return getattr(network, "optimizer", None) if kind is None else kind, options


def make_optimizer(config: Config, network: keras.Model) -> keras.optimizers.Optimizer:
    """A new optimizer. With none in the config, that of the network's `compile`, or else Adam."""
    changes = {"global_clipnorm": config.get("clip_norm"), "clipvalue": config.get("clip_value")}
    changes = {name: value for name, value in changes.items() if value is not None}
    own = getattr(network, "optimizer", None)
    kind, options = chosen_optimizer(config, network)
    if kind is own is not None and not options and not changes and config.get("decay") is None:
        return own  # with its state, so that training goes on from `fit`
    if "lr" in options:
        options["learning_rate"] = options.pop("lr")
    if isinstance(kind, keras.optimizers.LossScaleOptimizer):
        kind = kind.inner_optimizer
    make: Any
    if isinstance(kind, keras.optimizers.Optimizer):  # a config may serve many models, so its state is not shared
        make, options = functools.partial(_from_config, type(kind)), kind.get_config() | options
    else:
        make = kind if callable(kind) else look_up("optimizer", kind or "Adam", _OPTIMIZERS)
        _check_options("optimizer", make, options)
    if config.get("decay") is not None:
        rate = options["learning_rate"] if "learning_rate" in options else float(make(**options).learning_rate)
        changes["learning_rate"] = _make_schedule(config["decay"], rate)
    optimizer = make(**options | changes)
    if any(weight_holder.compute_dtype == "float16" for weight_holder in (network, *network.layers)):
        return keras.optimizers.LossScaleOptimizer(optimizer)
    return optimizer


def _from_config(kind: Any, **config: Any) -> Any:
    return kind.from_config(config)


def _make_schedule(decay: Any, rate: Any) -> Any:
    kind, options = name_and_options(decay, "decay")
    if isinstance(kind, _schedules.LearningRateSchedule):
        return kind
    make = kind if callable(kind) else look_up("decay", str(kind), _DECAYS)
    if "initial_learning_rate" in inspect.signature(make).parameters:
        options.setdefault("initial_learning_rate", options.pop("learning_rate", rate))
    _check_options("decay", make, options)
    return make(**options)


def _check_options(key: str, make: Any, options: dict[str, Any]) -> None:
    if make in (*_OPTIMIZERS.values(), *_DECAYS.values()):
        check_names(f"{key} option", options, [name for name in inspect.signature(make).parameters if name != "kwargs"])
