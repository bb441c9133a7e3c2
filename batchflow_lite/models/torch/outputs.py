"""What a module's output means, decided once for its loss, its fetches and its metrics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from batchflow_lite.errors import ItemError
from batchflow_lite.models.fused.checks import RangeCheck
from batchflow_lite.models.fused.feeds import InputConfig
from batchflow_lite.models.shapes import STATE_THE_SHAPE, shape_error, shapes_match
from batchflow_lite.models.torch.activations import TOLERANCE, activation_of
from batchflow_lite.models.torch.losses import Loss


class Output:
    """One output of a module: logits or probabilities, of one class or of a yes or a no for each unit.

    Args:
        name: The output's name.
        tensor: The output as the module gave it, with its autograd graph.
        terms: The losses whose sum is its loss, if it has one.
    """

    def __init__(self, name: Any, tensor: torch.Tensor, terms: Sequence[Loss]) -> None:
        self.name, self._terms = name, terms
        #: The term that says the most about the output.
        self.loss = max(
            terms, key=lambda each: (each.is_binary or each.is_categorical, each.needs_probabilities), default=None
        )
        self._activation, self._shape = activation_of(tensor), tuple(tensor.shape)
        self._functions: dict[tuple[Loss, bool], Callable[..., torch.Tensor]] = {}

    @cached_property
    def _axis(self) -> int:
        """The axis of classes."""
        rank, loss = len(self._shape), self.loss
        if loss is not None and loss.axis is not None:
            return loss.axis % rank
        if rank != 3:
            return min(1, rank - 1)
        if 1 in self._shape[1:]:
            return self._shape.index(1, 1)
        if self._activation == "sigmoid" or (loss is not None and loss.is_binary):
            return 2
        raise ValueError(
            f"The output {self.name!r} has the shape {self._shape}, so its classes could be on either axis. "
            "Specify which, as in loss=('ce', {'axis': -1}) for items × steps × classes."
        )

    @cached_property
    def _is_single(self) -> bool:
        return len(self._shape) == 1 or self._shape[self._axis] == 1

    @cached_property
    def _is_probability(self) -> bool:
        stated = None if self.loss is None else self.loss.from_logits
        if self._activation == "softmax" and self._is_single:
            raise ValueError(f"The output {self.name!r} is a softmax of one unit, which is always 1. Use a sigmoid.")
        if stated and self._activation in ("softmax", "sigmoid"):
            raise ValueError(
                f"The loss takes logits, but the output {self.name!r} ends with a {self._activation}. "
                "Remove that, or use the loss 'ce' or 'bce', which take either."
            )
        if stated is None and self._activation == "unknown":
            raise ValueError(
                f"The output {self.name!r} could hold logits or probabilities. "
                "Specify which, as in loss=('ce', {'from_logits': False})."
            )
        return self._activation != "linear" if stated is None else not stated

    @cached_property
    def _is_binary(self) -> bool:
        if self.loss is not None and (self.loss.is_binary or self.loss.is_categorical):
            return self._is_single or self.loss.is_binary
        return self._is_single or self._activation == "sigmoid"

    @property
    def is_classified(self) -> bool:
        """Whether its loss compares probabilities."""
        return self.loss is not None and self.loss.compares_probabilities

    def is_multilabel(self) -> bool:
        if not self.is_classified and self._activation != "sigmoid":
            return False
        return self._is_binary and not self._is_single

    def compute_loss(
        self, tensor: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None, config: InputConfig
    ) -> torch.Tensor:
        total = None
        for loss in self._terms:
            term = self._compute_term(loss, tensor, targets, weights, config)
            term = term if loss.weight == 1 else loss.weight * term
            total = term if total is None else total + term
        return total

    def _compute_term(
        self, loss: Loss, tensor: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None, config: InputConfig
    ) -> torch.Tensor:
        key, mask = (loss, weights is None), None
        if key not in self._functions:
            meaning = (self._is_binary, self._is_probability) if loss.compares_probabilities else (False, False)
            self._functions[key] = loss.function(*meaning, reduces=weights is None)
        if loss.compares_probabilities:
            mask = self.mask(tensor, targets)
            tensor, targets = self._for_classification(loss, tensor, targets, mask, config)
        elif loss.is_elementwise or shapes_match(targets, tensor):
            targets = _align(targets, tensor).to(tensor.dtype)
        elif config.shape is None:
            targets = _as_labels(targets, tensor, config)
        if mask is not None and not mask.any():  # PyTorch's mean of no values is NaN
            return 0 * tensor.sum()
        values = self._functions[key](tensor, targets)
        if not isinstance(values, torch.Tensor):
            raise TypeError(f"A loss function must return a tensor, but {loss.name} returned {values!r}.")
        if weights is None:
            return values.mean() if values.ndim else values
        if not values.ndim:
            raise ValueError("With sample weights, a loss function must return a loss for each item, not their mean.")
        weighted = values * _leading(weights, values)
        return weighted.mean() if mask is None else weighted.sum() / mask.sum()

    def proba(self, tensor: torch.Tensor) -> torch.Tensor:
        """With the classes on the last axis, where metrics expect them."""
        return self._probabilities(tensor).movedim(self._axis, -1)

    def scored(self, tensor: torch.Tensor) -> torch.Tensor:
        """The output in the units of its targets."""
        return self.proba(tensor) if self.is_classified else tensor

    def scored_targets(self, tensor: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The targets with any classes on the last axis too."""
        if self.is_classified and not self._is_single and shapes_match(targets, tensor):
            return _align(targets, tensor).movedim(self._axis, -1)
        return targets

    def labels(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_binary:
            return tensor.argmax(self._axis)
        if self.loss is not None and self.loss.is_regression and not self._is_probability:
            raise ValueError(
                f"The output {self.name!r} is trained with {self.loss.name}, so it is neither a logit nor a "
                "probability, and has no labels. Use the loss 'bce', or end the model with a sigmoid."
            )
        positive = (self.proba(tensor) >= 0.5).long()
        return positive.squeeze(-1) if tensor.ndim > 1 and self._is_single else positive

    def mask(self, tensor: torch.Tensor, targets: torch.Tensor) -> torch.Tensor | None:
        """The positions that the loss counts, or `None` if it counts all."""
        if self.loss is None or self.loss.ignored is None or shapes_match(targets, tensor):
            return None
        return _align(targets, tensor, self._axis) != self.loss.ignored

    def accuracy(self, tensor: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The share of a batch's labels that are predicted."""
        predicted, mask = self.labels(tensor), self.mask(tensor, targets)
        if shapes_match(targets, tensor):
            targets = _align(targets, tensor).movedim(self._axis, -1).float()
            targets = targets >= 0.5 if self._is_binary else targets.argmax(-1)
        is_right = (_align(targets, predicted) == predicted).float()
        return (is_right if mask is None else is_right[mask]).mean().nan_to_num()

    def _probabilities(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_probability:
            return tensor.sigmoid() if self._is_binary else tensor.softmax(self._axis)
        if self._activation not in ("softmax", "sigmoid") and (abs(tensor - 0.5) > 0.5 + TOLERANCE).any():
            raise ValueError(
                f"The output {self.name!r} is treated as probabilities, but its values are not valid probabilities. "
                "For logits, use the loss 'ce' or 'bce', or give it from_logits=True."
            )
        return tensor

    def _for_classification(
        self, loss: Loss, tensor: torch.Tensor, targets: torch.Tensor, mask: torch.Tensor | None, config: InputConfig
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and its checked targets, in the form that the loss takes."""
        assert self.loss is not None
        axis, classes = self._axis, tensor.shape[self._axis]
        tensor = self._probabilities(tensor) if loss.needs_probabilities or self._is_probability else tensor
        if self._is_binary or shapes_match(targets, tensor):
            targets = _align(targets, tensor).to(tensor.dtype)
            _check_range(targets, RangeCheck(0, 1, whole=False))
        else:
            if config.classes not in (None, classes):
                raise ValueError(f"The targets have {config.classes} classes, but the model has {classes} outputs.")
            targets = _align(targets, tensor, axis)
            _check_range(targets, RangeCheck(0, classes - 1, whole=True, ignored=self.loss.ignored))
            targets = targets.long()
            if loss.needs_probabilities:
                counts = torch.ones_like(targets) if mask is None else mask
                targets = functional.one_hot(targets * counts, classes).movedim(-1, axis).to(tensor.dtype)
                tensor, targets = tensor * counts.unsqueeze(axis), targets * counts.unsqueeze(axis)
        if self._is_binary or axis == 1:
            return tensor, targets
        return tensor.movedim(axis, 1), targets.movedim(axis, 1) if targets.ndim == tensor.ndim else targets


#: The fetches that are computed from an output alone.
OPERATIONS: dict[str, Callable[[Output, torch.Tensor], torch.Tensor]] = {
    "proba": Output.proba,
    "labels": Output.labels,
    "sigmoid": lambda output, tensor: tensor.sigmoid(),
    "softplus": lambda output, tensor: functional.softplus(tensor),
}


def _align(targets: torch.Tensor, output: torch.Tensor, without_axis: int | None = None) -> torch.Tensor:
    """The targets in the shape of the output, perhaps without its axis of classes."""
    shape = output.shape if without_axis is None else output.shape[:without_axis] + output.shape[without_axis + 1 :]
    if targets.shape == shape:
        return targets
    if not shapes_match(targets, output, without_axis) or len(targets) != len(output):
        raise shape_error(targets, output)
    return targets.reshape(shape)


def _as_labels(targets: torch.Tensor, output: torch.Tensor, config: InputConfig) -> torch.Tensor:
    """A user's function may take class labels."""
    if config.classes or not targets.is_floating_point():
        for axis in (1, output.ndim - 1) if output.ndim > 1 else ():
            if shapes_match(targets, output, axis):
                return _align(targets, output, axis).long()
    raise shape_error(targets, output, STATE_THE_SHAPE)


def _leading(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Sample weights in a shape that multiplies the leading axes of `values`."""
    weights = weights.squeeze(-1) if weights.ndim > values.ndim else weights
    if weights.shape != values.shape[: weights.ndim] and weights.numel() != len(values):
        raise ValueError(f"Sample weights of shape {tuple(weights.shape)} do not fit losses of {tuple(values.shape)}.")
    return weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim)).to(values.dtype)


def _check_range(targets: torch.Tensor, check: RangeCheck) -> None:
    values = targets.float() if targets.dtype == torch.bfloat16 else targets
    if failure := check.first_failure(values.numpy(force=True)):
        raise ItemError(failure[1], failure[0])
