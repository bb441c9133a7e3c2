"""Scoring a model on another pipeline's batches, fed as `train_model` feeds it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import B, Expression, F
from batchflow_lite.models.base import SAMPLE_WEIGHTS, TARGETS, FusableModel, group, name_feeds
from batchflow_lite.models.metrics import ClassificationMetrics, Metrics, RegressionMetrics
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
        gather = _Gather(self._metric, self._kind, targets, isinstance(predict.fetches, list), origin=predict.origin)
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
        if (
            isinstance(self._metric, KerasMetric)
            and _takes_probabilities(self._metric)
            and isinstance(model, FusableModel)
        ):
            fetch = "proba"
        if not isinstance(model, FusableModel):
            return _plain_prediction(replace(step, feeds=feeds), model, fetch)
        if (weights := feeds.get("loss_weights", model.live_feeds.get("loss_weights"))) is not None:
            feeds["loss_weights"] = self._state.evaluate(weights, self._state.placeholder_batch("validation"))
        is_detailed = fetch != "loss" and can_fuse(model, "predict")
        fetches = [fetch, "loss/targets", "loss/mask", "loss/multilabel"] if is_detailed else fetch
        return replace(step, mode="predict", feeds=feeds, fetches=fetches, save_to=_RESULT), _targets_of(
            step.args, feeds
        )


def _takes_probabilities(metric: KerasMetric) -> bool:
    """Whether its thresholds, or its `from_logits=False`, would misread logits."""
    config = metric.get_config()
    if "from_logits" in config:
        return not config["from_logits"]
    thresholds = np.ravel(config.get("thresholds", config.get("threshold")) or 0.5)
    has_thresholds = "thresholds" in config or "num_thresholds" in config or config.get("threshold") is not None
    is_zero = config.get("thresholds", config.get("threshold")) == 0
    return has_thresholds and not is_zero and bool(((thresholds > 0) & (thresholds < 1)).all())


def _targets_of(args: tuple[Any, ...], feeds: Mapping[str, Any]) -> Any:
    given = [*args[1:2], *(feeds[name] for name in TARGETS if name in feeds)]
    if not given and "make_data" in feeds:
        return F(lambda made: next(made[name] for name in TARGETS if name in made))(F(feeds["make_data"])(B()))
    return given[0] if given else None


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
    #: Whether the result comes with what the loss knows: its targets, its mask, and whether it is multilabel.
    is_detailed: bool
    parts: list[Any] = field(default_factory=list)

    def bind(self, context: BindContext) -> BoundStep:
        binder, is_loss = context.binder(), self.metric == "loss"
        read_result = binder.reader(_RESULT)
        read_targets = binder.reader(None if is_loss else group(self.targets, Expression))

        def add(batch: Batch) -> Batch:
            result = read_result(batch)
            if not is_loss:
                self._add_predictions(read_targets(batch), result, len(batch))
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
        if isinstance(self.metric, KerasMetric):
            self.metric.reset_state()
        return float(self.metric(*join_batches(self.parts)))

    def _add_predictions(self, targets: Any, result: Any, rows: int) -> None:
        multilabel = None
        if self.is_detailed:
            result, own_targets, mask, multilabel = result
            targets = targets if np.isscalar(own_targets) else own_targets
            if np.ndim(mask):
                targets, result, rows = np.asarray(targets)[mask], result[mask], int(mask.sum())
        if not rows:
            return
        if self.kind is None:
            self.parts.append(copy_rows((targets, result), rows))
            return
        if isinstance(result, tuple | dict):
            raise TypeError("The model has several outputs, so `metric` must be 'loss' or a function of them all.")
        is_regression = self.kind is RegressionMetrics
        metrics = RegressionMetrics(targets, result) if is_regression else _classified(targets, result, multilabel)
        if self.parts:
            self.parts[0].update(metrics)
        else:
            self.parts.append(metrics)

    def __repr__(self) -> str:
        return "validate_model(...)"


def _classified(targets: Any, result: Any, multilabel: bool | None) -> ClassificationMetrics:
    """`multilabel` is `None` for a plain class, whose result may be labels or probabilities."""
    targets, result = np.asarray(targets), np.asarray(result)
    is_scores = result.dtype.kind == "f" and (result.size > targets.size or (result != result.round()).any())
    if multilabel is None and is_scores:
        is_one_class = result.ndim > 1 and result.shape[-1] > 1 and np.allclose(result.sum(-1), 1)
        return ClassificationMetrics(targets, result, axis=-1 if is_one_class or result.size > targets.size else None)
    if multilabel:
        targets, result = (each.reshape(-1, result.shape[-1]) for each in (targets, result))
    elif targets.ndim > result.ndim and targets.shape[-1] > 1:
        targets = from_one_hot(targets, -1)
    return ClassificationMetrics(targets, result, fmt="labels", multilabel=multilabel)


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
