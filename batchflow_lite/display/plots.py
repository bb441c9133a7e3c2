"""Plots, each returned as a matplotlib figure."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchflow_lite.errors import import_extra

MAX_POINTS = 1000
MAX_LINES = 12
_GRID_COLUMNS = 8
_LONGEST_TITLE = 18
MAX_NUMBERED_CLASSES = 20
MAX_SCATTERED = 20_000


@functools.cache
def _figure_class() -> Any:
    class Figure(import_extra("matplotlib.figure", "plot").Figure):  # type: ignore[misc]
        def closed(self) -> Any:
            """As an ordinary figure that pyplot has closed: a notebook would show an open one a second time."""
            import_extra("matplotlib.pyplot", "plot").close(self)
            plain = object.__new__(Figure.__base__)
            plain.__dict__ = self.__dict__
            return plain

        def _ipython_display_(self) -> None:
            from IPython.display import display

            display(self.closed())

    return Figure


def _new_figure(width: float, height: float, **grid: Any) -> tuple[Any, Any]:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    figure = pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=_figure_class())
    return figure, figure.subplots(**grid)


def _with_legend(figure: Any, axes: Any) -> Any:
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def _literal(text: Any) -> str:
    """Text that matplotlib shows as it is, not as a formula or a hidden label."""
    return str(text).replace("$", r"\$").replace("_", "\N{ZERO WIDTH SPACE}_", str(text).startswith("_"))


def plot_histories(histories: Mapping[str, tuple[np.ndarray, np.ndarray]], log: bool | None = None) -> Any:
    """Lines on one axis of steps. Each history is its steps, and a row of values for each step."""
    figure, axes = _new_figure(7, 4)
    for name, (steps, rows) in histories.items():
        if rows.shape[1] > MAX_LINES:
            raise ValueError(f"{name!r} has {rows.shape[1]} values at each step. At most {MAX_LINES} can be plotted.")
        for column, values in enumerate(rows.T):
            label = _literal(name if rows.shape[1] == 1 else f"{name}[{column}]")
            starts = np.linspace(0, len(steps), min(len(steps), MAX_POINTS // 4), endpoint=False).astype(int)
            if len(steps) <= MAX_POINTS:
                axes.plot(steps, values, label=label, marker="." if len(steps) <= 50 else None, linewidth=1.2)
                continue
            # A long history is drawn as its local means, in a band from its minimum to its maximum.
            counts = np.diff(starts, append=len(steps))
            middles, means = (np.add.reduceat(each, starts) / counts for each in (steps, values))
            (line,) = axes.plot(middles, means, label=label, linewidth=1.2)
            low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
            axes.fill_between(middles, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if log is None:
        is_wide = (rows.max() > 100 * np.median(rows[-MAX_POINTS:]) for _, rows in histories.values())
        log = all(rows.min() > 0 for _, rows in histories.values()) and any(is_wide)
    axes.set(xlabel="step", yscale="log" if log else "linear")
    return _with_legend(figure, axes)


def plot_confusion_matrix(matrix: np.ndarray, classes: Sequence[Any], normalize: bool = False) -> Any:
    """Counts with a row for each true class; with `normalize`, fractions of each row."""
    if len(classes) != len(matrix):
        raise ValueError(f"Expected a name for each of the {len(matrix)} classes, found {len(classes)}.")
    values = matrix / np.maximum(matrix.sum(1, keepdims=True), 1) if normalize else matrix
    side = min(3 + 0.3 * len(classes), 9)
    figure, axes = _new_figure(side + 1, side)
    image = axes.imshow(values, cmap="Blues", vmin=0)
    figure.colorbar(image, label="share of the true class" if normalize else "items", shrink=0.8)
    shown = range(0, len(classes), -(-len(classes) // (2 * MAX_NUMBERED_CLASSES)))
    labels = [_literal(classes[number]) for number in shown]
    is_long = max(map(len, labels)) > 2
    axes.set_xticks(shown, labels, rotation=45 * is_long, ha="right" if is_long else "center", rotation_mode="anchor")
    axes.set_yticks(shown, labels)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= MAX_NUMBERED_CLASSES:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > values.max() / 2 else "black"
            text = f"{value:.2f}" if normalize else value
            axes.text(column, row, text, ha="center", va="center", color=colour, size=8)
    return figure


def plot_predictions(targets: np.ndarray, predictions: np.ndarray) -> Any:
    """Predicted against true values, which have a column for each output."""
    figure, axes = _new_figure(4.5, 4.5)
    rows = np.random.default_rng(0).permutation(len(targets))[:MAX_SCATTERED]
    for output in range(targets.shape[1]):
        points = targets[rows, output], predictions[rows, output]
        axes.scatter(*points, s=8, alpha=0.5, linewidths=0, label=f"output {output}")
    axes.axline((targets.mean(),) * 2, slope=1, color="black", linewidth=0.7)
    axes.set(xlabel="true", ylabel="predicted")
    axes.set_aspect("equal", "datalim")
    if 1 < targets.shape[1] <= MAX_LINES:
        axes.legend()
    return figure


def plot_curves(
    curves: Mapping[str, tuple[np.ndarray, np.ndarray]],
    xlabel: str,
    ylabel: str,
    diagonal: str | None = None,
    **style: Any,
) -> Any:
    """Named curves in the unit square. `diagonal` names the line that they are compared with."""
    if len(curves) > MAX_LINES:
        raise ValueError(f"At most {MAX_LINES} classes can be plotted, and there are {len(curves)}. Give `label=`.")
    figure, axes = _new_figure(5, 5)
    for name, (x, y) in curves.items():
        axes.plot(x, y, label=_literal(name), linewidth=1.4, **style)
    if diagonal is not None:
        axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=0.8, label=diagonal)
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    return _with_legend(figure, axes)


def plot_images(images: Sequence[np.ndarray], titles: Sequence[Any], masks: Sequence[np.ndarray] | None) -> Any:
    """A grid of images. Each label of a mask but 0 is a tint."""
    columns = max(1, min(len(images), _GRID_COLUMNS))
    rows = max(1, -(-len(images) // columns))
    figure, grid = _new_figure(1.25 * max(columns, 2), 1.45 * rows, nrows=rows, ncols=columns, squeeze=False)
    low, high = min((each.min() for each in images), default=0), max((each.max() for each in images), default=1)
    tops = (255,) if len(images) and images[0].dtype == np.uint8 else (1, 255)
    # Pixels on a usual scale keep their brightness. Others, such as z-scores, are stretched.
    low, high = next(((0, top) for top in tops if low >= -top / 4 and top / 8 < high <= top * 1.25), (low, high))
    for axes in grid.flat:
        axes.set_axis_off()
    for number, (axes, image, title) in enumerate(zip(grid.flat, images, titles, strict=False)):
        pixels = ((np.atleast_3d(image).astype(float) - low) / (float(high) - float(low) or 1)).clip(0, 1)
        axes.imshow(pixels if pixels.shape[2] in (3, 4) else pixels[..., 0], cmap="gray", vmin=0, vmax=1)
        text = str(title)
        axes.set_title(_literal(text if len(text) <= _LONGEST_TITLE else f"...{text[3 - _LONGEST_TITLE :]}"), size=8)
        if masks is not None:
            mask = np.atleast_3d(masks[number])
            labels = np.ma.masked_equal(mask.argmax(2) if mask.shape[2] > 1 else np.rint(mask[..., 0] * 1.0), 0)
            tints, extent = (labels - 1) % 9, axes.images[0].get_extent()
            axes.imshow(tints, cmap="Set1", vmin=0, vmax=9, alpha=0.5, interpolation="nearest", extent=extent)
    return figure


def plot_lines(lines: Mapping[str, tuple[np.ndarray, np.ndarray]], xlabel: str, ylabel: str) -> Any:
    """Named lines of x and y values, on axes with these labels."""
    figure, axes = _new_figure(7, 4)
    for name, (x, y) in lines.items():
        axes.plot(x, y, label=_literal(name), marker="." if len(x) <= 50 else None, linewidth=1.2)
    values = np.concatenate([y for _, y in lines.values()])
    is_wide = np.nanmin(values) > 0 and np.nanmax(values) > 30 * np.nanmin(values)
    axes.set(xlabel=xlabel, ylabel=ylabel, yscale="log" if is_wide else "linear")
    return _with_legend(figure, axes)


def plot_trials(groups: Mapping[str, tuple[Sequence[Any], Sequence[Any]]], xlabel: str, ylabel: str) -> Any:
    """For each named group of x and y values, their points, and a line through the mean at each x if some repeat."""
    figure, axes = _new_figure(6.5, 4)
    every = [each for x, _ in groups.values() for each in x]
    is_numeric = all(isinstance(each, int | float | np.number) and not isinstance(each, bool) for each in every)
    places = {} if is_numeric else {name: number for number, name in enumerate(dict.fromkeys(map(str, every)))}
    for name, (x, y) in groups.items():
        at, values = np.array(x if is_numeric else [places[str(each)] for each in x]), np.array(y, float)
        distinct = np.unique(at)
        is_grid = len(distinct) <= MAX_LINES
        alpha, label = (0.4, None) if is_grid else (0.9, _literal(name))
        points = axes.scatter(at, values, s=18, alpha=alpha, label=label)
        if is_grid:
            means = [values[at == each].mean() for each in distinct]
            axes.plot(distinct, means, "-o", color=points.get_facecolor()[0][:3], label=_literal(name))
    if is_numeric and min(every) > 0 and max(every) >= 10 * min(every):
        axes.set_xscale("log")
    if not is_numeric or len(set(every)) <= MAX_LINES:
        ticks = places or {f"{each:g}": each for each in set(every)}
        axes.set_xticks(list(ticks.values()), map(_literal, ticks))
        axes.tick_params("x", which="minor", bottom=False, labelbottom=False)
    axes.set(xlabel=_literal(xlabel), ylabel=_literal(ylabel))
    return _with_legend(figure, axes)
