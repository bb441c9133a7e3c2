"""The `loss` config as a function of an output and its targets, and what it says about that output."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from batchflow_lite.errors import check_names
from batchflow_lite.models.config import look_up, name_and_options, names_one_loss

_EPSILON = 1e-7


def _hinge(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.relu(1 - torch.where(targets > 0, output, -output))


def _cosine(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return -functional.cosine_similarity(output, targets, -1)


def _kld(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    targets = targets.clamp(_EPSILON, 1)
    return (targets * torch.log(targets / output.clamp(_EPSILON, 1))).sum(1)


def _dice(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return 1 - 2 * (output * targets).sum() / (output.sum() + targets.sum() + _EPSILON)


_CLASSES = {name: each for name, each in vars(nn).items() if name.endswith("Loss")}
_NAMES = _CLASSES | {
    **dict.fromkeys(("mse", "l2", "mean_squared_error"), nn.MSELoss),
    **dict.fromkeys(("mae", "l1", "mean_absolute_error"), nn.L1Loss),
    **dict.fromkeys(("cos", "cosine", "cosine_similarity"), _cosine),
    **dict.fromkeys(("kld", "kl_divergence"), _kld),
    "huber": nn.HuberLoss,
    "hinge": _hinge,
    "dice": _dice,
    "logloss": nn.BCELoss,
    # These take logits or probabilities, so the PyTorch loss depends on the module.
    **dict.fromkeys(("ce", "crossentropy", "categorical_crossentropy", "sparse_categorical_crossentropy"), "ce"),
    **dict.fromkeys(("bce", "binary_crossentropy"), "bce"),
}
_FUNCTIONS: dict[Any, Any] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
}
_REGRESSION = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
_TARGET_WORDS = re.compile("true|truth|target|label|^(y|t|gt)$", re.IGNORECASE)
_OUTPUT_WORDS = re.compile("pred|out|logit|prob|score|hat|input", re.IGNORECASE)


def read_losses(config: Any, device: torch.device) -> list[Loss]:
    """The terms of one output's loss. A list is a sum, whose terms may have the option `weight`."""
    terms = [Loss(each, device) for each in ([config] if names_one_loss(config) else config) if each is not None]
    is_mixed = any(each.is_binary for each in terms) and any(each.is_categorical for each in terms)
    if is_mixed or {True, False} <= {each.from_logits for each in terms}:
        names = ", ".join(each.name for each in terms)
        raise ValueError(f"The losses {names} cannot be added, because they disagree on what the output holds.")
    return terms


class Loss:
    """A term of one output's loss."""

    def __init__(self, config: Any, device: torch.device) -> None:
        kind, options = name_and_options(config, "loss")
        kind = look_up("loss", kind, _NAMES) if isinstance(kind, str) else kind
        kind = _FUNCTIONS.get(kind, kind) if inspect.isfunction(kind) else kind
        if not callable(kind) and not isinstance(kind, str):
            raise TypeError(f"Expected a name, a PyTorch loss or a function as 'loss', found {config!r}.")
        # A list of weights is PyTorch's option, with one for each class.
        self.weight = options.pop("weight") if isinstance(options.get("weight"), int | float) else 1
        own = inspect.signature(kind).parameters if callable(kind) else {}
        stated = {
            name: options.get(name) if name in own else options.pop(name, None) for name in ("from_logits", "axis")
        }
        #: What the user said of the output, if anything.
        self.from_logits: bool | None = stated["from_logits"]
        self.axis: int | None = stated["axis"]
        if inspect.isclass(kind):
            kind, options = _construct(kind, options), {}
        if isinstance(kind, nn.Module):
            if any(each.requires_grad for each in kind.parameters()):
                raise ValueError(f"The loss {type(kind).__name__} has parameters to train. Move them into the module.")
            kind = copy.deepcopy(kind).to(device)
        if isinstance(kind, nn.CrossEntropyLoss | nn.NLLLoss):
            self.from_logits, self.axis = True, 1 if self.axis is None else self.axis
        elif isinstance(kind, nn.BCEWithLogitsLoss | nn.BCELoss):
            self.from_logits = isinstance(kind, nn.BCEWithLogitsLoss)
        if isinstance(kind, str) and "ignore_class" in options:
            options["ignore_index"] = options.pop("ignore_class")
        self._kind, self._options, self._device = kind, options, device
        self.name = kind if isinstance(kind, str) else getattr(kind, "__name__", type(kind).__name__).lstrip("_")
        #: The label that stands for none. PyTorch's default of -100 counts only where the user chose its class.
        self.ignored: int | None = options.get("ignore_index", getattr(kind, "ignore_index", None))
        self.is_binary = kind == "bce" or isinstance(kind, nn.BCEWithLogitsLoss | nn.BCELoss)
        self.is_categorical = kind in ("ce", _kld) or isinstance(kind, nn.CrossEntropyLoss | nn.NLLLoss)
        self.is_regression = isinstance(kind, _REGRESSION)
        self.needs_probabilities = kind in (_dice, _kld)
        self.compares_probabilities = self.is_binary or self.is_categorical or self.needs_probabilities
        #: Whether it takes only targets of the output's own shape.
        self.is_elementwise = self.is_regression or kind in (_hinge, _cosine)

    def function(self, is_binary: bool, is_probability: bool, reduces: bool) -> Callable[..., torch.Tensor]:
        """The loss of an output and its targets. Unless it `reduces`, it gives each item's, if it can."""
        kind, options = self._kind, self._options
        takes_log = kind == "ce" and is_probability and not is_binary
        if isinstance(kind, str):
            binary = nn.BCELoss if is_probability else nn.BCEWithLogitsLoss
            kind, options = _construct(binary if is_binary else nn.CrossEntropyLoss, options).to(self._device), {}
        elif is_binary and isinstance(kind, nn.CrossEntropyLoss | nn.NLLLoss):
            raise ValueError(f"{self.name} needs a unit for each class, but the output has one. Use the loss 'bce'.")
        if not reduces and hasattr(kind, "reduction"):
            kind = copy.copy(kind)
            kind.reduction = "none"
        loss = kind.forward if type(kind) in _CLASSES.values() else functools.partial(kind, **options)
        if takes_log:
            return lambda output, targets: loss(output.clamp_min(torch.finfo(output.dtype).tiny).log(), targets)
        return (lambda output, targets: loss(targets, output)) if _takes_targets_first(kind) else loss


def _construct(kind: Any, options: dict[str, Any]) -> Any:
    if kind not in _CLASSES.values():
        return kind(**options)
    check_names("loss option", options, inspect.signature(kind).parameters)
    weights = {name: each for name, each in options.items() if name.endswith("weight") and each is not None}
    return kind(**options | {name: torch.as_tensor(each, dtype=torch.float32) for name, each in weights.items()})


def _takes_targets_first(loss: Any) -> bool:
    """Keras and PyTorch have opposite orders, and a swap could go unnoticed, so the parameters' names decide."""
    is_module = isinstance(loss, nn.Module)
    names = list(inspect.signature(loss.forward if is_module else loss).parameters)[:2]
    # An output may be called `predicted_labels`, so its words count for more.
    ranks = [-1 if _OUTPUT_WORDS.search(name) else 1 if _TARGET_WORDS.search(name) else 0 for name in names]
    if len(set(ranks)) == 2:
        return ranks[0] > ranks[1]
    if is_module:
        return False
    raise TypeError(
        f"The loss function's parameters {names} do not say which one is the targets. "
        "Call them `output` and `targets`, in either order."
    )
