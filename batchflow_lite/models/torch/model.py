"""`TorchModel`: a PyTorch module with a loss and an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from batchflow_lite.config import Config, Entries
from batchflow_lite.fingerprint import Fingerprint
from batchflow_lite.models.base import BatchInfo, Buffer, FusableModel, Mode
from batchflow_lite.models.config import WatchedConfig, name_and_options
from batchflow_lite.models.fused.buffer import StepBuffer
from batchflow_lite.models.torch import state as model_state
from batchflow_lite.models.torch.fingerprint import describe
from batchflow_lite.models.torch.network import KEYS, Network
from batchflow_lite.models.torch.program import TorchBackend
from batchflow_lite.references import reachable

_OWN_ATTRIBUTES = ("config", "exposed", "variable_ids", "_network", "_facts", "_source_digest")


class TorchModel(FusableModel):
    """A PyTorch module that pipelines can train. `init_model` makes one when it is given a module or its function.

    Args:
        config: `loss`, `optimizer` and the rest, as listed in the manual's page on PyTorch.
        network: A module, or a function that returns one, given the config if it takes an argument.
    """

    def __init__(self, config: Entries = None, network: nn.Module | Callable[..., nn.Module] | None = None) -> None:
        if not callable(network):
            raise TypeError(
                "A TorchModel needs a module, or a function that returns one. Pass that to init_model instead."
            )
        self._set_up(Config(config), network)
        self._check_if_exposed()

    def _set_up(self, config: Config, network: Any) -> None:
        self.config = WatchedConfig(config)
        self._network = Network(self.config, network, self._on_built)
        if isinstance(network, nn.Module):
            self._network.build()

    @property
    def model(self) -> nn.Module:
        """The module, with every step so far applied."""
        self._hand_out()
        return self._network.module

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The PyTorch optimizer, with every step so far applied."""
        self._hand_out()
        updater = self._network.updater
        updater.is_private = False
        return updater.optimizer

    @property
    def learning_rate(self) -> float:
        """The rate of the next step. Setting it keeps the ratios between groups of parameters."""
        self.flush_pending()
        return self._network.updater.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.flush_pending()
        self._network.updater.learning_rate = rate

    def get_weights(self) -> list[Any]:
        """Read the weights. Unlike `model`, this leaves steps free to fuse around your actions.

        Returns:
            A NumPy copy of each parameter, and then of each buffer.
        """
        self.flush_pending()
        return [model_state.to_array(each) for each in model_state.weights_of(self._network.module).values()]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace the weights.

        Args:
            weights: An array for each weight, as `get_weights` gives them.
        """
        self.flush_pending()
        own = model_state.weights_of(self._network.module)
        if len(weights) != len(own):
            raise ValueError(f"Expected {len(own)} arrays of weights, found {len(weights)}.")
        given = dict(zip(own, weights, strict=True))
        for name, each in own.items():
            if isinstance(each, nn.Parameter) and np.shape(given[name]) != each.shape:
                raise ValueError(f"Expected the shape {tuple(each.shape)} for {name}, found {np.shape(given[name])}.")
        model_state.set_weights(self._network.module, given)

    def get_state(self) -> dict[str, Any]:
        self.flush_pending()
        return model_state.get_state(self._network)

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.flush_pending()
        if state:
            model_state.set_state(self._network, state)

    def fingerprint(self, state: Mapping[str, Any]) -> dict[str, Any]:
        if not state and not self._network.is_built:
            return {}
        _ = self._network.module
        code = {"code/layers and losses": self._facts["code/layers and losses"] + self._source_digest}
        return self._facts | code | {name: repr(each) for name, each in self.live_feeds.items()}

    def count_weights(self) -> int | None:
        if not self._network.is_built:
            return None
        return sum(each.numel() for each in model_state.weights_of(self._network.module).values())

    def trained_variables(self) -> list[Any]:
        return [each for each in self._network.module.parameters() if each.requires_grad]

    def owned_objects(self) -> list[Any]:
        network = self._network
        given = [each for each in reachable(self.config.to_dict()) if isinstance(each, torch.optim.Optimizer)]
        if not network.is_built:
            return given
        return [*network.module.modules(), *network.module.parameters(), *network.module.buffers(), *given]

    def to_fields(self) -> dict[str, Any]:
        """The model as values for a file: the module without its weights, which are arrays in the state."""
        self.flush_pending()
        module, source, config = self._network.module, self._network.source, self.config.to_dict()
        config.pop("device", None)
        layouts = None
        if model_state.can_be_pickled(module) or source is module:  # or else its function has to make it again
            kind, options = name_and_options(config.get("optimizer"), "optimizer")
            (source, kind), layouts = model_state.without_weights(module, kind), model_state.layouts_of(module)
            config = {key: each for key, each in config.items() if key in KEYS} | {"optimizer": (kind, options)}
        return {
            "kind": None if type(self) is TorchModel else type(self),
            "attributes": {name: each for name, each in vars(self).items() if name not in _OWN_ATTRIBUTES},
            "network": source,
            "layouts": layouts,
            "config": config,
            "state": self.get_state(),
        }

    @classmethod
    def from_fields(cls, attributes: Any, network: Any, layouts: Any, config: Any, state: Any) -> Self:
        """The reverse of `to_fields`."""
        if layouts is not None:
            model_state.allocate_weights(network, layouts)
        model = object.__new__(cls)
        model._set_up(Config(config, device="cuda" if torch.cuda.is_available() else "cpu"), network)
        model.set_state(state)
        vars(model).update(attributes, exposed=False)
        return model

    def open_buffer(self, mode: Mode, fetches: Sequence[str], batches: BatchInfo) -> Buffer:
        if self.exposed and batches.sizes:  # a run starts, and the user may have changed the last layer
            self._network.outputs.clear()
        return StepBuffer(TorchBackend(self._network), mode, fetches, batches)

    def reseed(self, seed: int) -> None:
        self._network.seed = seed

    def describe_compilation(self, mode: Mode) -> str:
        return "run eagerly by PyTorch, without compiling"

    @cached_property
    def _source_digest(self) -> str:
        """That of the function that makes the module, which decides its first weights."""
        return Fingerprint(self._network.source, self.owned_objects()).digest

    def _on_built(self) -> None:
        module = self._network.module
        self.variable_ids = frozenset(map(id, (*module.parameters(), *module.buffers())))
        self._facts = describe(module, self.config, self.owned_objects())  # now, before training changes anything
        self._check_if_exposed()  # the function may have put its layers away somewhere

    def _check_if_exposed(self) -> None:
        """Users can read the model if they passed it, or if their function or config leads to a part of it."""
        config = {key: each for key, each in self.config.to_dict().items() if key != "loss"}
        held = reachable([self._network.source, config, type(self)])
        parts = nn.Module | nn.Parameter | torch.optim.Optimizer | FusableModel
        self.exposed |= any(isinstance(each, parts) for each in held)

    def _hand_out(self) -> None:
        self.flush_pending()
        self.exposed = True
