"""The expressions in a model's config. Each is followed at every step, read once to build the model, or refused."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch
from batchflow_lite.expressions import Expression, Resource
from batchflow_lite.expressions.binder import has_expression
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.pipeline.core.plan import PipelineState

_RATE_KEYS = ("learning_rate", "lr")
#: The keys that say how to take a step, and not how to build the model.
_TRAINING_KEYS = ("loss", "optimizer", "decay", "clip_norm", "clip_value", "microbatch")
_REMEDY = "Only the learning rate and 'loss_weights' can change as a model trains, through V, I, B, R or F."


class ConfigValue(NamedTuple):
    """An expression, and the value that the model was built with."""

    key: str
    expression: Any
    value: Any


class ModelConfig(NamedTuple):
    values: Config
    #: What each training step is fed.
    live_feeds: dict[str, Any]
    #: What must keep its value for as long as the model trains.
    read_once: list[ConfigValue]


def read_model_config(given: Any, state: PipelineState) -> ModelConfig:
    """Evaluate a model's config, which is a `Config` or an expression that gives one."""
    config = Config(state.evaluate(given) if isinstance(given, Expression) else given)
    live_feeds = _pop_live_feeds(config, state)
    leaves, read_once = config.flatten(), []
    if isinstance(given, Expression) and not state.binder().effects_of(given).opaque:
        read_once = [ConfigValue(key, given[key], value) for key, value in leaves.items() if not has_expression(value)]
    expressions = {
        key: (value, state.binder().effects_of(value)) for key, value in leaves.items() if has_expression(value)
    }
    reads_batch = any(effects.names_read(Resource.BATCH) for _, effects in expressions.values())
    batch = state.first_batch() if reads_batch else None
    for key, (expression, effects) in expressions.items():
        branch, kinds = str(key).partition("/")[0], {kind for kind, _ in effects.reads}
        is_per_batch = branch in _TRAINING_KEYS and (effects.ordered or Resource.BATCH in kinds)
        if is_per_batch or effects.names_read(Resource.ITERATION) - {"total"}:
            raise ValueError(f"The model's config has {expression!r} at {key!r}, which changes at each step. {_REMEDY}")
        config[key] = value = state.evaluate(
            expression, state.placeholder_batch("config", str(key)) if batch is None else batch
        )
        is_repeatable = not effects.opaque or (branch in _TRAINING_KEYS and _has_only_numbers(value))
        if branch != "inputs" and is_repeatable and not (effects.ordered or Resource.BATCH in kinds):
            read_once.append(ConfigValue(key, expression, config[key].copy() if isinstance(value, Mapping) else value))
    return ModelConfig(config, live_feeds, read_once)


def make_config_check(read_once: list[ConfigValue], state: PipelineState) -> Callable[[Batch], None]:
    """A function that refuses a training step if one of these expressions has another value by then."""
    readers = [(each, state.binder().reader(each.expression)) for each in read_once]

    def check(batch: Batch) -> None:
        for each, read in readers:
            if not _is_same(now := read(batch), each.value):
                raise ValueError(
                    f"The model was built with {each.value!r} at {each.key!r}, but {each.expression!r} is now {now!r}. "
                    f"{_REMEDY} For a new model, call reset('models')."
                )

    return check


def _pop_live_feeds(config: Config, state: PipelineState) -> dict[str, Any]:
    is_fixed, live_feeds = state.binder().is_fixed, {}
    options = config.get("optimizer")
    if isinstance(options, tuple | list) and len(options) == 2 and isinstance(options[1], Mapping):
        config["optimizer"] = options[0], (options := dict(options[1]))
    for key in _RATE_KEYS:
        if isinstance(options, Config | dict) and not is_fixed(options.get(key)):
            live_feeds["learning_rate"] = options.pop(key)
    if not is_fixed(config.get("loss_weights")):
        weights = config.pop("loss_weights")
        live_feeds["loss_weights"] = weights.to_dict() if isinstance(weights, Config) else weights
    return live_feeds


def _has_only_numbers(value: Any) -> bool:
    """Whether it is made of numbers and names, and not of objects that a function makes anew at each call."""
    if isinstance(value, Mapping | tuple | list):
        return all(map(_has_only_numbers, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, numbers.Number | str)


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return (
        bool(first == second) if isinstance(first, numbers.Number | str) else fingerprint(first) == fingerprint(second)
    )
