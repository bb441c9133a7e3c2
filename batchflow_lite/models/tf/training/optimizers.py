"""The `optimizer`, `decay` and clipping configs as a Keras optimizer."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.config import Config
from batchflow_lite.errors import check_names
from batchflow_lite.models.base import is_plateau
from batchflow_lite.models.config import look_up, name_and_options, subclasses_in
from batchflow_lite.models.tf.internals import optimized_weights, rate_of

_schedules = keras.optimizers.schedules
_LossScale = keras.optimizers.LossScaleOptimizer
#: The types of the attributes that are settings, and not state.
_SETTINGS = (int, float, str, type(None), set, re.Pattern)


_OPTIMIZERS = subclasses_in(keras.optimizers, keras.optimizers.Optimizer) | {
    "GradientDescent": keras.optimizers.SGD,
    "Momentum": functools.partial(keras.optimizers.SGD, momentum=0.9),
}
_DECAYS = subclasses_in(_schedules, _schedules.LearningRateSchedule) | {
    "exp": _schedules.ExponentialDecay,
    "invtime": _schedules.InverseTimeDecay,
    "const": _schedules.PiecewiseConstantDecay,
    "poly": _schedules.PolynomialDecay,
    "cos": _schedules.CosineDecay,
    "cosine": _schedules.CosineDecay,
}


def chosen_optimizer(config: Config, model: keras.Model) -> tuple[Any, dict[str, Any]]:
    """The optimizer that the config names, or else that of the model's `compile`, and the config's options."""
    kind, options = name_and_options(config.get("optimizer"), "optimizer")
    return getattr(model, "optimizer", None) if kind is None else kind, options


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer without its loss scaling."""
    return optimizer.inner_optimizer if isinstance(optimizer, _LossScale) else optimizer


def make_optimizer(config: Config, model: keras.Model, weights: Sequence[Any], exact: bool) -> Any:
    """A built optimizer with slots for these weights and, unless `exact`, perhaps for others.

    With none in the config it is that of the model's `compile`, or else Adam. One that has trained these weights
    brings its state, so that training goes on from `fit`.
    """
    given, options = chosen_optimizer(config, model)
    optimizer: Any
    if "lr" in options:
        options["learning_rate"] = options.pop("lr")
    is_object = isinstance(given, keras.optimizers.Optimizer)
    known = optimized_weights(given) if is_object and given.built else []
    has_state = same_weights(known, weights) if exact else has_weights(known, weights)
    is_unchanged = not options and all(config.get(key) is None for key in ("clip_norm", "clip_value", "decay"))
    if is_object and is_unchanged and (has_state or not given.built) and given is getattr(model, "optimizer", None):
        optimizer = given
    else:  # a config may serve many models, so its object is copied
        optimizer = _new_optimizer(config, inner_optimizer(given), options)
        if isinstance(given, _LossScale):
            optimizer = _LossScale(optimizer, given.initial_scale, given.dynamic_growth_steps)
        elif any(each.compute_dtype == "float16" for each in (model, *model.layers)):
            optimizer = _LossScale(optimizer)
    if not optimizer.built:
        optimizer.build(known if has_state else list(weights))
    if has_state and optimizer is not given and type(optimizer) is type(given):
        for new, old in zip(_state_of(optimizer), _state_of(given), strict=True):
            new.assign(old)
    return optimizer


def same_weights(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def has_weights(known: Sequence[Any], wanted: Sequence[Any]) -> bool:
    return set(map(id, known)).issuperset(map(id, wanted))


def apply_gradients(optimizer: Any, weights: Sequence[Any], gradients: Sequence[Any], clip_value: float | None) -> None:
    """One update. Keras takes only one kind of clipping, so beside a norm the values are clipped here."""
    if clip_value is not None and inner_optimizer(optimizer).clipvalue is None:
        limit = optimizer.scale_loss(clip_value)
        # Loss scaling must still see an overflow, so infinities become NaN.
        gradients = [
            map_values(lambda values: tf.clip_by_value(values, -limit, limit) + 0 * values, each) for each in gradients
        ]
    with _keeping_frozen(optimizer, weights):
        optimizer.apply(gradients, weights)


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    """A gradient with other values. An embedding's stays sparse, since Keras's optimizers treat that differently."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return None if gradient is None else function(gradient)


def use_moving_averages(optimizer: Any, trainable: Sequence[Any]) -> None:
    """Give the weights their moving averages, if the optimizer keeps any, as `fit` does when it ends."""
    with _keeping_frozen(optimizer, trainable):
        optimizer.finalize_variable_values(optimized_weights(optimizer))


@contextmanager
def _keeping_frozen(optimizer: Any, trainable: Sequence[Any]) -> Iterator[None]:
    """Keras writes moving averages into all the weights that it was built for, also those frozen since."""
    ids = set(map(id, trainable))
    frozen = [
        each for each in optimized_weights(optimizer) if inner_optimizer(optimizer).use_ema and id(each) not in ids
    ]
    values = [each.value.read_value() for each in frozen]
    yield
    for weight, value in zip(frozen, values, strict=True):
        weight.assign(value)


def _new_optimizer(config: Config, given: Any, options: dict[str, Any]) -> Any:
    make: Any
    if isinstance(given, keras.optimizers.Optimizer):
        make = functools.partial(_copy, given)
    else:
        make = given if callable(given) else look_up("optimizer", given or "Adam", _OPTIMIZERS)
        _check_options("optimizer", make, options)
    if config.get("decay") is not None and not is_plateau(config["decay"]):
        rate = options["learning_rate"] if "learning_rate" in options else float(make(**options).learning_rate)
        options = options | {"learning_rate": _make_schedule(config["decay"], rate)}
    norm, value = config.get("clip_norm"), config.get("clip_value")
    if norm is not None or value is not None:
        plain = make(**options)
        if norm is not None and (own := [name for name in ("clipnorm", "clipvalue") if getattr(plain, name)]):
            raise ValueError(f"The optimizer has its own `{own[0]}` beside 'clip_norm'. Give both in the config.")
        has_norm = plain.clipnorm or plain.global_clipnorm
        options = options | (
            {"global_clipnorm": norm} if norm is not None else {} if has_norm else {"clipvalue": value}
        )
    return make(**options)


def _copy(optimizer: Any, **changes: Any) -> Any:
    """An optimizer with no state, and with the settings that `get_config` leaves out too."""
    rate = rate_of(optimizer)
    rate = float(rate.numpy()) if isinstance(rate, keras.Variable) else rate
    copy = type(optimizer).from_config(optimizer.get_config() | {"learning_rate": rate} | changes)
    for name, value in vars(optimizer).items():
        if isinstance(value, _SETTINGS) and name not in ("built", *changes) and not name.startswith("_self_"):
            setattr(copy, name, value)
    return copy


def _state_of(optimizer: Any) -> list[Any]:
    rate = rate_of(inner_optimizer(optimizer))
    return [each for each in optimizer.variables if each is not rate]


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
