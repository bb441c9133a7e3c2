"""Regression metrics, from running moments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from batchflow_lite.display.plots import plot_predictions
from batchflow_lite.errors import check_names
from batchflow_lite.models.metrics.base import (
    Metrics,
    Weights,
    as_items,
    match_shapes,
    metric,
    read_weights,
    refuse_items,
)
from batchflow_lite.rows import Array

_TARGET, _ERROR, _ABSOLUTE = range(3)
_CHUNK = 2**15
_ONES = np.ones(_CHUNK)

#: The targets, errors and weights of some items.
_Chunk = tuple[np.ndarray, np.ndarray, np.ndarray]


class RegressionMetrics(Metrics):
    """Errors and explained variance, averaged over outputs. They equal scikit-learn's.

    Args:
        targets: True values, with a row for each item.
        predictions: Values of the same shape. `(n,)` and `(n, 1)` count as the same.
        weights: A weight for each item.
        multi: Give a value for each output, and not their average.
        keep_errors: Keep each item's error, which only `mape`, `median_absolute_error`, `accuracy` and the plot need.
            Without them, memory does not grow with the data.

    Examples:
        >>> from batchflow_lite.models.metrics import RegressionMetrics
        >>> RegressionMetrics([1.0, 2.0], [1.5, 3.5]).evaluate("mae")
        1.0
    """

    #: How many of the last chunks of errors the moments do not count yet. Some metrics need no moments.
    _pending = 0

    def __init__(
        self, targets: Array, predictions: Array, weights: Weights = None, multi: bool = False, keep_errors: bool = True
    ) -> None:
        predictions = as_items(predictions, "predictions")
        targets = match_shapes(as_items(targets, "targets"), predictions)
        if not targets.size:
            raise ValueError("Metrics need at least one item.")
        weights = None if weights is None else read_weights(weights, len(targets))
        self._multi, outputs = multi, targets.size // len(targets)
        self._weight, self._largest = 0.0, np.zeros(outputs)
        self._mean, self._deviation = np.zeros((2, 3, outputs))
        self._errors: list[_Chunk] | None = list(_read_chunks(targets, predictions, weights))
        self._pending = len(self._errors)
        if not keep_errors:
            self._summarize()
            self._errors = None

    def _summarize(self) -> None:
        """Bring the moments up to date."""
        for targets, errors, weights in self._chunks()[-self._pending :] if self._pending else ():
            absolute, total = np.abs(errors), float(weights.sum())
            mean, deviation = np.zeros((2, *self._mean.shape))
            mean[_ABSOLUTE] = weights @ absolute / (total or 1)
            for row, values in ((_TARGET, targets), (_ERROR, errors)):
                centered = values - values[0]  # so that a constant target has a variance of exactly zero
                shift = weights @ centered / (total or 1)
                centered -= shift
                mean[row], deviation[row] = values[0] + shift, weights @ np.square(centered, out=centered)
            self._merge(total, mean, deviation, absolute.max(0))
        self._pending = 0

    def _merge(self, weight: float, mean: np.ndarray, deviation: np.ndarray, largest: np.ndarray) -> None:
        """Means and squared deviations merge without the loss of precision that sums of squares suffer."""
        share, shift = weight / ((self._weight + weight) or 1), mean - self._mean
        self._deviation = self._deviation + deviation + shift * (shift * (self._weight * share))
        self._mean = self._mean + shift * share
        self._weight += weight
        self._largest = np.maximum(self._largest, largest)

    def update(self, other: Self) -> None:
        self._check_mergeable(other)
        if self._mean.shape != other._mean.shape:
            raise ValueError(f"Cannot merge metrics of {len(other._largest)} outputs into {len(self._largest)}.")
        self._summarize()
        other._summarize()
        self._merge(other._weight, other._mean, other._deviation, other._largest)
        if self._errors is None or other._errors is None:
            self._errors = None
        else:
            self._errors += other._errors

    def evaluate(self, metrics: str | Sequence[str], agg: str | None = None, **options: object) -> Any:
        """Compute metrics by name.

        Args:
            metrics: A name such as `'mae'`, or a list of names.
            agg: With `multi`, `'mean'` averages the outputs.
            **options: Keywords such as `gap`. Each metric gets those that it takes.

        Returns:
            One metric's value, or a dict for a list of names.
        """
        check_names("aggregation", [agg], ["mean", None])
        values = super().evaluate(metrics, "mean", **options)
        if agg is None:
            return values
        if isinstance(metrics, str):
            return float(np.mean(values))
        return {name: float(np.mean(values[name])) for name in metrics}

    def __repr__(self) -> str:
        error, r2 = np.mean(self.mean_absolute_error()), np.mean(self.r2_score())
        return f"<{type(self).__name__}: mean absolute error {error:.4g}, r2 {r2:.4g}>"

    def _repr_html_(self) -> str:
        from batchflow_lite.display.html import Table, card

        scores = self.evaluate(["mean_absolute_error", "root_mean_squared_error", "max_error", "r2_score"])
        return card(type(self).__name__, "", Table("Scores", ["metric", "value"], list(scores.items())))

    @metric("mae")
    def mean_absolute_error(self) -> Any:
        """The mean of the absolute errors.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        self._summarize()
        return self._report(self._mean[_ABSOLUTE])

    @metric("mse")
    def mean_squared_error(self) -> Any:
        """The mean square of the errors.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        return self._report(self._squared_error() / self._weight)

    @metric("rmse")
    def root_mean_squared_error(self) -> Any:
        """The root of each output's mean squared error.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        return self._report(np.sqrt(self._squared_error() / self._weight))

    @metric("mape")
    def mean_absolute_percentage_error(self) -> Any:
        """The mean of the absolute errors relative to their targets, as a fraction: 0.1 is 10%.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        least = np.finfo(float).eps
        total, weight = np.zeros_like(self._largest), 0.0
        for targets, errors, weights in self._chunks():
            ratios = np.abs(targets)
            np.divide(errors, np.maximum(ratios, least, out=ratios), out=ratios)
            total += weights @ np.abs(ratios, out=ratios)
            weight += weights.sum()
        return self._report(total / (weight or 1))

    def max_error(self) -> Any:
        """The largest absolute error.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        self._summarize()
        return self._largest.copy() if self._multi else float(self._largest.max())

    @metric("r2")
    def r2_score(self) -> Any:
        """The coefficient of determination: one minus the mean squared error over the targets' variance.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        return self._explained(self._squared_error())

    @metric("explained_variance")
    def explained_variance_ratio(self) -> Any:
        """Like `r2_score`, but it ignores a constant offset.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        self._summarize()
        return self._explained(self._deviation[_ERROR])

    def median_absolute_error(self) -> Any:
        """The median of the absolute errors.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        _, errors, weights = self._kept()
        errors = np.abs(errors)
        if (weights == weights[0]).all():
            return self._report(np.median(errors, 0))
        low, high = (np.quantile(side, 0.5, 0, weights=weights, method="inverted_cdf") for side in (errors, -errors))
        return self._report((low - high) / 2)

    @metric("acc")
    def accuracy(self, gap: float = 3) -> Any:
        """The fraction of predictions that are close to their targets.

        Args:
            gap: The absolute error must be below this.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
        _, errors, weights = self._kept()
        return self._report(np.average(np.abs(errors) < gap, 0, weights))

    def plot_predictions(self) -> Any:
        """Plot predicted against true values.

        Returns:
            A matplotlib figure.
        """
        targets, errors, _ = self._kept()
        return plot_predictions(targets, targets + errors)

    def _squared_error(self) -> Any:
        self._summarize()
        return self._deviation[_ERROR] + self._weight * self._mean[_ERROR] ** 2

    def _explained(self, unexplained: np.ndarray) -> Any:
        variance = self._deviation[_TARGET]
        share = np.divide(unexplained, variance, out=(unexplained > 0).astype(float), where=variance > 0)
        return self._report(1 - share)

    def _kept(self) -> list[np.ndarray]:
        """Each item's target, error and weight."""
        return [np.concatenate(each) for each in zip(*self._chunks(), strict=True)]

    def _chunks(self) -> list[_Chunk]:
        if self._errors is None:
            raise ValueError("This needs each item's error, which keep_errors=False discards.")
        return self._errors

    def _report(self, per_output: np.ndarray) -> Any:
        if not (self._weight or any(weights.any() for *_, weights in self._errors or ())):
            raise ValueError("The items' weights sum to zero.")
        return per_output.copy() if self._multi else float(per_output.mean())


def _read_chunks(targets: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None) -> Iterator[_Chunk]:
    """Chunks that are small enough to stay in the processor's cache."""
    step = max(1, _CHUNK * len(targets) // targets.size)
    kept = np.empty((2, *targets.shape))  # one large block costs far fewer page faults than many small ones
    for start in range(0, len(targets), step):
        rows = slice(start, start + step)
        own, errors = kept[:, rows]
        own[:] = targets[rows]
        with np.errstate(invalid="ignore"):
            np.subtract(predictions[rows], own, out=errors, dtype=float, casting="unsafe")
        if not np.isfinite(errors).all():
            _refuse_infinite(targets, predictions)
            raise OverflowError("An error is too large for a float.")
        count = len(own)
        yield own.reshape(count, -1), errors.reshape(count, -1), _ONES[:count] if weights is None else weights[rows]


def _refuse_infinite(targets: np.ndarray, predictions: np.ndarray) -> None:
    for role, values in (("target", targets), ("prediction", predictions)):
        refuse_items(~np.isfinite(values.astype(float)), values, f"has the {role} {{}}, which is not finite.")
