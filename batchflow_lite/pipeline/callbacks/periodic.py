"""`every`: calling a function between batches, now and then."""

from __future__ import annotations

import math
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from batchflow_lite.data.schedule import read_count
from batchflow_lite.errors import StopPipeline
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.pipeline.core import Callback, CallbackSpec, RunInfo, State


@dataclass(frozen=True, eq=False, repr=False)
class Every(CallbackSpec):
    function: Any
    args: tuple[Any, ...]
    batches: Any
    seconds: Any

    def create(self, state: State) -> Callback:
        return PeriodicCall(self, state)

    def __repr__(self) -> str:
        named = {name: each for name, each in {"batches": self.batches, "seconds": self.seconds}.items() if each}
        return f"every({describe_arguments((self.function, *self.args), named)})"


class PeriodicCall(Callback):
    def __init__(self, spec: Every, state: State) -> None:
        self._spec, self._state = spec, state
        self._called_at: float | None = None

    def on_run_begin(self, run: RunInfo) -> None:
        spec, self._iterator = self._spec, run.iterator
        self._batches, self._seconds = self._state.evaluate_constant(
            (spec.batches, spec.seconds), "An option of `every`"
        )
        read_count({"batches": self._batches}, "batches", least=1)
        self._called_at = self._called_at or perf_counter()
        self._schedule()

    def next_step(self) -> float:
        is_time = self._seconds is not None and perf_counter() > self._called_at + self._seconds
        return max(self._iterator.done, 1) if is_time else self._due

    def on_step(self) -> None:
        self._schedule()
        spec, state = self._spec, self._state
        try:
            spec.function(*state.evaluate(spec.args, state.placeholder_batch(state.plan.callbacks.index(spec))))
        except StopPipeline:
            raise
        except Exception as error:
            spec.annotate_error(error)
            raise
        finally:
            self._called_at = perf_counter()

    def _schedule(self) -> None:
        iterator = self._iterator
        if self._batches is not None:  # counted over all the pipeline's runs
            self._due: float = iterator.done + self._batches - iterator.cursor.batch % self._batches
        else:
            self._due = iterator.next_multiple(None) if self._seconds is None else math.inf
