"""Gathering a value from every batch into one array."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch, index_of, positions_in
from batchflow_lite.data.batch_factory import snapshot
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.streams.dataset import StreamIndex
from batchflow_lite.expressions.tree import Expression, describe
from batchflow_lite.models.base import group
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step
from batchflow_lite.rows import join_rows


@dataclass(frozen=True, eq=False, repr=False)
class Collect(Step):
    """The last step of a run for `Pipeline.collect`."""

    expression: Any
    _batches: list[tuple[Batch, Any]] = field(default_factory=list)

    def bind(self, context: BindContext) -> BoundStep:
        if isinstance(self.expression, str):
            raise TypeError(f"Expected an expression to collect, such as B({self.expression!r}).")
        binder = context.binder()
        read = binder.reader(group(self.expression, Expression))

        def run(batch: Batch) -> Batch:
            self._batches.append((snapshot(batch, ())[0], copy_rows(read(batch), len(batch))))
            return batch

        return BoundStep(self, run, binder.effects, can_wait=True)

    def result(self, index: DatasetIndex) -> Any:
        """What was collected, in the order of `index`."""
        if not self._batches:
            return np.empty(0)
        if isinstance(index, StreamIndex):
            return join_batches([values for _, values in self._batches])
        place_of = np.empty(len(index.root), np.intp)
        place_of[index.positions] = np.arange(len(index))
        places = np.concatenate(
            [
                index.get_pos(index_of(batch).indices) if (at := positions_in(batch, index)) is None else place_of[at]
                for batch, _ in self._batches
            ]
        )
        order = None if (places[:-1] <= places[1:]).all() else np.argsort(places, kind="stable")
        return join_batches([values for *_, values in self._batches], order)

    def __repr__(self) -> str:
        return f"collect({describe(self.expression)})"


def copy_rows(value: Any, rows: int) -> Any:
    """A copy of a batch's array, or of a tuple or dict of them."""
    if isinstance(value, dict):
        return {key: copy_rows(each, rows) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(copy_rows(each, rows) for each in value)
    try:
        array = np.array(value)
    except ValueError:  # items of different shapes
        array = np.fromiter(value, object, len(value))
    if array.shape[:1] != (rows,):
        raise ValueError(f"Expected a row to collect for each of the {rows} items, found the shape {array.shape}.")
    return array


def join_batches(pieces: list[Any], order: np.ndarray | None = None) -> Any:
    """What `copy_rows` gave for several batches, as one."""
    first = pieces[0]
    if isinstance(first, dict):
        return {key: join_batches([piece[key] for piece in pieces], order) for key in first}
    if isinstance(first, tuple):
        return tuple(join_batches(list(same), order) for same in zip(*pieces, strict=True))
    joined = join_rows(pieces)
    return joined if order is None else joined[order]
