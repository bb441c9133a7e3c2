"""One training or prediction step, from its feeds as tensors to its fetches as arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from batchflow_lite.errors import check_names
from batchflow_lite.models.base import Mode
from batchflow_lite.models.config import for_each_output, names_one_loss
from batchflow_lite.models.fused.feeds import FeedMapping, fill
from batchflow_lite.models.torch.losses import read_losses
from batchflow_lite.models.torch.network import ACCURACY, Network
from batchflow_lite.models.torch.outputs import Output
from batchflow_lite.models.torch.state import to_array, weights_of

#: The fetches that need the targets of a model's only output.
_SCORING = (ACCURACY, "loss/targets", "loss/mask", "loss/multilabel")
_USUAL = {"loss", "predictions"}
Tensors = Sequence[torch.Tensor]


class StepFunction:
    """Takes one tensor for each feed and returns the fetches. If it trains, the first is the loss."""

    def __init__(self, network: Network, mapping: FeedMapping, mode: Mode, fetches: Sequence[str]) -> None:
        self._network, self._mapping, self._mode, self._fetches = network, mapping, mode, fetches
        self._module = module = network.module
        self._loss_weights = network.config.get("loss_weights")
        self._transforms = [(number, each) for number, each in enumerate(mapping.configs) if each.transform]
        #: Whether named inputs go to `forward` as keywords, and not as one dict.
        self._by_keyword = isinstance(mapping.inputs, dict) and _takes_keywords(module, mapping.inputs)
        #: For each output with a loss, the numbers of its feeds of targets and of sample weights.
        self._routes: dict[Any, tuple[int, int | None]] = {}
        self._layers = dict(module.named_modules(remove_duplicate=False)) if set(fetches) - _USUAL else {}
        self._layer_outputs: dict[str, Any] = {}

    @contextmanager
    def recording_layers(self) -> Iterator[None]:
        """Keep the outputs of the layers that are fetched by name."""

        def record(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
            self._layer_outputs[name] = _pack(output, list(_by_name(output).values()))

        with ExitStack() as hooks:
            for name in self._layers.keys() & (set(self._fetches) - self._network.operations.keys()):
                hooks.enter_context(self._layers[name].register_forward_hook(functools.partial(record, name)))
            yield

    def initialize_lazy_layers(self, fed: Tensors) -> None:
        if any(map(is_lazy, (*self._module.parameters(), *self._module.buffers()))):
            with self._network.initializing(), torch.no_grad():
                self._module.eval()
                self._forward([each.clone() for each in self._prepare(fed)])

    def train(self, fed: Tensors, updater: Any) -> list[Any]:
        tensors, passes = self._prepare(fed), []
        if self._mapping.learning_rate is not None:
            updater.learning_rate = float(tensors[self._mapping.learning_rate][0])

        def compute_loss() -> torch.Tensor:
            output = self._forward(tensors)
            if "train" not in self._network.outputs:
                self._describe_outputs(output)
            passes.append((self._loss(tensors, output), output))
            return passes[-1][0]

        updater.step(compute_loss)
        loss, output = passes[0]
        results = [(np.float64 if loss.dtype is torch.float64 else np.float32)(loss.item())]
        for name in self._fetches[1:]:
            results.append(self._fetch(name, fed, tensors, output))
        return results

    def predict(self, fed: Tensors) -> list[Any]:
        tensors = self._prepare(fed)
        is_raw = tuple(self._fetches) == ("predictions",) and self._network.config.get("predictions") is None
        if not is_raw and "predict" not in self._network.outputs:
            self._describe_outputs(self._forward_with_graph(tensors))
        output = self._forward(tensors)
        if is_raw:
            return [_pack(output, list(_by_name(output).values()))]
        return [self._fetch(name, fed, tensors, output) for name in self._fetches]

    def _prepare(self, fed: Tensors) -> Tensors:
        tensors = list(fed)
        for number, config in self._transforms:
            tensor = tensors[number]
            if callable(config.transform):
                tensors[number] = config.transform(tensor)
            else:
                labels = tensor[..., 0] if tensor.ndim > 1 and tensor.shape[-1] == 1 else tensor
                tensors[number] = nn.functional.one_hot(labels.long(), config.classes).float()
        return tensors

    def _forward(self, tensors: Tensors) -> Any:
        numbers = self._mapping.inputs
        inputs = fill(numbers, tensors.__getitem__)
        if self._by_keyword:
            return self._module(**inputs)
        return self._module(*inputs) if isinstance(numbers, list) else self._module(inputs)

    def _forward_with_graph(self, tensors: Tensors) -> Any:
        """A pass that shows the module's last operations. It keeps no activations and takes no random draws."""
        frozen = [each for each in self._module.parameters() if each.is_floating_point() and not each.requires_grad]
        dropping = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)
        try:
            for each in frozen:
                each.requires_grad = True
            with self._network.initializing(), torch.enable_grad(), dropping:
                return self._forward([each.clone() for each in tensors])
        finally:
            for each in frozen:
                each.requires_grad = False

    def _describe_outputs(self, output: Any) -> None:
        network, named = self._network, _by_name(output)
        config = network.config.get("loss")
        is_shared = names_one_loss(config) or (len(named) == 1 and not isinstance(config, Mapping))
        losses = dict.fromkeys(named, config) if is_shared else for_each_output(config, named, "losses")
        network.outputs[self._mode] = {
            name: Output(name, tensor, read_losses(losses.get(name), network.device)) for name, tensor in named.items()
        }

    def _loss(self, tensors: Tensors, output: Any) -> torch.Tensor:
        """The weighted sum of the outputs' losses."""
        losses, given = self._output_losses(tensors, output), self._loss_weights
        if self._mapping.loss_weights is not None:
            given = fill(self._mapping.loss_weights, lambda number: float(tensors[number][0]))
        if given is not None:
            factors = for_each_output(given, self._network.outputs[self._mode], "loss weights", shared=True)
            losses = {name: each * factors.get(name, 1) for name, each in losses.items()}
        first, *others = losses.values()
        return sum(others, first)

    def _output_losses(self, tensors: Tensors, output: Any) -> dict[Any, torch.Tensor]:
        """The loss of each output that has one, before its weight."""
        outputs, named, configs = self._network.outputs[self._mode], _by_name(output), self._mapping.configs
        self._routes = self._routes or self._route_targets(outputs)
        return {
            name: outputs[name].compute_loss(
                named[name], tensors[targets], None if weights is None else tensors[weights], configs[targets]
            )
            for name, (targets, weights) in self._routes.items()
        }

    def _route_targets(self, outputs: Mapping[Any, Output]) -> dict[Any, tuple[int, int | None]]:
        mapping, with_loss = self._mapping, {name: each for name, each in outputs.items() if each.loss is not None}
        if not with_loss:
            raise ValueError("The model has no loss. Give one in its config, as in config={'loss': 'mse'}.")
        if mapping.targets is None:
            fed = ", ".join(map(str, mapping.feeds))
            raise ValueError(f"A loss needs targets: a feed called 'targets' or 'labels'. Found only {fed}.")
        receivers = with_loss if len(with_loss) == 1 and isinstance(mapping.targets, int) else outputs
        targets = for_each_output(mapping.targets, receivers, "targets")
        weights = for_each_output(mapping.weights, outputs, "sample weights", shared=True)
        if missing := [name for name in with_loss if name not in targets]:
            raise ValueError(f"The output {missing[0]!r} has a loss, but no targets were fed for it.")
        return {name: (targets[name], weights.get(name)) for name in with_loss}

    def _fetch(self, name: str, fed: Tensors, tensors: Tensors, output: Any) -> Any:
        network, named = self._network, _by_name(output)
        outputs, operation = network.outputs[self._mode], network.operations.get(name)
        if name == "predictions/scored":
            operation = network.operations["predictions"] if network.config.get("predictions") else Output.scored
        if name == "loss":
            return to_array(self._loss(tensors, output))[()]
        if name == "weights":
            return [to_array(each) for each in weights_of(self._module).values()]
        if name == "learning_rate":
            return np.float32(network.updater.learning_rate)
        if callable(operation):
            return _pack(output, [operation(outputs[key], tensor) for key, tensor in named.items()])
        if name in named:
            return to_array(named[name])
        if name in self._layers and operation is None:
            if name not in self._layer_outputs:
                raise ValueError(f"The module did not call its layer {name!r}, so that has no output to fetch.")
            return self._layer_outputs.pop(name)
        if (operation or name) in _SCORING and name.removeprefix("loss/") not in named:
            return self._fetch_for_scoring(operation or name, fed, tensors, named)
        losses = self._output_losses(tensors, output) if name.startswith("loss/") else {}
        known = {f"loss/{key}": each for key, each in losses.items()}
        names = [*known, *network.operations, *named, *filter(None, self._layers), "loss", "weights", "learning_rate"]
        check_names("fetch", [name], names)
        return to_array(known[name])[()]

    def _fetch_for_scoring(self, name: str, fed: Tensors, tensors: Tensors, named: Mapping[Any, Any]) -> Any:
        numbers = self._mapping.targets
        if numbers is None:
            raise ValueError("To compute a metric, the model must be fed `targets=` or `labels=`.")
        is_undone = (
            self._network.config.get("predictions") is not None
        )  # which maps the output back to the feed's units
        if len(named) > 1 or not isinstance(numbers, int):
            if name == ACCURACY:
                raise ValueError("Fetching 'accuracy' needs a model with one output, and its targets.")
            if name != "loss/targets":
                return np.bool_(name == "loss/mask")
            targets = fill(numbers, lambda number: to_array((fed if is_undone else tensors)[number]))
            return tuple(targets) if isinstance(targets, list) else targets
        ((key, tensor),), targets = named.items(), tensors[numbers]
        output = self._network.outputs[self._mode][key]
        if name == "loss/targets":
            is_transformed = callable(self._mapping.configs[numbers].transform) and not is_undone
            return to_array(output.scored_targets(tensor, targets if is_transformed else fed[numbers]))
        if name == "loss/mask":
            return np.True_ if (mask := output.mask(tensor, targets)) is None else to_array(mask)
        return to_array(output.accuracy(tensor, targets))[()] if name == ACCURACY else np.bool_(output.is_multilabel())


def _takes_keywords(module: nn.Module, inputs: Mapping[str, Any]) -> bool:
    parameters = inspect.signature(module.forward).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return True
    if len(parameters) > 1:
        check_names("input of the module's forward", inputs, parameters)
    return inputs.keys() <= parameters.keys()


def _by_name(output: Any) -> dict[Any, torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return {"output_0": output}
    parts = enumerate(output) if isinstance(output, tuple | list) else ()
    named = dict(output) if isinstance(output, Mapping) else {f"output_{number}": each for number, each in parts}
    if not (tensors := {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}):
        raise TypeError(
            f"Expected a tensor, or a tuple or dict of them, from the module, found {type(output).__name__}."
        )
    return tensors


def _pack(output: Any, results: list[torch.Tensor]) -> Any:
    """A result for each output as an array, a tuple or a dict, as the module gave them."""
    arrays = [to_array(each)[()] for each in results]
    if len(arrays) == 1:
        return arrays[0]
    return dict(zip(_by_name(output), arrays, strict=True)) if isinstance(output, Mapping) else tuple(arrays)
