"""Telling a PyTorch network from a Keras one, without importing either framework."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.fingerprint import is_keras_object
from batchflow_lite.models.config import make_network
from batchflow_lite.references import is_user_code, modules_named, reachable


def is_torch_module(value: Any) -> bool:
    """Whether it is an `nn.Module` or such a class. One whose `train` takes a batch is a model of the user's own."""
    is_module = any((each.__module__, each.__name__) == ("torch.nn.modules.module", "Module") for each in _bases(value))
    return is_module and (not hasattr(value, "predict") or "mode" in inspect.signature(value.train).parameters)


def is_for_torch(source: Any, config: Config) -> bool:
    """Whether a network, or the one that a function makes, is PyTorch's.

    A function must be called later, under the run's seed. So it is called here too only if its code does not tell.
    """
    if is_torch_module(source):
        return True
    if is_keras_object(source):
        return False
    packages = {name.partition(".")[0] for each in reachable(source) for name in _modules_of(each)}
    uses_torch, uses_keras = "torch" in packages, not packages.isdisjoint(["keras", "tensorflow"])
    if uses_torch != uses_keras:
        return uses_torch
    has_only_keras = "torch" not in sys.modules and packages | {"keras"} <= sys.modules.keys()
    return not has_only_keras and is_torch_module(make_network(source, config.copy()))


def _bases(value: Any) -> tuple[type, ...]:
    return (value if inspect.isclass(value) else type(value)).__mro__


def _modules_of(value: Any) -> list[str]:
    if inspect.isfunction(value):
        return modules_named(value) if is_user_code(value) else [str(value.__module__)]
    return [str(each.__module__) for each in _bases(value)]
