"""What each kind of metric fetches from a model, and how it adds up over batches."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from batchflow_lite.errors import check_names
from batchflow_lite.models.base import FusableModel, HasClasses
from batchflow_lite.models.metrics import ClassificationMetrics, Metrics, RegressionMetrics
from batchflow_lite.models.metrics.base import match_shapes, refuse_items
from batchflow_lite.models.metrics.counts import CountMetrics
from batchflow_lite.models.metrics.labels import from_one_hot
from batchflow_lite.models.metrics.probabilities import ProbabilityMetrics
from batchflow_lite.pipeline.steps.collect import copy_rows, join_batches

METRIC_NAMES = ("loss", *ClassificationMetrics._names, *RegressionMetrics._names)
_LOWER_IS_BETTER = ("error", "false_", "negative_likelihood", "brier")


@runtime_checkable
class KerasMetric(Protocol):
    def reset_state(self) -> None: ...
    def get_config(self) -> Mapping[str, Any]: ...
    def __call__(self, targets: Any, predictions: Any) -> Any: ...


class Scored(NamedTuple):
    """A batch's values at the positions that count."""

    targets: Any
    result: Any
    weights: Any
    rows: int
    #: Whether each unit of the output is a label of its own. `None` if the model does not say.
    multilabel: bool | None = None


class Accumulator(ABC):
    """Adds up one fetch, for all the metrics that read it in one way."""

    def __init__(self, fetch: str, model: Any) -> None:
        self.fetch, self.model = fetch, model
        self.parts: list[Any] = []

    @abstractmethod
    def add(self, batch: Scored) -> None: ...

    @abstractmethod
    def result(self, metric: Any) -> float: ...


class Loss(Accumulator):
    def add(self, batch: Scored) -> None:
        if not math.isfinite(batch.result):
            raise FloatingPointError(f"The validation loss is {batch.result}. Check this batch for missing values.")
        self.parts.append((batch.result, batch.rows))

    def result(self, metric: Any) -> float:
        losses, sizes = zip(*self.parts, strict=True)
        return float(np.average(np.array(losses, float), weights=sizes))


class Rows(Accumulator):
    """For a function or a Keras metric, which gets all the items at once."""

    def add(self, batch: Scored) -> None:
        self.parts.append(copy_rows(batch[: 2 if batch.weights is None else 3], batch.rows))

    def result(self, metric: Any) -> float:
        return _call_metric(metric, *join_batches(self.parts))


class Compiled(Rows):
    """For the metrics of a Keras model's `compile`."""

    _scores: dict[str, float] | None = None

    def scores(self) -> dict[str, float]:
        if self._scores is None:
            self._scores = self.model.compiled_metrics()(*join_batches(self.parts))
        return self._scores

    def result(self, metric: Any) -> float:
        check_names("metric", [metric], [*METRIC_NAMES, *self.scores()])
        return self.scores()[metric]


class Named(Accumulator):
    """For the library's own metrics, which merge."""

    def add(self, batch: Scored) -> None:
        targets, result, weights, _, multilabel = batch
        if isinstance(result, tuple | dict):
            raise TypeError("The model has several outputs, so `metric` must be 'loss' or a function of them all.")
        metrics: Metrics
        if self.fetch == "labels":
            metrics = _classified(targets, result, weights, multilabel)
        elif self.fetch == "proba":
            metrics = _with_probabilities(_as_columns(targets, self.model), result, weights, multilabel)
        else:
            metrics = RegressionMetrics(targets, result, weights)
        if self.parts:
            self.parts[0].update(metrics)
        else:
            self.parts.append(metrics)

    def result(self, metric: Any) -> float:
        return float(self.parts[0].evaluate(metric))


def accumulator_for(metric: Any, model: Any) -> tuple[type[Accumulator], str]:
    """The kind of accumulator that a metric needs, and its fetch."""
    is_fusable = isinstance(model, FusableModel)
    if callable(metric):
        return Rows, _fetch_for_keras(metric) if is_fusable and _is_of_keras(metric) else "predictions"
    if metric == "loss":
        if not is_fusable:
            raise TypeError(f"{type(model).__name__} has no loss to monitor. Choose a metric, as in metric='mse'.")
        return Loss, "loss"
    if ClassificationMetrics._find(metric):
        return Named, "proba" if ProbabilityMetrics._find(metric) and not CountMetrics._find(metric) else "labels"
    if RegressionMetrics._find(metric):
        return Named, "predictions/scored" if is_fusable else "predictions"
    if is_fusable and _is_loss(metric):
        return Loss, metric
    check_names("metric", [] if is_fusable and model.compiled_metrics() else [metric], METRIC_NAMES)
    return Compiled, "predictions"


def is_higher_better(metric: Any) -> bool | None:
    """`None` for a metric that is not the library's own, of which that is not known."""
    if callable(metric) or _is_loss(metric):
        return None if callable(metric) else False
    method = ClassificationMetrics._find(metric) or RegressionMetrics._find(metric)
    return None if method is None else not any(word in method for word in _LOWER_IS_BETTER)


def _is_loss(name: str) -> bool:
    """The whole loss, that of one output, or a part that the model's own step returns."""
    return name.partition("/")[0] == "loss" or name.endswith("_loss")


def _is_of_keras(metric: Any) -> bool:
    return isinstance(metric, KerasMetric) or _is_built_in(metric)


def _is_built_in(metric: Any) -> bool:
    """Whether Keras defines it, or the function of which it is a partial."""
    return str(getattr(getattr(metric, "func", metric), "__module__", "")).startswith("keras.")


def _fetch_for_keras(metric: Any) -> str:
    """Probabilities, if its thresholds or its `from_logits=False` would misread logits."""
    if isinstance(metric, KerasMetric):
        config = metric.get_config()
    else:
        config = {name: each.default for name, each in inspect.signature(metric).parameters.items()}
    if "from_logits" in config:
        return "predictions" if config["from_logits"] else "proba"
    given = config.get("thresholds", config.get("threshold"))
    if given is not None or "thresholds" in config or "num_thresholds" in config:
        return "proba" if given is None or all(0 < each < 1 for each in np.ravel(given)) else "predictions"
    is_own = "fn" in config or not _is_built_in(metric)  # and so may expect logits
    return "predictions" if is_own else "predictions/scored"


def _call_metric(metric: Any, targets: Any, predictions: Any, weights: Any = None) -> float:
    """The score of a Keras metric or of a function."""
    is_keras = _is_of_keras(metric)
    if is_keras and isinstance(targets, np.ndarray) and targets.size == getattr(predictions, "size", None):
        predictions = predictions[:, None] if predictions.ndim == 1 else predictions
        targets = match_shapes(targets, predictions)
    if isinstance(metric, KerasMetric):
        metric.reset_state()
    elif is_keras:  # its functions give a value for each item
        values = np.asarray(metric(targets, predictions))
        return float(np.average(values.reshape(len(values), -1).mean(1), weights=weights))
    options = {}
    if weights is not None and "sample_weight" in inspect.signature(getattr(metric, "update_state", metric)).parameters:
        options = {"sample_weight": weights}
    elif weights is not None and (isinstance(weights, tuple | dict) or np.ptp(weights)):
        raise TypeError(
            "The items have sample weights, which `metric` would ignore. Give it a `sample_weight` parameter."
        )
    score = np.asarray(metric(targets, predictions, **options))
    if score.size != 1:
        raise ValueError(f"Expected one score from `metric`, found {score.size}. Make it return their average.")
    return float(score.item())


def _classified(targets: Any, result: Any, weights: Any, multilabel: bool | None) -> ClassificationMetrics:
    """`multilabel` is `None` for a plain class, whose result may be labels or probabilities."""
    targets, result = np.asarray(targets), np.asarray(result)
    is_scores = result.dtype.kind == "f" and (result.size > targets.size or (result != result.round()).any())
    if multilabel is None and is_scores:
        is_one_class = result.ndim > 1 and result.shape[-1] > 1 and np.allclose(result.sum(-1), 1)
        axis = -1 if is_one_class or result.size > targets.size else None
        return ClassificationMetrics(targets, result, axis=axis, weights=weights, keep_scores=False)
    if multilabel:
        targets, result, weights = _as_matrices(targets, result, weights)
    elif targets.ndim > result.ndim and targets.shape[-1] > 1:
        targets = from_one_hot(targets, -1)
    return ClassificationMetrics(targets, result, fmt="labels", multilabel=multilabel, weights=weights)


def _with_probabilities(targets: Any, result: Any, weights: Any, multilabel: bool | None) -> ClassificationMetrics:
    targets, result = np.asarray(targets), np.asarray(result)
    if multilabel is None:
        if result.dtype.kind != "f":
            raise TypeError("This metric needs probabilities, and the model's `predict` gave labels.")
        is_matrix = result.ndim > 1 and result.shape[-1] > 1 and result.shape == targets.shape
        multilabel = is_matrix and not np.allclose(result.sum(-1), 1, atol=1e-3)
    if multilabel:
        targets, result, weights = _as_matrices(targets, result, weights)
        return ClassificationMetrics(targets, result, multilabel=True, weights=weights, keep_scores=True)
    is_first = result.size > targets.size and result.shape[:-1] != targets.shape[: result.ndim - 1]
    axis = 1 if is_first else -1 if result.ndim > 1 else None
    return ClassificationMetrics(targets, result, axis=axis, multilabel=False, weights=weights, keep_scores=True)


def _as_matrices(targets: np.ndarray, result: np.ndarray, weights: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Multilabel values with a row for each position."""
    targets, result = (each.reshape(-1, result.shape[-1]) for each in (targets, result))
    return targets, result, None if weights is None else weights.repeat(len(result) // len(weights))


def _as_columns(targets: Any, model: Any) -> Any:
    """The labels as the numbers of their columns of probabilities."""
    if not isinstance(model, HasClasses) or np.size(targets) != len(targets):
        return targets
    is_class = np.reshape(targets, (-1, 1)) == model.classes_
    refuse_items(~is_class.any(1), np.ravel(targets), "has the label {}, which the model does not know.")
    return is_class.argmax(1)
