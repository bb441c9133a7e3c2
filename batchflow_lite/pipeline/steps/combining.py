"""The steps that bring batches together: `join`, `merge` and `rebatch`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from batchflow_lite.data.batch import Batch, RunContext, index_of, number_of, random_of, run_of
from batchflow_lite.data.batch_factory import attach_to_run, take_place_of
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import read_count
from batchflow_lite.errors import SkipBatchException, StopPipeline
from batchflow_lite.expressions import B, Effects, F, Resource
from batchflow_lite.expressions.tree import describe
from batchflow_lite.pipeline.core import BasePipeline, BindContext, BoundStep, Step, state_of
from batchflow_lite.rng import derive_seed, stream


def _others(given: tuple[Any, ...], context: BindContext) -> list[Any]:
    others = [each.p if isinstance(each, Dataset) else each for each in context.state.evaluate(list(given))]
    if not others or not all(isinstance(each, BasePipeline) and state_of(each).dataset is not None for each in others):
        raise TypeError("Expected pipelines that have datasets, such as `masks.p.load(...)`.")
    return others


@dataclass(frozen=True, eq=False, repr=False)
class Join(Step):
    pipelines: tuple[Any, ...]

    def bind(self, context: BindContext) -> BoundStep:
        context.joined += [F(_joiner(other))(B()) for other in _others(self.pipelines, context)]
        return BoundStep(self, lambda batch: batch, Effects(), is_noop=True)

    def __repr__(self) -> str:
        return f"join({len(self.pipelines)} pipelines)"


def _joiner(other: Any) -> Any:
    run = RunContext(0, other, other.dataset)  # one for all batches, so that a source is read once

    def join(batch: Batch) -> Any:
        outer, partner = run_of(batch), other.dataset.create_batch(index_of(batch).indices)
        run.seed, run.first_batch, run.total = outer.seed, outer.first_batch, outer.total
        return other.execute_for(attach_to_run(partner, run, number_of(batch), random_of(batch)))

    return join


@dataclass(frozen=True, eq=False, repr=False)
class Merge(Step):
    pipelines: tuple[Any, ...]
    function: Any
    options: dict[str, Any]

    def bind(self, context: BindContext) -> BoundStep:
        others = _others(self.pipelines, context)
        options = context.state.evaluate_constant(self.options, "An option of merge")

        def next_of(other: Any, number: int, batch: Batch) -> Batch:
            stored = state_of(other).options
            size = {} if "batch_size" in stored else {"batch_size": max(run_of(batch).batch_sizes, default=len(batch))}
            has_seed = stored.get("seed") is not None or not isinstance(stored.get("shuffle", False), bool)
            seed = {} if has_seed else {"seed": derive_seed(context.run.seed, "merge", number)}
            try:
                return other.next_batch(**size, **seed)  # type: ignore[no-any-return]
            except StopIteration:
                raise StopPipeline from None

        def run(batch: Batch) -> Batch:
            batches = [batch, *(next_of(other, number, batch) for number, other in enumerate(others))]
            merged = self.function(batches) if self.function else type(batch).merge(batches, **options)
            return take_place_of(_first(merged), batch)

        return BoundStep(self, run, Effects(reads={(Resource.BATCH, None)}, opaque=True, edits_batch=True))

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

    def bind(self, context: BindContext) -> BoundStep:
        if context.index is None:  # a single batch has no others to be grouped with
            return BoundStep(self, lambda batch: batch, Effects(), is_noop=True)
        if self not in context.state.plan.steps:
            raise TypeError("`rebatch` cannot be in a pipeline that is repeated with `*` or made random with `@`.")
        size, options = context.state.evaluate_constant((self.batch_size, self.options), "An option of rebatch")
        read_count({"batch_size": size}, "batch_size", least=1)
        return BoundStep(
            self, RebatchBuffer(self, size, options), Effects(reads={(Resource.BATCH, None)}, edits_batch=True)
        )

    def __repr__(self) -> str:
        return f"rebatch({describe(self.batch_size)})"


class RebatchBuffer:
    """Holds the batches that reach a `rebatch`, until the run loop draws batches of the new size from it."""

    def __init__(self, step: Rebatch, size: int, options: dict[str, Any]) -> None:
        self._step, self._size, self._options = step, size, options
        self._held: list[Batch] = []
        self._items = self._drawn = 0

    def __call__(self, batch: Batch) -> Batch:
        self._held.append(batch)
        self._items += len(batch)
        self._latest, self._drawn = number_of(batch), 0
        raise SkipBatchException

    def draw(self, *, even_short: bool = False) -> Batch | None:
        if self._items < (1 if even_short else self._size):
            return None
        held, self._held, self._items = self._held, [], 0
        try:
            batch, rest = (self._step.function or type(held[0]).merge)(held, batch_size=self._size, **self._options)
        except Exception as error:
            self._step.annotate_error(error, held[-1])
            raise
        run = run_of(held[0])
        if rest is not None:
            self._held, self._items = [attach_to_run(rest, run, self._latest)], len(rest)
        self._drawn += 1
        random = stream(run.seed, "rebatch", self._size, self._latest, self._drawn)
        return attach_to_run(batch, run, self._latest, random)
