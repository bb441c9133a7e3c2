"""A model's network, loss and optimizer, each built when it is first needed."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.protocol import Mode
from batchflow_lite.models.tf.blocks import explaining_tensorflow_1
from batchflow_lite.models.tf.feeds import Slot, Wiring, declared_inputs, fill
from batchflow_lite.models.tf.optimizers import make_optimizer
from batchflow_lite.models.tf.outputs import read_operations
from batchflow_lite.models.tf.replicas import strategy_for
from batchflow_lite.models.tf.settings import BLOCKS, InputSpec, WatchedConfig, read_input_specs
from batchflow_lite.models.tf.step import prepare
from batchflow_lite.rng import derive_seed

_POLICIES = {True: "mixed_float16", "float16": "mixed_float16", "bfloat16": "mixed_bfloat16"}
_OWN_STEPS = {"train": ("train_step", "compute_loss"), "predict": ("predict_step",)}


class Parts:
    """The Keras objects of a `TFModel`.

    Args:
        config: The model's config.
        source: A Keras model, a function that returns one, or `None` to use `assemble`.
        assemble: Makes the network's output from its symbolic input.
    """

    def __init__(self, config: WatchedConfig, source: Any, assemble: Callable[[Any], Any]) -> None:
        self.config = config
        self.specs = read_input_specs(config)
        self.operations = read_operations(config.get("predictions"), config.get("output"))
        self.seed: int | None = None
        self.source = source
        self.precision = config.get("mixed_precision")
        self.strategy = strategy_for(config.get("device"))
        self._assemble = assemble
        self.chosen_inputs = config.get("initial_block/inputs")
        self._network: keras.Model | None = None
        self._optimizer: keras.optimizers.Optimizer | None = None
        self._compiled_with: Any = None
        #: The optimizer's settings before any step or checkpoint changed its rate.
        self.optimizer_settings: dict[str, Any] = {}
        #: The weights that the optimizer has slots for.
        self.optimized: list[Any] = []
        #: The first feeds that the network was given.
        self.first_slots: list[Slot] = []
        self.is_built = False
        piece = config.get("microbatch")
        if piece and (isinstance(piece, bool) or not isinstance(piece, int) or piece < 0):
            raise ValueError(f"Expected a number of items as 'microbatch', found {piece!r}.")

    @property
    def network(self) -> keras.Model:
        """The Keras model. One that needs the shapes of a batch has no weights until it has been fed."""
        if self._network is None and self.source is not None:
            self._construct()
        elif self._network is None:
            names = declared_inputs(self.specs, self.chosen_inputs)
            shapes = [self.specs.get(name, InputSpec()).shape for name in names]
            if not names or None in shapes:
                raise ValueError("The model is not built: it takes its input shapes from the first batch it is fed.")
            self.wire(
                [Slot(name, None, shape or (), np.dtype("float32")) for name, shape in zip(names, shapes, strict=True)]
            )
        return self._network

    @property
    def loss(self) -> Any:
        """The `loss` config, or else that of the network's `compile`."""
        return getattr(self.network, "loss", None) if self.config.get("loss") is None else self.config["loss"]

    @property
    def loss_weights(self) -> Any:
        """The `loss_weights` config, or else that of the network's `compile`."""
        if self.config.get("loss_weights") is None and self.config.get("loss") is None and self.network.compiled:
            with tf.init_scope():
                return self.network.get_compile_config().get("loss_weights")
        return self.config.get("loss_weights")

    @property
    def optimizer(self) -> keras.optimizers.Optimizer:
        """The optimizer, with its slots made. Unfreezing a layer starts a new one, as `compile` does in Keras."""
        weights = self.network.trainable_weights
        if self._compiled_with is not getattr(self.network, "optimizer", None):
            self._optimizer, self.optimized = None, []
        is_current = self._optimizer is not None and set(map(id, self.optimized)).issuperset(map(id, weights))
        return self._optimizer if is_current else self.optimizer_for(weights)

    def optimizer_for(self, weights: list[Any]) -> keras.optimizers.Optimizer:
        """The optimizer, with slots for exactly these weights."""
        if self._optimizer is None or list(map(id, weights)) != list(map(id, self.optimized)):
            with tf.init_scope(), self.on_first_device():
                optimizer: Any = make_optimizer(self.config, self.network)
                if optimizer.built and self.optimized:  # the network's own, whose slots are for other weights
                    optimizer = type(optimizer).from_config(optimizer.get_config())
                self.optimizer_settings = {"class": type(optimizer).__name__, **optimizer.get_config()}
                if not optimizer.built:
                    optimizer.build(weights)
            self._optimizer, self.optimized = optimizer, weights
            self._compiled_with = getattr(self.network, "optimizer", None)
        return self._optimizer

    @property
    def expected_inputs(self) -> Any:
        """The network's symbolic input, if it has one yet."""
        network = None if self._network is None and self.source is None else self.network
        if isinstance(network, keras.Sequential):
            inputs = getattr(network, "inputs", None)
            return inputs[0] if inputs and len(inputs) == 1 else None
        return network.input if isinstance(network, keras.Function) else None

    @cached_property
    def float_dtype(self) -> str:
        """The type in which floats are fed."""
        return "float64" if any(weight.dtype == "float64" for weight in self.network.weights) else "float32"

    def revision(self) -> tuple[Any, ...]:
        """What is frozen, and the network's latest `compile`. A compiled step is good while this stays the same."""
        return getattr(self._network, "optimizer", None), *[weight.trainable for weight in self._weights]

    def wire(self, slots: Sequence[Slot]) -> Wiring:
        """Match feeds to the network, and build it from their shapes if it has no weights yet."""
        wiring = Wiring(slots, self.specs, self.chosen_inputs, self.expected_inputs)
        if not self.is_built:
            with self._building("weights"):
                inputs = fill(wiring.inputs, lambda number: self._placeholder(slots[number], wiring.specs[number]))
                if self._network is None:
                    outputs = self._assemble(inputs)
                    self.config.refuse_unread(BLOCKS)
                    self._network = keras.Model(inputs, outputs)
                else:
                    self._network(inputs)
            self._finish()
        self.first_slots = self.first_slots or list(slots)
        return wiring

    def on_first_device(self) -> AbstractContextManager[Any]:
        """Where the variables live, and prediction runs."""
        return nullcontext() if self.strategy is None else tf.device(self.strategy.extended.worker_devices[0])

    def check_mode(self, mode: Mode) -> None:
        """Refuse a network that this kind of step would run wrongly."""
        for method in _OWN_STEPS[mode]:
            if getattr(getattr(self.network, method), "__func__", None) is not getattr(keras.Model, method):
                raise TypeError(
                    f"{type(self.network).__name__} has its own `{method}`, which a pipeline would bypass. "
                    "Move its logic into `call`, `add_loss` or the `loss` config, "
                    "or wrap the model in a class with `train` and `predict`."
                )
        if mode == "train" and not self.network.trainable_weights:
            raise ValueError("The model has no trainable weights.")

    def _construct(self) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Keras is on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before importing it."
            )
        network = self.source
        if not isinstance(network, keras.Model):
            parameters = inspect.signature(network).parameters.values()
            takes_config = any(
                each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
                and (each.default is each.empty or each.name == "config")
                for each in parameters
            )
            with self._building("layers"):
                network = network(self.config) if takes_config else network()
            if not isinstance(network, keras.Model):
                raise TypeError(f"Expected {self.source!r} to return a Keras model, found {network!r}.")
        elif self.config.get("mixed_precision"):
            raise ValueError("'mixed_precision' applies as layers are made. Pass a function that makes the model.")
        self.config.refuse_unread()
        self._network = network
        if network.built:
            self._finish()

    def _finish(self) -> None:
        frozen = self.config.get("frozen") or ()
        layers = {layer.name: layer for layer in layers_in(self.network)}
        frozen = [frozen] if isinstance(frozen, str) else frozen
        check_names("layer", frozen, layers)
        for name in frozen:
            layers[name].trainable = False
        self._weights = self.network.weights
        self.is_built = True

    def _placeholder(self, slot: Slot, spec: InputSpec) -> keras.KerasTensor:
        shape = slot.row_shape if spec.shape is None else spec.shape
        is_ours = self._network is None or isinstance(self._network, keras.Sequential)
        is_number = slot.dtype.kind in "iub" and not isinstance(_first_layer(self._network), keras.layers.Embedding)
        if is_ours and not shape and (slot.dtype.kind == "f" or is_number) and spec.classes is None:
            shape = (1,)  # a column of numbers is one feature
        dtype = (
            "string" if slot.dtype == object else "float32" if is_ours or slot.dtype.kind == "f" else slot.dtype.name
        )
        if spec.dtype is None and spec.transform is None:
            return keras.Input(shape, dtype=dtype)
        transform = tf.function(lambda tensor: prepare(tensor, spec), autograph=False)
        like = transform.get_concrete_function(tf.TensorSpec((None, *shape), dtype)).structured_outputs
        return keras.Input(tuple(like.shape[1:]), dtype=like.dtype.name)

    @contextmanager
    def _building(self, stage: str) -> Iterator[None]:
        """Seed Keras and set its precision for the making of layers, and put both back afterwards."""
        state = random.getstate()
        if self.seed is not None:
            random.seed(derive_seed(self.seed, stage))  # Keras draws its layers' default seeds from here
        try:
            with in_precision(self.precision), explaining_tensorflow_1(), self.on_first_device():
                yield
        finally:
            if self.seed is not None:
                random.setstate(state)


@contextmanager
def in_precision(precision: Any) -> Iterator[None]:
    """Have new layers take the `mixed_precision` of a config."""
    check_names("mixed precision", [precision] if precision else [], _POLICIES)
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(_POLICIES[precision] if precision else policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


def layers_in(network: keras.Model) -> list[keras.Layer]:
    """The layers of a model at any depth, each before those inside it."""
    return [each for each in network._flatten_layers(False) if not isinstance(each, keras.layers.InputLayer)]


def _first_layer(network: keras.Model | None) -> keras.Layer | None:
    return next(iter(network.layers), None) if network is not None else None
