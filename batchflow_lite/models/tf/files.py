"""A `TFModel` as plain values, a `.keras` file or a SavedModel. Whatever is written has been read back first."""

from __future__ import annotations

import inspect
import itertools
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.errors import UntrustedFileError
from batchflow_lite.models.fused.feeds import fill
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.config import KEYS, apply_input_config
from batchflow_lite.models.tf.fingerprint import parts_in
from batchflow_lite.models.tf.internals import layers_in
from batchflow_lite.models.tf.network import Network, in_precision
from batchflow_lite.models.tf.state import get_state
from batchflow_lite.models.tf.training.optimizers import chosen_optimizer, inner_optimizer
from batchflow_lite.patching import replaced

_KERAS_OBJECTS = (keras.losses.Loss, keras.optimizers.Optimizer, keras.optimizers.schedules.LearningRateSchedule)
_KERAS_TAG = "keras object"


def get_fields(network: Network) -> dict[str, Any]:
    """The fields that `read_model` and `read_config` rebuild a model from."""
    model = _built_model(network)
    custom = users_objects(model)
    with tempfile.TemporaryDirectory() as folder, _lambdas_by_name(model, custom):
        path = Path(folder, "network.keras")
        _save_checked(network, path, custom, safe_mode=True)
        content = path.read_bytes()

    loss, loss_weights = network.loss, network.loss_weights
    config = Config({key: network.config[key] for key in KEYS if key in network.config})
    config.pop(["frozen", "mixed_precision"], None)  # these are for making layers, and go with the model
    config.pop("device", None)  # the next machine has others
    config.update(loss=loss, loss_weights=loss_weights)
    config["optimizer"] = chosen_optimizer(config, model)
    if network.chosen_inputs is not None:
        config["initial_block/inputs"] = network.chosen_inputs
    state = {key: value for key, value in get_state(network).items() if key != "weights"}
    if isinstance(optimizer := inner_optimizer(config["optimizer"][0]), keras.optimizers.Optimizer):
        state["no_weight_decay"] = [internals.is_excluded_from_weight_decay(optimizer, each) for each in model.weights]
    fields = {
        "content": content,
        "custom": custom,
        # A `.keras` file lacks these two for the layers that a subclassed model makes itself.
        "precision": network.precision,
        "trainable": [layer.trainable for layer in layers_in(model)],
        "metrics": _compiled_metrics(model),
    }
    return {"network": fields, "config": _as_plain(config), "state": state}


def read_model(
    content: bytes, custom: Mapping[str, Any], precision: Any, trainable: list[bool], metrics: str
) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder, in_precision(precision), internals.safe_mode(True):
        path = Path(folder, "network.keras")
        path.write_bytes(content)
        model = keras.saving.load_model(path, dict(custom), compile=False, safe_mode=True)
    for layer, is_trainable in zip(layers_in(model), trainable, strict=True):
        layer.trainable = is_trainable
    if json.loads(metrics):
        model.compile(None, **_deserialize(json.loads(metrics)))
    return model


def _compiled_metrics(model: keras.Model) -> str:
    """The metrics of the model's `compile`, as JSON, unless they are users' own."""
    config = model.get_compile_config() if model.compiled else {}
    metrics = {key: config[key] for key in ("metrics", "weighted_metrics") if config.get(key)}
    try:
        _deserialize(metrics)
    except (TypeError, ValueError):
        metrics = {}
    return json.dumps(metrics)


def read_config(value: Any) -> Any:
    if isinstance(value, tuple) and value[:1] == (_KERAS_TAG,):
        return _deserialize(json.loads(value[1]))
    return _map_parts(read_config, value)


def _deserialize(config: Any) -> Any:
    with internals.safe_mode(True):
        return keras.saving.deserialize_keras_object(config, safe_mode=True)


def restore_weight_decay(network: Network, state: Mapping[str, Any]) -> None:
    """Exclude the same weights as the saved optimizer did, of which its config says nothing."""
    if any(flags := state.get("no_weight_decay", ())):
        optimizer = inner_optimizer(chosen_optimizer(network.config, network.model)[0])
        optimizer.exclude_from_weight_decay(list(itertools.compress(network.model.weights, flags)))


def read_keras(path: Path, custom_objects: Any, trust: bool) -> keras.Model:
    """The model in a `.keras` file."""
    with internals.safe_mode(not trust):
        try:
            return keras.saving.load_model(path, custom_objects, safe_mode=not trust)
        except ValueError as error:
            if trust or "safe_mode=False" not in str(error):
                raise
            raise UntrustedFileError(
                f"{path} holds Python code, which would run as it is opened. "
                "If you trust where the file came from, pass trust=True."
            ) from error


def export_keras(network: Network, path: Path) -> None:
    model = _built_model(network)
    is_as_compiled = all(network.config.get(key) is None for key in ("loss", "optimizer"))
    with nullcontext() if is_as_compiled else replaced(model, "get_compile_config", dict):
        _save_checked(network, path, users_objects(model), safe_mode=False)


def export_saved_model(network: Network, path: Path) -> None:
    model = _built_model(network)
    if not isinstance(model, keras.Function | keras.Sequential) and (sample := _sample(network)) is not None:
        model(sample)  # Keras takes a subclassed model's signature from a call
    model.export(path, format="tf_saved_model", verbose=False)


def _built_model(network: Network) -> keras.Model:
    if not network.model.built:
        raise ValueError("The model has no weights to save: it is built at its first batch.")
    return network.model


def _save_checked(network: Network, path: Path, custom: dict[str, Any], safe_mode: bool) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*includes a `lambda`")
            keras.saving.save_model(network.model, path)
        with in_precision(network.precision), internals.safe_mode(safe_mode):
            copy = keras.saving.load_model(path, custom, compile=False, safe_mode=safe_mode)
        sample = _sample(network) if custom and not network.layer_states else None  # a call would change those states
        outputs = [] if sample is None else [keras.tree.flatten(each(sample)) for each in (network.model, copy)]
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


def _sample(network: Network) -> Any:
    """Inputs that the model accepts, if their shapes are known."""
    random = np.random.default_rng(0)

    def make(shape: Any, dtype: str, has_classes: bool = False) -> Any:
        sizes = (2, *(8 if size is None else size for size in shape))
        if dtype in ("object", "string"):
            return keras.ops.convert_to_tensor(np.full(sizes, "a"))
        return keras.ops.cast(random.random(sizes) * (not has_classes), "float32" if "float" in dtype else dtype)

    if network.first_feeds:
        feeds, mapping = network.first_feeds, network.connect(network.first_feeds)
        fed = [
            make(feed.row_shape, feed.dtype.name, bool(config.classes))
            for feed, config in zip(feeds, mapping.configs, strict=True)
        ]
        return fill(mapping.inputs, lambda number: apply_input_config(fed[number], mapping.configs[number]))
    expected = network.expected_inputs
    return (
        None if expected is None else keras.tree.map_structure(lambda each: make(each.shape[1:], each.dtype), expected)
    )


def users_objects(model: keras.Model) -> dict[str, Any]:
    """The classes and functions in a model that Keras cannot find by itself, by the names that it looks for."""
    custom: dict[str, Any] = {}
    for each in parts_in(model):
        each = each if inspect.isfunction(each) else type(each)
        if not (each.__module__ or "").startswith("keras."):
            custom |= {each.__name__: each, keras.saving.get_registered_name(each): each}
    return custom


@contextmanager
def _lambdas_by_name(model: keras.Model, custom: dict[str, Any]) -> Iterator[None]:
    """Have `Lambda` layers name their functions, which go in `custom`. Keras's own form loses their globals."""
    layers = [each for each in parts_in(model) if isinstance(each, keras.layers.Lambda)]
    with ExitStack() as patches:
        for layer in layers:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                config = layer.get_config()
            for key, function in [("function", layer.function), ("output_shape", internals.lambda_output_shape(layer))]:
                if callable(function) and not getattr(function, "__module__", "").startswith("keras."):
                    config[key] = f"{key} {len(custom)}"
                    custom[config[key]] = function
            patches.enter_context(replaced(layer, "get_config", config.copy))
        yield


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
