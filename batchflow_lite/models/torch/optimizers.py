"""The `optimizer`, `decay` and clipping configs as one update of a module's parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn, optim
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from batchflow_lite.config import Config
from batchflow_lite.errors import check_names
from batchflow_lite.models.base import is_plateau
from batchflow_lite.models.config import look_up, name_and_options, subclasses_in
from batchflow_lite.models.torch.schedules import SCHEDULES

_OPTIMIZERS = subclasses_in(optim, optim.Optimizer) | {
    "GradientDescent": optim.SGD,
    "Momentum": functools.partial(optim.SGD, momentum=0.9),
}
_SCHEDULERS = {
    name: each for name, each in subclasses_in(optim.lr_scheduler, optim.lr_scheduler.LRScheduler).items()
    if name[0] != "_" and name != "ReduceLROnPlateau"
}  # fmt: skip


class Updater:
    """An optimizer with its clipping and its schedule, which moves on after every step."""

    def __init__(self, config: Config, module: nn.Module) -> None:
        self.optimizer = _make_optimizer(config.get("optimizer"), module)
        self.parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        if not set(map(id, self.parameters)) <= set(map(id, module.parameters())):
            raise ValueError(
                "The optimizer has parameters that are not the module's. Give 'optimizer' a name, a class, "
                "or a function that takes the module and returns the optimizer."
            )
        self.steps = 0
        self._clip_norm, self._clip_value = config.get("clip_norm"), config.get("clip_value")
        for limit in (self._clip_norm, self._clip_value):
            if limit is not None and not limit > 0:
                raise ValueError(f"Expected a number above zero to clip the gradients at, found {limit!r}.")
        first = self.learning_rate
        self._ratios = [float(group["lr"]) / first if first else 1.0 for group in self.optimizer.param_groups]
        self._schedule: Callable[[int], float] | None = None
        self._scheduler: Any = None
        self._read_decay(config.get("decay"))
        #: Whether no one else holds the optimizer, and so it has no hooks.
        self.is_private = self._scheduler is None and not _is_users(config.get("optimizer"))

    @property
    def learning_rate(self) -> float:
        """That of the first group of parameters. The other groups keep their ratios to it."""
        return float(self.optimizer.param_groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if self._schedule is not None or self._scheduler is not None:
            raise ValueError("The learning rate follows the config's `decay`, so nothing else can set it.")
        self._set_rate(rate)

    def step(self, compute_loss: Callable[[], torch.Tensor]) -> None:
        """One update. An optimizer such as L-BFGS computes the loss several times."""

        def closure() -> torch.Tensor:
            for parameter in self.parameters:
                parameter.grad = None
            with torch.enable_grad():
                loss = compute_loss()
            loss.backward()
            if self._clip_value is not None:
                nn.utils.clip_grad_value_(self.parameters, self._clip_value)
            if self._clip_norm is not None:
                nn.utils.clip_grad_norm_(self.parameters, self._clip_norm)
            return loss

        if self.is_private and type(self.optimizer) in (optim.Adam, optim.AdamW):
            closure()
            _step_adam(self.optimizer)
        else:
            self.optimizer.step(closure)
        self.steps += 1
        if self._schedule is not None:
            self._set_rate(self._schedule(self.steps))
        elif self._scheduler is not None:
            self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        scheduler = None if self._scheduler is None else self._scheduler.state_dict()
        return {"steps": self.steps, "optimizer": self.optimizer.state_dict(), "scheduler": scheduler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])
        self.optimizer.load_state_dict(state["optimizer"])
        for number, saved in state["optimizer"]["state"].items():
            parameter = self.parameters[number]
            slots = self.optimizer.state[parameter]
            for name in (name for name, each in saved.items() if torch.is_tensor(each)):
                if slots[name].shape == parameter.shape:  # a fused kernel assumes that they have one layout in memory
                    slots[name] = torch.empty_like(parameter, dtype=slots[name].dtype).copy_(slots[name].to_dense())
                elif not slots[name].ndim:  # PyTorch has rounded it to the parameter's type
                    slots[name] = saved[name].to(slots[name].device)

    def _set_rate(self, rate: float) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self._ratios, strict=True):
            group["lr"] = float(rate) * ratio

    def _read_decay(self, decay: Any) -> None:
        kind, options = name_and_options(decay, "decay")
        if decay is None or is_plateau(decay):  # which needs validation scores, so the pipeline applies it
            return
        make = kind if callable(kind) else look_up("decay", str(kind), SCHEDULES | _SCHEDULERS)
        if make in (*SCHEDULES.values(), *_SCHEDULERS.values()):
            known = list(inspect.signature(make).parameters)[1:]
            if "initial_learning_rate" in known:
                options.setdefault("initial_learning_rate", options.pop("learning_rate", self.learning_rate))
            check_names("decay option", options, known)
        if make in SCHEDULES.values():
            self._schedule = functools.partial(make, **options)
            self._set_rate(self._schedule(0))
            return
        self._scheduler = make(self.optimizer, **options)
        if isinstance(self._scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError("PyTorch's ReduceLROnPlateau cannot see validation scores. Use the decay 'plateau'.")


def _is_users(config: Any) -> bool:
    kind, _ = name_and_options(config, "optimizer")
    return not (kind is None or isinstance(kind, str | type))


def _step_adam(optimizer: optim.Optimizer) -> None:
    """What `step` computes, without the hooks and checks that take a tenth of a small model's time."""
    (group,) = optimizer.param_groups
    parameters = [each for each in group["params"] if each.grad is not None]
    states = [optimizer.state[each] for each in parameters]
    if not (group["fused"] and all(states)):  # `step` makes the moments
        optimizer.step()
        return
    slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    update = adamw if type(optimizer) is optim.AdamW or group.get("decoupled_weight_decay") else adam
    update(
        parameters, [each.grad for each in parameters],
        *[[each[name] for each in states if name in each] for name in slots],
        fused=True, amsgrad=group["amsgrad"], beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"],
        weight_decay=group["weight_decay"], eps=group["eps"], maximize=group["maximize"],
    )  # fmt: skip


def _make_optimizer(config: Any, module: nn.Module) -> optim.Optimizer:
    kind, options = name_and_options(config, "optimizer")
    if "learning_rate" in options:
        options["lr"] = options.pop("learning_rate")
    if isinstance(kind, optim.Optimizer):
        if options:
            raise TypeError(f"The optimizer is already an instance, so it cannot take the options {list(options)}.")
        return kind
    make = kind if callable(kind) else look_up("optimizer", str(kind or "Adam"), _OPTIMIZERS)
    base = getattr(make, "func", make)
    if not inspect.isclass(base):
        return make(module, **options)
    if base in _OPTIMIZERS.values():
        known = list(inspect.signature(make).parameters)[1:]
        check_names("optimizer option", options, known)
        is_chosen = {"fused", "foreach", "differentiable"} & {*options, *getattr(make, "keywords", ())}
        if "fused" in known and not is_chosen and _can_fuse(module):
            options["fused"] = True
    return make(list(module.parameters()), **options)


def _can_fuse(module: nn.Module) -> bool:
    """Whether one kernel can update all parameters, which is much faster for a small model."""
    has_sparse_gradients = any(getattr(each, "sparse", False) is True for each in module.modules())
    return not has_sparse_gradients and all(
        each.is_floating_point() and each.device.type in ("cpu", "cuda") for each in module.parameters()
    )
