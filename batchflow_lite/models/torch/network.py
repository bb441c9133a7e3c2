"""A `TorchModel`'s module and optimizer, each built when it is first needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from batchflow_lite.errors import check_names
from batchflow_lite.models.base import Mode
from batchflow_lite.models.config import WatchedConfig, make_network, read_operations
from batchflow_lite.models.fused.feeds import read_input_configs
from batchflow_lite.models.torch.devices import drawing_from, read_device
from batchflow_lite.models.torch.optimizers import Updater
from batchflow_lite.models.torch.outputs import OPERATIONS, Output
from batchflow_lite.rng import derive_seed

#: The keys that `TorchModel` reads itself.
KEYS = (
    "inputs", "loss", "loss_weights", "optimizer", "decay", "predictions", "output",
    "clip_norm", "clip_value", "frozen", "device",
)  # fmt: skip
#: It needs the targets too, so the step applies it.
ACCURACY = "accuracy"


class Network:
    """The PyTorch objects of a `TorchModel`.

    Args:
        config: The model's config.
        source: A module, or a function that returns one.
        on_built: Called once there is a module.
    """

    device: torch.device

    def __init__(self, config: WatchedConfig, source: Any, on_built: Callable[[], None]) -> None:
        self.config, self.source, self._on_built = config, source, on_built
        self.input_configs = read_input_configs(config)
        built_in = OPERATIONS | {ACCURACY: ACCURACY}
        self.operations = read_operations(config.get("predictions"), config.get("output"), built_in)
        self.seed: int | None = None
        #: The module's own random state, by kind of device.
        self.random: dict[str, torch.Tensor] = {}
        #: What its outputs mean in each mode, once they have been seen.
        self.outputs: dict[Mode, dict[Any, Output]] = {}
        self.current_updater: Updater | None = None
        self._module: nn.Module | None = None
        self._optimized: list[nn.Parameter] = []
        self._frozen_statistics: list[nn.Module] = []

    @property
    def is_built(self) -> bool:
        return self._module is not None

    @property
    def module(self) -> nn.Module:
        return self.build() if self._module is None else self._module

    @property
    def updater(self) -> Updater:
        """The optimizer and its schedule. Giving the module other parameters, such as a new head, starts new ones."""
        parameters = list(self.module.parameters())
        if self.current_updater is None or list(map(id, parameters)) != list(map(id, self._optimized)):
            self.current_updater, self._optimized = Updater(self.config, self.module), parameters
        return self.current_updater

    def build(self) -> nn.Module:
        module, device = self.source, self.config.get("device")
        if not isinstance(module, nn.Module):
            with self.initializing():
                module = make_network(module, self.config)
            if not isinstance(module, nn.Module):
                raise TypeError(f"Expected {self.source!r} to return a PyTorch module, found {module!r}.")
            device = "cuda" if device is None and torch.cuda.is_available() else device
        self.config.refuse_unread(KEYS)
        if device is not None:
            module.to(read_device(device))
        self.device = next((each.device for each in (*module.parameters(), *module.buffers())), torch.device("cpu"))
        self._freeze(module)
        self._module = module
        self._on_built()
        return module

    @contextmanager
    def initializing(self) -> Iterator[None]:
        """Draw from the run's seed, and leave PyTorch's own generators as they are."""
        with drawing_from({}, self._seed_for("weights"), self.device if self.is_built else torch.device("cpu")):
            yield

    @contextmanager
    def running(self, mode: Mode, samples: bool) -> Iterator[None]:
        """Put the module in this mode, with its own random state. A prediction that `samples` has dropout on."""
        module = self.module
        with drawing_from(self.random, self._seed_for("steps"), self.device), torch.no_grad():
            module.train(mode == "train" or samples)
            for each in _with_statistics(module) if samples and mode == "predict" else ():
                each.eval()
            for each in self._frozen_statistics:
                if not any(parameter.requires_grad for parameter in each.parameters()):
                    each.eval()
            yield

    def _seed_for(self, use: str) -> int:
        if self.seed is None:  # outside a pipeline, follow `torch.manual_seed`
            self.seed = int(torch.randint(2**31, ()))
        return derive_seed(self.seed, use)

    def _freeze(self, module: nn.Module) -> None:
        """As in Keras, frozen batch normalization also keeps its statistics."""
        frozen = self.config.get("frozen") or ()
        frozen = [frozen] if isinstance(frozen, str) else frozen
        layers = dict(module.named_modules(remove_duplicate=False))
        parts = layers | dict(module.named_parameters(remove_duplicate=False))
        check_names("layer", frozen, parts)
        for name in frozen:
            for parameter in parts[name].parameters() if name in layers else [parts[name]]:
                parameter.requires_grad = False
        self._frozen_statistics = [each for name in frozen if name in layers for each in _with_statistics(layers[name])]


def _with_statistics(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if getattr(each, "track_running_stats", False)]
