"""Choosing and keeping the compiled program for each kind of step. The choice never depends on timing."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from batchflow_lite.models.base import BatchInfo, Mode
from batchflow_lite.models.fused.feeds import FeedMapping, FeedSpec, Layout, numbers_in, unneeded_for_prediction
from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.blocks.calling import explaining_tensorflow_1
from batchflow_lite.models.tf.compilation import cache
from batchflow_lite.models.tf.compilation.dry_run import prepare
from batchflow_lite.models.tf.compilation.graphs import xla_obstacle
from batchflow_lite.models.tf.compilation.own_step import make_step
from batchflow_lite.models.tf.compilation.programs import (
    MAX_STEPS,
    EagerProgram,
    GraphProgram,
    LoopProgram,
    TFProgram,
    can_loop,
)
from batchflow_lite.models.tf.compilation.step import StepFunction
from batchflow_lite.models.tf.kernels.dependence import treats_items_alone
from batchflow_lite.models.tf.kernels.fused_kernels import fused_kernels
from batchflow_lite.models.tf.kernels.lowering import SlowConvolution, lowered
from batchflow_lite.models.tf.network import Network
from batchflow_lite.models.tf.quiet import quietly
from batchflow_lite.models.tf.training.losses import needs_probabilities
from batchflow_lite.models.tf.training.replicas import copy_from_first, spans_machines

_tracing = threading.RLock()


class Compiler:
    """The programs of one model: the `Backend` of its buffers."""

    def __init__(self, network: Network) -> None:
        self._network = network
        #: The last program that each mode used.
        self.latest: dict[Mode, TFProgram] = {}
        self._programs: dict[Any, TFProgram] = {}

    def revision(self) -> Any:
        return self._network.revision()

    def unused_feeds(self, mode: Mode, fetches: Sequence[str]) -> Collection[str]:
        network = self._network
        only_outputs = mode == "predict" and all(callable(network.operations.get(name)) for name in fetches)
        return unneeded_for_prediction(network.input_configs) if only_outputs else ()

    def count_steps(self) -> int:
        return self._network.count_steps()

    def item_losses(self, feeds: Sequence[FeedSpec], arrays: Sequence[np.ndarray]) -> np.ndarray | None:
        network = self._network
        if network.has_own_training or any(getattr(layer, "stateful", False) for layer in network.layers):
            return None
        step = StepFunction(network, network.connect(feeds), "predict", ("loss",))
        compute = (
            step.loss_if_finite if network.model.run_eagerly else tf.function(step.loss_if_finite, autograph=False)
        )
        try:
            with _tracing:
                return np.array(
                    [compute(*map(tf.constant, rows)) for rows in zip(*(each[:, None] for each in arrays), strict=True)]
                )
        except (ValueError, tf.errors.OpError):  # the model takes only whole batches
            return None

    @functools.cached_property
    def normalizes_for_loss(self) -> bool:
        """Whether a loss such as dice gets probabilities that are made from the model's logits."""
        network = self._network
        if network.own_methods or network.model.run_eagerly or not network.first_feeds:
            return False
        if not any(map(needs_probabilities, keras.tree.flatten(network.loss))):
            return False
        step = StepFunction(network, network.connect(self._as_fed(network.first_feeds)), "predict", ("predictions",))
        with _tracing:
            self._trace(step, network.first_size, xla=False)
        return step.normalizes_for_loss

    def program(self, mode: Mode, fetches: tuple[str, ...], layout: Layout, size: int, batches: BatchInfo) -> TFProgram:
        """The program for a batch of this layout and size. If it can, it serves the other expected sizes too."""
        network = self._network
        with _tracing:
            feeds = [FeedSpec(*each) for each in layout]
            mapping = network.connect(feeds)  # checks this batch's shapes
            network.first_feeds, network.first_size = network.first_feeds or feeds, network.first_size or size
            # At one fixed length, a model that was trained elsewhere must predict as it was trained.
            if batches.is_padded and (mode == "train" or batches.is_ragged is not False):
                network.keep_masks()
            prepare(network, feeds, size, mode, fetches)
            optimizer = network.optimizer if mode == "train" or "learning_rate" in fetches else None
            feeds = self._as_fed(feeds)

            def find(opened: list[FeedSpec]) -> TFProgram:
                sizes = self._sizes_to_compile(mode, opened, size, batches)
                key = mode, fetches, (optimizer, *network.revision()[1:]), tuple(opened), sizes
                if key not in self._programs:
                    self._programs[key] = self._compile(make_step(network, network.connect(opened), mode, fetches), key)
                self.latest[mode] = self._programs[key]
                return self._programs[key]

            if mode == "train" and spans_machines(network.strategy):
                return find(feeds)
            # The first batch is part of the model's state, so a resumed run makes the same choice for every batch.
            first = {each[:2]: each.row_shape for each in network.first_feeds}
            opened = [_open_axes(each, first.get(each[:2], each.row_shape)) for each in feeds]
            if sequences := self._sequences(mapping, batches):
                with suppress(TypeError, ValueError):  # a layer may need to know the length
                    return find([_open_length(each) if n in sequences else each for n, each in enumerate(opened)])
            return find(opened)

    def _as_fed(self, feeds: Sequence[FeedSpec]) -> list[FeedSpec]:
        floats = np.dtype(self._network.float_dtype)
        return [each._replace(dtype=floats) if each.dtype.kind == "f" else each for each in feeds]

    def _sequences(self, mapping: FeedMapping, batches: BatchInfo) -> list[int]:
        """The feeds whose length is open from the first batch on, which then needs no program of its own.

        Where it only may change, that is for recurrent models, which lose least in a plain graph.
        """
        network, numbers = self._network, numbers_in(mapping.inputs)
        if batches.is_ragged and len(numbers) == 1:
            return numbers
        is_recurrent = any(isinstance(each, keras.layers.RNN) for each in network.layers)
        if not (batches.is_ragged or (batches.is_ragged is None and is_recurrent)):
            return []
        expected = keras.tree.flatten(network.expected_inputs)
        pairs = zip(keras.tree.flatten(mapping.inputs), expected, strict=False)
        return [number for number, each in pairs if each is not None and each.shape[1:2] == (None,)]

    def _sizes_to_compile(
        self, mode: Mode, feeds: list[FeedSpec], size: int, batches: BatchInfo
    ) -> tuple[int | None, ...]:
        """The batch sizes that one program is to serve, or `None` for any."""
        network = self._network
        if mode == "train" and spans_machines(network.strategy):
            return (size,)
        is_fixed = not any(each.dtype.hasobject or None in each.row_shape for each in feeds)
        if is_fixed and (size in batches.sizes or size in (1, network.first_size)):
            return batches.sizes if size in batches.sizes else (size,)
        return (size if network.divides_batches or network.layer_states else None,)

    def _compile(self, step: StepFunction, key: Any) -> TFProgram:
        network, (mode, fetches, _, feeds, sizes) = self._network, key
        if network.model.run_eagerly:
            return EagerProgram(step)
        if step.trains and spans_machines(network.strategy):
            # One step to a call: machines would fill their buffers at different speeds, and undo different steps.
            if "train" not in self.latest:
                copy_from_first(network.strategy, network.model.weights)
            return self._compile_single(step, sizes[0], "it is shared among machines", capacity=1)
        if any(each.dtype.hasobject for each in feeds):
            return self._compile_single(step, sizes[0], "it is fed text")
        if None in sizes or any(None in each.row_shape for each in feeds):
            return self._compile_single(step, sizes[0], "the shapes of its batches change")
        obstacle = self._obstacle(step)
        signature = cache.signature(network, step.trains, (mode, fetches, feeds, sizes, obstacle))
        program = cache.get(signature, network, step.trains)
        if program is None:
            with quietly():
                program = self._compile_loop(step, sizes, obstacle)
            cache.put(signature, program, network, step.trains)
        return program

    def _obstacle(self, step: StepFunction) -> str | None:
        """Why XLA cannot be used, as far as is known before the step is traced."""
        network = self._network
        if network.strategy is not None and step.trains and network.strategy.num_replicas_in_sync > 1:
            return f"it is shared among {network.strategy.num_replicas_in_sync} replicas"
        if network.config.get("jit_compile") is False or internals.is_compiled_without_xla(network.model):
            return "it has jit_compile=False"
        if unsupported := [layer.name for layer in network.layers if not layer.supports_jit]:
            return f"{unsupported[0]} does not support XLA"
        return (
            None
            if internals.keras_allows_xla(network.model)
            else "Keras turns XLA off on Metal and under op determinism"
        )

    def _compile_loop(self, step: StepFunction, sizes: tuple[int, ...], obstacle: str | None) -> GraphProgram:
        try:
            return self._compile_with_xla(step, sizes) if obstacle is None else self._plain_loop(step, sizes, obstacle)
        except SlowConvolution as reason:  # such a step is so long that it gains nothing from a loop or a fixed size
            if not (self._network.divides_batches or self._network.layer_states):
                with suppress(TypeError, ValueError):  # a layer may need to know the size
                    return self._compile_single(step, sizes[0] if len(sizes) == 1 else None, str(reason))
            return self._plain_loop(step, sizes, str(reason))

    def _compile_with_xla(self, step: StepFunction, sizes: tuple[int, ...]) -> GraphProgram:
        pads = len(sizes) > 1 and not self._network.divides_batches
        traces = [self._trace(step, sizes[0], xla=True, pads=pads)]
        graph = traces[0].graph
        if obstacle := xla_obstacle(graph, self._network.is_on_cpu):
            return self._plain_loop(step, sizes, obstacle)
        if not (pads and treats_items_alone(graph, graph.inputs[: len(step.mapping.feeds)])):
            traces += [self._trace(step, size, xla=True) for size in sizes[1:]]
        if not can_loop(traces):
            return self._plain_loop(step, sizes, "its shapes depend on the data")
        try:
            return LoopProgram(step, traces, sizes, None)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            is_misplaced = "located in device" in error.message
            obstacle = (
                "its weights are on another device" if is_misplaced else "XLA cannot compile one of its operations"
            )
        return self._plain_loop(step, sizes, obstacle)

    def _plain_loop(self, step: StepFunction, sizes: tuple[int, ...], obstacle: str) -> GraphProgram:
        traces = [self._trace(step, size, xla=False) for size in sizes]
        if can_loop(traces):
            return LoopProgram(step, traces, sizes, obstacle)
        return self._compile_single(step, sizes[0] if len(sizes) == 1 else None, "its results have no fixed shape")

    def _compile_single(
        self, step: StepFunction, size: int | None, reason: str, capacity: int = MAX_STEPS
    ) -> GraphProgram:
        description = f"compiled as a plain graph, because {reason}"
        return GraphProgram(step, self._trace(step, size, xla=False), description, capacity)

    def _trace(self, step: StepFunction, size: int | None, xla: bool, pads: bool = False) -> Any:
        """If it `pads`, the trace has a last argument, which is the number of real rows."""
        specs = [
            tf.TensorSpec((size, *each.row_shape), tf.string if each.dtype.hasobject else tf.as_dtype(each.dtype))
            for each in step.mapping.feeds
        ]
        # Gradients of recurrent layers are traced differently for XLA, so the trace must know where it is bound.
        function = tf.function(
            lambda *tensors: step.padded(tensors[-1], *tensors[:-1]) if pads else step(*tensors),
            jit_compile=xla or None,
            autograph=False,
        )
        cpu_forms = lowered() if xla else fused_kernels(self._network.first_size or 1, not self._obstacle(step))
        with cpu_forms if self._network.is_on_cpu else nullcontext(), explaining_tensorflow_1():
            return function.get_concrete_function(*specs, *[tf.TensorSpec((), tf.int32)] * pads)


def _open_axes(feed: FeedSpec, first: tuple[int | None, ...]) -> FeedSpec:
    if len(first) != len(feed.row_shape):
        return feed
    return feed._replace(
        row_shape=tuple(new if new == old else None for new, old in zip(feed.row_shape, first, strict=True))
    )


def _open_length(feed: FeedSpec) -> FeedSpec:
    return feed._replace(row_shape=(None, *feed.row_shape[1:])) if feed.row_shape else feed
