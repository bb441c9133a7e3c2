"""Tracing a model's own step once without running it, to build what it needs and to check what it does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.models.base import Mode
from batchflow_lite.models.fused.feeds import FeedSpec
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.blocks.calling import explaining_tensorflow_1
from batchflow_lite.models.tf.compilation.graphs import written_variables
from batchflow_lite.models.tf.compilation.own_step import OwnStep
from batchflow_lite.models.tf.network import Network
from batchflow_lite.patching import replaced

#: The config keys that act on `model.optimizer`.
_OPTIMIZER_KEYS = ("optimizer", "decay", "clip_norm", "clip_value")


def prepare(network: Network, feeds: Sequence[FeedSpec], size: int, mode: Mode, fetches: Sequence[str]) -> None:
    """Build what a model's own step would build at its first batch, and refuse a step that would run wrongly."""
    model = network.model
    if mode == "train" and network.has_own_training:
        _check_config(network)
    is_new = mode == "train" and network.has_own_training and network.traced_revision != _revision(model)
    if (is_new or not network.is_built) and not model.run_eagerly:
        with network.building("weights"):
            _DryRun(network, network.connect(feeds), mode, fetches).trace(size)
    if mode == "train" and not model.trainable_weights:
        advice = " With run_eagerly=True, build its layers first." if model.run_eagerly else ""
        raise ValueError(f"The model has no trainable weights.{advice}")


class _DryRun(OwnStep):
    """A trace that is never run. It builds the layers, and each optimizer for the weights that it is given."""

    def trace(self, size: int) -> None:
        network, model = self.network, self._model
        self._applied: dict[int, Any] = {}
        self._scales_loss = False
        self._gradients: list[Any] = []
        specs = [tf.TensorSpec((size, *each.row_shape), _dtype_of(each, network)) for each in self.mapping.feeds]
        before = {layer: layer.trainable for layer in internals.layers_in(model)}
        with ExitStack() as patches, explaining_tensorflow_1():
            for each in [self._optimizer, *network.other_optimizers.values()] if self.trains else ():
                apply = tf.autograph.experimental.do_not_convert(functools.partial(self._apply, each))
                patches.enter_context(replaced(each, "apply", apply))
            if self.trains:
                patches.enter_context(replaced(self._optimizer, "scale_loss", self._scale_loss))
            graph = tf.function(self._trace_step, autograph=False).get_concrete_function(*specs).graph
        # A GAN's step may freeze layers as it is traced. A checkpoint must know them as they were made.
        switched = [layer for layer, was_trainable in before.items() if layer.trainable != was_trainable]
        for layer in switched:
            layer.trainable = before[layer]
        network.finish_building()
        for layer in switched:
            layer.trainable = not before[layer]
        if self.trains:
            network.applied_weights = list(self._applied.values())
            self._check_state(graph)
            self._check_optimizer()
            network.traced_revision = _revision(model)

    def _prepare_update(self) -> None:
        # The weights may not exist yet, so neither can the real optimizer.
        given = self._model.optimizer
        is_usable = given is not None and all(each is not given for each in self.network.other_optimizers.values())
        self._optimizer = given if is_usable else keras.optimizers.Adam()

    def _set_learning_rate(self, tensors: Sequence[tf.Tensor]) -> None:
        pass

    def _trace_step(self, *fed: tf.Tensor) -> None:
        with self.network.on_device(), self._tracing():
            self._run(self._prepare(fed), {})

    def _scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self._scales_loss = True
        return loss

    def _apply(self, optimizer: Any, grads: Any, trainable_variables: Any = None) -> None:
        self._gradients += [each for each in tf.nest.flatten(list(grads), expand_composites=True) if each is not None]
        weights = internals.optimized_weights(optimizer) if trainable_variables is None else list(trainable_variables)
        known = {id(each) for each in self._model.variables}
        if foreign := [each for each in weights if id(each) not in known]:
            raise _not_held(foreign[0].name)
        if optimizer is self._optimizer:
            self._applied |= {id(each): each for each in weights}
        elif not optimizer.built:
            with tf.init_scope():
                optimizer.build(weights)

    def _check_state(self, graph: Any) -> None:
        """A checkpoint must hold all that the step changes, and the update must not depend on the metrics."""
        network, model = self.network, self._model
        known = set(map(id, network.step_variables(trains=True)))
        known.update(id(each.value) for holder in (model, *network.layers) for each in holder.metrics_variables)
        known.update(id(each.value) for each in self._optimizer.variables)
        if foreign := [each for each in written_variables(graph) if id(each) not in known]:
            raise _not_held(foreign[0].name)
        if _trains_on(model.metrics_variables, graph, self._gradients):
            raise ValueError(
                "The model's update depends on the result of one of its metrics. A pipeline resets those at each "
                "step and `fit` at each epoch, so the two would differ. Keep a running value in a weight instead."
            )

    def _check_optimizer(self) -> None:
        if not self._applied:
            uses_rate = self.mapping.learning_rate is not None or "learning_rate" in self._fetches
            _refuse_settings(self.network, ["learning_rate"] * uses_rate)
        elif isinstance(self.network.optimizer, keras.optimizers.LossScaleOptimizer) and not self._scales_loss:
            raise ValueError("In float16, `train_step` must take the gradients of `self.optimizer.scale_loss(loss)`.")


def _revision(model: keras.Model) -> tuple[Any, ...]:
    return internals.last_compile(model), *[weight.trainable for weight in model.weights]


def _trains_on(variables: Sequence[keras.Variable], graph: Any, gradients: Sequence[tf.Tensor]) -> bool:
    """Whether the values of these variables reach a gradient or another variable."""
    outer_ids = {id(each.value.handle) for each in variables}
    handles = {inner.name for outer, inner in graph.captures if id(outer) in outer_ids}
    reached = set(handles)
    for operation in graph.get_operations():  # each comes after its inputs
        if any(each.name in reached for each in operation.inputs):
            reached.update(each.name for each in operation.outputs)
            if any(each.dtype == tf.resource and each.name not in handles for each in operation.inputs):
                return True
    return any(each.graph is graph and each.name in reached for each in gradients)


def _dtype_of(feed: FeedSpec, network: Network) -> Any:
    return tf.string if feed.dtype.hasobject else network.float_dtype if feed.dtype.kind == "f" else feed.dtype


def _not_held(name: str) -> ValueError:
    return ValueError(
        f"The model's `train_step` changes the variable {name!r}, which the model does not hold, so it could be "
        "neither saved nor resumed. Keep each layer, optimizer and variable as an attribute of the model."
    )


def _check_config(network: Network) -> None:
    method = "train_step" if "train_step" in network.own_methods else "compute_loss"
    subject = f"{type(network.model).__name__} has its own `{method}`"
    if network.divides_batches or network.strategy is not None:
        raise ValueError(f"{subject}, so its batches cannot be divided by 'microbatch' or among several devices.")
    if network.model.run_eagerly and network.other_optimizers:  # with no trace, it is unknown which it applies
        _refuse_settings(network, [])
    if network.clip_value is not None and network.config.get("clip_norm") is not None:
        raise ValueError(f"{subject}, and a Keras optimizer clips in one way. Give 'clip_norm' or 'clip_value'.")


def _refuse_settings(network: Network, also: list[str]) -> None:
    if settings := [key for key in _OPTIMIZER_KEYS if network.config.get(key) is not None] + also:
        raise ValueError(
            f"{settings[0]!r} is for `self.optimizer`, but the model's `train_step` applies optimizers of its own. "
            "Set those up where the model is given them."
        )
