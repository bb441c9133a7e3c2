"""What a job shows as it runs: messages, and a bar for each epoch with its mean loss so far."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from batchflow_lite.display.progress import Bar
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.pipeline.core import state_of

_REFRESH_SECONDS = 0.2


class Report:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._refresh: Callable[[], None] = lambda: None

    def info(self, message: str) -> None:
        if not self._quiet:
            print(message, file=sys.stderr, flush=True)

    def attach(self, pipeline: Pipeline) -> Pipeline:
        """The pipeline, with a step that moves the bar of `progress`."""
        return pipeline if self._quiet else pipeline.every(lambda: self._refresh(), seconds=_REFRESH_SECONDS)

    @contextmanager
    def progress(
        self, pipeline: Pipeline, title: str | None, max_batches: int | None
    ) -> Iterator[Callable[[], np.ndarray]]:
        """Show one epoch's run. It gives a function for the mean of each of the `losses` over the items so far."""
        size, items = state_of(pipeline).options["batch_size"], len(pipeline)
        total = items // size if state_of(pipeline).options.get("drop_last") else -(-items // size)
        total, has_losses = min(total, max_batches or total), pipeline.has_variable("losses")

        def mean() -> np.ndarray:
            losses = np.array(pipeline.v("losses"), float)
            return np.asarray(np.average(losses, 0, np.minimum(size, items - size * np.arange(len(losses)))))

        if self._quiet or title is None:
            yield mean
            return
        logs: dict[str, float] = {}
        bar, done = Bar(total, 0, logs, title), 0

        def refresh() -> None:
            nonlocal done
            if has_losses and (done := len(pipeline.v("losses"))):
                logs["loss"] = mean()[0]
                bar.show(done)

        self._refresh = refresh
        try:
            yield mean
            refresh()
            done = done if has_losses else total
        finally:
            self._refresh = lambda: None
            bar.close(done, complete=False)
