"""Regression metrics, from running moments."""

from __future__ import annotations

from collections.abc import Sequence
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

    def __init__(
        self, targets: Array, predictions: Array, weights: Weights = None, multi: bool = False, keep_errors: bool = True
    ) -> None:
        predictions = as_items(predictions, "predictions")
        targets = match_shapes(as_items(targets, "targets"), predictions)
        if not targets.size:
            raise ValueError("Metrics need at least one item.")
        weights = None if weights is None else read_weights(weights, len(targets))
        self._multi, step = multi, max(1, _CHUNK * len(targets) // targets.size)
        for start in range(0, len(targets), step):  # in chunks that stay in the processor's cache
            rows, chunk = slice(start, start + step), object.__new__(type(self)) if start else self
            own_weights = None if weights is None else weights[rows]
            if not chunk._start(targets[rows], predictions[rows], own_weights, keep_errors):
                _refuse_infinite(targets, predictions)
                raise OverflowError("An error is too large for a float.")
            if start:
                self.update(chunk)

    def _start(self, targets: np.ndarray, predictions: np.ndarray, weights: Any, keep_errors: bool) -> bool:
        """Summarize these items, and say whether they are finite."""
        values = np.empty((2, *targets.shape))
        values[_TARGET] = targets
        with np.errstate(invalid="ignore"):
            np.subtract(predictions, values[_TARGET], out=values[_ERROR], dtype=float, casting="unsafe")
        values = values.reshape(2, len(targets), -1)
        absolute = np.abs(values[_ERROR])
        self._largest = absolute.max(0)
        if not np.isfinite(self._largest).all():
            return False

        weights = _ONES[: len(targets)] if weights is None else weights
        self._weight = float(weights.sum())
        self._errors = [(values[_TARGET], values[_ERROR], weights)] if keep_errors else None
        # Means and squared deviations merge without the loss of precision that sums of squares suffer.
        centered = values - values[:, :1]  # so that a constant target has a variance of exactly zero
        shift = weights @ centered / (self._weight or 1)
        centered -= shift[:, None]
        self._mean = np.vstack([values[:, 0] + shift, weights @ absolute / (self._weight or 1)])
        self._deviation = np.vstack([weights @ np.square(centered, out=centered), np.zeros_like(self._largest)])
        return True

    def update(self, other: Self) -> None:
        self._check_mergeable(other)
        if self._mean.shape != other._mean.shape:
            raise ValueError(f"Cannot merge metrics of {len(other._largest)} outputs into {len(self._largest)}.")
        share = other._weight / ((self._weight + other._weight) or 1)
        shift = other._mean - self._mean
        self._deviation = self._deviation + other._deviation + shift**2 * (self._weight * share)
        self._mean = self._mean + shift * share
        self._weight += other._weight
        self._largest = np.maximum(self._largest, other._largest)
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
        total = sum(each @ (abs(errors) / np.maximum(abs(targets), least)) for targets, errors, each in self._chunks())
        return self._report(np.asarray(total) / (self._weight or 1))

    def max_error(self) -> Any:
        """The largest absolute error.

        Returns:
            A number, or with `multi` an array with one for each output.
        """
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
        return self._deviation[_ERROR] + self._weight * self._mean[_ERROR] ** 2

    def _explained(self, unexplained: np.ndarray) -> Any:
        variance = self._deviation[_TARGET]
        share = np.divide(unexplained, variance, out=(unexplained > 0).astype(float), where=variance > 0)
        return self._report(1 - share)

    def _kept(self) -> list[np.ndarray]:
        """Each item's target, error and weight."""
        return [np.concatenate(each) for each in zip(*self._chunks(), strict=True)]

    def _chunks(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        if self._errors is None:
            raise ValueError("This needs each item's error, which keep_errors=False discards.")
        return self._errors

    def _report(self, per_output: np.ndarray) -> Any:
        if not self._weight:
            raise ValueError("The items' weights sum to zero.")
        return per_output.copy() if self._multi else float(per_output.mean())


def _refuse_infinite(targets: np.ndarray, predictions: np.ndarray) -> None:
    for role, values in (("target", targets), ("prediction", predictions)):
        refuse_items(~np.isfinite(values.astype(float)), values, f"has the {role} {{}}, which is not finite.")
