"""A `TFModel` as plain values, a `.keras` file or a SavedModel. Whatever is written has been read back first."""

from __future__ import annotations

import inspect
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.models.tf.feeds import fill
from batchflow_lite.models.tf.optimizers import chosen_optimizer
from batchflow_lite.models.tf.parts import Parts, in_precision, layers_in
from batchflow_lite.models.tf.settings import KEYS
from batchflow_lite.models.tf.states import get_state
from batchflow_lite.models.tf.step import prepare

_KERAS_OBJECTS = (keras.losses.Loss, keras.optimizers.Optimizer, keras.optimizers.schedules.LearningRateSchedule)
_LAYER_PARTS = (keras.Operation, keras.Initializer, keras.Regularizer, keras.constraints.Constraint)
_KERAS_TAG = "keras object"


def take_apart(parts: Parts) -> dict[str, Any]:
    """The fields that `read_network` and `read_config` rebuild a model from."""
    network = _built_network(parts)
    custom = users_objects(network)
    with tempfile.TemporaryDirectory() as folder, _lambdas_by_name(network, custom):
        path = Path(folder, "network.keras")
        _save_checked(parts, path, custom, safe_mode=True)
        content = path.read_bytes()

    config = Config({key: parts.config[key] for key in KEYS if key in parts.config})
    config.pop(["frozen", "mixed_precision"], None)  # these are for making layers, and go with the network
    config.pop("device", None)  # the next machine has others
    config.update(loss=parts.loss, loss_weights=parts.loss_weights)
    config["optimizer"] = chosen_optimizer(config, network)
    if parts.chosen_inputs is not None:
        config["initial_block/inputs"] = parts.chosen_inputs
    state = {key: value for key, value in get_state(parts).items() if key != "weights"}
    fields = {
        "content": content,
        "custom": custom,
        # A `.keras` file lacks these two for the layers that a subclassed model makes itself.
        "precision": parts.precision,
        "trainable": [layer.trainable for layer in layers_in(network)],
        "metrics": _compiled_metrics(network),
    }
    return {"network": fields, "config": _as_plain(config), "state": state}


def read_network(
    content: bytes, custom: Mapping[str, Any], precision: Any, trainable: list[bool], metrics: str
) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder, in_precision(precision):
        path = Path(folder, "network.keras")
        path.write_bytes(content)
        network = keras.saving.load_model(path, dict(custom), compile=False, safe_mode=True)
    for layer, is_trainable in zip(layers_in(network), trainable, strict=True):
        layer.trainable = is_trainable
    if json.loads(metrics):
        network.compile(None, **keras.saving.deserialize_keras_object(json.loads(metrics), safe_mode=True))
    return network


def _compiled_metrics(network: keras.Model) -> str:
    """The metrics of the network's `compile`, as JSON, unless they are users' own."""
    config = network.get_compile_config() if network.compiled else {}
    metrics = {key: config[key] for key in ("metrics", "weighted_metrics") if config.get(key)}
    try:
        keras.saving.deserialize_keras_object(metrics, safe_mode=True)
    except (TypeError, ValueError):
        metrics = {}
    return json.dumps(metrics)


def read_config(value: Any) -> Any:
    if isinstance(value, tuple) and value[:1] == (_KERAS_TAG,):
        return keras.saving.deserialize_keras_object(json.loads(value[1]), safe_mode=True)
    return _map_parts(read_config, value)


def read_keras(path: Path, custom_objects: Any, trust: bool) -> keras.Model:
    """The model in a `.keras` file."""
    return keras.saving.load_model(path, custom_objects, safe_mode=not trust)


def export_keras(parts: Parts, path: Path) -> None:
    network = _built_network(parts)
    if any(parts.config.get(key) is not None for key in ("loss", "optimizer")):
        vars(network)["get_compile_config"] = dict  # it was not trained as it was compiled
    try:
        _save_checked(parts, path, users_objects(network), safe_mode=False)
    finally:
        vars(network).pop("get_compile_config", None)


def export_saved_model(parts: Parts, path: Path) -> None:
    network = _built_network(parts)
    if not isinstance(network, keras.Function | keras.Sequential) and (sample := _sample(parts)) is not None:
        network(sample)  # Keras takes a subclassed model's signature from a call
    network.export(path, format="tf_saved_model", verbose=False)


def _built_network(parts: Parts) -> keras.Model:
    if not parts.network.built:
        raise ValueError("The model has no weights to save: it is built at its first batch.")
    return parts.network


def _save_checked(parts: Parts, path: Path, custom: dict[str, Any], safe_mode: bool) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*includes a `lambda`")
            keras.saving.save_model(parts.network, path)
        with in_precision(parts.precision):
            copy = keras.saving.load_model(path, custom, compile=False, safe_mode=safe_mode)
        sample = _sample(parts) if custom else None  # Keras's own layers lose no argument
        outputs = [] if sample is None else [keras.tree.flatten(each(sample)) for each in (parts.network, copy)]
        if outputs and not all(np.allclose(a, b, atol=1e-5, equal_nan=True) for a, b in zip(*outputs, strict=True)):
            raise ValueError("the copy read back predicts other values")
    except OSError:
        raise
    except Exception as error:
        advice = (
            f" In {', '.join(sorted(custom))}: `__init__` must take **kwargs and pass them to `super().__init__`, "
            "and `get_config` must return its other arguments."
        )
        cause = str(error).strip().splitlines()[-1]
        raise TypeError(
            f"The model would not load again, so it was not saved.{advice if custom else ''} The cause: {cause}"
        ) from error


def _sample(parts: Parts) -> Any:
    """Inputs that the network accepts, if their shapes are known."""
    random = np.random.default_rng(0)

    def make(shape: Any, dtype: str, has_classes: bool = False) -> Any:
        sizes = (2, *(8 if size is None else size for size in shape))
        if dtype in ("object", "string"):
            return keras.ops.convert_to_tensor(np.full(sizes, "a"))
        return keras.ops.cast(random.random(sizes) * (not has_classes), "float32" if "float" in dtype else dtype)

    if parts.first_slots:
        slots, wiring = parts.first_slots, parts.wire(parts.first_slots)
        fed = [
            make(slot.row_shape, slot.dtype.name, bool(spec.classes))
            for slot, spec in zip(slots, wiring.specs, strict=True)
        ]
        return fill(wiring.inputs, lambda number: prepare(fed[number], wiring.specs[number]))
    expected = parts.expected_inputs
    return (
        None if expected is None else keras.tree.map_structure(lambda each: make(each.shape[1:], each.dtype), expected)
    )


def _reachable(network: keras.Model) -> list[Any]:
    """The network, its layers at any depth, and the functions, initializers and the like that they hold."""
    found, seen = [network], {id(network)}
    for holder in found:
        attributes = vars(holder).items() if isinstance(holder, _LAYER_PARTS) else ()
        # Keras keeps its own wrappers of these methods, and `compile`'s settings, on each instance.
        held = [value for name, value in attributes if not hasattr(type(holder), name) and name != "loss"]
        held += getattr(holder, "operations", []) if isinstance(holder, keras.Function) else []
        while held:
            each = held.pop()
            if isinstance(each, list | tuple | dict):
                held += each.values() if isinstance(each, dict) else each
            elif (isinstance(each, _LAYER_PARTS) or inspect.isfunction(each)) and id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return found


def users_objects(network: keras.Model) -> dict[str, Any]:
    """The classes and functions in a network that Keras cannot find by itself, by the names that it looks for."""
    custom: dict[str, Any] = {}
    for each in _reachable(network):
        each = each if inspect.isfunction(each) else type(each)
        if not (each.__module__ or "").startswith("keras."):
            custom |= {each.__name__: each, keras.saving.get_registered_name(each): each}
    return custom


@contextmanager
def _lambdas_by_name(network: keras.Model, custom: dict[str, Any]) -> Iterator[None]:
    """Have `Lambda` layers name their functions, which go in `custom`. Keras's own form loses their globals."""
    layers = [each for each in _reachable(network) if isinstance(each, keras.layers.Lambda)]
    try:
        for layer in layers:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                config = layer.get_config()
            for key, function in [("function", layer.function), ("output_shape", vars(layer).get("_output_shape"))]:
                if callable(function) and not getattr(function, "__module__", "").startswith("keras."):
                    config[key] = f"{key} {len(custom)}"
                    custom[config[key]] = function
            vars(layer)["get_config"] = config.copy
        yield
    finally:
        for layer in layers:
            vars(layer).pop("get_config", None)


def _as_plain(value: Any) -> Any:
    """A config with Keras's own losses, optimizers and schedules as text, so that it needs no pickle."""
    if isinstance(value, _KERAS_OBJECTS) and type(value).__module__.startswith("keras."):
        tagged = _KERAS_TAG, json.dumps(keras.saving.serialize_keras_object(value))
        try:
            read_config(tagged)
        except (TypeError, ValueError):  # it holds something of the user's
            return value
        return tagged
    if inspect.isfunction(value) and value in vars(keras.losses).values():
        return value.__name__
    return _map_parts(_as_plain, value)


def _map_parts(function: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: function(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(function, value))
    return value
