"""`TFModel`: a Keras 3 network with a loss and an optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import keras

from batchflow_lite.config import Config, Entries
from batchflow_lite.models.base import Argument, BatchInfo, Buffer, FusableModel, Mode
from batchflow_lite.models.config import WatchedConfig
from batchflow_lite.models.fused.buffer import StepBuffer
from batchflow_lite.models.tf import files
from batchflow_lite.models.tf import fingerprint as model_fingerprint
from batchflow_lite.models.tf.blocks.calling import call_block
from batchflow_lite.models.tf.blocks.conv_block import conv_block
from batchflow_lite.models.tf.compilation.compiler import Compiler
from batchflow_lite.models.tf.compiled_metrics import compiled_metrics
from batchflow_lite.models.tf.config import BLOCKS
from batchflow_lite.models.tf.internals import last_compile
from batchflow_lite.models.tf.network import Network
from batchflow_lite.models.tf.state import build_for, get_state, get_trainable, set_state
from batchflow_lite.models.tf.training.optimizers import inner_optimizer, use_moving_averages
from batchflow_lite.references import reachable

_OWN_ATTRIBUTES = (
    "config", "exposed", "variable_ids", "is_stateful", "feature_names",
    "_network", "_compiler", "_code", "_noted_compile", "_trainable_at_start"
)  # fmt: skip


class TFModel(FusableModel):
    """A Keras network that pipelines can train with fused steps.

    Subclass it and write `initial_block`, `body` or `head` with Keras layers, or pass a `network`.

    Args:
        config: `inputs`, `loss`, `optimizer` and the rest, as listed in the manual's page on models.
        network: A Keras model, or a function that returns one, given the config if it takes an argument.
    """

    def __init__(self, config: Entries = None, network: keras.Model | Callable[..., keras.Model] | None = None) -> None:
        self._set_up(Config(self.default_config()) + Config(config), network)
        self._check_if_exposed()

    def _set_up(self, config: Config, network: Any) -> None:
        self.config = WatchedConfig(config)
        self._network = Network(self.config, network, self._assemble, self._on_made, self._on_built)
        self._compiler = Compiler(self._network)
        self._trainable_at_start: list[bool] | None = None

    @classmethod
    def default_config(cls) -> Config:
        """Give the class's defaults.

        Returns:
            The config that the one given is merged into.
        """
        return Config()

    @classmethod
    def initial_block(cls, inputs: keras.KerasTensor, *args: Argument, **kwargs: Argument) -> Any:
        """Build the first part of the network, by default with `conv_block`.

        Args:
            inputs: The network's input, or a list or dict of them.
            *args: Not passed. They let an override name its own options.
            **kwargs: The `initial_block` config.

        Returns:
            The input of `body`.
        """
        return conv_block(inputs, **kwargs)

    @classmethod
    def body(cls, inputs: keras.KerasTensor, *args: Argument, **kwargs: Argument) -> Any:
        """Build the main part of the network, by default with `conv_block`.

        Args:
            inputs: What `initial_block` returned.
            *args: Not passed. They let an override name its own options.
            **kwargs: The `body` config.

        Returns:
            The input of `head`.
        """
        return conv_block(inputs, **kwargs)

    @classmethod
    def head(cls, inputs: keras.KerasTensor, *args: Argument, **kwargs: Argument) -> Any:
        """Build the last part of the network, by default with `conv_block`.

        Args:
            inputs: What `body` returned.
            *args: Not passed. They let an override name its own options.
            **kwargs: The `head` config.

        Returns:
            The network's output, or a list or dict of them.
        """
        return conv_block(inputs, **kwargs)

    @property
    def model(self) -> keras.Model:
        """The Keras model, with every step so far applied."""
        self._hand_out()
        return self._network.model

    @property
    def optimizer(self) -> keras.optimizers.Optimizer:
        """The Keras optimizer, with every step so far applied."""
        self._hand_out()
        if not self._network.has_weights:
            raise ValueError("The model is not built: it takes its input shapes from the first batch it is fed.")
        return self._network.optimizer

    @property
    def learning_rate(self) -> float:
        """The rate of the next training step. It can be set, unless it follows a schedule."""
        self.flush_pending()
        return float(self._network.optimizer.learning_rate.numpy())

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self.flush_pending()
        self._network.optimizer.learning_rate = rate

    @property
    def live_feeds(self) -> Mapping[str, Any]:
        """The expressions that give the learning rate and the loss weights at each step."""
        return self._network.live_feeds

    @live_feeds.setter
    def live_feeds(self, feeds: Mapping[str, Any]) -> None:
        self._network.live_feeds = feeds

    def get_weights(self) -> list[Any]:
        """Read the weights. Unlike `model`, this leaves steps free to fuse around your actions.

        Returns:
            A copy of each weight, in Keras's order.
        """
        self.flush_pending()
        return list(self._network.model.get_weights())

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace the weights.

        Args:
            weights: An array for each weight, as `get_weights` gives them.
        """
        self.flush_pending()
        self._network.model.set_weights(weights)

    def get_state(self) -> dict[str, Any]:
        self.flush_pending()
        state = get_state(self._network)
        return state and state | {"trainable_at_start": self._trainable_at_start or state["trainable"]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.flush_pending()
        set_state(self._network, state)
        self._trainable_at_start = state.get("trainable_at_start", self._trainable_at_start)

    def fingerprint(self, state: Mapping[str, Any]) -> dict[str, Any]:
        network = self._network
        build_for(network, state)
        if not network.is_built:
            return {}
        if network.own_methods and self._noted_compile is not last_compile(network.model):
            self._note_code()  # its own `compile` may have set anything
        facts = model_fingerprint.describe_layers(network) | model_fingerprint.describe_optimizer_config(network)
        facts |= model_fingerprint.describe_optimizer(network) if network.model.trainable_weights else {}
        # A run may freeze layers as it goes, so the flags count as it found them, and as it left them.
        trainable = get_trainable(network)
        trainable = state["trainable_at_start"] if trainable == state.get("trainable") else trainable
        facts |= {
            f"layer {number}/trainable": each for number, each in enumerate(trainable[1 : len(network.layers) + 1])
        }
        facts = {key: each for key, each in facts.items() if not key.endswith("/config/trainable")}
        facts |= {"weights/trainable": trainable[len(network.layers) + 1 :], "code/layers and losses": self._code}
        if self._compiler.normalizes_for_loss:  # version 1 gave such a loss the logits, so its run cannot go on
            facts["the turning of logits into probabilities for its loss"] = True
        return facts | {name: repr(each) for name, each in self.live_feeds.items()}

    def count_weights(self) -> int | None:
        return sum(math.prod(each.shape) for each in self._network.model.weights) if self._network.is_built else None

    def trained_variables(self) -> list[Any]:
        return list(self._network.model.trainable_weights)

    def owned_objects(self) -> list[Any]:
        network = self._network
        given = [each for each in reachable(self.config.to_dict()) if isinstance(each, keras.optimizers.Optimizer)]
        if not network.is_built:
            return [network.source, *given] if isinstance(network.source, keras.Model) else given
        optimizers = [*given, network.current_optimizer, getattr(network.model, "optimizer", None)]
        optimizers += network.other_optimizers.values()
        return [network.model, *network.layers, *network.model.variables, *filter(None, optimizers)]

    def compiled_metrics(self) -> Callable[..., dict[str, float]] | None:
        network = self._network
        return compiled_metrics(network.model) if network.is_built or network.source is not None else None

    def export(self, path: Path, fmt: str) -> None:
        self.flush_pending()
        (files.export_keras if fmt == "keras" else files.export_saved_model)(self._network, path)

    def to_fields(self) -> dict[str, Any]:
        """The model as values for a file. A subclass that only describes its network is not needed again."""
        self.flush_pending()
        own = {name for base in type(self).__mro__ if base not in TFModel.__mro__ for name in vars(base)}
        has_behaviour = bool(own & {"train", "predict"})
        added = {name: value for name, value in vars(self).items() if has_behaviour and name not in _OWN_ATTRIBUTES}
        return {
            "kind": type(self) if has_behaviour else None,
            "attributes": added,
            "live_feeds": dict(self.live_feeds),
            "feature_names": self.feature_names,
            **files.get_fields(self._network),
        }

    @classmethod
    def from_fields(
        cls, attributes: Any, live_feeds: Any, network: Any, config: Any, state: Any, feature_names: Any = ()
    ) -> Self:
        """The reverse of `to_fields`."""
        model = object.__new__(cls)
        model._set_up(Config(files.read_config(config)), files.read_model(**network))
        model.live_feeds, model._network.precision = live_feeds, network["precision"]
        model._network.is_loaded = True
        files.restore_weight_decay(model._network, state)
        model.set_state(state)
        model.exposed, model.feature_names = False, list(feature_names)
        if cls is not TFModel:
            vars(model).update(attributes)
        return model

    @classmethod
    def from_keras_file(cls, path: Path, config: Config, custom_objects: Any, trust: bool) -> Self:
        """The model in a `.keras` file, with its `compile` settings wherever the config names none."""
        model = cls(config, files.read_keras(path, custom_objects, trust))
        _ = model._network.model
        model.exposed = False
        return model

    def open_buffer(self, mode: Mode, fetches: Sequence[str], batches: BatchInfo) -> Buffer:
        if mode == "train" and batches.sizes and self._network.is_built:  # a run starts
            self._trainable_at_start = get_trainable(self._network)
        return StepBuffer(self._compiler, mode, fetches, batches)

    def reseed(self, seed: int) -> None:
        self._network.seed = seed

    def finish_training(self) -> None:
        if (optimizer := self._network.current_optimizer) is not None:
            use_moving_averages(optimizer, self._network.model.trainable_weights)

    @contextmanager
    def final_weights(self) -> Iterator[None]:
        optimizer = inner_optimizer(self._network.current_optimizer)
        if optimizer is None or not optimizer.use_ema:
            yield
            return
        weights = self.get_weights()
        self.finish_training()
        try:
            yield
        finally:
            self.set_weights(weights)

    def describe_compilation(self, mode: Mode) -> str:
        program = self._compiler.latest.get(mode)
        return "compiled at its first batch" if program is None else program.description

    def _on_made(self) -> None:
        if self._network.own_methods:  # they are traced to build the model
            self._note_code()

    def _on_built(self) -> None:
        network = self._network
        self.variable_ids = frozenset(map(id, network.model.variables))
        has_state = any(getattr(layer, "stateful", False) for layer in network.layers)
        self.is_stateful = has_state or bool(network.own_methods)  # which may draw random numbers as they predict
        self._trainable_at_start = get_trainable(network)
        if not network.own_methods:
            self._note_code()
        self._check_if_exposed()  # the function may have put its layers away somewhere

    def _note_code(self) -> None:
        """Take the fingerprint of the user's code, before tracing can change what that code refers to."""
        self._code = model_fingerprint.users_code(self._network)
        self._noted_compile = last_compile(self._network.model)

    def _check_if_exposed(self) -> None:
        """Users can read the model if they passed it, or if their function or config leads to a layer."""
        held = reachable([self._network.source, self.config.to_dict(), type(self)])
        self.exposed |= any(isinstance(each, keras.Layer | keras.Variable | FusableModel) for each in held)

    def _hand_out(self) -> None:
        self.flush_pending()
        self.exposed = True

    def _assemble(self, inputs: Any) -> Any:
        outputs = inputs
        for name in BLOCKS:
            options = {key: value for key, value in self.config.get(name, {}).items() if key != "inputs"}
            try:
                outputs = call_block(name, getattr(self, name), outputs, options)
            except ValueError as error:
                error.add_note(f"In the model's {name}, with the config keys {[f'{name}/{key}' for key in options]}.")
                raise
        if outputs is inputs:
            raise TypeError(f"{type(self).__name__} has no layers. Give it a `body`, a 'body/layout' or a Keras model.")
        return outputs
