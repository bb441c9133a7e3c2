"""One training or prediction step, as TensorFlow operations."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.errors import UnknownNameError, check_names, nearest, unknown
from batchflow_lite.models.base import TARGETS, Mode
from batchflow_lite.models.config import for_each_output, names_one_loss
from batchflow_lite.models.fused.checks import RangeCheck
from batchflow_lite.models.fused.feeds import FeedMapping, fill, numbers_in
from batchflow_lite.models.tf.compilation.layer_calls import find_layers, keeping_weights, recording
from batchflow_lite.models.tf.config import apply_input_config
from batchflow_lite.models.tf.internals import is_in_xla, mask_of, with_mask
from batchflow_lite.models.tf.kernels.dependence import Dependence, declare
from batchflow_lite.models.tf.kernels.padding import Padding
from batchflow_lite.models.tf.network import Network
from batchflow_lite.models.tf.training.losses import read_losses
from batchflow_lite.models.tf.training.microbatch import (
    DIVIDED,
    BackwardPass,
    accumulate_gradients,
    check_can_be_divided,
)
from batchflow_lite.models.tf.training.optimizers import apply_gradients
from batchflow_lite.models.tf.training.outputs import ACCURACY, Output
from batchflow_lite.models.tf.training.replicas import as_one_replica, backward_on_replicas

#: The fetches that need the targets of a model's only output.
_SCORING = (ACCURACY, "loss/targets", "loss/mask", "loss/multilabel")


class StepFunction:
    """Takes one tensor for each feed and returns the fetches. If it trains, the first is the loss."""

    def __init__(self, network: Network, mapping: FeedMapping, mode: Mode, fetches: Sequence[str]) -> None:
        self.network, self.mapping = network, mapping
        self._model, self._fetches = network.model, fetches
        self.trains = mode == "train"
        if self.trains and mapping.training is not None:
            raise ValueError("`training` is for predictions. To keep a layer out of training, freeze it.")
        if self.trains:
            self._prepare_update()
        found = {name: find_layers(self._model, name) for name in fetches}
        self._layers = {name: layers[0] for name, layers in found.items() if len(layers) == 1}
        #: What each of those layers returned at each of its calls.
        self._layer_outputs: dict[str, list[Any]] = {}
        self._padding: Padding | None = None
        # These three are filled in as the step is traced.
        self._outputs: dict[Any, Output] = {}
        #: What the step checks of its own values. If anything, its last result is the number of the one that fails.
        self.errors: list[str] = []
        self.checks: set[RangeCheck] = {
            RangeCheck(number, config.classes - 1, True)
            for number, config in enumerate(mapping.configs)
            if config.classes is not None and mapping.feeds[number].row_shape[-1:] != (config.classes,)
        }

    def padded(self, count: tf.Tensor, *fed: tf.Tensor) -> list[Any]:
        """The step for a batch of which only the first `count` rows are real, if `treats_items_alone` holds of it."""
        self._padding = Padding(count, fed[0].shape[0])
        try:
            with self._padding.in_batch_normalization():
                return self(*fed)
        finally:
            self._padding = None

    def __call__(self, *fed: tf.Tensor) -> list[Any]:
        with self.network.on_device(), keeping_weights(self.network) if self.mapping.training else nullcontext():
            tensors, self._layer_outputs = self._prepare(fed), {}
            failures: dict[str, tf.Tensor] = {}
            logs, output = self._run(tensors, failures)
            results = [
                logs[each] if each in logs else self._fetch(each, tensors, output, logs) for each in self._fetches
            ]
            return self._with_failures(results, failures | self._output_failures(tensors, output))

    @property
    def normalizes_for_loss(self) -> bool:
        """Whether any output does, once the step is traced."""
        return any(each.normalizes_for_loss for each in self._outputs.values())

    def loss_if_finite(self, *fed: tf.Tensor) -> tf.Tensor:
        """The loss with no update, or NaN if a gradient is not finite."""
        tensors = self._prepare(fed)
        with tf.GradientTape() as tape:
            loss = self._loss(tensors, self._forward(tensors))
        gradients = [each for each in tape.gradient(loss, self._model.trainable_weights) if each is not None]
        return loss + 0 * tf.add_n(
            [tf.cast(tf.reduce_sum(0 * tf.convert_to_tensor(each)), loss.dtype) for each in gradients]
        )

    def _prepare(self, fed: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._fed = fed
        return [apply_input_config(tensor, config) for tensor, config in zip(fed, self.mapping.configs, strict=True)]

    def _with_failures(self, results: list[Any], failures: Mapping[str, tf.Tensor]) -> list[Any]:
        self.errors[:] = failures
        if not failures:
            return results
        number = tf.reduce_max([tf.where(has_failed, n, 0) for n, has_failed in enumerate(failures.values(), 1)])
        declare(Dependence.NONE, number, [])  # a repeated row fails no check that it did not fail once
        if self.trains:  # so that the step is undone
            results[0] = tf.where(number > 0, tf.constant(float("nan"), results[0].dtype), results[0])
        return [*results, number]

    def _output_failures(self, tensors: Sequence[tf.Tensor], output: Any) -> dict[str, tf.Tensor]:
        named = {} if output is None else self._by_name(output)
        checked = ((name, tensor) for name, tensor in named.items() if self._outputs[name].has_checks)
        return {
            problem: has_failed
            for name, tensor in checked
            for problem, has_failed in self._outputs[name].checks(tensor, self._targets(tensors).get(name))
        }

    def _run(self, tensors: list[tf.Tensor], failures: dict[str, tf.Tensor]) -> tuple[dict[str, Any], Any]:
        """Take the step. It gives some values by name, the loss among them if it is fetched, and the model's output."""
        if self.trains:
            loss, output = self._train(tensors, failures)
            return {"loss": loss}, output
        output = self._forward(tensors)
        return {"loss": self._loss(tensors, output)} if "loss" in self._fetches else {}, output

    def _prepare_update(self) -> None:
        self._optimizer = self.network.optimizer
        update = functools.partial(apply_gradients, self._optimizer, self._model.trainable_weights)
        # Most of a trace is the optimizer's, so all batch sizes share that part. XLA gets other forms.
        self._updates = {
            xla: update if self._model.run_eagerly else tf.function(update, autograph=False) for xla in (False, True)
        }

    def _set_learning_rate(self, tensors: Sequence[tf.Tensor]) -> None:
        if self.mapping.learning_rate is not None:
            if self.network.config.get("decay") is not None:
                raise ValueError("The learning rate cannot follow both an expression and a `decay`. Give one.")
            self._optimizer.learning_rate = tensors[self.mapping.learning_rate][0]

    def _train(self, tensors: list[tf.Tensor], failures: dict[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
        network = self.network
        self._set_learning_rate(tensors)
        if network.strategy is None:
            loss, output, gradients = self._backward_on_part(tensors)
        else:
            loss, output, gradients = backward_on_replicas(
                network.strategy, self._backward_on_part, tensors, self._model, self._needs_whole_output
            )
        if network.divides_batches and self._has_unknown_loss():
            whole = self._data_loss(tensors, output, reduce=True) + self._regularization()
            problem = f"{DIVIDED}, the loss must be a mean over items, but its value on the whole batch is another."
            failures[problem] = abs(whole - loss) > 1e-6 + (1e-2 if network.precision else 1e-4) * abs(whole)
        self._updates[is_in_xla()](gradients, network.clip_value)
        return loss, output

    def _has_unknown_loss(self) -> bool:
        return any(loss.is_mean_over_items is None for each in self._outputs.values() for loss in each.losses)

    def _needs_whole_output(self) -> bool:
        has_checks = any(each.has_checks for each in self._outputs.values())
        return len(self._fetches) > 1 or has_checks or self._has_unknown_loss()

    def _regularization(self) -> tf.Tensor:
        """The losses of the weights alone."""
        weights = (each for each in self._model.trainable_weights if each.regularizer is not None)
        if any(layer.activity_regularizer is not None for layer in self.network.layers):
            raise ValueError(f"{DIVIDED}, a loss of your own cannot be checked beside an activity regularizer.")
        return sum((tf.cast(each.regularizer(each), self.network.float_dtype) for each in weights), 0.0)

    def _backward_on_part(self, tensors: list[tf.Tensor], share: float = 1) -> BackwardPass:
        """`share` is how much of the whole batch these rows are."""
        piece, backward = self.network.microbatch, functools.partial(self._backward, share=share)
        return (
            accumulate_gradients(backward, tensors, piece)
            if piece and tensors[0].shape[0] > piece
            else backward(tensors)
        )

    def _backward(self, tensors: Sequence[tf.Tensor], share: float) -> BackwardPass:
        network = self.network
        with tf.GradientTape() as tape:
            output = self._forward(tensors)
            if network.divides_batches:
                check_can_be_divided(self._model, self._outputs.values(), output, bool(network.microbatch))
            with as_one_replica(network.strategy):
                loss = self._loss(tensors, output)
            loss = loss if share == 1 else loss * share
            scaled = network.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, self._model.trainable_weights)
        declare(Dependence.NONE, gradients, loss)
        return BackwardPass(loss, output, gradients)

    def _forward(self, tensors: Sequence[tf.Tensor]) -> Any:
        with recording(self._layers, self._layer_outputs):
            output = self._call_model(fill(self.mapping.inputs, tensors.__getitem__))
        self._describe_outputs(output)
        return keras.tree.map_structure(widen, output)

    def _call_model(self, inputs: Any) -> Any:
        return self._model(inputs, training=self.trains or bool(self.mapping.training))

    def _loss_config(self) -> Any:
        return self.network.loss

    def _describe_outputs(self, output: Any) -> None:
        if self._outputs:
            return
        named, config = self._by_name(output), self._loss_config()
        if config is None or names_one_loss(config) or (len(named) == 1 and isinstance(config, list | tuple)):
            losses = dict.fromkeys(named, config)
        else:
            losses = for_each_output(config, named, "losses", has_order=self._has_order(output))
        for name, tensor in named.items():
            self._outputs[name] = Output(name, tensor, read_losses(losses.get(name)))
        self._outputs_have_order = _is_ordered(output)

    def _has_order(self, output: Any) -> bool:
        """Keras sorts a dict of outputs to match a list of losses, so a `compile` means that order."""
        is_sorted = self.network.has_sorted_losses or self.network.is_loaded or self.network.config.get("loss") is None
        return is_sorted or _is_ordered(output)

    def _loss(self, tensors: Sequence[tf.Tensor], output: Any) -> tf.Tensor:
        added = [tf.cast(tf.reduce_sum(each), self.network.float_dtype) for each in self._model.losses]
        if self.network.loss is None and not added:
            raise ValueError("The model has no loss. Give one in its config, as in config={'loss': 'mse'}.")
        if self.network.loss is None:
            return tf.add_n(added)
        loss = self._data_loss(tensors, output, reduce=bool(added))
        if not loss.shape.rank:
            return tf.add_n([loss, *added])
        # With reduction=None, Keras reports the mean of the values and minimizes their sum.
        return tf.stop_gradient(tf.reduce_mean(loss)) + tf.reduce_sum(loss - tf.stop_gradient(loss))

    def _data_loss(self, tensors: Sequence[tf.Tensor], output: Any, reduce: bool) -> tf.Tensor:
        """The weighted sum of the outputs' losses."""
        given = self.network.loss_weights
        if self.mapping.loss_weights is not None:
            given = fill(self.mapping.loss_weights, lambda number: tensors[number][0])
        elif self.network.follows_loss_weights:
            raise ValueError(
                "The model's 'loss_weights' follow an expression. To fetch its loss, feed `loss_weights=`."
            )
        factors = for_each_output(given, self._outputs, "loss weights", shared=True, has_order=self._has_order(output))
        losses = {
            name: tf.cast(each, self.network.float_dtype) for name, each in self._output_losses(tensors, output).items()
        }
        terms = [each * factors[name] if name in factors else each for name, each in losses.items()]
        return tf.add_n([tf.reduce_sum(each) for each in terms]) if reduce or len(terms) > 1 else terms[0]

    def _output_losses(self, tensors: Sequence[tf.Tensor], output: Any) -> dict[Any, tf.Tensor]:
        """The loss of each output that has one, before its weight."""
        mapping, terms = self.mapping, {}
        if mapping.targets is None:
            fed = ", ".join(map(str, mapping.feeds))
            raise ValueError(f"A loss needs targets: a feed called 'targets' or 'labels'. Found only {fed}.")
        targets = self._target_feeds()
        weights = for_each_output(mapping.weights, self._outputs, "sample weights", True, self._outputs_have_order)
        for name, tensor in self._by_name(output).items():
            if self._outputs[name].loss is None:
                continue
            if name not in targets:
                raise ValueError(f"The output {name!r} has a loss, but no targets were fed for it.")
            feed, weight = targets[name], tensors[weights[name]] if name in weights else None
            given = [tensor, tensors[feed], weight, mask_of(tensor)]
            if self._padding and all(each.is_mean_over_items for each in self._outputs[name].losses):
                tensor, weight = self._padding.weigh(tensor, weight)
            terms[name], limit = self._outputs[name].compute_loss(tensors[feed], tensor, weight, mapping.configs[feed])
            if tensor is not given[0] or weight is not given[2]:
                declare(Dependence.NONE, terms[name], given)
            if limit is not None and mapping.configs[feed].transform is None:
                self.checks = {each for each in self.checks if each.feed != feed} | {RangeCheck(feed, *limit)}
        return terms

    def _target_feeds(self) -> dict[Any, int]:
        with_loss = {name: each for name, each in self._outputs.items() if each.loss is not None}
        receivers = with_loss if len(with_loss) == 1 and isinstance(self.mapping.targets, int) else self._outputs
        return for_each_output(self.mapping.targets, receivers, "targets", has_order=self._outputs_have_order)

    def _targets(self, tensors: Sequence[tf.Tensor]) -> dict[Any, tf.Tensor]:
        has_loss = any(each.loss is not None for each in self._outputs.values())
        return {name: tensors[feed] for name, feed in self._target_feeds().items()} if has_loss else {}

    def _fetch(self, name: str, tensors: Sequence[tf.Tensor], output: Any, logs: Mapping[str, Any]) -> Any:
        operations, named = self.network.operations, self._by_name(output) if output is not None else {}
        if name == "weights":
            return [tf.identity(weight.value) for weight in self._model.weights]
        if name == "learning_rate":
            return tf.identity(self.network.optimizer.learning_rate)
        operation = operations.get(name)
        if name == "predictions/scored":
            operation = operations["predictions"] if self.network.config.get("predictions") else Output.scored
        if operation is not None and output is None:
            raise ValueError(
                f"Cannot fetch {name!r}: the step does not call the model exactly once, so it has no one output. "
                f"It returns {', '.join(logs)}."
            )
        if callable(operation):
            results = [operation(self._outputs[key], tensor) for key, tensor in named.items()]
            result = keras.tree.pack_sequence_as(output, results)
            return tuple(result) if isinstance(result, list) else result  # a list would read as one output's rows
        if name in named:
            return named[name]
        if (operation or name) in _SCORING and name.removeprefix("loss/") not in named:
            return self._fetch_for_scoring(operation or name, tensors, named)
        if name.startswith("loss/") and output is not None:
            losses = {f"loss/{key}": each for key, each in self._output_losses(tensors, output).items()}
            check_names("fetch", [name], losses)
            return tf.reduce_mean(losses[name])
        has_metrics = self.mapping.targets is not None and self._model.compiled
        scores = self._compiled_metrics(tensors, output) if has_metrics else {}
        if name in scores:
            return scores[name]
        if find_layers(self._model, name):
            return self._layer_output(name)
        names = [*operations, *(named if len(named) > 1 else ()), *scores, *logs, "loss", "weights", "learning_rate"]
        layers = nearest(name, [layer.name for layer in self.network.layers])
        raise UnknownNameError(unknown("fetch", name, list(dict.fromkeys([*names, *layers]))))

    def _layer_output(self, name: str) -> Any:
        """A tuple, for a layer that is called several times."""
        if name not in self._layers:
            raise ValueError(f"Several layers are called {name!r}. Say which model holds it, as in 'encoder/{name}'.")
        if self.trains and self.network.divides_batches:
            raise ValueError(f"{DIVIDED}, the output of the layer {name!r} can be fetched only in prediction.")
        if name not in self._layer_outputs:
            raise ValueError(f"The layer {name!r} has no output: this step calls it only inside a loop, or not at all.")
        calls = [tuple(each) if isinstance(each, list) else each for each in self._layer_outputs[name]]
        return keras.tree.map_structure(widen, calls[0] if len(calls) == 1 else tuple(calls))

    def _fetch_for_scoring(self, name: str, tensors: Sequence[tf.Tensor], named: Mapping[Any, tf.Tensor]) -> Any:
        mapping = self.mapping
        if mapping.targets is None:
            raise ValueError("To compute a metric, the model must be fed `targets=` or `labels=`.")
        if name == "loss/targets":
            return self._own_targets(tensors)
        if len(named) > 1 or len(numbers_in(mapping.targets)) > 1:
            if name == ACCURACY:
                raise ValueError("Fetching 'accuracy' needs a model with one output, and its targets.")
            return tf.constant(name == "loss/mask")
        ((key, tensor),), targets = named.items(), tensors[numbers_in(mapping.targets)[0]]
        if name == "loss/mask":
            return tf.constant(True) if (mask := self._outputs[key].mask(targets, tensor)) is None else mask
        output = self._outputs[key]
        return output.accuracy(targets, tensor) if name == ACCURACY else tf.constant(output.is_multilabel)

    def _own_targets(self, tensors: Sequence[tf.Tensor]) -> Any:
        """The targets in the units of the predictions, or a scalar if those are the feed called `targets` as it is."""
        mapping, numbers = self.mapping, numbers_in(self.mapping.targets)
        is_undone = self.network.config.get("predictions") is not None  # which maps the output back to the feed's units
        is_transformed = callable(mapping.configs[numbers[0]].transform) and not is_undone
        if not is_transformed and mapping.feeds[numbers[0]].name in TARGETS:
            return tf.constant(False)
        targets = fill(mapping.targets, (tensors if is_transformed else self._fed).__getitem__)
        return tuple(targets) if isinstance(targets, list) else targets

    def _compiled_metrics(self, tensors: Sequence[tf.Tensor], output: Any) -> Mapping[str, Any]:
        """This batch's value of each metric that the network was compiled with."""
        mapping, named, known = self.mapping, self._by_name(output), self._targets(tensors)
        inputs, targets, weights = (
            fill(each, tensors.__getitem__) for each in (mapping.inputs, mapping.targets, mapping.weights)
        )
        masked = [
            with_mask(tf.identity(tensor), self._outputs[name].mask(known[name], tensor)) if name in known else tensor
            for name, tensor in named.items()
        ]
        self._model.reset_metrics()
        output = keras.tree.pack_sequence_as(output, masked)
        scores: Mapping[str, Any] = self._model.compute_metrics(inputs, targets, output, weights)
        return scores

    def _by_name(self, output: Any) -> dict[Any, tf.Tensor]:
        """The outputs in the order of `keras.tree.flatten`."""
        tensors = keras.tree.flatten(output)
        if isinstance(output, Mapping) and len(output) == len(tensors):
            return {name: output[name] for name in (output if isinstance(output, OrderedDict) else sorted(output))}
        names = getattr(self._model, "output_names", None) or [f"output_{number}" for number in range(len(tensors))]
        return dict(zip(names, tensors, strict=True))


def _is_ordered(output: Any) -> bool:
    return not isinstance(output, Mapping) or isinstance(output, OrderedDict) or len(output) == 1


def widen(output: tf.Tensor) -> tf.Tensor:
    """A mixed-precision output as float32."""
    is_half = output.dtype in (tf.float16, tf.bfloat16)
    return with_mask(tf.cast(output, tf.float32), mask_of(output)) if is_half else output
