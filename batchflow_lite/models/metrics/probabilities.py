"""The metrics and plots that need each item's scores, and not only its predicted label."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import numpy as np

from batchflow_lite.display.plots import plot_curves
from batchflow_lite.errors import check_names
from batchflow_lite.models.metrics.base import metric, refuse_items
from batchflow_lite.models.metrics.counts import AVERAGES, CountMetrics
from batchflow_lite.models.metrics.curves import BinaryScores

#: By default no more scores than this are kept, so that memory stays bounded.
MAX_KEPT_SCORES = 2**22
#: How far from 1 the probabilities of an item's classes may sum, which allows for half precision.
_SUM_TOLERANCE = 0.02


class _Scores(NamedTuple):
    """The items that have a weight."""

    #: A label for each item or, if each column is a yes or a no of its own, a matrix like `values`.
    true: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None
    are_logits: bool

    def probabilities(self) -> np.ndarray:
        values = self.values
        if self.are_logits and self.true.ndim == 2:
            with np.errstate(over="ignore"):
                return np.asarray(1 / (1 + np.exp(-values.astype(float))))
        if self.are_logits:
            powers = np.exp(values - values.max(1, keepdims=True), dtype=float)
            return np.asarray(powers / powers.sum(1, keepdims=True))
        if self.true.ndim == 1:
            sums = values @ np.ones(values.shape[1], values.dtype)
            if values.min() < 0 or not (abs(sums - 1) < _SUM_TOLERANCE).all():
                is_bad = (values.min(1) < 0) | ~(abs(sums - 1) < _SUM_TOLERANCE)
                refuse_items(is_bad, sums, "has scores with the sum {} that are not probabilities. Give fmt='logits'.")
        return values

    def by_class(self, as_probabilities: bool = False) -> list[BinaryScores]:
        """Each column against the rest. Single logits rank as they are, since large ones would round to ties."""
        columns = (self.probabilities() if as_probabilities or self.true.ndim == 1 else self.values).T
        true = self.true.T == 1 if self.true.ndim == 2 else self.true == np.arange(len(columns))[:, None]
        return [BinaryScores(*pair, self.weights) for pair in zip(true, columns, strict=True)]

    def mean(self, values: np.ndarray) -> float:
        return float(
            np.mean(values if self.weights is None else self.weights @ values / self.weights.sum(), dtype=float)
        )


def _area_metric(name: str, area: Callable[[BinaryScores], float]) -> Callable[..., Any]:
    def method(self: ProbabilityMetrics, label: Hashable = None, multiclass: str | None = "auto") -> Any:
        check_names("multiclass average", [multiclass], AVERAGES)
        classes, row = self._by_class(), self._row_of(label, or_positive=multiclass == "auto")
        if row is not None:
            classes = [classes[row]]
        elif multiclass is None:
            return np.array([area(each) for each in classes])
        elif multiclass == "micro":
            columns = zip(*classes, strict=True)
            classes = [BinaryScores(*(None if each[0] is None else np.concatenate(each) for each in columns))]  # type: ignore[arg-type]
        support = np.array([each.true.sum() if each.weights is None else each.weights @ each.true for each in classes])
        areas = np.array([area(each) for each in classes])
        counted = ~np.isnan(areas) & ((support > 0) | self._is_multilabel)
        if not counted.any() or not support.any():
            raise ValueError(
                f"The {name} is not defined, because the targets do not have both positive and negative items."
            )
        return float(np.average(areas[counted], weights=support[counted] if multiclass == "weighted" else None))

    method.__doc__ = f"""The {name} of each class against the rest.

Args:
    label: The one class to score.
    multiclass: The average over classes: `'macro'`, `'micro'`, `'weighted'`, or `None` for no average.
        `'auto'` scores class 1 of two classes, and is otherwise `'macro'`.

Returns:
    A number, or with `multiclass=None` an array with one for each class."""
    return method


class ProbabilityMetrics(CountMetrics):
    """The part of `ClassificationMetrics` that keeps scores."""

    #: The labels, the scores and the weights, each as a list of the batches' arrays.
    _kept: tuple[list[np.ndarray], ...] | None = None
    _are_logits = False
    #: How many scores are kept, and how many may be.
    _size, _limit = 0, math.inf

    roc_auc = _area_metric("area under the ROC curve", BinaryScores.roc_auc)
    average_precision = _area_metric("average precision", BinaryScores.average_precision)

    def log_loss(self) -> float:
        """The cross-entropy of the probabilities. For multilabel scores, its mean over the labels.

        Returns:
            A number of zero or more. Lower is better.
        """
        scores = self._scores()
        values = scores.probabilities()
        if scores.true.ndim == 2:
            right = abs(values - (scores.true == 0))
        else:
            right = values[np.arange(len(values)), scores.true]
        least = np.finfo(right.dtype).eps
        return -scores.mean(np.log(right.clip(least, 1 - least)))

    @metric("brier")
    def brier_score(self) -> float:
        """The mean squared error of the probabilities, summed over the classes if there are more than two.

        Returns:
            A number from 0 to 1, or to 2 for more than two classes. Lower is better.
        """
        scores = self._scores()
        values = scores.probabilities()
        if scores.true.ndim == 2:
            return scores.mean(np.square(values - scores.true))
        errors = values.astype(float)
        errors[np.arange(len(errors)), scores.true] -= 1
        return scores.mean(np.einsum("ij,ij->i", errors, errors)) / (2 if errors.shape[1] == 2 else 1)

    def top_k_accuracy(self, k: int = 2) -> float:
        """The fraction of items whose class is among the `k` with the highest scores.

        Args:
            k: How many classes count. `evaluate` also takes it as part of a name, as in `'top_5_accuracy'`.

        Returns:
            A number from 0 to 1.
        """
        if not isinstance(k, int | np.integer) or k < 1:
            raise ValueError(f"Expected a whole number of at least 1 as `k`, found {k!r}.")
        if self._is_multilabel:
            raise ValueError("Top-k accuracy needs one class for each item, and these scores are multilabel.")
        scores = self._scores()
        if scores.true.ndim == 2:
            return 1.0 if k > 1 else scores.mean((scores.values > (0 if scores.are_logits else 0.5)) == scores.true)
        values, true = scores.values, scores.true[:, None]
        own = np.take_along_axis(values, true, 1)
        is_ahead = (values > own) | ((values == own) & (np.arange(values.shape[1]) > true))  # ties as in scikit-learn
        return scores.mean(is_ahead.sum(1) < k)

    def plot_roc_curve(self, label: Hashable = None) -> Any:
        """Plot the true positive rate against the false positive rate, over all thresholds.

        Args:
            label: The one class to plot. By default it is class 1 of two classes, or else each class.

        Returns:
            A matplotlib figure.
        """
        curves = {f"{name} (AUC {each.roc_auc():.3f})": each.roc_curve() for name, each in self._plotted(label)}
        return plot_curves(curves, "false positive rate", "true positive rate", "chance")

    def plot_precision_recall_curve(self, label: Hashable = None) -> Any:
        """Plot precision against recall, over all thresholds.

        Args:
            label: The one class to plot. By default it is class 1 of two classes, or else each class.

        Returns:
            A matplotlib figure.
        """
        curves = {
            f"{name} (average precision {each.average_precision():.3f})": each.precision_recall_curve()
            for name, each in self._plotted(label)
        }
        return plot_curves(curves, "recall", "precision", drawstyle="steps-pre")

    def plot_calibration_curve(self, label: Hashable = None, n_bins: int = 10) -> Any:
        """Plot how often a class occurs against the probability that was predicted for it.

        Args:
            label: The one class to plot. By default it is class 1 of two classes, or else each class.
            n_bins: The number of equal ranges of probability.

        Returns:
            A matplotlib figure.
        """
        if n_bins < 1:
            raise ValueError(f"Expected `n_bins` of at least 1, found {n_bins!r}.")
        curves = {name: each.calibration_curve(n_bins) for name, each in self._plotted(label, as_probabilities=True)}
        return plot_curves(curves, "mean predicted probability", "observed frequency", "calibrated", marker="o")

    def _keep(
        self, true: np.ndarray, scores: np.ndarray, weights: Any, fmt: str, axis: int | None, keep: bool | None
    ) -> None:
        self._are_logits, self._size = fmt == "logits", scores.size
        self._limit = MAX_KEPT_SCORES if keep is None else math.inf if keep else 0
        if self._size <= self._limit:
            scores = scores[..., None] if axis is None else np.moveaxis(scores, axis, -1)
            scores = np.array(scores.reshape(true.size, scores.shape[-1]), np.promote_types(scores.dtype, np.float32))
            weights = np.ones(true.size, bool) if weights is None else weights.repeat(math.prod(true.shape[1:]))
            self._kept = [true.astype(np.int32).ravel()], [scores], [weights]

    def _merge_scores(self, other: Self) -> None:
        self._size, self._limit = self._size + other._size, min(self._limit, other._limit)
        ours, theirs = self._kept, other._kept
        if ours is None or theirs is None or self._size > self._limit or self._are_logits != other._are_logits:
            self._kept = None
            return
        for own, more in zip(ours, theirs, strict=True):
            own.extend(more)

    def _scores(self) -> _Scores:
        if self._kept is None:
            raise ValueError(
                f"This needs each item's scores, and {self._size:,} of them were not kept. Give keep_scores=True."
                if self._size > self._limit
                else "This needs a ClassificationMetrics of probabilities or of logits, and not of predicted labels."
            )
        true, values, weights = (each[0] if len(each) == 1 else np.concatenate(each) for each in self._kept)
        if values.shape[1] == 1:
            labels = len(self.classes) if self._is_multilabel else 1
            true, values, weights = true.reshape(-1, labels), values.reshape(-1, labels), weights[::labels]
        if not weights.any():
            raise ValueError("There is no item to score, or the items' weights sum to zero.")
        if not weights.all():
            true, values, weights = (each[weights > 0] for each in (true, values, weights))
        return _Scores(true, values, None if weights.dtype == bool else weights, self._are_logits)

    def _by_class(self, as_probabilities: bool = False) -> list[BinaryScores]:
        """The scores of each of `classes`."""
        classes = self._scores().by_class(as_probabilities)
        if len(classes) > 1:
            return classes
        true, scores, weights = classes[0]
        return [BinaryScores(~true, 1 - scores if as_probabilities else -scores, weights), classes[0]]

    def _plotted(self, label: Hashable, as_probabilities: bool = False) -> list[tuple[str, BinaryScores]]:
        classes, row = self._by_class(as_probabilities), self._row_of(label, or_positive=True)
        return [(f"class {n}", each) for n, each in enumerate(classes) if n == row or (row is None and each.true.any())]
