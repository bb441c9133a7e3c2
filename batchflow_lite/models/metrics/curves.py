"""The curves of one class against the rest, and the areas under them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class BinaryScores(NamedTuple):
    """Whether each item is in a class, and its score for that class."""

    true: np.ndarray
    scores: np.ndarray
    weights: np.ndarray | None

    def roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and true positive rates at each threshold. They are NaN without items of both kinds."""
        with np.errstate(invalid="ignore"):
            true, false = (np.append(0, each) / each[-1] for each in self._positives())
        return false, true

    def roc_auc(self) -> float:
        false, true = self.roc_curve()
        return float(np.trapezoid(true, false))

    def precision_recall_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """The recall and the precision at each threshold, from a recall of 0."""
        true, false = self._positives()
        return np.append(0, true / (true[-1] or 1)), np.append(1, true / (true + false))

    def average_precision(self) -> float:
        recall, precision = self.precision_recall_curve()
        return float(np.diff(recall) @ precision[1:])

    def calibration_curve(self, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean probability and the share of the class in each bin of equal width that has items."""
        bins = np.searchsorted(np.linspace(0, 1, n_bins + 1)[1:-1], self.scores)
        weights = np.ones(len(bins)) if self.weights is None else self.weights
        items, predicted, true = (np.bincount(bins, weights * each) for each in (1, self.scores, self.true))
        return predicted[items > 0] / items[items > 0], true[items > 0] / items[items > 0]

    def _positives(self) -> tuple[np.ndarray, np.ndarray]:
        """The true and false positives at each distinct score, from the highest down."""
        if self.weights is None:  # sorting values is several times as fast as sorting their positions
            ordered, positive = np.sort(self.scores), np.sort(self.scores[self.true])
            starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
            true = len(positive) - positive.searchsorted(ordered[starts])
            return true[::-1], (len(ordered) - starts - true)[::-1]
        order = np.argsort(self.scores)[::-1]
        ordered, weights, is_true = self.scores[order], self.weights[order], self.true[order]
        ends = np.append(ordered[1:] != ordered[:-1], True)
        return np.cumsum(weights * is_true)[ends], np.cumsum(weights * ~is_true)[ends]
