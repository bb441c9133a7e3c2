"""`every`: calling a function between batches, now and then."""

from __future__ import annotations

import math
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any

from batchflow_lite.data.schedule import Walk, read_count
from batchflow_lite.errors import StopPipeline
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.pipeline.plan import Written

if TYPE_CHECKING:
    from batchflow_lite.pipeline.state import State


@dataclass(frozen=True, eq=False, repr=False)
class Every(Written):
    function: Any
    args: tuple[Any, ...]
    batches: Any
    seconds: Any

    def __repr__(self) -> str:
        named = {name: each for name, each in {"batches": self.batches, "seconds": self.seconds}.items() if each}
        return f"every({describe_arguments((self.function, *self.args), named)})"


class Interval:
    """One `every` during one run."""

    wants_stop = False

    def __init__(self, written: Every, state: State, walk: Walk) -> None:
        self._written, self._state, self._walk = written, state, walk
        self._batches, self._seconds = state.fixed((written.batches, written.seconds), "An option of `every`")
        read_count({"batches": self._batches}, "batches", least=1)
        self._schedule()
        state.called_at.setdefault(written, perf_counter())

    def due(self) -> float:
        is_time = self._seconds is not None and perf_counter() > self._state.called_at[self._written] + self._seconds
        return max(self._walk.done, 1) if is_time else self._due

    def visit(self) -> None:
        self._schedule()
        try:
            self._written.function(*self._state.evaluate(self._written.args))
        except StopPipeline:
            raise
        except Exception as error:
            self._written.blame(error)
            raise
        finally:
            self._state.called_at[self._written] = perf_counter()

    def _schedule(self) -> None:
        walk = self._walk
        if self._batches is not None:  # counted over all the pipeline's runs
            self._due: float = walk.done + self._batches - walk.cursor.batch % self._batches
        else:
            self._due = walk.next_multiple(None) if self._seconds is None else math.inf
