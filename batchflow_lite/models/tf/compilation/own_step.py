"""Running a Keras model's own `train_step`, `compute_loss`, `test_step` or `predict_step` as a step."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.errors import nearest
from batchflow_lite.models.base import Mode
from batchflow_lite.models.config import names_one_loss
from batchflow_lite.models.fused.feeds import FeedMapping, InputConfig, fill
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.compilation.layer_calls import recording
from batchflow_lite.models.tf.compilation.seeded_random import drawing_from
from batchflow_lite.models.tf.compilation.step import StepFunction, widen
from batchflow_lite.models.tf.network import Network
from batchflow_lite.models.tf.training import attributes
from batchflow_lite.models.tf.training.outputs import ACCURACY
from batchflow_lite.patching import replaced


def make_step(network: Network, mapping: FeedMapping, mode: Mode, fetches: Sequence[str]) -> StepFunction:
    """The step for this model: through its own methods, if it has any for this mode."""
    is_own = network.has_own_training if mode == "train" else network.own_methods
    return (OwnStep if is_own else StepFunction)(network, mapping, mode, fetches)


class OwnStep(StepFunction):
    """Calls the model's methods as `fit`, `evaluate` and `predict` do. What they return is fetched by name."""

    def __init__(self, network: Network, mapping: FeedMapping, mode: Mode, fetches: Sequence[str]) -> None:
        super().__init__(network, mapping, mode, fetches)
        if mapping.training and "predict_step" in network.own_methods:
            raise ValueError("The model has its own `predict_step`, so pass `training=True` to its layers there.")
        self._has_used_loss = False

    def __call__(self, *fed: tf.Tensor) -> list[Any]:
        with self._tracing():
            results = super().__call__(*fed)
        self.network.finish_building()
        return results

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # A trace that a `tf.function` of the user's has kept would have another optimizer and other generators.
        with drawing_from(self.network.seed_generator), internals.inlining_functions():
            yield

    def _run(self, tensors: list[tf.Tensor], failures: dict[str, tf.Tensor]) -> tuple[dict[str, Any], Any]:
        if self.trains:
            self._set_learning_rate(tensors)
            with replaced(self._model, "optimizer", self._optimizer):
                return self._run_method("train_step", tensors, failures)
        output, logged = None, set(self._model.metrics_names)
        is_logged = [name in logged or "loss" in name.split("/")[-1] for name in self._fetches]
        if not all(is_logged) and (attributes.can_call(self._model) or "predict_step" in self.network.own_methods):
            output = self._forward(tensors)
        known = {*self.network.operations, *self._layer_outputs, "weights", "learning_rate"}
        known.update(() if output is None else self._by_name(output))
        known -= {ACCURACY} if "test_step" in self.network.own_methods else set()
        missing = [
            name for name in self._fetches if name not in known and not name.startswith(("loss/", "predictions/"))
        ]
        if not missing:
            return {}, output
        try:
            logs, tested = self._run_method("test_step", tensors, failures)
        except Exception as error:
            error.add_note(self._why_tested(missing[0], known))
            raise
        return logs, tested if output is None else output

    def _why_tested(self, name: str, known: set[str]) -> str:
        reason = f"{name!r} is no output of the model, so `test_step` was run to find it."
        if match := nearest(name, known):
            return f"{reason} Did you mean {match[0]!r}?"
        is_own = "test_step" in self.network.own_methods
        return reason if is_own else f"{reason} The model has only Keras's, which needs targets and a loss."

    def _call_model(self, inputs: Any) -> Any:
        if "predict_step" not in self.network.own_methods:
            return super()._call_model(inputs)
        return self._model.predict_step(keras.utils.pack_x_y_sample_weight(keras.tree.lists_to_tuples(inputs)))

    def _loss_config(self) -> Any:
        """Losses by name or position are for what `call` returns, which need not be what `predict_step` does."""
        config = self.network.loss
        return config if names_one_loss(config) or "predict_step" not in self.network.own_methods else None

    def _run_method(
        self, method: str, tensors: list[tf.Tensor], failures: dict[str, tf.Tensor]
    ) -> tuple[dict[str, Any], Any]:
        """What `train_step` or `test_step` returns for this batch alone, and the model's output if it has one."""
        model, mapping, calls = self._model, self.mapping, dict[str, list[Any]]()
        parts = [fill(each, tensors.__getitem__) for each in (mapping.inputs, mapping.targets, mapping.weights)]
        x, y, weights = keras.tree.lists_to_tuples(parts)
        data = keras.utils.pack_x_y_sample_weight(x, y) if weights is None else (x, y, weights)
        model.reset_metrics()
        with (
            recording({"model": model}, calls),
            recording(self._layers, self._layer_outputs),
            self._with_config_loss(tensors, failures),
        ):
            logs = _flat_logs(getattr(model, method)(data), method)
        if "loss" in self._fetches:
            logs["loss"] = tf.cast(_loss_in(logs, method), self.network.float_dtype)
        if len(outputs := calls.get("model", [])) != 1 or logs.keys() >= set(self._fetches):
            return logs, None
        self._describe_outputs(outputs[0])
        return logs, keras.tree.map_structure(widen, outputs[0])

    @contextmanager
    def _with_config_loss(self, tensors: list[tf.Tensor], failures: dict[str, tf.Tensor]) -> Iterator[None]:
        """In this block the `loss` config, if there is one, takes the place of the loss of `compile`."""
        if self.network.config.get("loss") is None:
            yield
            return
        with internals.with_compiled_loss(self._model, functools.partial(self._config_loss, tensors, failures)):
            yield
        if self.trains and not self._has_used_loss:
            raise ValueError("The config has a 'loss', but the model never calls Keras's `compute_loss`. Remove it.")

    def _config_loss(
        self, fed: list[tf.Tensor], failures: dict[str, tf.Tensor], targets: Any, output: Any, weights: Any
    ) -> tf.Tensor:
        """The step may pass any targets, so those that are no feeds count as further ones."""
        tensors, mapping = list(fed), copy.copy(self.mapping)

        def number_of(tensor: tf.Tensor) -> int:
            tensors.append(tensor)
            return next(number for number, each in enumerate(tensors) if each is tensor)

        mapping.targets, mapping.weights = (
            None if each is None else keras.tree.map_structure(number_of, each) for each in (targets, weights)
        )
        mapping.configs = mapping.configs + [InputConfig()] * (len(tensors) - len(fed))
        self._has_used_loss, step = True, StepFunction(self.network, self.mapping, "predict", ())
        step.mapping = mapping
        step._describe_outputs(output)
        output = keras.tree.map_structure(widen, output)
        loss = step._data_loss(tensors, output, reduce=True)
        failures.update(step._output_failures(tensors, output))
        self.checks |= {each for each in step.checks if each.feed < len(fed)}
        return loss

    def _compiled_metrics(self, tensors: Sequence[tf.Tensor], output: Any) -> Mapping[str, Any]:
        return {}  # they are among what the step returns


def _flat_logs(logs: Any, method: str) -> dict[str, tf.Tensor]:
    """Keras nests the results of the compiled metrics, and flattens them for its callbacks."""
    if not isinstance(logs, Mapping):
        raise TypeError(f"Expected `{method}` to return a dict such as {{'loss': loss}}, found {logs!r}.")
    flat: dict[str, tf.Tensor] = {}
    for name, value in logs.items():
        flat |= _flat_logs(value, method) if isinstance(value, Mapping) else {name: tf.convert_to_tensor(value)}
    return flat


def _loss_in(logs: Mapping[str, tf.Tensor], method: str) -> tf.Tensor:
    """The entry `loss` or `total_loss`, or else the sum of those with "loss" in their names."""
    numbers = [name for name, value in logs.items() if value.dtype.is_floating]
    names = sorted(name for name in numbers if name in ("loss", "total_loss"))[:1]
    # Training only checks that it is finite. A validation would minimize it, though it may be an accuracy.
    names = names or [name for name in numbers if "loss" in name] or (numbers if method == "train_step" else [])
    if not names:
        raise ValueError(f"Expected `{method}` to return its loss, as in {{'loss': loss}}, found only {list(logs)}.")
    return tf.add_n([tf.reduce_mean(tf.cast(logs[name], logs[names[0]].dtype)) for name in names])
