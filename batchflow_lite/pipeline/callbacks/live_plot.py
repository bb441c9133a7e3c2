"""`run(plot=True)`: a figure in a notebook that follows the run."""

from __future__ import annotations

import math
from collections import defaultdict
from time import perf_counter
from typing import Any

import numpy as np

from batchflow_lite.display.plots import plot_histories
from batchflow_lite.errors import check_names, import_extra
from batchflow_lite.pipeline.core import Callback, RunInfo, State
from batchflow_lite.pipeline.inspection.history import histories, history_names

MIN_PAUSE_SECONDS = 0.5
#: The most of a run's time that drawing takes.
MAX_TIME_SHARE = 0.1


class LivePlot(Callback):
    """Draws the variables that are named, or else all histories, or else the loss as it has seen it."""

    def __init__(self, asked: Any, state: State) -> None:
        self._names = [] if asked is True else [asked] if isinstance(asked, str) else list(asked)
        check_names("variable", self._names, state.variables.names)
        import_extra("matplotlib", "plot")
        self._ipython = import_extra("IPython", "notebook")
        self._state = state
        self._seen: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._handle: Any = None

    def on_run_begin(self, run: RunInfo) -> None:
        self._iterator, self._next = run.iterator, perf_counter() + MIN_PAUSE_SECONDS

    def on_run_end(self) -> None:
        self.on_step()

    def next_step(self) -> float:
        return self._iterator.done if perf_counter() > self._next else math.inf

    def on_step(self) -> None:
        start = perf_counter()
        if self._ipython.get_ipython() is not None and (lines := self._lines()):  # a script has nowhere to show it
            figure = plot_histories(lines).closed()
            if self._handle is None:
                self._handle = self._ipython.display.display(figure, display_id=True)
            else:
                self._handle.update(figure)
        self._next = perf_counter() + max(MIN_PAUSE_SECONDS, (perf_counter() - start) / MAX_TIME_SHARE)

    def _lines(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        state = self._state
        names = [name for name in self._names if state.variables.get(name)] if self._names else history_names(state)
        if names or self._names:
            return histories(state, names) if names else {}
        for name, value in state.logs.items():
            self._seen[name][state.cursor.batch] = value
        return {
            name: (np.array(list(each)), np.array(list(each.values()))[:, None]) for name, each in self._seen.items()
        }
