"""Plots, each returned as a matplotlib figure."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchflow_lite.errors import import_extra

_MOST_POINTS = 1000
_MOST_LINES = 12
_MOST_NUMBERED_CLASSES = 20
_MOST_SCATTERED = 20_000


@functools.cache
def _figure_class() -> Any:
    class Figure(import_extra("matplotlib.figure", "plot").Figure):  # type: ignore[misc]
        def _ipython_display_(self) -> None:
            """As a cell's value, show once: a notebook would show an open figure a second time."""
            from IPython.display import display

            import_extra("matplotlib.pyplot", "plot").close(self)
            plain = object.__new__(Figure.__base__)
            plain.__dict__ = self.__dict__
            display(plain)

    return Figure


def _new_figure(width: float, height: float) -> tuple[Any, Any]:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=_figure_class())
    return figure, figure.subplots()


def _literal(text: Any) -> str:
    """Text that matplotlib shows as it is, not as a formula or a hidden label."""
    return str(text).replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", str(text).startswith("_"))


def plot_histories(histories: Mapping[str, tuple[np.ndarray, np.ndarray]], log: bool | None = None) -> Any:
    """Lines on one axis of steps. Each history is its steps, and a row of values for each step."""
    figure, axes = _new_figure(7, 4)
    for name, (steps, rows) in histories.items():
        if rows.shape[1] > _MOST_LINES:
            raise ValueError(f"{name!r} has {rows.shape[1]} values at each step. At most {_MOST_LINES} can be plotted.")
        for column, values in enumerate(rows.T):
            label = _literal(name if rows.shape[1] == 1 else f"{name}[{column}]")
            starts = np.linspace(0, len(steps), min(len(steps), _MOST_POINTS // 4), endpoint=False).astype(int)
            if len(steps) <= _MOST_POINTS:
                axes.plot(steps, values, label=label, marker="." if len(steps) <= 50 else None, linewidth=1.2)
                continue
            # A long history is drawn as its local means, in a band from its least to its greatest values.
            counts = np.diff(starts, append=len(steps))
            middles, means = (np.add.reduceat(each, starts) / counts for each in (steps, values))
            (line,) = axes.plot(middles, means, label=label, linewidth=1.2)
            low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            axes.fill_between(middles, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if log is None:
        log = all(rows.min() > 0 for _, rows in histories.values()) and any(
            rows.max() > 100 * np.median(rows[-_MOST_POINTS:]) for _, rows in histories.values()
        )
    axes.set(xlabel="step", yscale="log" if log else "linear")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def plot_confusion_matrix(matrix: np.ndarray, classes: Sequence[Any], normalize: bool = False) -> Any:
    """Counts with a row for each true class; with `normalize`, each row's shares."""
    if len(classes) != len(matrix):
        raise ValueError(f"Expected a name for each of the {len(matrix)} classes, found {len(classes)}.")
    values = matrix / np.maximum(matrix.sum(1, keepdims=True), 1) if normalize else matrix
    side = min(3 + 0.3 * len(classes), 9)
    figure, axes = _new_figure(side + 1, side)
    image = axes.imshow(values, cmap="Blues", vmin=0)
    figure.colorbar(image, label="share of the true class" if normalize else "items", shrink=0.8)
    shown = range(0, len(classes), -(-len(classes) // (2 * _MOST_NUMBERED_CLASSES)))
    labels = [_literal(classes[number]) for number in shown]
    is_long = max(map(len, labels)) > 2
    axes.set_xticks(shown, labels, rotation=45 * is_long, ha="right" if is_long else "center", rotation_mode="anchor")
    axes.set_yticks(shown, labels)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_NUMBERED_CLASSES:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > values.max() / 2 else "black"
            axes.text(
                column, row, f"{value:.2f}" if normalize else value, ha="center", va="center", color=colour, size=8
            )
    return figure


def plot_predictions(targets: np.ndarray, predictions: np.ndarray) -> Any:
    """Predicted against true values, which have a column for each output."""
    figure, axes = _new_figure(4.5, 4.5)
    rows = np.random.default_rng(0).permutation(len(targets))[:_MOST_SCATTERED]
    for output in range(targets.shape[1]):
        points = targets[rows, output], predictions[rows, output]
        axes.scatter(*points, s=8, alpha=0.5, linewidths=0, label=f"output {output}")
    axes.axline((targets.mean(),) * 2, slope=1, color="black", linewidth=0.7)
    axes.set(xlabel="true", ylabel="predicted")
    axes.set_aspect("equal", "datalim")
    if 1 < targets.shape[1] <= _MOST_LINES:
        axes.legend()
    return figure
