"""Classification metrics, from counts of each pair of true and predicted label."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from batchflow_lite.display.plots import plot_confusion_matrix
from batchflow_lite.models.metrics.base import Weights, metric, read_weights
from batchflow_lite.models.metrics.counts import Counts, count_metric, divide, rate_metric
from batchflow_lite.models.metrics.labels import CHUNK_SIZE, read_labels
from batchflow_lite.models.metrics.probabilities import ProbabilityMetrics
from batchflow_lite.rows import Array

MAX_SHOWN = 20


def _count_cells(
    true: np.ndarray, predicted: np.ndarray, weights: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some labels, the places in their flattened confusion matrix that are not zero, and the counts there."""
    if true.dtype.kind == "i" and true.size and min(true.min(), predicted.min()) >= 0:
        size = int(max(true.max(), predicted.max())) + 1
        if size**2 <= max(true.size, CHUNK_SIZE):  # with no sorting
            counts = np.bincount(true * size + predicted, weights)
            return np.arange(size), np.flatnonzero(counts), counts[counts > 0]
    labels = np.unique(np.concatenate([true, predicted]))
    flat = labels.searchsorted(true) * len(labels) + labels.searchsorted(predicted)
    cells, places = np.unique(flat, return_inverse=True)
    return labels, cells, np.bincount(places, weights)


class ClassificationMetrics(ProbabilityMetrics):
    """Accuracy, precision, recall, ROC AUC and the rest. They equal scikit-learn's with `zero_division=0`.

    Args:
        targets: Labels, or one-hot rows.
        predictions: Probabilities, logits or labels.
        fmt: What `predictions` are: `'proba'`, `'logits'` or `'labels'`.
        num_classes: The classes are `0 ... num_classes - 1`, and averages cover all of them. By default averages cover
            the classes that occur.
        axis: The axis of the classes. Without one, or if its length is 1, scores are for class 1 of two.
        threshold: The least probability at which class 1 of two is predicted.
        multilabel: Whether each column is a label of its own. As in scikit-learn, that is the default for two matrices
            of one shape with no `axis`, if the targets are 0 and 1. With `False`, each cell is an item.
        weights: A weight for each item. Counts are then sums of weights.
        keep_scores: Keep each item's scores, which `roc_auc` and the other metrics of probabilities need. By default
            they are kept until there are more than four million of them.

    Examples:
        >>> from batchflow_lite.models.metrics import ClassificationMetrics
        >>> ClassificationMetrics([0, 1, 1, 0], [0.1, 0.9, 0.4, 0.2]).evaluate(["accuracy", "recall"])
        {'accuracy': 0.75, 'recall': 0.5}
    """

    #: For multilabel scores, each label's true and false positives and false negatives; the items; and those all right.
    _per_label: tuple[np.ndarray, int, int] | None = None

    def __init__(
        self,
        targets: Array,
        predictions: Array,
        fmt: str = "proba",
        num_classes: int | None = None,
        axis: int | None = None,
        threshold: float = 0.5,
        multilabel: bool | None = None,
        weights: Weights = None,
        keep_scores: bool | None = None,
    ) -> None:
        shape = np.shape(targets)
        is_matrix = axis is None and len(shape) == 2 and shape[1] > 1 and shape == np.shape(predictions)
        could_be = is_matrix and num_classes in (None, shape[1]) and (multilabel is None or bool(multilabel))
        stated = None if could_be and fmt != "labels" else num_classes
        true, predicted, found, axis = read_labels(targets, predictions, fmt, axis, threshold, stated, multilabel)
        weights = None if weights is None else read_weights(weights, len(true))
        self._start(true, predicted, found, stated, weights=weights)
        if could_be and true.dtype.kind == "i" and not ((true | predicted) >> 1).any():
            each = np.ones(len(true), np.int64) if weights is None else weights
            tp, right = each @ (true & predicted), each @ (true == predicted).all(1)
            self._per_label = np.stack([tp, each @ predicted - tp, each @ true - tp]), each.sum().item(), right.item()
        elif multilabel:
            raise ValueError("Multilabel scores need targets of 0 and 1 and predictions as two matrices of one shape.")
        if fmt != "labels":
            self._keep(true, np.asarray(predictions), weights, fmt, axis, keep_scores)

    @property
    def _is_multilabel(self) -> bool:
        return self._per_label is not None

    def _start(
        self, true: Any, predicted: Any, found: int | None, stated: int | None, counted: Any = None, weights: Any = None
    ) -> None:
        if counted is not None:
            true, predicted = true.ravel()[counted.ravel()], predicted.ravel()[counted.ravel()]
        self._num_classes, self._has_stated_classes = found, stated is not None
        self._pairs: Counter[tuple[Any, Any]] = Counter()
        self._uncounted: list[tuple[np.ndarray, np.ndarray]] = []
        self._uncounted_size = 0
        if weights is None:
            self._add([(true.ravel(), predicted.ravel())], true.size)
        else:
            self._count_pairs(true.ravel(), predicted.ravel(), weights.repeat(math.prod(true.shape[1:])))

    def update(self, other: Self) -> None:
        self._check_mergeable(other)
        if None not in (self._num_classes, other._num_classes) and self._num_classes != other._num_classes:
            raise ValueError(f"Cannot merge metrics of {other._num_classes} classes into {self._num_classes}.")
        self._num_classes = self._num_classes or other._num_classes
        ours, theirs = self._per_label, other._per_label
        if ours is not None and theirs is not None and ours[0].shape == theirs[0].shape:
            self._per_label = ours[0] + theirs[0], ours[1] + theirs[1], ours[2] + theirs[2]
        else:  # the columns were positions in sequences, and not labels
            self._per_label = None
        self._merge_scores(other)
        if other._pairs:
            self._pairs.update(other._pairs)
        self._add(other._uncounted, other._uncounted_size)

    def __repr__(self) -> str:
        items, classes = self.total_population(), len(self.classes)
        return f"<{type(self).__name__} of {items} items in {classes} classes: accuracy {self.accuracy():.4g}>"

    def _repr_html_(self) -> str:
        from batchflow_lite.display.html import Table, card

        names, classes = ["precision", "recall", "f1"], self.classes.tolist()
        counts = self._counts()
        items = [f"{each:,.0f}" for each in counts.tp + counts.fn]
        rows = list(zip(classes, *self.evaluate(names, multiclass=None).values(), items, strict=True))
        shown = [] if len(classes) > MAX_SHOWN or self._is_multilabel else self.confusion_matrix.tolist()
        matrix = [[label, *row] for label, row in zip(classes, shown, strict=False)]
        return card(
            type(self).__name__,
            f"of {self.total_population():,} items; accuracy {self.accuracy():.4g}",
            Table("Classes", ["class", *names, "items"], rows),
            Table("Confusion matrix", ["true \\ predicted", *classes], matrix),
        )

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of per-class results and of the confusion matrix."""
        if self._per_label is not None:
            return np.arange(self._per_label[0].shape[1])
        seen = {label for pair in self._counted() for label in pair}
        classes = np.array(sorted(seen.union(range(self._num_classes or 0))))
        return np.arange(2) if seen <= {0, 1} and self._num_classes is None else classes

    @property
    def confusion_matrix(self) -> np.ndarray:
        """Counts with a row for each true class and a column for each predicted one; if multilabel, for each label."""
        if self._is_multilabel:
            tp, fp, fn, tn = self._counts()
            return np.stack([tn, fp, fn, tp], 1).reshape(-1, 2, 2)
        true, predicted, counts = self._cells()
        matrix = np.zeros((len(self.classes),) * 2, counts.dtype)
        matrix[true, predicted] = counts
        return matrix

    def plot_confusion_matrix(self, classes: Sequence[Any] | None = None, normalize: bool = False) -> Any:
        """Plot the confusion matrix.

        Args:
            classes: The names to show. By default, the labels.
            normalize: Show each row as fractions of its total.

        Returns:
            A matplotlib figure.
        """
        if self._is_multilabel:
            raise ValueError("Multilabel scores have a confusion matrix for each label. Read `confusion_matrix`.")
        names = self.classes.tolist() if classes is None else classes
        return plot_confusion_matrix(self.confusion_matrix, names, normalize)

    @metric("acc")
    def accuracy(self) -> float:
        """The fraction of items whose label is predicted, or all of whose labels are.

        Returns:
            A number from 0 to 1.
        """
        if self._per_label is not None:
            return float(divide(self._per_label[2], self._per_label[1], np.nan))
        return float(divide(self._counts().tp.sum(), self.total_population(), np.nan))

    def total_population(self) -> float:
        """Count the items.

        Returns:
            Their number, or the sum of their weights.
        """
        return self._counted().total() if self._per_label is None else self._per_label[1]

    true_negative = count_metric("true negatives", lambda c: c.tn)
    condition_negative = count_metric("items outside the class", lambda c: c.fp + c.tn)
    prediction_negative = count_metric("items predicted outside the class", lambda c: c.fn + c.tn)

    false_positive_rate = rate_metric(lambda c: (c.fp, c.fp + c.tn), "fallout", "fpr")
    true_negative_rate = rate_metric(lambda c: (c.tn, c.fp + c.tn), "specificity", "tnr")
    prevalence = rate_metric(lambda c: (c.tp + c.fn, sum(c)), "prv")
    false_omission_rate = rate_metric(lambda c: (c.fn, c.fn + c.tn), "for")
    negative_predictive_value = rate_metric(lambda c: (c.tn, c.fn + c.tn), "npv")
    positive_likelihood_ratio = rate_metric(
        lambda c: (c.tp * (c.fp + c.tn), c.fp * (c.tp + c.fn)), "plr", undefined=np.nan
    )
    negative_likelihood_ratio = rate_metric(
        lambda c: (c.fn * (c.fp + c.tn), c.tn * (c.tp + c.fn)), "nlr", undefined=np.nan
    )
    diagnostics_odds_ratio = rate_metric(lambda c: (c.tp * c.tn, c.fp * c.fn), "dor", undefined=np.nan)

    def balanced_accuracy(self) -> float:
        """The mean recall of the classes in the targets. For multilabel scores, its mean over the labels.

        Returns:
            A number from 0 to 1.
        """
        right, true, _ = self._totals()
        return float(np.mean(divide(divide(right, true, 0.0).sum(0), np.count_nonzero(true, axis=0), np.nan)))

    @metric("mcc")
    def matthews_corrcoef(self) -> float:
        """The Matthews correlation coefficient. For multilabel scores, its mean over the labels.

        Returns:
            A number from -1 to 1, which is 0 for a guess.
        """
        right, true, predicted = self._totals()
        items = true.sum(0)
        covariance = right.sum(0) * items - (true * predicted).sum(0)
        first, second = ((each * (each.sum(0) - each)).sum(0) for each in (true, predicted))
        return float(np.mean(divide(covariance, np.sqrt(first * second), 0.0)))

    def _totals(self) -> np.ndarray:
        """Each class's right, true and predicted items. If multilabel, each label is a column of two classes."""
        tp, fp, fn, tn = self._counts()
        if self._is_multilabel:
            return np.array([[tn, tp], [tn + fp, tp + fn], [tn + fn, tp + fp]], float)
        return np.array([tp, tp + fn, tp + fp], float)

    def _add(self, labels: list[tuple[np.ndarray, np.ndarray]], size: int) -> None:
        self._uncounted += labels
        self._uncounted_size += size
        if self._uncounted_size > CHUNK_SIZE:
            self._counted()

    def _counted(self) -> Counter[tuple[Any, Any]]:
        if self._uncounted:
            sides = [side[0] if len(side) == 1 else np.concatenate(side) for side in zip(*self._uncounted, strict=True)]
            self._count_pairs(*sides)
            self._uncounted, self._uncounted_size = [], 0
        return self._pairs

    def _count_pairs(self, true: np.ndarray, predicted: np.ndarray, weights: Any = None) -> None:
        labels, cells, counts = _count_cells(true, predicted, weights)
        pairs = zip(*(labels[side].tolist() for side in np.divmod(cells, max(1, len(labels)))), strict=True)
        self._pairs.update(dict(zip(pairs, counts.tolist(), strict=True)))

    def _cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row, column and count of each cell of the confusion matrix that is not zero."""
        pairs = self._counted()
        true, predicted = self.classes.searchsorted(np.reshape(list(pairs), (-1, 2))).T
        return true, predicted, np.array(list(pairs.values()), type(pairs.total()))

    def _counts(self) -> Counts:
        if self._per_label is not None:
            (tp, fp, fn), items, _ = self._per_label
            return Counts(tp, fp, fn, items - tp - fp - fn)
        true, predicted, counts = self._cells()
        size = len(self.classes)
        tp = np.bincount(true, counts * (true == predicted), size)
        fp, fn = np.bincount(predicted, counts, size) - tp, np.bincount(true, counts, size) - tp
        return Counts(tp, fp, fn, counts.sum() - tp - fp - fn)
