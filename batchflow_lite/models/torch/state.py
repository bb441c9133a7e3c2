"""What training changes in a `TorchModel`, as tensors to undo steps and as arrays for files."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from batchflow_lite.models.torch.network import Network


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy. NumPy has no bfloat16, and float32 holds it exactly."""
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    array: np.ndarray = (tensor.to_dense() if tensor.is_sparse else tensor).numpy(force=True).copy()
    return array


def weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and then the buffers, by name."""
    return {name: each for name, each in (*module.named_parameters(), *module.named_buffers()) if not is_lazy(each)}


def set_weights(module: nn.Module, weights: Mapping[str, Any]) -> None:
    layers = dict(module.named_modules())
    for name, value in weights.items():
        path, _, attribute = name.rpartition(".")
        owner, value = layers[path], _to_tensor(value)
        current = getattr(owner, attribute)
        if is_lazy(current):
            current.materialize(value.shape)
        if isinstance(current, nn.Parameter):
            current.detach().copy_(value)
        elif current is None:
            setattr(owner, attribute, value)
        else:  # a buffer may have changed its shape
            current.data = value.to(current)


def snapshot(network: Network) -> dict[str, Any]:
    """A copy of what steps can change, which stays on the device."""
    weights = weights_of(network.module).items()
    changing = {name: each for name, each in weights if each.requires_grad or not isinstance(each, nn.Parameter)}
    return _copy_of(network, changing, lambda tensor: tensor.detach().clone())


def get_state(network: Network) -> dict[str, Any]:
    if not network.is_built:
        return {}
    trainable = [each.requires_grad for each in network.module.parameters()]
    return _copy_of(network, weights_of(network.module), to_array) | {"trainable": trainable}


def set_state(network: Network, state: Mapping[str, Any]) -> None:
    """The reverse of `get_state` and of `snapshot`."""
    module = network.module
    set_weights(module, state["weights"])
    for parameter, is_trainable in zip(module.parameters(), state.get("trainable", ()), strict=False):
        parameter.requires_grad = is_trainable
    for name, extra in state["extra"].items():
        module.get_submodule(name).set_extra_state(_map(_to_tensor, extra))
    network.random = _map(_to_tensor, state["random"])
    if state["updater"] is None:
        network.current_updater = None
    else:
        network.updater.load_state_dict(_map(_to_tensor, state["updater"]))


def can_be_pickled(module: nn.Module) -> bool:
    """PyTorch refuses TorchScript, and layers with a parametrization such as `weight_norm`."""
    return not any(isinstance(each, torch.jit.ScriptModule) or is_parametrized(each) for each in module.modules())


def without_weights(module: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
    """Copies of a module and of its `optimizer` config whose tensors are empty, for a file that has them as arrays."""
    replaced: dict[int, Any] = {}
    for tensor in weights_of(module).values():
        empty = torch.empty(0, dtype=tensor.dtype)
        replaced[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    for layer in module.modules():  # a result that a layer keeps cannot be copied with its graph
        kept = (each for each in vars(layer).values() if torch.is_tensor(each) and not each.is_leaf)
        replaced |= {id(each): each.detach().cpu() for each in kept}
    if not isinstance(optimizer, torch.optim.Optimizer):
        return copy.deepcopy(module, replaced), optimizer
    return copy.deepcopy((module, optimizer), replaced | {id(optimizer.state): defaultdict(dict)})


def layouts_of(module: nn.Module) -> dict[str, Any]:
    """Each weight's shape and strides. The layout chooses the kernels, and so the rounding."""
    weights = weights_of(module).items()
    return {name: (list(each.shape), torch.empty_like(each, device="meta").stride()) for name, each in weights}


def allocate_weights(module: nn.Module, layouts: Mapping[str, Any]) -> None:
    """Give the module of `without_weights` room for its weights."""
    for name, tensor in weights_of(module).items():
        tensor.data = torch.empty_strided(*layouts[name], dtype=tensor.dtype)


def _copy_of(network: Network, weights: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    layers, updater = network.module.named_modules(), network.current_updater and network.updater
    extra = {name: each for name, each in layers if type(each).get_extra_state is not nn.Module.get_extra_state}
    state = {
        "weights": weights,
        "extra": {name: each.get_extra_state() for name, each in extra.items()},
        "random": network.random,
        "updater": updater and updater.state_dict(),
    }
    return dict(_map(convert, state))


def _map(convert: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested containers, with each tensor or array converted."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return convert(value if torch.is_tensor(value) else torch.tensor(value))
    if type(value) is dict:
        return {key: _map(convert, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(convert, each) for each in value)
    return copy.deepcopy(value)


def _to_tensor(value: Any) -> torch.Tensor:
    return value.clone() if torch.is_tensor(value) else torch.tensor(np.array(value))
