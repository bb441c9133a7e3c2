"""Reading class labels from probabilities, logits or labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchflow_lite.errors import check_names
from batchflow_lite.models.metrics.base import as_items, match_shapes, refuse_items

#: Labels are counted in lots of about this many, which is far faster than batch by batch. More are counted at once.
CHUNK_SIZE = 4096


def read_labels(
    targets: Any,
    predictions: Any,
    fmt: str,
    axis: int | None,
    threshold: float,
    num_classes: int | None,
    multilabel: bool | None = None,
) -> tuple[np.ndarray, np.ndarray, int | None, int | None]:
    """True and predicted labels of equal shape, and the number and the axis of the classes where the input has them."""
    check_names("format", [fmt], ("proba", "logits", "labels"))
    targets, predictions = as_items(targets, "targets"), as_items(predictions, "predictions")
    if predictions.dtype.kind == "f":
        refuse_items(np.isnan(predictions), predictions, "has the prediction {}, which is not a number.")
    is_matrix = axis is None and predictions.ndim == 2
    if is_matrix and fmt != "labels" and targets.size == len(predictions):
        axis = -1  # one label against a row of scores can mean nothing else
    elif is_matrix and multilabel is None and fmt == "proba" and _are_distributions(predictions, targets):
        raise ValueError(
            "Each row of the targets and predictions sums to 1, which looks like multiclass data. "
            "Pass axis=-1, or multilabel=True."
        )

    found = class_axis = None
    if axis is not None and predictions.ndim > 1 and predictions.shape[axis] > 1:
        if axis % predictions.ndim == 0:
            raise ValueError(f"`axis` is the axis of the classes, but axis {axis} is that of the items.")
        found, class_axis = predictions.shape[axis], axis
        targets = from_one_hot(targets, axis) if targets.shape == predictions.shape else targets
        predictions = _best_class(predictions, fmt, axis, threshold)
    elif fmt != "labels":
        found = 2
        if fmt == "proba":
            problem = "has the prediction {}, which is not a probability. Pass fmt='logits' or fmt='labels'."
            refuse_items((predictions < 0) | (predictions > 1), predictions, problem)
        predictions = predictions >= (threshold if fmt == "proba" else _logit(threshold))
    if None not in (found, num_classes) and found != num_classes:
        raise ValueError(f"Expected scores for num_classes={num_classes}, found {found}. Is `axis` right?")

    classes = num_classes or found
    targets = _check(match_shapes(targets, predictions), "label", classes)
    predictions = _check(predictions, "predicted label", None if found else classes)
    if (targets.dtype.kind == "U") != (predictions.dtype.kind == "U"):
        raise TypeError(f"Cannot compare labels such as {targets.flat[0]!r} with {predictions.flat[0]!r}.")
    return targets, predictions, classes, class_axis


def from_one_hot(targets: np.ndarray, axis: int) -> np.ndarray:
    """The class of each row. Rows may be smoothed or mixed, but must sum to 1."""
    sums = targets.sum(axis, dtype=np.float32)
    advice = "If an item can have no class or several, leave out `axis` to get multilabel scores."
    refuse_items(~(np.abs(sums - 1) < 0.01), sums, f"has one-hot targets that sum to {{}}, not 1. {advice}")
    return np.asarray(targets.argmax(axis))


def _are_distributions(*matrices: np.ndarray) -> bool:
    return all(each.ndim == 2 and each.shape[1] > 1 and np.allclose(each.sum(1), 1) for each in matrices)


def _best_class(scores: np.ndarray, fmt: str, axis: int, threshold: float) -> np.ndarray:
    if scores.shape[axis] > 2 or threshold == 0.5:
        return np.asarray(scores.argmax(axis))
    negative, positive = np.moveaxis(scores, axis, 0)
    return np.asarray(positive - negative >= _logit(threshold) if fmt == "logits" else positive >= threshold)


def _logit(probability: float) -> float:
    with np.errstate(divide="ignore"):
        return float(np.log(probability) - np.log1p(-probability))


def _check(labels: np.ndarray, role: str, classes: int | None) -> np.ndarray:
    """The labels as integers or strings, copied if they will wait to be counted."""
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "UST":
        if classes is not None:
            raise TypeError(f"Expected class numbers from 0 to {classes - 1}, found the {role} {labels.flat[0]!r}.")
        return np.array(labels.tolist(), str)
    if labels.dtype.kind == "f":
        fractional = ~np.isfinite(labels) | (labels != np.floor(labels))
        refuse_items(fractional, labels, f"has the {role} {{}}, which is not a whole number.")
    if classes is not None:
        outside = (labels < 0) | (labels >= classes)
        refuse_items(outside, labels, f"has the {role} {{}}, outside the classes 0 to {classes - 1}.")
    return labels.astype(np.int64, copy=labels.size <= CHUNK_SIZE)
