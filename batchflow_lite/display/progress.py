"""The progress bar."""

from __future__ import annotations

import warnings
from collections.abc import Mapping


class Bar:
    """A tqdm bar for terminals and notebooks that shows the latest `readings`, such as the loss."""

    def __init__(
        self, total: int | None, done: int, logs: Mapping[str, float], title: str | None = None, unit: str = "batch"
    ) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # the text bar serves without ipywidgets
            from tqdm.auto import tqdm

        self._bar = tqdm(desc=title, total=total, initial=done, unit=unit, miniters=1, dynamic_ncols=True)
        self._readings = logs
        self._shown: dict[str, float] = {}

    def show(self, done: int) -> None:
        """Move to this many batches."""
        if self._readings != self._shown:
            self._shown = dict(self._readings)
            self._bar.set_postfix_str(", ".join(f"{name}={value:.4g}" for name, value in self._shown.items()), False)
        self._bar.update(done - self._bar.n)

    def close(self, done: int, complete: bool) -> None:
        """Draw the last state. A run that ended early by design is complete, and shows as 100%."""
        if complete:
            self._bar.total = done
            if hasattr(self._bar, "container"):  # a notebook's widget keeps its own length
                self._bar.container.children[1].max = max(done, 1)
        self.show(done)
        self._bar.refresh()
        self._bar.close()
