"""Segmentation metrics, which count pixels or whole objects."""

from __future__ import annotations

from typing import Self

import numpy as np

from batchflow_lite.errors import import_extra
from batchflow_lite.models.metrics.base import as_items
from batchflow_lite.models.metrics.classification import ClassificationMetrics
from batchflow_lite.models.metrics.counts import CountMetrics, Counts
from batchflow_lite.models.metrics.labels import read_labels
from batchflow_lite.rows import Array


class SegmentationMetrics(ClassificationMetrics):
    """`iou`, `dice`, `accuracy` and the other classification metrics, over all pixels of all images.

    Args:
        targets: Masks of labels, or with an axis of classes.
        predictions: Probabilities, logits or labels for each pixel.
        fmt: What `predictions` are: `'proba'`, `'logits'` or `'labels'`.
        num_classes: As for `ClassificationMetrics`.
        axis: The axis of the classes. By default it is the last, if there are several scores for a pixel.
        threshold: As for `ClassificationMetrics`.
        ignore: A label, such as 255, whose pixels do not count.

    Examples:
        >>> from batchflow_lite.models.metrics import SegmentationMetrics
        >>> SegmentationMetrics([[[0, 1], [1, 0]]], [[[0, 1], [0, 0]]], fmt="labels").evaluate("iou")
        0.5
    """

    def __init__(
        self,
        targets: Array,
        predictions: Array,
        fmt: str = "proba",
        num_classes: int | None = None,
        axis: int | None = None,
        threshold: float = 0.5,
        ignore: int | None = None,
    ) -> None:
        targets, predictions = as_items(targets, "targets"), as_items(predictions, "predictions")
        axis = _class_axis(targets, predictions, fmt, axis)
        counted = None if ignore is None else targets != ignore
        targets = targets if counted is None else targets * counted
        self._start(*read_labels(targets, predictions, fmt, axis, threshold, num_classes)[:3], num_classes, counted)


class SegmentationMetricsByInstances(CountMetrics):
    """`recall`, `precision` and `f1` over objects: the connected regions of each class but the background, 0.

    A true object is found if enough of its pixels are predicted as its class. A predicted object that overlaps no
    true one of its class is a false positive.

    Args:
        targets: Masks of labels, or with an axis of classes.
        predictions: Probabilities, logits or labels for each pixel.
        fmt: What `predictions` are: `'proba'`, `'logits'` or `'labels'`.
        num_classes: As for `ClassificationMetrics`.
        axis: As for `SegmentationMetrics`.
        threshold: As for `ClassificationMetrics`.
        iot: The least share of a true object that must be predicted: the intersection over the target.

    Examples:
        >>> from batchflow_lite.models.metrics import SegmentationMetricsByInstances
        >>> SegmentationMetricsByInstances([[[1, 1, 0, 1]]], [[[1, 0, 0, 0]]], fmt="labels").evaluate("recall")
        0.5
    """

    def __init__(
        self,
        targets: Array,
        predictions: Array,
        fmt: str = "proba",
        num_classes: int | None = None,
        axis: int | None = None,
        threshold: float = 0.5,
        iot: float = 0.5,
    ) -> None:
        if not 0 < iot <= 1:
            raise ValueError(f"Expected `iot` above 0 and at most 1, found {iot!r}.")
        targets, predictions = as_items(targets, "targets"), as_items(predictions, "predictions")
        axis = _class_axis(targets, predictions, fmt, axis)
        true, predicted, found, _ = read_labels(targets, predictions, fmt, axis, threshold, num_classes)
        if true.ndim < 2 or true.dtype.kind != "i":
            raise ValueError(
                f"Expected a mask of class numbers for each item, found {true.dtype} of shape {true.shape}."
            )
        self._has_stated_classes = num_classes is not None
        labels = range(1, found) if found else np.setdiff1d(np.union1d(true, predicted), [0]).tolist()
        #: Each class's true positives, false positives and false negatives.
        self._objects = {label: _match(true == label, predicted == label, iot) for label in labels}

    def update(self, other: Self) -> None:
        self._check_mergeable(other)
        for label, counts in other._objects.items():
            self._objects[label] = self._objects.get(label, 0) + counts

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.total_population()} objects: F1 {self.f1_score():.4g}>"

    @property
    def classes(self) -> np.ndarray:
        """The labels other than the background, in the order of per-class results."""
        return np.array(sorted(self._objects) or [1])

    def total_population(self) -> float:
        """Count the true objects and the false positives.

        Returns:
            Their number.
        """
        return int(np.sum(self._counts()))

    def _counts(self) -> Counts:
        tp, fp, fn = np.array([self._objects.get(label, (0, 0, 0)) for label in self.classes.tolist()]).T
        return Counts(tp, fp, fn, 0 * tp)

    def _row_of(self, label: object, or_positive: bool) -> int | None:
        has_one = label is None and or_positive and len(self.classes) == 1
        return 0 if has_one else super()._row_of(label, or_positive=False)


def _class_axis(targets: np.ndarray, predictions: np.ndarray, fmt: str, axis: int | None) -> int | None:
    is_one_hot = targets.ndim > 3 and targets.shape[-1] > 1 and (targets.sum(-1) == 1).all()
    return -1 if axis is None and fmt != "labels" and (predictions.size > targets.size or is_one_hot) else axis


def _match(true: np.ndarray, predicted: np.ndarray, iot: float) -> np.ndarray:
    """The numbers of found, false and missed objects in a batch of binary masks."""
    ndimage = import_extra("scipy.ndimage", "images")
    neighbours = ndimage.generate_binary_structure(true.ndim, 1)
    neighbours[[0, 2]] = False  # no object spans two items
    (objects, count), (guesses, guessed) = (ndimage.label(each, neighbours) for each in (true, predicted))
    both = true & predicted
    covered, sizes = (np.bincount(objects[each], minlength=count + 1)[1:] for each in (both, true))
    found = np.count_nonzero(covered / sizes >= iot)
    return np.array([found, guessed - np.count_nonzero(np.bincount(guesses[both])), count - found])


#: BatchFlow's name for `SegmentationMetrics`.
SegmentationMetricsByPixels = SegmentationMetrics
