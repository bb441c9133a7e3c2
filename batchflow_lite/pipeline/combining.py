"""The steps that bring batches together: `join`, `merge` and `rebatch`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchflow_lite.data.batch import Batch, RunContext, index_of, random_of
from batchflow_lite.data.making import enrol
from batchflow_lite.data.schedule import read_count
from batchflow_lite.errors import SkipBatchException, StopPipeline
from batchflow_lite.expressions import B, Effects, F
from batchflow_lite.expressions.tree import describe
from batchflow_lite.pipeline.model_store import is_pipeline
from batchflow_lite.pipeline.plan import Bound, Setting, Step
from batchflow_lite.rng import derive_seed, stream


def _others(given: tuple[Any, ...], setting: Setting) -> list[Any]:
    others = [each.p if hasattr(each, "columns") else each for each in setting.state.evaluate(list(given))]
    if not others or not all(is_pipeline(each) and each.dataset is not None for each in others):
        raise TypeError("Expected pipelines that have datasets, such as `masks.p.load(...)`.")
    return others


@dataclass(frozen=True, eq=False, repr=False)
class Join(Step):
    pipelines: tuple[Any, ...]

    def bind(self, setting: Setting) -> Bound:
        setting.joined += [F(_joiner(other))(B()) for other in _others(self.pipelines, setting)]
        return Bound(self, lambda batch: batch, Effects(), is_idle=True)

    def __repr__(self) -> str:
        return f"join({len(self.pipelines)} pipelines)"


def _joiner(other: Any) -> Any:
    run = RunContext(0, other, other.dataset)  # one for all batches, so that a source is read once

    def join(batch: Batch) -> Any:
        run.seed, run.first_batch, run.total = batch._run.seed, batch._run.first_batch, batch._run.total
        partner = enrol(other.dataset.create_batch(index_of(batch).indices), run, batch._number)
        partner._random = random_of(batch)
        return other.execute_for(partner)

    return join


@dataclass(frozen=True, eq=False, repr=False)
class Merge(Step):
    pipelines: tuple[Any, ...]
    function: Any
    options: dict[str, Any]

    def bind(self, setting: Setting) -> Bound:
        others = _others(self.pipelines, setting)
        options = setting.state.fixed(self.options, "An option of merge")

        def next_of(other: Any, number: int, batch: Batch) -> Batch:
            stored = other._options
            size = {} if "batch_size" in stored else {"batch_size": max(batch._run.batch_sizes, default=len(batch))}
            has_seed = stored.get("seed") is not None or not isinstance(stored.get("shuffle", False), bool)
            seed = {} if has_seed else {"seed": derive_seed(setting.run.seed, "merge", number)}
            try:
                return other.next_batch(**size, **seed)  # type: ignore[no-any-return]
            except StopIteration:
                raise StopPipeline from None

        def run(batch: Batch) -> Batch:
            batches = [batch, *(next_of(other, number, batch) for number, other in enumerate(others))]
            merged = _first(self.function(batches) if self.function else type(batch).merge(batches, **options))
            merged._run, merged._number, merged._random = batch._run, batch._number, batch._random
            return merged

        return Bound(self, run, Effects(reads={("B", None)}, opaque=True, edits_batch=True))

    def __repr__(self) -> str:
        return f"merge({len(self.pipelines)} pipelines)"


def _first(merged: Any) -> Batch:
    batch = merged[0] if isinstance(merged, tuple) else merged
    if not isinstance(batch, Batch):
        raise TypeError(f"Expected a batch from the function that merges, found {describe(batch)}.")
    return batch


@dataclass(frozen=True, eq=False, repr=False)
class Rebatch(Step):
    batch_size: Any
    function: Any
    options: dict[str, Any]

    def bind(self, setting: Setting) -> Bound:
        if setting.index is None:  # a lone batch has no others to be grouped with
            return Bound(self, lambda batch: batch, Effects(), is_idle=True)
        if self not in setting.state.plan.steps:
            raise TypeError("`rebatch` cannot stand under `*` or `@`.")
        size, options = setting.state.fixed((self.batch_size, self.options), "An option of rebatch")
        read_count({"batch_size": size}, "batch_size", least=1)
        return Bound(self, Reservoir(self, size, options), Effects(reads={("B", None)}, edits_batch=True))

    def __repr__(self) -> str:
        return f"rebatch({describe(self.batch_size)})"


class Reservoir:
    """Holds the batches that reach a `rebatch`, until the run loop draws batches of the new size from it."""

    def __init__(self, step: Rebatch, size: int, options: dict[str, Any]) -> None:
        self._step, self._size, self._options = step, size, options
        self._held: list[Batch] = []
        self._items = self._drawn = 0

    def __call__(self, batch: Batch) -> Batch:
        self._held.append(batch)
        self._items += len(batch)
        self._latest, self._drawn = batch._number, 0
        raise SkipBatchException

    def draw(self, *, even_short: bool = False) -> Batch | None:
        if self._items < (1 if even_short else self._size):
            return None
        held, self._held, self._items = self._held, [], 0
        try:
            batch, rest = (self._step.function or type(held[0]).merge)(held, batch_size=self._size, **self._options)
        except Exception as error:
            self._step.blame(error, held[-1])
            raise
        run = held[0]._run
        if rest is not None:
            self._held, self._items = [enrol(rest, run, self._latest)], len(rest)
        self._drawn += 1
        enrol(batch, run, self._latest)._random = stream(run.seed, "rebatch", self._size, self._latest, self._drawn)
        return batch
