"""What a network's output means, decided once for its loss, its fetches and its metrics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from batchflow_lite.models.fused.feeds import InputConfig
from batchflow_lite.models.shapes import shapes_match
from batchflow_lite.models.tf.internals import has_logits, mask_of, with_mask
from batchflow_lite.models.tf.training.activations import TOLERANCE, activation_of
from batchflow_lite.models.tf.training.losses import (
    LabelRange,
    OutputLoss,
    align,
    broadcast_to_rank,
    masked_mean,
)


class Output:
    """One output of a network: logits or probabilities, of one class or of a yes or a no for each unit.

    Args:
        name: The output's name.
        tensor: The output as the network gave it.
        losses: The terms of its loss, if it has one.
    """

    def __init__(self, name: Any, tensor: tf.Tensor, losses: Sequence[OutputLoss]) -> None:
        self.name, self.losses = name, losses
        #: The term that says most about the output.
        self.loss = loss = max(losses, key=_rank, default=None)
        self._activation = activation = activation_of(tensor)
        self._has_logits = has_logits(tensor)
        self._stated = None if loss is None else loss.from_logits
        self._axis = -1 if loss is None else loss.class_axis
        self._is_single = tensor.shape.rank == 1 or tensor.shape[self._axis] == 1
        is_guess = self._stated is None or activation.is_bounded
        self._is_probability = activation.looks_like_probabilities if is_guess else not self._stated
        if loss is not None and (loss.is_binary or loss.is_categorical):
            self._is_binary = self._is_single or loss.is_binary
        else:
            self._is_binary = self._is_single or (self._is_probability and "Softmax" not in activation.sources)
        #: Whether anything has relied on that decision.
        self._is_used = False

    @property
    def is_multilabel(self) -> bool:
        return self._is_binary and not self._is_single

    @property
    def has_checks(self) -> bool:
        """Whether the decision is a guess that the values can contradict."""
        activation = self._activation
        if not self._is_used or self._is_probability:
            is_certain = activation.is_bounded and (self._is_binary or activation.is_direct)
            return self._is_used and not is_certain
        return not self._is_binary and (not activation.is_linear or self.normalizes_for_loss)

    @property
    def normalizes_for_loss(self) -> bool:
        """Whether its loss gets probabilities that are made from its logits."""
        return any(each.needs_probabilities for each in self.losses) and not self._is_probability

    def compute_loss(
        self, targets: tf.Tensor, tensor: tf.Tensor, weights: tf.Tensor | None, config: InputConfig
    ) -> tuple[tf.Tensor, LabelRange | None]:
        assert self.loss is not None
        if self.loss.compares_probabilities:
            self._use()
        if self._stated and self._is_probability and not self._has_logits:
            raise ValueError(f"The loss has from_logits=True, but the output {self.name!r} holds probabilities.")
        values, limits, ignored = [], [], self.loss.ignored
        for loss in self.losses:
            given = tensor
            if loss.needs_probabilities:  # a label that one term ignores is no class for the others
                mask = mask_of(tensor) if ignored is None else self.mask(targets, tensor)
                given = with_mask(tf.identity(self.proba(tensor)), mask)
            value, limit = loss(targets, given, weights, config, from_logits=not self._is_probability)
            values.append(value if loss.weight == 1 else value * loss.weight)
            limits += [limit] if limit is not None and (loss is self.loss or ignored is None) else []
        total = values[0] if len(values) == 1 else tf.add_n([tf.reduce_sum(each) for each in values])
        return total, next(iter(limits), None)

    def proba(self, tensor: tf.Tensor) -> tf.Tensor:
        self._use()
        if self._is_probability:
            return tensor
        return tf.sigmoid(tensor) if self._is_binary else tf.nn.softmax(tensor, self._axis)

    def scored(self, tensor: tf.Tensor) -> tf.Tensor:
        """The output in the units of its targets."""
        return self.proba(tensor) if self.loss is not None and self.loss.compares_probabilities else tensor

    def labels(self, tensor: tf.Tensor) -> tf.Tensor:
        if not tensor.dtype.is_floating:  # a model's own `predict_step` may have chosen them
            return tf.cast(tensor, tf.int64)
        if not self._is_binary:
            return tf.argmax(tensor, self._axis)
        if self.loss is not None and self.loss.is_regression and not self._is_probability:
            raise ValueError(
                f"The output {self.name!r} is trained with {self.loss.name}, so it is neither a logit nor a "
                "probability, and has no labels. Use the loss 'bce', or end the model with a sigmoid."
            )
        positive = tf.cast(self.proba(tensor) >= 0.5, tf.int64)
        return tf.squeeze(positive, self._axis) if tensor.shape.rank > 1 and self._is_single else positive

    def mask(self, targets: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor | None:
        """The positions that the loss counts, or `None` if it counts all."""
        masks, axis = [mask_of(tensor)], self._axis % tensor.shape.rank
        if self.loss is not None and self.loss.ignored is not None:
            masks.append(tf.cast(align(targets, tensor, without_axis=axis), tf.int64) != self.loss.ignored)
        elif self.loss is not None and self.loss.is_categorical and self._is_one_hot(targets, tensor):
            masks.append(tf.reduce_any(tf.cast(align(targets, tensor), tf.bool), axis))
        first, *others = [each for each in masks if each is not None] or [None]
        return (
            first if not others else others[0] & tf.cast(broadcast_to_rank(first, tf.cast(others[0], tf.int8)), tf.bool)
        )

    def accuracy(self, targets: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
        """The share of a batch's labels that are predicted."""
        predicted, mask = self.labels(tensor), self.mask(targets, tensor)
        if self._is_one_hot(targets, tensor):
            targets = tf.argmax(align(targets, tensor), self._axis)
        elif self._is_binary:
            targets = tf.cast(targets, tf.float32) >= 0.5
        return masked_mean(tf.cast(tf.cast(align(targets, predicted), tf.int64) == predicted, tf.float32), mask)

    def checks(self, tensor: tf.Tensor, targets: tf.Tensor | None) -> Iterator[tuple[str, tf.Tensor]]:
        """Each way in which the values could contradict the decision, and whether they do."""
        if not self.has_checks:
            return
        subject, say = f"The output {self.name!r}", "Say which it holds, as in loss=('ce', {'from_logits': True})."
        if self._is_probability:
            is_wrong = (tensor < -TOLERANCE) | (tensor > 1 + TOLERANCE)
            if not self._is_binary and self._stated is None:
                is_wrong |= self._is_not_normalized(tensor, mask_of(tensor))
            if self._stated is False:
                say = "For logits, use the loss 'ce' or 'bce', or give it from_logits=True."
            yield f"{subject} is taken for probabilities, but its values are not. {say}", tf.reduce_any(is_wrong)
            return
        if not self._activation.is_linear:
            is_distribution = (tensor >= 0) & (abs(tf.reduce_sum(tensor, self._axis, keepdims=True) - 1) < 1e-4)
            say = say.replace("True", "False")
            yield f"{subject} is taken for logits, but it holds probabilities. {say}", tf.reduce_all(is_distribution)
        if self.normalizes_for_loss and targets is not None and shapes_match(targets, tensor):
            advice = "If an item can have several classes, end the model with a sigmoid."
            is_wrong = tf.reduce_sum(tf.cast(align(targets, tensor), tf.float32), self._axis) > 1 + TOLERANCE
            yield (
                f"{subject} is taken for logits of one class, but a target has several. {advice}",
                tf.reduce_any(is_wrong),
            )

    def _is_not_normalized(self, tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        gap = abs(tf.reduce_sum(tensor, self._axis, keepdims=True) - 1)
        return (gap if mask is None else gap * broadcast_to_rank(mask, gap)) > TOLERANCE

    def _is_one_hot(self, targets: tf.Tensor, tensor: tf.Tensor) -> bool:
        return not self._is_binary and shapes_match(targets, tensor)

    def _use(self) -> None:
        self._is_used = True
        if self._activation.is_direct and self._activation.low == 1:
            raise ValueError(f"The output {self.name!r} is a softmax of one unit, which is always 1. Use a sigmoid.")


def _rank(loss: OutputLoss) -> tuple[bool, ...]:
    return loss.from_logits is not None, loss.is_binary or loss.is_categorical, loss.compares_probabilities


#: A function of an output and its tensor.
Operation = Callable[[Output, tf.Tensor], tf.Tensor]

#: It needs the targets too, so the step applies it.
ACCURACY = "accuracy"
OPERATIONS: dict[str, Operation | str] = {
    "proba": Output.proba,
    "labels": Output.labels,
    "sigmoid": lambda output, tensor: tf.sigmoid(tensor),
    "softplus": lambda output, tensor: tf.nn.softplus(tensor),
    ACCURACY: ACCURACY,
}
