"""Scoring a model on another pipeline's batches, fed as `train_model` feeds it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import B, Expression, F, Resource
from batchflow_lite.models.base import SAMPLE_WEIGHTS, TARGETS, FusableModel, group, name_feeds
from batchflow_lite.models.metrics import ClassificationMetrics, Metrics, RegressionMetrics
from batchflow_lite.models.metrics.base import match_shapes
from batchflow_lite.models.metrics.labels import from_one_hot
from batchflow_lite.pipeline.core import BasePipeline, BindContext, BoundStep, State, Step, state_of
from batchflow_lite.pipeline.engine.run import Run
from batchflow_lite.pipeline.steps.collect import copy_rows, join_batches
from batchflow_lite.pipeline.steps.models import ModelStep, can_fuse, training_steps
from batchflow_lite.rng import derive_seed

_RESULT = B("validation result")
_LOWER_IS_BETTER = ("error", "false_", "negative_likelihood")


@runtime_checkable
class KerasMetric(Protocol):
    def reset_state(self) -> None: ...
    def get_config(self) -> Mapping[str, Any]: ...
    def __call__(self, targets: Any, predictions: Any) -> Any: ...


class Scorer:
    """Computes one metric of a model that `state` trains.

    Args:
        state: The state of the training pipeline.
        name: The model's name.
        source: A dataset, or a pipeline with the steps that prepare its batches.
        metric: `'loss'`, the name of a metric, a Keras metric, or a function of all the targets and predictions.
    """

    def __init__(self, state: State, name: str, source: Any, metric: Any) -> None:
        self._state, self._metric = state, metric
        self.model = model = state.model(name)
        self._training = _training_step(state, name)
        self._other = _own_state(state, source)
        #: What the other pipeline stored with `lazy=True`.
        self.options = self._other.options
        self._kind: type[Metrics] | None = None
        if metric == "loss" and not isinstance(model, FusableModel):
            raise TypeError(f"{type(model).__name__} has no loss to watch. Name a metric, as in metric='mse'.")
        if not callable(metric) and metric != "loss":
            check_names("metric", [metric], ["loss", *ClassificationMetrics._names, *RegressionMetrics._names])
            self._kind = ClassificationMetrics if metric in ClassificationMetrics._names else RegressionMetrics

    @property
    def higher_is_better(self) -> bool | None:
        """`None` for a function, of which that is not known."""
        if self._kind is None:
            return None if callable(self._metric) else False
        return not any(word in self._kind._names[self._metric] for word in _LOWER_IS_BETTER)

    def __call__(self, batch_size: int, fuse: bool = True) -> float:
        predict, targets = self._prediction_step()
        known = targets, _fed(name_feeds((), self._training.feeds), SAMPLE_WEIGHTS)
        gather = _Gather(self._metric, self._kind, *known, isinstance(predict.fetches, list), origin=predict.origin)
        steps = (*self._other.plan.steps, _InScope(predict, self._state), _InScope(gather, self._state))
        self._other.cursor = Cursor(derive_seed(self._state.cursor.seed, "validation"))  # the same draws each time
        options: dict[str, Any] = {name: self.options[name] for name in ("prefetch", "target") if name in self.options}
        Run(self._other, steps, {**options, "batch_size": batch_size, "fuse": fuse}).complete()
        return gather.result()

    def _prediction_step(self) -> tuple[ModelStep, Any]:
        """The step that predicts, and an expression for the targets."""
        step, model = self._training, self.model
        feeds = name_feeds((), step.feeds)
        feeds.pop("learning_rate", None)
        fetch = "labels" if self._kind is ClassificationMetrics else "loss" if self._metric == "loss" else "predictions"
        if not isinstance(model, FusableModel):
            return _plain_prediction(replace(step, feeds=feeds), model, fetch)
        if self._kind is RegressionMetrics:
            fetch = "predictions/scored"
        elif _is_of_keras(self._metric):
            fetch = _fetch_for_keras(self._metric)
        if (weights := feeds.get("loss_weights", model.live_feeds.get("loss_weights"))) is not None:
            feeds["loss_weights"] = self._state.evaluate(weights, self._state.placeholder_batch("validation"))
        is_detailed = fetch != "loss" and can_fuse(model, "predict")
        fetches = [fetch, "loss/targets", "loss/mask", "loss/multilabel"] if is_detailed else fetch
        return replace(step, mode="predict", feeds=feeds, fetches=fetches, save_to=_RESULT), _targets_of(
            step.args, feeds
        )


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


def _targets_of(args: tuple[Any, ...], feeds: Mapping[str, Any]) -> Any:
    return args[1] if len(args) > 1 else _fed(feeds, TARGETS)


def _fed(feeds: Mapping[str, Any], names: Sequence[str]) -> Any:
    """An expression for the feed with one of these names, if there is one."""
    if "make_data" in feeds and not feeds.keys() & names:
        return F(lambda made: _fed(made, names))(F(feeds["make_data"])(B()))
    return next((feeds[name] for name in names if name in feeds), None)


def _plain_prediction(step: ModelStep, model: Any, fetch: str) -> tuple[ModelStep, Any]:
    """Pass a plain class's `predict` only what it takes. What is left over of `train`'s arguments is the targets."""
    parameters = inspect.signature(model.predict).parameters
    kinds = [each.kind for each in parameters.values()]
    required = [each for each in parameters.values() if each.default is each.empty and each.name != "fetches"]
    count = max(1, sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in required))
    args = step.args if inspect.Parameter.VAR_POSITIONAL in kinds else step.args[:count]
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    feeds = {name: each for name, each in step.feeds.items() if takes_any or name in (*parameters, "make_data")}
    left = [
        *step.args[len(args) :],
        *(each for name, each in step.feeds.items() if name not in (*feeds, *SAMPLE_WEIGHTS)),
    ]
    targets = left[0] if len(left) == 1 else _targets_of(step.args, step.feeds)
    if targets is None:
        raise ValueError("To compute a metric, train_model must be given `targets=` or `labels=`.")
    fetches = fetch if takes_any or "fetches" in parameters else None
    return replace(step, mode="predict", args=args, feeds=feeds, fetches=fetches, save_to=_RESULT), targets


@dataclass(frozen=True, eq=False, repr=False)
class _InScope(Step):
    """A step whose names are those of another pipeline."""

    step: Step
    state: State

    def bind(self, context: BindContext) -> BoundStep:
        return self.step.bind(replace(context, state=self.state))

    def __repr__(self) -> str:
        return repr(self.step)


@dataclass(frozen=True, eq=False, repr=False)
class _Gather(Step):
    """Gathers each batch's loss, or its targets and predictions at the positions that the loss counts."""

    metric: Any
    kind: type[Metrics] | None
    targets: Any
    weights: Any
    #: Whether the result comes with what the loss knows: its targets, its mask, and whether it is multilabel.
    is_detailed: bool
    parts: list[Any] = field(default_factory=list)

    def bind(self, context: BindContext) -> BoundStep:
        binder, is_loss = context.binder(), self.metric == "loss"
        read_result = binder.reader(_RESULT)
        read_targets = binder.reader(None if is_loss else group(self.targets, Expression))
        read_weights = binder.reader(None if is_loss else group(self.weights, Expression))
        needed = binder.effects_of(self.weights).names_read(Resource.BATCH) - {None}

        def add(batch: Batch) -> Batch:
            result = read_result(batch)
            if not is_loss:
                weights = read_weights(batch) if needed <= set(batch.components) else None  # only training has them
                self._add_predictions(read_targets(batch), weights, result, len(batch))
            elif math.isfinite(result):
                self.parts.append((result, len(batch)))
            else:
                raise FloatingPointError(f"The validation loss is {result}. Has this batch a missing value?")
            return batch

        return BoundStep(self, add, binder.effects, can_wait=True)

    def result(self) -> float:
        if not self.parts:
            raise ValueError("The validation pipeline left no item to score.")
        if self.kind is not None:
            return float(self.parts[0].evaluate(self.metric))
        if self.metric == "loss":
            losses, sizes = zip(*self.parts, strict=True)
            return float(np.average(np.array(losses, float), weights=sizes))
        return _call_metric(self.metric, *join_batches(self.parts))

    def _add_predictions(self, targets: Any, weights: Any, result: Any, rows: int) -> None:
        multilabel, mask = None, True
        if self.is_detailed:
            result, own_targets, mask, multilabel = result
            targets = targets if np.isscalar(own_targets) else own_targets
        if weights is None or np.isscalar(weights):
            weights = None
        elif not isinstance(weights, tuple | dict):  # which are those of several outputs
            weights = np.asarray(weights, float)
            weights = weights[..., 0] if weights.shape[1:][-1:] == (1,) else weights
            mask = (np.transpose(mask) & (weights != 0).T).T  # transposed, to broadcast over the last axes
            weights = np.broadcast_to(weights.T, mask.T.shape).T
        parts = (targets, result) if weights is None else (targets, result, weights)
        if np.ndim(mask):
            parts, rows = _select(copy_rows(parts, rows), mask), int(np.sum(mask))
        if not rows:
            return
        if self.kind is None:
            self.parts.append(copy_rows(parts, rows))
        else:
            self._add_metrics(multilabel, *parts)

    def _add_metrics(self, multilabel: bool | None, targets: Any, result: Any, weights: Any = None) -> None:
        if isinstance(result, tuple | dict):
            raise TypeError("The model has several outputs, so `metric` must be 'loss' or a function of them all.")
        if self.kind is RegressionMetrics:
            metrics: Metrics = RegressionMetrics(targets, result, weights)
        else:
            metrics = _classified(targets, result, weights, multilabel)
        if self.parts:
            self.parts[0].update(metrics)
        else:
            self.parts.append(metrics)

    def __repr__(self) -> str:
        return "validate_model(...)"


def _select(value: Any, mask: Any) -> Any:
    if isinstance(value, dict):
        return {key: _select(each, mask) for key, each in value.items()}
    return tuple(_select(each, mask) for each in value) if isinstance(value, tuple) else value[mask]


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
        raise ValueError(f"Expected one score from `metric`, found {score.size}. Have it average them.")
    return float(score.item())


def _classified(targets: Any, result: Any, weights: Any, multilabel: bool | None) -> ClassificationMetrics:
    """`multilabel` is `None` for a plain class, whose result may be labels or probabilities."""
    targets, result = np.asarray(targets), np.asarray(result)
    is_scores = result.dtype.kind == "f" and (result.size > targets.size or (result != result.round()).any())
    if multilabel is None and is_scores:
        is_one_class = result.ndim > 1 and result.shape[-1] > 1 and np.allclose(result.sum(-1), 1)
        axis = -1 if is_one_class or result.size > targets.size else None
        return ClassificationMetrics(targets, result, axis=axis, weights=weights)
    if multilabel:
        targets, result = (each.reshape(-1, result.shape[-1]) for each in (targets, result))
        weights = None if weights is None else weights.repeat(len(result) // len(weights))
    elif targets.ndim > result.ndim and targets.shape[-1] > 1:
        targets = from_one_hot(targets, -1)
    return ClassificationMetrics(targets, result, fmt="labels", multilabel=multilabel, weights=weights)


def _training_step(state: State, name: str) -> ModelStep:
    for step in training_steps(state.plan):
        if state.evaluate_constant(step.name, "A model's name") == name:
            return step
    raise ValueError(f"validate_model feeds {name!r} as train_model does, but no step trains it.")


def _own_state(state: State, source: Any) -> State:
    """A state of our own for the other pipeline, so that the user's is untouched."""
    pipeline = source.p if isinstance(source, Dataset) else source
    if not isinstance(pipeline, BasePipeline) or (other := state_of(pipeline)).dataset is None:
        raise TypeError("Expected a pipeline with a dataset to validate on, such as `dataset.validation >> template`.")
    if training_steps(other.plan):
        raise ValueError("The validation pipeline has a train_model step. Give it only the steps that prepare batches.")
    return state_of(other.pipeline << (state.config + other.config))
