"""A `TFModel`'s Keras model, loss and optimizer, each built when it is first needed."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.config import WatchedConfig, make_network, read_operations
from batchflow_lite.models.fused.feeds import (
    FeedMapping,
    FeedSpec,
    InputConfig,
    declared_inputs,
    fill,
    read_input_configs,
)
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.blocks.calling import explaining_tensorflow_1
from batchflow_lite.models.tf.blocks.conv_block import guesses_signals
from batchflow_lite.models.tf.config import BLOCKS, KEYS, apply_input_config
from batchflow_lite.models.tf.training import attributes, optimizers
from batchflow_lite.models.tf.training.outputs import OPERATIONS
from batchflow_lite.models.tf.training.replicas import read_devices, strategy_for
from batchflow_lite.rng import derive_seed

_POLICIES = {True: "mixed_float16", "float16": "mixed_float16", "bfloat16": "mixed_bfloat16"}


class Network:
    """The Keras objects of a `TFModel`.

    Args:
        config: The model's config.
        source: A Keras model, a function that returns one, or `None` to use `assemble`.
        assemble: Makes the model's output from its symbolic input.
        on_made: Called once `source` has given a model, which may have no weights yet.
        on_built: Called once the model has its weights.
    """

    def __init__(
        self,
        config: WatchedConfig,
        source: Any,
        assemble: Callable[[Any], Any],
        on_made: Callable[[], None],
        on_built: Callable[[], None],
    ) -> None:
        self.config, self.source = config, source
        self.input_configs = read_input_configs(config)
        self.chosen_inputs = config.get("initial_block/inputs")
        self.operations = read_operations(config.get("predictions"), config.get("output"), OPERATIONS)
        self.precision, self.clip_value = config.get("mixed_precision"), config.get("clip_value")
        self.devices = read_devices(config.get("device"))
        self.strategy = strategy_for(self.devices)
        self.microbatch = piece = config.get("microbatch")
        if piece and (isinstance(piece, bool) or not isinstance(piece, int) or piece < 0):
            raise ValueError(f"Expected a number of items as 'microbatch', found {piece!r}.")
        self.divides_batches = bool(piece) or (self.strategy is not None and self.strategy.num_replicas_in_sync > 1)
        self.seed: int | None = None
        #: The expressions that give some of the training settings at each step.
        self.live_feeds: Mapping[str, Any] = {}
        self.is_built = False
        #: Whether `keep_masks` has changed its layers.
        self.keeps_masks = False
        #: Whether it is from a file, whose config holds what a `compile` said.
        self.is_loaded = False
        #: Whether the config's lists of losses and their weights are known to follow the outputs' sorted names.
        self.has_sorted_losses = False
        #: The feeds and the size of the first batch that the model was given.
        self.first_feeds: list[FeedSpec] = []
        self.first_size: int | None = None
        #: The weights that the optimizer has slots for.
        self.optimized: list[Any] = []
        #: The optimizer's settings before any step or checkpoint changed its rate.
        self.optimizer_settings: dict[str, Any] = {}
        #: Which of `train_step`, `compute_loss`, `test_step` and `predict_step` the model overrides.
        self.own_methods: frozenset[str] = frozenset()
        #: For the random numbers that those methods draw with no generator of their own.
        self.seed_generator: Any = None
        #: The weights to which the model's own training step applies `optimizer`, once that is known.
        self.applied_weights: list[Any] | None = None
        #: The `compile`, and what was frozen, when that was found.
        self.traced_revision: Any = None
        self._assemble, self._on_made, self._on_built = assemble, on_made, on_built
        self._weights: list[Any] = []
        self._model: keras.Model | None = None
        self._optimizer: Any = None
        self._compile: Any = None
        #: The rate of an optimizer object in the config, and its value when last read.
        self._given_rate: tuple[Any, float] | None = None

    @property
    def model(self) -> keras.Model:
        """The Keras model. One that needs the shapes of a batch has no weights until it has been fed."""
        if self._model is None and self.source is not None:
            self._construct()
        elif self._model is None:
            names = declared_inputs(self.input_configs, self.chosen_inputs)
            shapes = [self.input_configs.get(name, InputConfig()).shape for name in names]
            if not names or None in shapes:
                raise ValueError("The model is not built: it takes its input shapes from the first batch it is fed.")
            floats = np.dtype("float32")
            self.connect([FeedSpec(name, None, shape or (), floats) for name, shape in zip(names, shapes, strict=True)])
        return self._model

    @property
    def loss(self) -> Any:
        """The `loss` config, or else that of the model's `compile`."""
        self._follow_compile()
        return getattr(self.model, "loss", None) if self.config.get("loss") is None else self.config["loss"]

    @property
    def loss_weights(self) -> Any:
        """The `loss_weights` config, or else that of the model's `compile`."""
        self._follow_compile()
        if self.config.get("loss_weights") is None and self.config.get("loss") is None and self.model.compiled:
            return internals.compiled_loss_weights(self.model)
        return self.config.get("loss_weights")

    @property
    def follows_loss_weights(self) -> bool:
        return "loss_weights" in self.live_feeds

    @property
    def optimizer(self) -> Any:
        """The optimizer, with its slots made. Unfreezing a layer starts a new one, as `compile` does in Keras."""
        self._follow_compile()
        weights = self._weights_to_optimize()
        if self._optimizer is None or not optimizers.has_weights(self.optimized, weights):
            self._make_optimizer(weights, exact=False)
        return self._optimizer

    def optimizer_for(self, weights: list[Any]) -> Any:
        """The optimizer, with slots for exactly these weights."""
        self._follow_compile()
        if self._optimizer is None or not optimizers.same_weights(self.optimized, weights):
            self._make_optimizer(weights, exact=True)
        return self._optimizer

    @property
    def current_optimizer(self) -> Any:
        """The optimizer that has taken the steps so far, if any."""
        self._follow_compile()
        return self._optimizer

    @property
    def other_optimizers(self) -> dict[str, Any]:
        """Those that a model with its own step holds besides `optimizer`, by name."""
        return attributes.other_optimizers(self.model) if self.has_own_training else {}

    @property
    def has_own_training(self) -> bool:
        return not self.own_methods.isdisjoint(("train_step", "compute_loss"))

    @property
    def has_weights(self) -> bool:
        """Whether the model is built, as far as it can be with no batch."""
        return self.model.built or self.is_built

    @property
    def seed_states(self) -> list[Any]:
        return [] if self.seed_generator is None else [self.seed_generator.state]

    @property
    def expected_inputs(self) -> Any:
        """The model's symbolic input, if it has one yet."""
        model = None if self._model is None and self.source is None else self.model
        if isinstance(model, keras.Sequential):
            inputs = getattr(model, "inputs", None)
            return inputs[0] if inputs and len(inputs) == 1 else None
        return model.input if isinstance(model, keras.Function) else None

    @cached_property
    def float_dtype(self) -> str:
        """The type in which floats are fed."""
        return "float64" if any(weight.dtype == "float64" for weight in self.model.weights) else "float32"

    @cached_property
    def layers(self) -> list[keras.Layer]:
        """The built model's layers, at any depth."""
        return internals.layers_in(self.model)

    @cached_property
    def layer_states(self) -> list[Any]:
        """The variables that layers hold but do not list, such as the states of a stateful recurrent layer."""
        listed = set(map(id, [*self.model.variables, *self.model.metrics_variables]))
        held = [each for layer in (self.model, *self.layers) for name, each in vars(layer).items() if name[0] != "_"]
        found = (each for each in keras.tree.flatten(held) if isinstance(each, keras.Variable | tf.Variable))
        return list({id(each): each for each in found if id(each) not in listed}.values())

    @property
    def is_on_cpu(self) -> bool:
        return "cpu" in self.devices[0] if self.devices else not tf.config.list_logical_devices("GPU")

    def revision(self) -> tuple[Any, ...]:
        """The optimizer, the latest `compile` and what is frozen. A compiled step is good while this stays the same."""
        self._follow_compile()
        if self._given_rate is not None and (rate := float(self._given_rate[0].numpy())) != self._given_rate[1]:
            self._optimizer.learning_rate, self._given_rate = rate, (self._given_rate[0], rate)
        return self._optimizer, self._compile, self.keeps_masks, *[weight.trainable for weight in self._weights]

    def count_steps(self) -> int:
        """How many training steps the model has taken."""
        return max(int(each.iterations) for each in (self.optimizer, *self.other_optimizers.values()))

    def step_variables(self, trains: bool) -> list[tf.Variable]:
        """The variables that a step may change."""
        held = [self.optimizer, *self.other_optimizers.values()] if trains else []
        found = [*self.model.variables, *self.seed_states, *(each for one in held for each in one.variables)]
        found += attributes.other_variables(self.model).values() if self.own_methods else ()
        return [each.value if isinstance(each, keras.Variable) else each for each in found]

    def connect(self, feeds: Sequence[FeedSpec]) -> FeedMapping:
        """Match feeds to the model, and build it from their shapes if it has no weights yet.

        A model's own step may be fed other things than `call` takes, and use other layers, so that step builds it.
        """
        mapping = FeedMapping(feeds, self.input_configs, self.chosen_inputs, self.expected_inputs)
        if not self.is_built and (not self.has_own_training or self.model.run_eagerly):
            with self.building("weights"):
                inputs = fill(mapping.inputs, lambda number: self._placeholder(feeds[number], mapping.configs[number]))
                if self._model is None:
                    model = keras.Model(inputs, self._assemble(inputs))
                    self.config.refuse_unread(KEYS + BLOCKS)
                    if not self.first_feeds:  # a stored state says how its model read them
                        _refuse_images_as_signals(model, mapping)
                    self._model = model
                elif not self._model.run_eagerly:
                    self._model(inputs)
                elif attributes.can_call(self._model):  # its code may not be traceable
                    self._model(keras.tree.map_structure(_zeros_like, inputs))
            self.finish_building()
        return mapping

    def keep_masks(self) -> None:
        """Have recurrent layers pass their masks on. Keras 3.16 drops them, so later layers would read the padding."""
        self.keeps_masks = pass_masks_on(self.model) or self.keeps_masks

    def on_device(self) -> AbstractContextManager[Any]:
        """Where the variables live, and prediction runs."""
        devices = self.devices if self.strategy is None else self.strategy.extended.worker_devices
        return tf.device(devices[0]) if devices else nullcontext()

    def finish_building(self) -> None:
        """Take note of the model's layers and weights. Its own step may build more of them after its first call."""
        if self.is_built and len(self._weights) == len(self.model.weights):
            return
        for name in ("float_dtype", "layers", "layer_states"):
            vars(self).pop(name, None)
        frozen = self.config.get("frozen") or ()
        frozen = [frozen] if isinstance(frozen, str) else frozen
        check_names("layer", frozen, [layer.name for layer in self.layers])
        for layer in (each for each in self.layers if each.name in frozen):
            layer.trainable = False
        self._weights = self.model.weights
        self.is_built = True
        self._on_built()

    def _weights_to_optimize(self) -> list[Any]:
        if self.applied_weights is not None:
            return self.applied_weights
        given = getattr(self.model, "optimizer", None)
        if self.has_own_training and given is not None and given.built:  # its step may train only some of them
            return internals.optimized_weights(given) or list(self.model.trainable_weights)
        return list(self.model.trainable_weights)

    def _follow_compile(self) -> None:
        """A `compile` of the model since it became ours takes the place of the config's loss and optimizer."""
        model = self._model
        if model is None or internals.last_compile(model) is self._compile:
            return
        if model.optimizer is not None:
            if self.config.get("decay") is not None or "learning_rate" in self.live_feeds:
                raise ValueError(
                    "The Keras model was compiled again with an optimizer, but the config also sets its learning "
                    "rate at each step. Leave the rate to one of the two, or compile with optimizer=None."
                )
            self.config.pop("optimizer", None)
            self._optimizer, self.optimized, self.optimizer_settings, self._given_rate = None, [], {}, None
        if model.loss is not None:
            self.config.pop(["loss", "loss_weights"], None)
        self._compile, self.applied_weights = internals.last_compile(model), None

    def _make_optimizer(self, weights: list[Any], exact: bool) -> None:
        with tf.init_scope(), self.on_device():
            self._optimizer = optimizer = optimizers.make_optimizer(self.config, self.model, weights, exact)
            self.optimized = internals.optimized_weights(optimizer)
            self.optimizer_settings = self.optimizer_settings or {
                "class": type(optimizer).__name__,
                **optimizer.get_config(),
            }
            given = optimizers.inner_optimizer(optimizers.chosen_optimizer(self.config, self.model)[0])
            is_copy = isinstance(given, keras.optimizers.Optimizer) and given is not optimizers.inner_optimizer(
                optimizer
            )
            if is_copy and isinstance(rate := internals.rate_of(given), keras.Variable):
                self._given_rate = rate, float(rate.numpy())

    def _construct(self) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"Keras is on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before importing it."
            )
        model = self.source
        if not isinstance(model, keras.Model):
            with self.building("layers"):
                model = make_network(model, self.config)
            if not isinstance(model, keras.Model):
                raise TypeError(f"Expected {self.source!r} to return a Keras model, found {model!r}.")
        elif self.config.get("mixed_precision"):
            raise ValueError("'mixed_precision' applies as layers are made. Pass a function that makes the model.")
        self.config.refuse_unread(KEYS)
        self.own_methods = attributes.own_methods(model)
        if self.own_methods:
            with self.building("steps"):
                self.seed_generator = keras.random.SeedGenerator()
            if not model.compiled:  # Keras's steps keep their loss in a metric that `compile` makes
                keras.Model.compile(model, getattr(model, "optimizer", None), run_eagerly=model.run_eagerly)
        self._model, self._compile = model, internals.last_compile(model)
        self._on_made()
        if model.built:
            self.finish_building()

    def _placeholder(self, feed: FeedSpec, config: InputConfig) -> keras.KerasTensor:
        shape = feed.row_shape if config.shape is None else config.shape
        is_ours = self._model is None or isinstance(self._model, keras.Sequential)
        first_layer = None if self._model is None else next(iter(self._model.layers), None)
        is_number = feed.dtype.kind in "iub" and not isinstance(first_layer, keras.layers.Embedding)
        if is_ours and not shape and (feed.dtype.kind == "f" or is_number) and config.classes is None:
            shape = (1,)  # a column of numbers is one feature
        dtype = (
            "string" if feed.dtype == object else "float32" if is_ours or feed.dtype.kind == "f" else feed.dtype.name
        )
        if config.dtype is None and config.transform is None:
            return keras.Input(shape, dtype=dtype)
        transform = tf.function(lambda tensor: apply_input_config(tensor, config), autograph=False)
        like = transform.get_concrete_function(tf.TensorSpec((None, *shape), dtype)).structured_outputs
        return keras.Input(tuple(like.shape[1:]), dtype=like.dtype.name)

    @contextmanager
    def building(self, stage: str) -> Iterator[None]:
        """Seed Keras and set its precision for the making of layers, and put both back afterwards."""
        state = random.getstate()
        if self.seed is not None:
            random.seed(derive_seed(self.seed, stage))  # Keras draws its layers' default seeds from here
        try:
            with in_precision(self.precision), explaining_tensorflow_1(), self.on_device():
                yield
        finally:
            if self.seed is not None:
                random.setstate(state)


def pass_masks_on(model: keras.Model) -> bool:
    """Whether that changed any layer."""
    recurrent = (keras.layers.RNN, keras.layers.Bidirectional)
    dropping = [
        each for each in internals.layers_in(model) if isinstance(each, recurrent) and not each.supports_masking
    ]
    for layer in dropping:
        layer.supports_masking = True
    return bool(dropping)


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


def _zeros_like(tensor: keras.KerasTensor) -> tf.Tensor:
    return tf.zeros([size or 1 for size in tensor.shape], tensor.dtype)


def _refuse_images_as_signals(model: keras.Model, mapping: FeedMapping) -> None:
    """A layout cannot tell a signal with channels from a grey image with none, since both have two axes."""
    if not guesses_signals(internals.layers_in(model)):
        return
    for number, tensor in zip(keras.tree.flatten(mapping.inputs), model.inputs, strict=True):
        feed = mapping.feeds[number]
        if len(shape := feed.row_shape) == 2 and len(tensor.shape) == 3 and mapping.configs[number].shape is None:
            raise ValueError(
                f"The items of {feed} have the shape {shape}, which a layout can read in two ways. If they are grey "
                "images, give them an axis of channels, with `to_array()` or B.images[..., None]. If they are "
                f"signals with {shape[1]} channels, say so with {{'inputs/{feed.name}/shape': {shape}}} in the config."
            )
