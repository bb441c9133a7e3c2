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
from batchflow_lite.fingerprint import fingerprint, is_from_keras
from batchflow_lite.models.fused.feeds import fill
from batchflow_lite.models.tf import internals, subclassed
from batchflow_lite.models.tf.config import KEYS, apply_input_config
from batchflow_lite.models.tf.fingerprint import excluded_from_weight_decay, is_standard, parts_in
from batchflow_lite.models.tf.internals import layers_in
from batchflow_lite.models.tf.network import Network, in_precision, pass_masks_on
from batchflow_lite.models.tf.state import get_state
from batchflow_lite.models.tf.training.attributes import get_builds
from batchflow_lite.models.tf.training.optimizers import chosen_optimizer, inner_optimizer
from batchflow_lite.patching import replaced

_KERAS_OBJECTS = (
    keras.losses.Loss,
    keras.optimizers.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.Metric,
)
_KERAS_TAG = "keras object"


def get_fields(network: Network) -> dict[str, Any]:
    """The fields that `read_model` and `read_config` rebuild a model from."""
    model = _built_model(network)
    custom = users_objects(model)
    with tempfile.TemporaryDirectory() as folder, _lambdas_by_name(model, custom), ExitStack() as patches:
        path = Path(folder, "network.keras")
        if network.own_methods:
            patches.enter_context(subclassed.with_arguments(model))
            patches.enter_context(subclassed.rebuilding(type(model), builds := get_builds(model)))
        copy = _save_checked(network, path, custom, safe_mode=True)
        content = path.read_bytes()

    config = Config({key: network.config[key] for key in KEYS if key in network.config})
    config.pop(["frozen", "mixed_precision"], None)  # these are for making layers, and go with the model
    config.pop("device", None)  # the next machine has others
    if not network.own_methods:  # whose `compile` is kept apart
        config.update(loss=network.loss, loss_weights=network.loss_weights)
        config["optimizer"] = chosen_optimizer(config, model)
    if network.chosen_inputs is not None:
        config["initial_block/inputs"] = network.chosen_inputs
    state = {key: value for key, value in get_state(network).items() if key != "weights"}
    if isinstance(optimizer := chosen_optimizer(config, model)[0], keras.optimizers.Optimizer):
        state["no_weight_decay"] = excluded_from_weight_decay(optimizer, model)
    for name, optimizer in network.other_optimizers.items():
        state[f"no_weight_decay/{name}"] = excluded_from_weight_decay(optimizer, model)
    fields = {
        "content": content,
        "custom": custom,
        # A `.keras` file lacks these two for the layers that a subclassed model makes itself.
        "precision": network.precision,
        "trainable": [layer.trainable for layer in layers_in(model)],
        "metrics": _compiled_metrics(model),
    }
    if network.own_methods:
        fields["own_steps"] = {
            "name": type(model).__name__,
            "builds": builds,
            "compile": _as_plain(internals.compile_arguments(model)),
            "attributes": _attributes_to_store(model, copy),
        }
    return {"network": fields, "config": _as_plain(config), "state": state}


def read_model(
    content: bytes,
    custom: Mapping[str, Any],
    precision: Any,
    trainable: list[bool],
    metrics: str,
    own_steps: Any = None,
) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder, in_precision(precision), internals.safe_mode(True):
        path = Path(folder, "network.keras")
        path.write_bytes(content)
        with subclassed.rebuilding(custom[own_steps["name"]], own_steps["builds"]) if own_steps else nullcontext():
            model = _load(path, dict(custom), safe_mode=True)
    for layer, is_trainable in zip(layers_in(model), trainable, strict=True):
        layer.trainable = is_trainable
    if own_steps:
        keras.Model.compile(model, **read_config(own_steps["compile"]))
        for name, value in read_config(own_steps["attributes"]).items():
            setattr(model, name, value)
    elif json.loads(metrics):
        model.compile(None, **_deserialize(json.loads(metrics)))
    return model


def _load(path: Path, custom: dict[str, Any], safe_mode: bool) -> keras.Model:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")  # the state has those
        return keras.saving.load_model(path, custom, compile=False, safe_mode=safe_mode)


def _attributes_to_store(model: keras.Model, copy: keras.Model) -> dict[str, Any]:
    """The settings that `copy`, made by `__init__` alone, lacks: above all those of the model's own `compile`."""
    subclassed.check_is_whole(model, copy)
    ours, theirs = (_as_plain(subclassed.settings_of(each)) for each in (model, copy))
    return {
        name: each
        for name, each in ours.items()
        if name not in theirs or fingerprint(each) != fingerprint(theirs[name])
    }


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
    model = network.model
    optimizers = {f"no_weight_decay/{name}": each for name, each in network.other_optimizers.items()}
    for key, optimizer in (optimizers | {"no_weight_decay": chosen_optimizer(network.config, model)[0]}).items():
        if any(flags := state.get(key, ())) and flags != excluded_from_weight_decay(optimizer, model):
            inner_optimizer(optimizer).exclude_from_weight_decay(list(itertools.compress(model.weights, flags)))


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
    has_mask = any(getattr(each, "mask_zero", False) or hasattr(each, "mask_value") for each in network.layers)
    if network.keeps_masks and has_mask and any(getattr(each, "return_sequences", False) for each in network.layers):
        raise ValueError(
            "Keras would load this model with recurrent layers that drop their masks, so it would predict other "
            "values. Save it in this library's format, or export a SavedModel."
        )
    is_as_compiled = all(network.config.get(key) is None for key in ("loss", "optimizer"))
    with nullcontext() if is_as_compiled else replaced(model, "get_compile_config", dict):
        _save_checked(network, path, users_objects(model), safe_mode=False)


def export_saved_model(network: Network, path: Path) -> None:
    model = _built_model(network)
    if not isinstance(model, keras.Function | keras.Sequential) and (sample := _sample(network)) is not None:
        model(sample)  # Keras takes a subclassed model's signature from a call
    model.export(path, format="tf_saved_model", verbose=False)


def _built_model(network: Network) -> keras.Model:
    if not network.has_weights:
        raise ValueError("The model has no weights to save: it is built at its first batch.")
    return network.model


def _save_checked(network: Network, path: Path, custom: dict[str, Any], safe_mode: bool) -> keras.Model:
    """Write the model, and give the copy that is read back. A stack of Keras's plain layers needs no such check."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*includes a `lambda`")
            warnings.filterwarnings("ignore", ".*has not yet been built")  # its own step has built it, with no call
            keras.saving.save_model(network.model, path)
        if _is_stack(network.model) and all(map(is_standard, parts_in(network.model))):
            return network.model
        with in_precision(network.precision), internals.safe_mode(safe_mode):
            copy = _load(path, custom, safe_mode)
        if network.keeps_masks:
            pass_masks_on(copy)
        # A call would change the layers' states. A model's own step may be fed what `call` does not take.
        can_call = custom and not network.layer_states and "train_step" not in network.own_methods
        sample = _sample(network) if can_call else None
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
    return copy


def _is_stack(layer: keras.Layer) -> bool:
    """Whether its layers follow one another. In other graphs, calls have arguments that Keras may fail to store."""
    if isinstance(layer, keras.Sequential):
        return all(map(_is_stack, layer.layers))
    return not any(isinstance(each, keras.Model) for each in (layer, *internals.layers_in(layer)))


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
        if not is_from_keras(each):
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
                if callable(function) and not is_from_keras(function):
                    config[key] = f"{key} {len(custom)}"
                    custom[config[key]] = function
            patches.enter_context(replaced(layer, "get_config", config.copy))
        yield


def _as_plain(value: Any) -> Any:
    """A config with Keras's own losses, optimizers and schedules as text, so that it needs no pickle."""
    if isinstance(value, _KERAS_OBJECTS) and is_from_keras(type(value)):
        tagged = _KERAS_TAG, json.dumps(keras.saving.serialize_keras_object(value))
        try:
            read_config(tagged)
        except (TypeError, ValueError):  # it holds something of the user's
            return value
        return tagged
    if inspect.isfunction(value) and value in vars(keras.losses).values():
        return _KERAS_TAG, json.dumps(keras.saving.serialize_keras_object(value))
    return _map_parts(_as_plain, value)


def _map_parts(function: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: function(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(function, value))
    return value
