"""Telling callbacks of a model's training steps. A run with no such callback uses none of this."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.expressions import Reader
from batchflow_lite.models.base import BatchInfo, FusableModel, StepResults, fetch_names
from batchflow_lite.models.fused.feeds import flatten_feeds
from batchflow_lite.pipeline.core.plan import TrainingListener


class ReportingBuffer:
    """A `Buffer` of training steps that also fetches their loss, and reports it."""

    def __init__(
        self, model: FusableModel, fetches: Sequence[str], batches: BatchInfo, listeners: Sequence[TrainingListener]
    ) -> None:
        self._fetches, self.listeners = (*fetches, "loss"), listeners
        self.open = functools.partial(model.open_buffer, "train", self._fetches, batches)
        self._buffer = self.open()
        self._sizes: list[int] = []

    @property
    def capacity(self) -> int:
        return self._buffer.capacity

    def put(self, feeds: Mapping[str, Any], sizes: Sequence[int] | None = None) -> bool:
        if fits := self._buffer.put(feeds, sizes):
            self._sizes += sizes or [flatten_feeds(feeds, ())[2]]
        return fits

    def flush(self, can_rewind: bool = False) -> StepResults:
        sizes, self._sizes = self._sizes, []
        results = self._buffer.flush(can_rewind)
        _report(self.listeners, dict(zip(self._fetches, results.fetched, strict=False)), sizes[: results.done])
        return results._replace(fetched=results.fetched[:-1])

    def rewind(self, steps: int) -> None:
        self._buffer.rewind(steps)


def announcing(read_feeds: Reader, buffer: ReportingBuffer) -> Reader:
    """`read_feeds`, which then calls `before_step`. A step in a buffer that never runs builds the model."""

    def read(batch: Batch) -> Any:
        feeds = read_feeds(batch)
        for listener in buffer.listeners:
            listener.before_step(lambda: buffer.open().put(feeds))
        return feeds

    return read


def report_result(listeners: Sequence[TrainingListener], fetches: Any, result: Any, size: int) -> None:
    """Report what a model's own `train` returned."""
    values = result if isinstance(result, list | tuple) and not isinstance(fetches, str) else [result]
    _report(listeners, {name: [each] for name, each in zip(fetch_names(fetches), values, strict=False)}, [size])


def _report(listeners: Sequence[TrainingListener], fetched: Mapping[str, Sequence[Any]], sizes: Sequence[int]) -> None:
    """Only losses and the accuracy, since no other score of an epoch is the mean of its batches'."""
    for name, values in fetched.items():
        is_mean = name == "accuracy" or name.startswith("loss/") or name.endswith("loss")
        if is_mean and sizes and values[0] is not None and not np.ndim(values[0]):
            for listener in listeners:
                listener.after_steps(name, np.asarray(values[: len(sizes)], float).tolist(), sizes)
