"""Segmentation metrics, which count each pixel as an item."""

from __future__ import annotations

from batchflow_lite.models.metrics.base import as_items
from batchflow_lite.models.metrics.classification import ClassificationMetrics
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
        is_one_hot = targets.ndim > 3 and targets.shape[-1] > 1 and (targets.sum(-1) == 1).all()
        if axis is None and fmt != "labels" and (predictions.size > targets.size or is_one_hot):
            axis = -1
        counted = None if ignore is None else targets != ignore
        targets = targets if counted is None else targets * counted
        self._start(*read_labels(targets, predictions, fmt, axis, threshold, num_classes), num_classes, counted)


#: BatchFlow's name for it.
SegmentationMetricsByPixels = SegmentationMetrics
