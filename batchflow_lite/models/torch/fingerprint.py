"""What must be the same for a checkpoint to be a `TorchModel`'s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from batchflow_lite.config import Config
from batchflow_lite.fingerprint import Fingerprint
from batchflow_lite.models.config import name_and_options

_PLAIN = (bool, int, float, str, type(None))
#: What every module has. Its hooks are among these, under numbers that count through the whole process.
_BOOKKEEPING = frozenset(vars(nn.Module()))


def describe(module: nn.Module, config: Config, owned: Sequence[Any]) -> dict[str, Any]:
    """The layers and the config as plain values by name, and a digest of the code and the settings behind them."""
    facts: dict[str, Any] = {}
    for name, layer in module.named_modules():
        facts[f"the layer {name!r}"] = f"{type(layer).__name__}({layer.extra_repr()})"
    for name, each in module.named_parameters():
        shape = "lazy" if is_lazy(each) else tuple(each.shape)
        facts[f"the parameter {name!r}"] = f"{each.dtype} {shape}{'' if each.requires_grad else ' frozen'}"
    settings = {str(key): each for key, each in config.to_dict().items() if key != "device"}
    if isinstance(optimizer := name_and_options(config.get("optimizer"), "optimizer")[0], torch.optim.Optimizer):
        groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
        settings["optimizer"] = type(optimizer).__name__, groups
    facts |= {key: _as_text(each) for key, each in settings.items()}
    code = [(type(each), _settings_of(each), _hooks_of(each)) for each in module.modules()]
    return facts | {"code/layers and losses": Fingerprint((code, sorted(settings.items())), owned).digest}


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(layer).items() if name not in _BOOKKEEPING and _is_setting(name, each)}


def _is_setting(name: str, value: Any) -> bool:
    """Not a result of the weights, nor one of the handles that PyTorch's own layers keep under private names."""
    if isinstance(value, torch.Tensor):
        return bool(value.is_leaf)
    return isinstance(value, _PLAIN) or not name.startswith("_")


def _hooks_of(layer: nn.Module) -> list[Any]:
    return [list(each.values()) for name, each in vars(layer).items() if name.endswith("_hooks")]


def _as_text(value: Any) -> str:
    """The same in every process. The digest covers what this leaves out."""
    if isinstance(value, Mapping):
        return ", ".join(sorted(f"{key}={_as_text(each)}" for key, each in value.items()))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    return str(value) if isinstance(value, _PLAIN) else getattr(value, "__name__", type(value).__name__)
