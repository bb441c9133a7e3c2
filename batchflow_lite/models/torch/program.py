"""Running the steps of a buffer in one call, so that they share its checks and its copy of the state."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from batchflow_lite.models.base import HYPERPARAMETERS, BatchInfo, Mode
from batchflow_lite.models.fused.checks import RangeCheck
from batchflow_lite.models.fused.feeds import FeedMapping, FeedSpec, Layout, numbers_in, unneeded_for_prediction
from batchflow_lite.models.torch import state
from batchflow_lite.models.torch.network import Network
from batchflow_lite.models.torch.step import StepFunction

MAX_STEPS, MAX_BYTES = 512, 2**23


class TorchBackend:
    """The `Backend` of a model's buffers."""

    def __init__(self, network: Network) -> None:
        self._network = network

    def program(self, mode: Mode, fetches: tuple[str, ...], layout: Layout, size: int, batches: BatchInfo) -> Program:
        feeds = [FeedSpec(*each) for each in layout]
        if text := [each for each in feeds if each.dtype.hasobject]:
            raise TypeError(f"The feed {text[0]} is text, and a PyTorch module needs numbers. Encode it first.")
        if mode == "train" and not any(each.requires_grad for each in self._network.module.parameters()):
            raise ValueError("The model has no trainable weights.")
        return Program(self._network, mode, fetches, feeds, (size, *batches.sizes))

    def revision(self) -> None:
        """Nothing is compiled, so a program is always good."""

    def unused_feeds(self, mode: Mode, fetches: Sequence[str]) -> Collection[str]:
        network = self._network
        only_outputs = mode == "predict" and all(callable(network.operations.get(name)) for name in fetches)
        return unneeded_for_prediction(network.input_configs) if only_outputs else ()

    def count_steps(self) -> int:
        return self._network.updater.steps

    def item_losses(self, feeds: Sequence[FeedSpec], arrays: Sequence[np.ndarray]) -> None:
        """A module may not take an item alone."""


class Program:
    """A loop over steps with one layout of feeds."""

    errors: Sequence[str] = ()

    def __init__(
        self, network: Network, mode: Mode, fetches: Sequence[str], feeds: list[FeedSpec], sizes: tuple[int, ...]
    ) -> None:
        self._network, self._mode, self.sizes = network, mode, sizes
        self.feeds: Sequence[FeedSpec] = feeds
        module, mapping = network.module, FeedMapping(feeds, network.input_configs, None, None)
        self._step = StepFunction(network, mapping, mode, fetches)
        self._samples = bool(mapping.training)
        self._dtypes = _dtypes_for(module, mapping)
        inputs, first = numbers_in(mapping.inputs), _first_layer(module)
        self.finite_feeds: Collection[int] = () if getattr(module, "allow_nan", False) else inputs
        checks = [
            RangeCheck(number, config.classes - 1, True)
            for number, config in enumerate(mapping.configs)
            if config.classes is not None and feeds[number].row_shape[-1:] != (config.classes,)
        ]
        is_direct = len(inputs) == 1 and mapping.configs[inputs[0]].transform is None
        if is_direct and isinstance(first, nn.Embedding):
            checks.append(RangeCheck(inputs[0], first.num_embeddings - 1, True, noun="id"))
        self.checks: Collection[RangeCheck] = checks
        # A column of numbers is one feature.
        is_column = is_direct and not feeds[inputs[0]].row_shape and isinstance(first, nn.Linear)
        self._column = inputs[0] if is_column else None
        row_bytes = sum(math.prod(filter(None, each.row_shape)) * each.dtype.itemsize for each in feeds)
        self.capacity = max(1, min(MAX_STEPS, MAX_BYTES // (row_bytes * max(sizes))))

    def allocate(self, rows: int) -> list[np.ndarray]:
        shapes: list[Any] = [(self.capacity * max(self.sizes), *each.row_shape) for each in self.feeds]
        return [np.empty(shape, each.dtype.newbyteorder("=")) for shape, each in zip(shapes, self.feeds, strict=True)]

    def run(self, arrays: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Sequence[Any]]:
        network, rows = self._network, sum(sizes)
        whole = [
            torch.from_numpy(each[:rows, None] if n == self._column else each[:rows]) for n, each in enumerate(arrays)
        ]
        batches = list(zip(*(each.split(list(sizes)) for each in whole), strict=True))
        self._step.initialize_lazy_layers(self._to_device(batches[0]))
        updater = network.updater if self._mode == "train" else None
        before = self.snapshot()
        try:
            with network.running(self._mode, self._samples), self._step.recording_layers():
                fed = map(self._to_device, batches)
                steps = [
                    self._step.predict(each) if updater is None else self._step.train(each, updater) for each in fed
                ]
        except BaseException as error:
            self.restore(before)
            if list(sizes) == [1] and "more than 1 value per channel" in str(error):
                raise ValueError("Batch normalization cannot train on one item. Run with drop_last=True.") from error
            raise
        results: list[Sequence[Any]] = list(zip(*steps, strict=True))
        if updater is not None and not (np.isfinite(results[0]).all() and _are_finite(updater.parameters)):
            self.restore(before)
            results[0] = [math.nan] * len(sizes)
        return results

    def snapshot(self) -> Any:
        if self._mode == "predict":
            return {"random": dict(self._network.random)}
        _ = self._network.updater  # so that the state of an optimizer that the user made is kept too
        return state.snapshot(self._network)

    def restore(self, snapshot: Any) -> None:
        if self._mode == "train":
            state.set_state(self._network, snapshot)
        else:
            self._network.random = dict(snapshot["random"])

    def _to_device(self, batch: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies, since a module may change its input, and rounding may depend on where in memory a batch starts."""
        device = self._network.device
        return [each.to(device, dtype, copy=True) for each, dtype in zip(batch, self._dtypes, strict=True)]


def _dtypes_for(module: nn.Module, mapping: FeedMapping) -> list[torch.dtype]:
    """Floats take the module's type. So do the integers of its only input, unless it has an embedding."""
    floats = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
    takes_ids = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in module.modules())
    dtypes = []
    for number, (feed, config) in enumerate(zip(mapping.feeds, mapping.configs, strict=True)):
        is_only_input = numbers_in(mapping.inputs) == [number]
        if config.dtype is not None:
            is_own = isinstance(config.dtype, torch.dtype)
            dtypes.append(config.dtype if is_own else getattr(torch, np.dtype(config.dtype).name))
        elif is_only_input and config.transform is None and isinstance(_first_layer(module), nn.Embedding):
            dtypes.append(torch.int64)
        elif feed.name in HYPERPARAMETERS:
            dtypes.append(torch.float32)
        elif feed.dtype.kind == "f" or (is_only_input and not takes_ids):
            dtypes.append(floats)
        else:
            dtypes.append(torch.bool if feed.dtype.kind == "b" else torch.int64)
    return dtypes


def _first_layer(module: nn.Module) -> nn.Module:
    """The layer that gets the input, as far as that is certain."""
    return _first_layer(module[0]) if type(module) is nn.Sequential and len(module) else module


def _are_finite(parameters: Sequence[nn.Parameter]) -> bool:
    extremes = [bound for each in parameters if each.grad is not None for bound in _extremes(each.detach())]
    return not extremes or bool(torch.stack(extremes).isfinite().all())


def _extremes(values: torch.Tensor) -> Any:
    return torch.aminmax(values.abs() if values.is_complex() else values) if values.numel() else ()
