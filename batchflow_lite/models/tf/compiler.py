"""Choosing and keeping the compiled program for each kind of step. The choice never depends on timing."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from batchflow_lite.models.protocol import Mode
from batchflow_lite.models.tf import sharing
from batchflow_lite.models.tf.blocks import explaining_tensorflow_1
from batchflow_lite.models.tf.feeds import Layout, Slot
from batchflow_lite.models.tf.graphs import xla_obstacle
from batchflow_lite.models.tf.loops import Loop, Program, can_loop
from batchflow_lite.models.tf.lowering import lowered
from batchflow_lite.models.tf.parts import Parts, layers_in
from batchflow_lite.models.tf.quiet import quietly
from batchflow_lite.models.tf.replicas import copy_from_first, spans_machines
from batchflow_lite.models.tf.step import Step

#: Each loop takes about half a second to compile. After this many shapes, one graph serves all the others.
_MOST_LOOPS = 8

_tracing = threading.RLock()


class Compiler:
    """The programs of one model."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        #: The last program that each mode used.
        self.latest: dict[Mode, Program] = {}
        self._programs: dict[Any, dict[Any, Program]] = {}

    def program(
        self, mode: Mode, fetches: tuple[str, ...], layout: Layout, size: int, expected: tuple[int, ...]
    ) -> tuple[Program, list[Slot]]:
        """The program for a batch of this layout and size, and the slots of its buffers.

        If it can, it serves the other `expected` sizes too.
        """
        is_split = self.parts.config.get("microbatch") or self.parts.strategy is not None
        has_text = any(dtype.hasobject for *_, dtype in layout)  # its graph would serve all sizes, and know none
        sizes = expected if size in expected and not (is_split and has_text) else (size,)
        with _tracing:
            slots = [Slot(*each) for each in layout]
            if not self.parts.is_built:
                self.parts.wire(slots)
            floats = np.dtype(self.parts.float_dtype)
            slots = [slot._replace(dtype=floats) if slot.dtype.kind == "f" else slot for slot in slots]
            known = self._programs.setdefault((mode, fetches, self.parts.revision()), {})
            key = (tuple(slots), sizes)
            if mode == "train" and spans_machines(self.parts.strategy):
                return self._across_machines(known, fetches, slots, size), slots
            if key not in known and len(known) < _MOST_LOOPS:
                known[key] = self._shared_loop(mode, fetches, slots, sizes)
            program = known.get(key) or self._for_any_shape(known, mode, fetches, slots, size if is_split else None)
            self.latest[mode] = program
            return program, slots

    def _shared_loop(self, mode: Mode, fetches: tuple[str, ...], slots: list[Slot], sizes: tuple[int, ...]) -> Program:
        """The loop that a model of the same architecture has compiled, or else a new one."""
        step, trains = self._step(mode, fetches, slots), mode == "train"
        key = sharing.signature(self.parts, trains, (mode, fetches, slots, sizes))
        program = sharing.recall(key, self.parts, trains)
        if program is None:
            with quietly():
                program = self._compile_loop(step, slots, sizes)
            sharing.remember(key, program, self.parts, trains)
        return program

    def _compile_loop(self, step: Step, slots: list[Slot], sizes: tuple[int, ...]) -> Program:
        weights, strategy = self.parts.network.weights, self.parts.strategy
        has_text = any(slot.dtype.hasobject for slot in slots)
        unsupported = [layer.name for layer in layers_in(self.parts.network) if not layer.supports_jit]
        obstacle = "it is fed text" if has_text else f"{unsupported[0]} does not support XLA" if unsupported else None
        if strategy is not None and step.trains and strategy.num_replicas_in_sync > 1:
            obstacle = f"it is shared among {strategy.num_replicas_in_sync} replicas"

        if obstacle is None:
            traces = [_trace(step, slots, size, xla=True) for size in sizes]
            obstacle = xla_obstacle(traces[0].graph, _is_on_cpu())
            if obstacle is None and can_loop(traces):
                try:
                    return _compiled(Loop(step, traces, weights, None), slots)
                except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                    obstacle = "XLA cannot compile one of its operations"
        traces = [_trace(step, slots, size, xla=False) for size in sizes]
        if not has_text and can_loop(traces):
            return _compiled(Loop(step, traces, weights, obstacle or "its shapes depend on the data"), slots)
        reason = "it is fed text" if has_text else "its results have no fixed shape"
        return self._compile_single(step, slots, sizes[0] if len(sizes) == 1 else None, reason)

    def _across_machines(
        self, known: dict[Any, Program], fetches: tuple[str, ...], slots: list[Slot], size: int
    ) -> Program:
        """One step to a call: machines would fill their windows at different speeds, and undo different steps."""
        key = tuple(slots), size
        if key not in known:
            step = self._step("train", fetches, slots)
            if not known:
                copy_from_first(self.parts.strategy, self.parts.network.weights)
            known[key] = self._compile_single(step, slots, size, "it is shared among machines")
        return known[key]

    def _for_any_shape(
        self, known: dict[Any, Program], mode: Mode, fetches: tuple[str, ...], slots: list[Slot], size: int | None
    ) -> Program:
        """One graph in which every axis that has been seen to change is left open."""
        self.parts.wire(slots)  # checks this batch's shapes
        seen = [earlier for earlier, _ in known if [each[:2] for each in earlier] == [each[:2] for each in slots]]
        opened = [_open_axes(slot, [earlier[number] for earlier in seen]) for number, slot in enumerate(slots)]
        key = (tuple(opened), size)
        if key not in known:
            step = self._step(mode, fetches, opened)
            known[key] = self._compile_single(step, opened, size, "the shapes of its batches keep changing")
        return known[key]

    def _compile_single(self, step: Step, slots: list[Slot], size: int | None, reason: str) -> Program:
        description = f"run a step at a time as a plain graph, because {reason}"
        program = Program(step, [_trace(step, slots, size, xla=False)], self.parts.network.weights, description)
        return _compiled(program, slots)

    def _step(self, mode: Mode, fetches: tuple[str, ...], slots: list[Slot]) -> Step:
        wiring = self.parts.wire(slots)
        self.parts.check_mode(mode)
        return Step(self.parts, wiring, mode, fetches)


def _trace(step: Step, slots: Sequence[Slot], size: int | None, xla: bool) -> Any:
    specs = [
        tf.TensorSpec((size, *slot.row_shape), tf.string if slot.dtype.hasobject else tf.as_dtype(slot.dtype))
        for slot in slots
    ]
    # Gradients of recurrent layers are traced differently for XLA, so the trace must know where it is bound.
    function = tf.function(lambda *tensors: step(*tensors), jit_compile=xla or None, autograph=False)
    with lowered() if xla and _is_on_cpu() else nullcontext(), explaining_tensorflow_1():
        return function.get_concrete_function(*specs)


def _is_on_cpu() -> bool:
    return not tf.config.list_logical_devices("GPU")


def _compiled(program: Program, slots: Sequence[Slot]) -> Program:
    program.compile(slots)
    return program


def _open_axes(slot: Slot, earlier: Sequence[Slot]) -> Slot:
    shapes = [each.row_shape for each in earlier if len(each.row_shape) == len(slot.row_shape)]
    row_shape = (
        size if all(shape[axis] == size for shape in shapes) else None for axis, size in enumerate(slot.row_shape)
    )
    return slot._replace(row_shape=tuple(row_shape))
