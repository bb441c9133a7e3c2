"""`TFModel`: a Keras 3 network with a loss and an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras

from batchflow_lite.config import Config
from batchflow_lite.models.protocol import FusableModel, Mode, Window
from batchflow_lite.models.tf import files, states
from batchflow_lite.models.tf.blocks import call_block
from batchflow_lite.models.tf.compiler import Compiler
from batchflow_lite.models.tf.layouts import conv_block
from batchflow_lite.models.tf.parts import Parts
from batchflow_lite.models.tf.settings import BLOCKS, WatchedConfig
from batchflow_lite.models.tf.window import TFWindow

_OWN_ATTRIBUTES = ("config", "_parts", "_compiler", "exposed", "waiting", "live_feeds")


class TFModel(FusableModel):
    """A Keras network that pipelines can train with fused steps.

    Subclass it and write `initial_block`, `body` or `head` with Keras layers, or pass a `network`.

    Args:
        config: `inputs`, `loss`, `optimizer` and the rest, as listed in the manual's page on models.
        network: A Keras model, or a function that returns one, given the config if it takes an argument.
    """

    def __init__(self, config: Any = None, network: Any = None) -> None:
        self._set_up(Config(self.default_config()) + Config(config), network)
        self.exposed = _can_be_held(network) or _has_layer(Config(config).flatten().values())

    def _set_up(self, config: Config, network: Any) -> None:
        self.config = WatchedConfig(config)
        self._parts = Parts(self.config, network, self._assemble)
        self._compiler = Compiler(self._parts)

    @classmethod
    def default_config(cls) -> Config:
        """The config that the one given is merged into."""
        return Config()

    @classmethod
    def initial_block(cls, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The first part of the network. It receives the `initial_block` config, by default for `conv_block`."""
        return conv_block(inputs, **kwargs)

    @classmethod
    def body(cls, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The main part of the network. It receives the `body` config as keywords, by default for `conv_block`."""
        return conv_block(inputs, **kwargs)

    @classmethod
    def head(cls, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The last part of the network. It receives the `head` config as keywords, by default for `conv_block`."""
        return conv_block(inputs, **kwargs)

    @property
    def model(self) -> keras.Model:
        """The Keras model, with every step so far applied."""
        self._hand_out()
        return self._parts.network

    @property
    def optimizer(self) -> keras.optimizers.Optimizer:
        """The Keras optimizer, with every step so far applied."""
        self._hand_out()
        if not self._parts.network.built:
            raise ValueError("The model is not built: it takes its input shapes from the first batch it is fed.")
        return self._parts.optimizer

    def count_weights(self) -> int | None:
        """How many numbers the network has, or `None` until it is built."""
        return int(self._parts.network.count_params()) if self._parts.is_built else None

    def get_weights(self) -> list[Any]:
        """Copies of the network's weights. Unlike `model`, this leaves steps free to fuse around your actions."""
        self.settle()
        return list(self._parts.network.get_weights())

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace the network's weights."""
        self.settle()
        self._parts.network.set_weights(weights)

    def get_state(self) -> dict[str, Any]:
        """Copies of all that training changes: the weights, the optimizer's state and the random state."""
        self.settle()
        return states.get_state(self._parts)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Put back what `get_state` gave."""
        self.settle()
        states.set_state(self._parts, state)

    def build_for(self, state: Mapping[str, Any]) -> None:
        """Build the network for the feeds that a state was made with, unless it is built."""
        states.build_for(self._parts, state)

    def fingerprint(self) -> dict[str, Any]:
        """What must be the same for a checkpoint to be this model's."""
        facts = states.fingerprint(self._parts)
        return facts and facts | {name: repr(each) for name, each in self.live_feeds.items()}

    def export(self, path: Path, fmt: str) -> None:
        """Write the network alone, as `'keras'` or `'saved_model'`."""
        self.settle()
        (files.export_keras if fmt == "keras" else files.export_saved_model)(self._parts, path)

    def to_fields(self) -> dict[str, Any]:
        """The model as values for a file. A subclass that only describes its network is not needed again."""
        self.settle()
        own = {name for base in type(self).__mro__ if base not in TFModel.__mro__ for name in vars(base)}
        has_behaviour = bool(own & {"train", "predict"})
        added = {name: value for name, value in vars(self).items() if has_behaviour and name not in _OWN_ATTRIBUTES}
        return {
            "kind": type(self) if has_behaviour else None,
            "attributes": added,
            "live_feeds": dict(self.live_feeds),
            **files.take_apart(self._parts),
        }

    @classmethod
    def from_fields(cls, attributes: Any, live_feeds: Any, network: Any, config: Any, state: Any) -> Self:
        """The reverse of `to_fields`."""
        model = object.__new__(cls)
        model._set_up(Config(files.read_config(config)), files.read_network(**network))
        model.live_feeds, model._parts.precision = live_feeds, network["precision"]
        model.set_state(state)
        if cls is not TFModel:
            vars(model).update(attributes)
        return model

    @classmethod
    def from_keras_file(cls, path: Path, config: Config, custom_objects: Any, trust: bool) -> Self:
        """The model in a `.keras` file, with its `compile` settings wherever the config names none."""
        model = cls(config, files.read_keras(path, custom_objects, trust))
        model.exposed = False
        return model

    def open_window(self, mode: Mode, fetches: Sequence[str], batch_sizes: tuple[int, ...] = ()) -> Window:
        return TFWindow(self._compiler, mode, tuple(fetches), batch_sizes)

    def reseed(self, seed: int) -> None:
        self._parts.seed = seed

    def finish_training(self) -> None:
        if self._parts.optimized:  # as `fit` does, so that `use_ema` takes effect
            self._parts.optimizer.finalize_variable_values(self._parts.network.trainable_weights)

    def describe_compilation(self, mode: Mode) -> str:
        program = self._compiler.latest.get(mode)
        return "compiled at its first batch" if program is None else program.description

    def _hand_out(self) -> None:
        self.settle()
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


def _can_be_held(network: Any) -> bool:
    """Whether users have the Keras model already: they passed it, or its function refers to a model or layer."""
    if inspect.isfunction(network):
        outer = inspect.getclosurevars(network)
        referred = [*outer.nonlocals.values(), *outer.globals.values(), *(network.__defaults__ or ())]
        return _has_layer(referred)
    return _has_layer([network, *getattr(network, "args", ()), *getattr(network, "keywords", {}).values()])


def _has_layer(values: Iterable[Any]) -> bool:
    return any(isinstance(each, keras.Layer) for each in values)
