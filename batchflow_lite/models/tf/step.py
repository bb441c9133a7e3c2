"""One training or prediction step, as TensorFlow operations."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.protocol import Mode
from batchflow_lite.models.tf.feeds import RangeCheck, Wiring, fill, numbers_in
from batchflow_lite.models.tf.losses import (
    compute_loss,
    is_binary_loss,
    is_summed,
    keep_activation,
    mask_of,
    names_one_loss,
)
from batchflow_lite.models.tf.outputs import ACCURACY, accuracy
from batchflow_lite.models.tf.replicas import Learnt, as_one_replica, learn_on_replicas
from batchflow_lite.models.tf.settings import InputSpec

if TYPE_CHECKING:
    from batchflow_lite.models.tf.parts import Parts


def prepare(tensor: Any, spec: InputSpec) -> Any:
    """A fed tensor after the `dtype` and `transform` of its config."""
    if spec.dtype is not None:
        tensor = keras.ops.cast(tensor, tf.as_dtype(spec.dtype).name)
    if spec.transform == "ohe":
        labels = tensor[..., 0] if len(tensor.shape) > 1 and tensor.shape[-1] == 1 else tensor
        return keras.ops.one_hot(keras.ops.cast(labels, "int32"), spec.classes)
    return spec.transform(tensor) if callable(spec.transform) else tensor


def _check_can_be_divided(parts: Parts) -> None:
    """Refuse what would train otherwise once a batch is divided among replicas or into pieces."""
    on_replicas = parts.strategy is not None and parts.strategy.num_replicas_in_sync > 1
    in_pieces = bool(parts.config.get("microbatch"))
    if (on_replicas or in_pieces) and is_summed(parts.loss):
        raise ValueError("With several devices or 'microbatch', the loss must be a mean over items, not a sum.")
    normalizes = (isinstance(each, keras.layers.BatchNormalization) for each in parts.network._flatten_layers())
    if on_replicas and in_pieces and any(normalizes):
        raise ValueError("Batch normalization cannot be used with both several devices and 'microbatch'.")


class Step:
    """Takes one tensor for each slot and returns the fetches. If it trains, the first is the loss."""

    def __init__(self, parts: Parts, wiring: Wiring, mode: Mode, fetches: Sequence[str]) -> None:
        self._parts = parts
        self._network = parts.network
        self._wiring = wiring
        self._fetches = fetches
        self.trains = mode == "train"
        if self.trains:
            _check_can_be_divided(parts)
            # Most of a trace is the optimizer's, so all batch sizes share that part.
            update = functools.partial(_update, parts.optimizer, parts.network.trainable_weights)
            self._update = tf.function(update, autograph=False)
        #: Filled in as the step is traced.
        self.checks: set[RangeCheck] = {
            RangeCheck(number, spec.classes - 1, True)
            for number, spec in enumerate(wiring.specs)
            if spec.classes is not None and wiring.slots[number].row_shape[-1:] != (spec.classes,)
        }

    def __call__(self, *fed: tf.Tensor) -> list[Any]:
        with self._parts.on_first_device():
            return self._take(fed)

    def _take(self, fed: Sequence[tf.Tensor]) -> list[Any]:
        tensors = [prepare(tensor, spec) for tensor, spec in zip(fed, self._wiring.specs, strict=True)]
        if self.trains:
            loss, output = self._train(tensors)
        else:
            output = self._forward(tensors)
            loss = self._loss(tensors, output) if "loss" in self._fetches else None
        return [loss if name == "loss" else self._fetch(name, tensors, output) for name in self._fetches]

    def _train(self, tensors: list[tf.Tensor]) -> tuple[tf.Tensor, Any]:
        if self._wiring.rate is not None:
            if self._parts.config.get("decay") is not None:
                raise ValueError("The learning rate cannot follow both an expression and a `decay`. Give one.")
            self._parts.optimizer.learning_rate = tensors[self._wiring.rate][0]
        if self._parts.strategy is None:
            loss, output, gradients = self._learn_part(tensors)
        else:
            layers, gathers = self._network._flatten_layers(), len(self._fetches) > 1
            loss, output, gradients = learn_on_replicas(
                self._parts.strategy, self._learn_part, tensors, layers, gathers
            )
        self._update(gradients)
        return loss, output

    def _learn_part(self, tensors: list[tf.Tensor], share: float = 1) -> Learnt:
        """`share` is how much of the whole batch these rows are."""
        size, piece = tensors[0].shape[0], self._parts.config.get("microbatch")
        return self._in_pieces(tensors, piece, share) if piece and size > piece else self._learn(tensors, share)

    def _learn(self, tensors: Sequence[tf.Tensor], share: float) -> Learnt:
        with tf.GradientTape() as tape:
            output = self._forward(tensors)
            with as_one_replica(self._parts.strategy):
                loss = self._loss(tensors, output)
            loss = loss if share == 1 else loss * share
            scaled = self._parts.optimizer.scale_loss(loss)
        return loss, output, tape.gradient(scaled, self._network.trainable_weights)

    def _in_pieces(self, tensors: list[tf.Tensor], piece: int, share: float) -> Learnt:
        """`_learn` on a piece of the batch at a time, so that only one piece's activations are in memory."""
        size = tensors[0].shape[0]
        whole, rest = divmod(size, piece)
        used: list[bool] = []

        def learn_piece(start: Any, rows: int) -> tuple[list[tf.Tensor], Any]:
            loss, output, gradients = self._learn([rows_of(each, start, rows) for each in tensors], share)
            used[:] = [each is not None for each in gradients]
            values = [loss, *(tf.convert_to_tensor(each) for each in gradients if each is not None)]
            return [each * (rows / size) for each in values], output

        def add_piece(number: Any, start: Any, rows: int, totals: Any, outputs: Any) -> tuple[Any, Any]:
            with tf.control_dependencies(totals):
                values, output = learn_piece(start, rows)
            placed = tf.nest.map_structure(lambda kept, new: kept.write(number, pad_rows(new, piece)), outputs, output)
            return [total + value for total, value in zip(totals, values, strict=True)], placed

        totals, first = learn_piece(0, piece)
        if any(mask_of(each) is not None for each in tf.nest.flatten(first)):
            raise ValueError("'microbatch' cannot weigh the pieces of a masked output. Use a smaller batch instead.")
        count = whole + (rest > 0)
        outputs = tf.nest.map_structure(lambda each: tf.TensorArray(each.dtype, count).write(0, each), first)
        _, totals, outputs = tf.while_loop(
            lambda number, *_: number < whole,
            lambda number, *state: (number + 1, *add_piece(number, number * piece, piece, *state)),
            (1, totals, outputs),
            parallel_iterations=1,
        )
        if rest:
            totals, outputs = add_piece(whole, whole * piece, rest, totals, outputs)

        def join(kept: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
            joined = tf.reshape(kept.stack(), (count * piece, *keras.ops.shape(like)[1:]))[:size]
            return keep_activation(joined, like)

        gradients = iter(totals[1:])
        output = tf.nest.map_structure(join, outputs, first)
        return totals[0], output, [next(gradients) if is_used else None for is_used in used]

    def _forward(self, tensors: Sequence[tf.Tensor]) -> Any:
        output = self._network(fill(self._wiring.inputs, tensors.__getitem__), training=self.trains)
        return keras.tree.map_structure(_widen, output)

    def _loss(self, tensors: Sequence[tf.Tensor], output: Any) -> tf.Tensor:
        factors = _spread(self._parts.loss_weights, self._by_name(output), "loss weights", shared=True)
        terms = [
            each * factors[name] if name in factors else each for name, each in self._losses(tensors, output).items()
        ]
        terms += [tf.reduce_sum(each) for each in self._network.losses]
        if not terms:
            raise ValueError("The model has no loss. Give one in its config, as in config={'loss': 'mse'}.")
        return tf.add_n([tf.cast(term, self._parts.float_dtype) for term in terms])

    def _losses(self, tensors: Sequence[tf.Tensor], output: Any) -> dict[Any, tf.Tensor]:
        """The loss of each output that has one, before its weight."""
        outputs, config, terms = self._by_name(output), self._parts.loss, {}
        if config is not None and self._wiring.targets is None:
            fed = ", ".join(map(str, self._wiring.slots))
            raise ValueError(f"A loss needs targets: a feed called 'targets' or 'labels'. Found only {fed}.")
        if config is not None:
            losses = dict.fromkeys(outputs, config) if names_one_loss(config) else _spread(config, outputs, "losses")
            targets = _spread(self._wiring.targets, outputs if len(losses) > 1 else losses, "targets")
            weights = _spread(self._wiring.weights, outputs, "sample weights", shared=True)
            for name in (name for name, each in losses.items() if each is not None):
                if name not in targets:
                    raise ValueError(f"The output {name!r} has a loss, but no targets were fed for it.")
                slot, weight = targets[name], tensors[weights[name]] if name in weights else None
                spec = self._wiring.specs[slot]
                terms[name], limit = compute_loss(losses[name], tensors[slot], outputs[name], weight, spec)
                if limit is not None and spec.transform is None:
                    self.checks = {each for each in self.checks if each.slot != slot} | {RangeCheck(slot, *limit)}
        return terms

    def _fetch(self, name: str, tensors: Sequence[tf.Tensor], output: Any) -> Any:
        operations, outputs = self._parts.operations, self._by_name(output)
        for each in outputs.values():
            each.is_binary = is_binary_loss(self._parts.loss)
        if name == "weights":
            return [tf.identity(weight.value) for weight in self._network.weights]
        if name.startswith("loss/"):
            losses = {f"loss/{key}": each for key, each in self._losses(tensors, output).items()}
            check_names("fetch", [name], losses)
            return losses[name]
        if name == "learning_rate":
            return tf.identity(self._parts.optimizer.learning_rate)
        if callable(operation := operations.get(name)):
            result = keras.tree.map_structure(operation, output)
            return tuple(result) if isinstance(result, list) else result  # a list would read as one output's rows
        if name in outputs:
            return outputs[name]
        targets = numbers_in(self._wiring.targets)
        if operation == ACCURACY:
            if len(targets) != 1 or len(outputs) != 1:
                raise ValueError("Fetching 'accuracy' needs a model with one output, and its targets.")
            return accuracy(tensors[targets[0]], *outputs.values())
        scores = self._compiled_metrics(tensors, output) if targets and self._network.compiled else {}
        names = [*operations, *(outputs if len(outputs) > 1 else ()), *scores, "loss", "weights", "learning_rate"]
        check_names("fetch", [name], names)
        return scores[name]

    def _compiled_metrics(self, tensors: Sequence[tf.Tensor], output: Any) -> Mapping[str, Any]:
        """This batch's value of each metric that the network was compiled with."""
        wiring = self._wiring
        inputs, targets, weights = (
            None if each is None else fill(each, tensors.__getitem__)
            for each in (wiring.inputs, wiring.targets, wiring.weights)
        )
        self._network.reset_metrics()
        scores: Mapping[str, Any] = self._network.compute_metrics(inputs, targets, output, weights)
        return scores

    def _by_name(self, output: Any) -> dict[Any, tf.Tensor]:
        if isinstance(output, Mapping):
            return dict(sorted(output.items()))  # the order in which Keras takes a list of losses
        tensors = keras.tree.flatten(output)
        names = getattr(self._network, "output_names", None) or [f"output_{number}" for number in range(len(tensors))]
        return dict(zip(names, tensors, strict=True))


def _widen(output: tf.Tensor) -> tf.Tensor:
    """A mixed-precision output as float32."""
    if output.dtype not in (tf.float16, tf.bfloat16):
        return output
    wide = tf.cast(output, tf.float32)
    wide._keras_mask = mask_of(output)
    return wide


def _update(optimizer: Any, weights: Sequence[Any], gradients: Sequence[Any]) -> None:
    optimizer.apply(gradients, weights)


def _spread(given: Any, outputs: Mapping[Any, Any], noun: str, shared: bool = False) -> dict[Any, Any]:
    """A value for each output, from a dict by name, a list in order, or one value."""
    if given is None or isinstance(given, Mapping):
        check_names("model output", given or (), outputs)
        return dict(given or {})
    if not isinstance(given, list | tuple):
        given = [given] * (len(outputs) if shared else 1)
    if len(given) != len(outputs):
        raise ValueError(f"Expected {len(outputs)} {noun}, for the outputs {list(outputs)}, found {len(given)}.")
    return dict(zip(outputs, given, strict=True))


def rows_of(tensor: tf.Tensor, start: Any, count: int) -> tf.Tensor:
    """`tensor[start : start + count]`, with a shape that is known even where `start` is not."""
    row_shape = list(tensor.shape[1:])
    rows = tf.slice(
        tensor, [start] + [0] * len(row_shape), [count, *(-1 if each is None else each for each in row_shape)]
    )
    return tf.ensure_shape(rows, [count, *row_shape])


def pad_rows(tensor: tf.Tensor, rows: int) -> tf.Tensor:
    """The tensor with rows of zeros added, up to `rows`."""
    if tensor.shape[0] == rows:
        return tensor
    return tf.pad(tensor, [[0, rows - tensor.shape[0]]] + [[0, 0]] * (tensor.shape.rank - 1))
