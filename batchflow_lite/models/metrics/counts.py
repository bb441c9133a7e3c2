"""Metrics that follow from each class's counts of true and false positives and negatives."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.errors import check_names
from batchflow_lite.models.metrics.base import Metrics, metric

AVERAGES = ("auto", "macro", "mean", "micro", "weighted", None)
_COUNT_DOC = """The number of {}.

Args:
    label: The class. By default it is class 1 of two classes, or else each class.

Returns:
    A count, or an array with one for each class."""


class Counts(NamedTuple):
    """For each class against the rest."""

    tp: Any
    fp: Any
    fn: Any
    tn: Any


def count_metric(name: str, formula: Callable[[Counts], Any]) -> Callable[..., Any]:
    def method(self: CountMetrics, label: Hashable = None) -> Any:
        values = formula(self._counts()).astype(np.asarray(self.total_population()).dtype)  # whole, unless weighted
        row = self._row_of(label, or_positive=True)
        return values if row is None else values[row].item()

    method.__doc__ = _COUNT_DOC.format(name)
    return method


def rate_metric(
    formula: Callable[[Counts], tuple[Any, Any]], *aliases: str, undefined: float = 0.0
) -> Callable[..., Any]:
    @metric(*aliases)
    def method(self: CountMetrics, label: Hashable = None, multiclass: str | None = "auto") -> Any:
        """A rate computed from the confusion matrix.

        Args:
            label: The one class to score.
            multiclass: The average over classes: `'macro'`, `'micro'`, `'weighted'`, or `None` for no average.
                `'auto'` scores class 1 of two classes, and is otherwise `'macro'`.

        Returns:
            A number, or with `multiclass=None` an array with one for each class.
        """
        check_names("multiclass average", [multiclass], AVERAGES)
        counts = self._counts()
        if multiclass == "micro" and label is None:
            return float(divide(*formula(Counts(*map(np.sum, counts))), undefined))
        rates = divide(*formula(counts), undefined)
        row = self._row_of(label, or_positive=multiclass == "auto")
        if row is not None:
            return float(rates[row])
        if multiclass is None:
            return rates
        present = (counts.tp + counts.fp + counts.fn > 0) | self._has_stated_classes | self._is_multilabel
        if not present.any():
            return undefined
        support = (counts.tp + counts.fn)[present]
        weights = support if multiclass == "weighted" and support.any() else None
        return float(np.average(rates[present], weights=weights))

    return method


def divide(above: Any, below: Any, undefined: float) -> Any:
    return np.divide(above, below, out=np.full(np.shape(above), undefined), where=below != 0)


class CountMetrics(Metrics):
    """The counts and rates that need no true negatives."""

    _has_stated_classes = False

    @property
    @abstractmethod
    def classes(self) -> np.ndarray:
        """The labels, in the order of per-class results."""

    @abstractmethod
    def total_population(self) -> float: ...

    @abstractmethod
    def _counts(self) -> Counts: ...

    @property
    def _is_multilabel(self) -> bool:
        return False

    true_positive = count_metric("true positives", lambda c: c.tp)
    false_positive = count_metric("false positives", lambda c: c.fp)
    false_negative = count_metric("false negatives", lambda c: c.fn)
    condition_positive = count_metric("items in the class", lambda c: c.tp + c.fn)
    prediction_positive = count_metric("items predicted in the class", lambda c: c.tp + c.fp)

    true_positive_rate = rate_metric(lambda c: (c.tp, c.tp + c.fn), "recall", "sensitivity", "tpr")
    false_negative_rate = rate_metric(lambda c: (c.fn, c.tp + c.fn), "miss_rate", "fnr")
    positive_predictive_value = rate_metric(lambda c: (c.tp, c.tp + c.fp), "precision", "ppv")
    false_discovery_rate = rate_metric(lambda c: (c.fp, c.tp + c.fp), "fdr")
    f1_score = rate_metric(lambda c: (2 * c.tp, 2 * c.tp + c.fp + c.fn), "f1", "f1s", "dice")
    jaccard = rate_metric(lambda c: (c.tp, c.tp + c.fp + c.fn), "iou", "jac")

    def _row_of(self, label: Any, or_positive: bool) -> int | None:
        """Where `label` stands among the classes; with no label, perhaps where class 1 of two does."""
        classes = self.classes.tolist()
        if label is None:
            return 1 if or_positive and not self._is_multilabel and classes in ([0, 1], [-1, 1]) else None
        check_names("class", [label], classes)
        return int(classes.index(label))
