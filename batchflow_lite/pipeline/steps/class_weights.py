"""`train_model(class_weight=...)`: each item's class as its sample weight."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Expression, Reader
from batchflow_lite.models.base import SAMPLE_WEIGHTS, group
from batchflow_lite.models.metrics.base import refuse_items
from batchflow_lite.pipeline.core import BindContext, BoundStep
from batchflow_lite.pipeline.steps.prepass import read_every_batch


def takes_class_weight(model: Any) -> bool:
    """Whether the model's own `train` has that parameter, and so deals with it."""
    return "class_weight" in inspect.signature(model.train).parameters


def with_class_weights(
    read_feeds: Reader, class_weight: Any, targets: Any, read_targets: Reader | None, context: BindContext
) -> Reader:
    """`read_feeds` with sample weights. `read_targets` is for targets that are not among the named feeds."""
    count = functools.partial(_count_batches, group(targets, Expression), list(context.earlier), context)
    unchecked: set[Any] = set()
    if isinstance(class_weight, str):
        check_names("class_weight", [class_weight], ["balanced"])
        find = functools.partial(_balanced, count)
    else:
        find = functools.partial(dict, _checked(class_weight))
        unchecked.update(class_weight)
    table = functools.cache(lambda: _Table(find()))  # at the first batch, so that `explain` counts nothing

    def read(batch: Batch) -> Any:
        feeds = read_feeds(batch)
        given = read_targets(batch) if read_targets else feeds.get("targets", feeds.get("labels"))
        labels = _labels(given)
        weights = table().weights_of(*labels)
        if unchecked and not labels[1]:
            _refuse_unknown_classes(unchecked, set(_count(*labels)), count)
            unchecked.clear()
        name = next((each for each in SAMPLE_WEIGHTS if each in feeds), SAMPLE_WEIGHTS[0])
        if feeds.get(name) is not None:
            own = np.asarray(feeds[name])
            weights = (weights.T * (own[..., 0] if own.ndim > weights.ndim and own.shape[-1] == 1 else own).T).T
        return {**feeds, name: weights}

    return read


class _Table:
    """A class that has no weight of its own has the weight 1."""

    def __init__(self, weights: Mapping[Any, float]) -> None:
        self._classes = np.array(sorted(weights))
        self._weights = np.array([weights[each] for each in sorted(weights)], float)

    def weights_of(self, labels: np.ndarray, is_one_hot: bool) -> np.ndarray:
        classes = self._classes
        if (labels.dtype.kind == "U") != (classes.dtype.kind == "U"):
            raise TypeError(
                f"`class_weight` has the class {classes.item(0)!r}, but the model is fed labels such as "
                f"{labels.item(0)!r}. Name the classes as they are after any encoding."
            )
        columns = np.arange(labels.shape[-1]) if is_one_hot else labels
        if is_one_hot:
            check_names("class in `class_weight`", classes.tolist(), range(len(columns)))
        places = classes.searchsorted(columns).clip(max=len(classes) - 1)
        weights = np.where(classes[places] == columns, self._weights[places], 1.0)
        return np.where(labels.any(-1), (labels * weights).sum(-1), 1.0) if is_one_hot else weights


def _checked(class_weight: Any) -> dict[Any, float]:
    if not isinstance(class_weight, Mapping) or not class_weight:
        raise TypeError(
            f"Expected 'balanced' or a dict such as {{0: 1, 1: 5}} as `class_weight`, found {class_weight!r}."
        )
    for label, weight in class_weight.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < np.inf:
            raise ValueError(f"Expected a weight of zero or more for the class {label!r}, found {weight!r}.")
    return dict(class_weight)


def _labels(targets: Any) -> tuple[np.ndarray, bool]:
    """The targets as labels or as one-hot rows, and whether they are such rows."""
    if targets is None:
        raise TypeError("`class_weight` needs the classes. Give train_model `targets=` or `labels=`.")
    if isinstance(targets, tuple | dict):
        raise TypeError("`class_weight` is for a model with one output. For several, give `sample_weight=` for each.")
    labels = np.asarray(targets)
    labels = np.array(labels.tolist()) if labels.dtype.kind in "OT" else labels
    if labels.ndim > 1 and labels.shape[-1] > 1:
        sums = labels.sum(-1, dtype=float)
        problem = (
            "has targets that sum to {}, so they are not one-hot. `class_weight` needs a label for each item, "
            "one-hot rows, or labels for each position with a last axis of length 1."
        )
        refuse_items(~(abs(sums - 1) < 0.01) & (sums != 0), sums, problem)
        return labels, True
    labels = labels[..., 0] if labels.ndim > 1 else labels
    if labels.dtype.kind == "f":
        refuse_items(
            labels != np.floor(labels), labels, "has the target {}, which is not a class label for `class_weight`."
        )
    return labels, False


def _count_batches(targets: Any, earlier: list[BoundStep], context: BindContext) -> Iterator[dict[Any, float]]:
    """The counts of the classes in each batch of the dataset. Raises `TypeError` where they cannot be read ahead."""
    if context.state.dataset is None:
        raise TypeError("class_weight='balanced' counts the classes in the dataset, but this pipeline has no dataset.")
    size = max(context.run.batch_sizes, default=1)
    return read_every_batch(context.state, targets, earlier, size, lambda values: _count(*_labels(values)))


def _refuse_unknown_classes(named: set[Any], seen: set[Any], count: Callable[[], Iterator[dict[Any, float]]]) -> None:
    """As in scikit-learn, a key may match no class only if every class has a weight. Reads no more than it must."""
    with suppress(TypeError):
        batches = count()
        while not named <= seen and (found := next(batches, None)) is not None:
            seen |= found.keys()
        if named - seen and seen - named:
            raise ValueError(
                f"`class_weight` has the class {min(named - seen)!r}, which is not in the training targets. "
                f"They have classes such as {sorted(seen)[:10]}. Name the classes as they are after any encoding."
            )


def _balanced(count_batches: Callable[[], Iterator[dict[Any, float]]]) -> dict[Any, float]:
    """Weights that give each class the same total, and the items a mean of 1."""
    counts = Counter[Any]()
    for found in count_batches():
        counts.update(found)
    counts = +counts
    return {label: counts.total() / (len(counts) * count) for label, count in counts.items()}


def _count(labels: np.ndarray, is_one_hot: bool) -> dict[Any, float]:
    if is_one_hot:
        return dict(enumerate(labels.reshape(-1, labels.shape[-1]).sum(0, dtype=float).tolist()))
    return dict(zip(*(each.tolist() for each in np.unique_counts(labels)), strict=True))
