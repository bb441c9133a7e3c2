"""`validate_model`: scoring a model as it trains, stopping early, and restoring its best weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor, Walk, read_count
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import B, Expression, F
from batchflow_lite.expressions.names import Variable
from batchflow_lite.expressions.tree import describe
from batchflow_lite.models.metrics import ClassificationMetrics, Metrics, RegressionMetrics
from batchflow_lite.models.protocol import FusableModel, group
from batchflow_lite.models.snapshots import restore_weights, weights_of
from batchflow_lite.pipeline.collect import copy_rows, join_batches
from batchflow_lite.pipeline.model_steps import ModelStep
from batchflow_lite.pipeline.model_store import is_pipeline
from batchflow_lite.pipeline.plan import Bound, Plan, Setting, Step, Written
from batchflow_lite.pipeline.state import State
from batchflow_lite.rng import derive_seed

_RESULT = B("validation result")
_LOWER_IS_BETTER = ("error", "false_", "negative_likelihood")


@dataclass(frozen=True, eq=False, repr=False)
class Validate(Written):
    name: Any
    pipeline: Any
    save_to: Any
    metric: Any
    maximize: bool | None
    patience: Any
    min_delta: Any
    restore_best: bool
    every: Any
    batch_size: Any

    def __repr__(self) -> str:
        return f"validate_model({describe(self.name)}, metric={describe(self.metric)})"


@dataclass
class Progress:
    """How validation has gone so far. It outlives a run, so that a later one never replaces better weights."""

    #: The best score, negated if higher is better.
    best: float = math.inf
    weights: Any = None
    #: How many scores in a row have not been better.
    waited: int = 0


class Validator:
    """One `validate_model` during one run.

    Args:
        written: What the user wrote.
        progress: Where earlier scores are, and these go.
        state: The state of the training pipeline.
        walk: Its walk through the training data.
        run_all: Runs steps over the dataset of a state, with these options.
    """

    def __init__(
        self, written: Validate, progress: Progress, state: State, walk: Walk, run_all: Callable[..., None]
    ) -> None:
        self._written = written
        self._progress = progress
        self._state = state
        self._walk = walk
        self._run_all = run_all
        name, self._metric, self._patience, self._min_delta, self._every, batch_size = state.fixed(
            (written.name, written.metric, written.patience, written.min_delta, written.every, written.batch_size),
            "An option of validate_model",
        )
        read_count({"every": self._every}, "every", least=1)
        read_count({"patience": self._patience}, "patience", least=0)
        if self._min_delta < 0:
            raise ValueError(f"Expected `min_delta` of zero or more, found {self._min_delta}.")
        self._model = state.model(name)
        self._training = _training_step(state, name)
        self._store = state.binder().writer(written.save_to)
        self._other, stored = _other_state(state, state.evaluate(written.pipeline))
        self._options = {name: stored[name] for name in ("prefetch", "target") if name in stored}
        self._options["batch_size"] = batch_size or stored.get("batch_size") or walk.schedule.batch_size
        self._label = f"validation {getattr(self._metric, '__name__', self._metric)}"
        self._kind, self._sign = self._read_metric()
        self._due = walk.next_multiple(self._every)

    @property
    def wants_stop(self) -> bool:
        return self._patience is not None and self._progress.waited >= max(self._patience, 1)

    def due(self) -> float:
        return self._due

    def visit(self) -> None:
        self._due = self._walk.next_multiple(self._every)
        try:
            score = self._score()
        except Exception as error:
            self._written.blame(error)
            raise
        state, progress = self._state, self._progress
        self._store(state.enrol_lone(Batch(0)), score)
        if isinstance(self._written.save_to, Variable):
            name = state.fixed(self._written.save_to._name, "A variable's name")
            state.stored_at.setdefault(name, []).append(state.cursor.batch)
        state.readings[self._label] = score
        progress.waited += 1
        if self._sign * score < progress.best - self._min_delta:
            progress.best, progress.waited = self._sign * score, 0
            progress.weights = weights_of(self._model) if self._written.restore_best else None

    def finish(self) -> None:
        """Score any steps since the last validation, and put the best weights in place."""
        if self._walk.done >= self._due or self._walk.done != self._walk.previous_multiple(self._every):
            self.visit()
        if self._progress.weights is not None:
            restore_weights(self._model, self._progress.weights)

    def _read_metric(self) -> tuple[type[Metrics] | None, int]:
        """The class that computes the metric, if it is a built-in one, and -1 if higher is better."""
        metric, maximize, kind = self._metric, self._written.maximize, None
        if callable(metric) and maximize is None:
            raise TypeError("With a function as `metric`, say whether higher is better: maximize=True or False.")
        if metric == "loss" and not isinstance(self._model, FusableModel):
            raise TypeError(f"{type(self._model).__name__} has no loss to watch. Name a metric, as in metric='mse'.")
        if not callable(metric) and metric != "loss":
            check_names("metric", [metric], ["loss", *ClassificationMetrics._names, *RegressionMetrics._names])
            kind = ClassificationMetrics if metric in ClassificationMetrics._names else RegressionMetrics
            if maximize is None:
                maximize = not any(word in kind._names[metric] for word in _LOWER_IS_BETTER)
        return kind, -1 if maximize else 1

    def _score(self) -> float:
        fetch = "loss" if self._metric == "loss" else "labels" if self._kind is ClassificationMetrics else "predictions"
        feeds = {name: value for name, value in self._training.feeds.items() if name != "learning_rate"}
        predict = replace(self._training, mode="predict", feeds=feeds, fetches=fetch, save_to=_RESULT)
        score = _Score(
            None if fetch == "loss" else _targets_of(self._training), self._kind, origin=self._written.origin
        )
        steps = (*self._other.plan.steps, _InScope(predict, self._state), _InScope(score, self._state))
        self._other.cursor = Cursor(derive_seed(self._state.cursor.seed, "validation"))  # the same draws each time
        self._run_all(self._other, steps, self._options)
        return score.result(self._metric)


@dataclass(frozen=True, eq=False, repr=False)
class _InScope(Step):
    """A step whose names are those of another pipeline."""

    step: Step
    state: State

    def bind(self, setting: Setting) -> Bound:
        return self.step.bind(replace(setting, state=self.state))

    def __repr__(self) -> str:
        return repr(self.step)


@dataclass(frozen=True, eq=False, repr=False)
class _Score(Step):
    """Gathers each batch's loss or predictions."""

    targets: Any
    kind: Any
    parts: list[Any] = field(default_factory=list)

    def bind(self, setting: Setting) -> Bound:
        binder = setting.binder()
        read_result, read_targets = binder.reader(_RESULT), binder.reader(group(self.targets, Expression))

        def add(batch: Batch) -> Batch:
            result, targets = read_result(batch), read_targets(batch)
            if self.targets is None:
                if not math.isfinite(result):
                    raise FloatingPointError(f"The validation loss is {result}. Has this batch a missing value?")
                self.parts.append((result, len(batch)))
            elif self.kind is None:
                self.parts.append(copy_rows((targets, result), len(batch)))
            elif self.parts:
                self.parts[0].update(self._metrics(targets, result))
            else:
                self.parts.append(self._metrics(targets, result))
            return batch

        return Bound(self, add, binder.effects, can_wait=True)

    def result(self, metric: Any) -> float:
        if not self.parts:
            raise ValueError("The validation pipeline skipped every batch.")
        if self.kind is not None:
            return float(self.parts[0].evaluate(metric))
        if self.targets is not None:
            return float(metric(*join_batches(self.parts)))
        losses, sizes = zip(*self.parts, strict=True)
        return float(np.average(np.array(losses, float), weights=sizes))

    def _metrics(self, targets: Any, result: Any) -> Metrics:
        if isinstance(result, tuple | dict):
            raise TypeError("The model has several outputs, so `metric` must be 'loss' or a function of them all.")
        if self.kind is RegressionMetrics:
            return RegressionMetrics(targets, result)
        is_one_hot = np.ndim(targets) > np.ndim(result) and np.shape(targets)[-1] > 1
        return ClassificationMetrics(np.argmax(targets, -1) if is_one_hot else targets, result, fmt="labels")

    def __repr__(self) -> str:
        return "validate_model(...)"


def _training_step(state: State, name: str) -> ModelStep:
    for step in training_steps(state.plan):
        if state.fixed(step.name, "A model's name") == name:
            return step
    raise ValueError(f"validate_model feeds {name!r} as train_model does, but no step trains it.")


def training_steps(plan: Plan) -> list[ModelStep]:
    """The `train_model` steps of a plan."""
    return [step for step in plan.walk() if isinstance(step, ModelStep) and step.mode == "train"]


def trained_models(state: State) -> dict[str, Any]:
    """The models that a pipeline trains, by name."""
    names = sorted({state.fixed(step.name, "A model's name") for step in training_steps(state.plan)})
    return {name: state.model(name) for name in names}


def _targets_of(step: ModelStep) -> Any:
    feed_dict = step.feeds.get("feed_dict")
    named = {**(feed_dict if isinstance(feed_dict, Mapping) else {}), **step.feeds}
    for targets in (*step.args[1:2], named.get("targets"), named.get("labels")):
        if targets is not None:
            return targets
    if "make_data" in named:
        return F(lambda feeds: feeds["targets" if "targets" in feeds else "labels"])(F(named["make_data"])(B()))
    raise ValueError("To watch a metric, train_model must be given `targets=` or `labels=`.")


def _other_state(state: State, source: Any) -> tuple[State, Mapping[str, Any]]:
    """A state of our own for the validation pipeline, so that the user's is untouched, and its stored options."""
    pipeline = source.p if isinstance(source, Dataset) else source
    if not is_pipeline(pipeline) or pipeline.dataset is None:
        raise TypeError("Expected a pipeline with a dataset to validate on, such as `dataset.validation >> template`.")
    if training_steps(pipeline._plan):
        raise ValueError("The validation pipeline has a train_model step. Give it only the steps that prepare batches.")
    return (pipeline << (state.config + pipeline.config))._state, pipeline._options
