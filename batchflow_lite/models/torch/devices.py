"""Where a module runs, and the random state that it has there."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

#: PyTorch's generators are global, and a module is in one mode at a time.
_running = threading.RLock()


def read_device(given: Any) -> torch.device:
    """The `device` config, in PyTorch's words or as `'gpu:1'`."""
    name = str(given).lower().lstrip("/").replace("gpu", "cuda")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"Expected one device such as 'cpu' or 'gpu:0' as 'device', found {given!r}.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise ValueError(f"PyTorch finds no device {given!r} on this machine.")
    return device


@contextmanager
def drawing_from(states: dict[str, torch.Tensor], seed: int, device: torch.device) -> Iterator[None]:
    """Have PyTorch draw from these states, by kind of device, and update them. One that is missing starts at `seed`."""
    with _running:
        outer = _get_states(device)
        for kind in outer.keys() - states.keys():
            states[kind] = torch.Generator(kind).manual_seed(seed).get_state()
        _set_states(states, device)
        try:
            yield
        finally:
            states.update(_get_states(device))
            _set_states(outer, device)


def _get_states(device: torch.device) -> dict[str, torch.Tensor]:
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **own}


def _set_states(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[device.type], device)
