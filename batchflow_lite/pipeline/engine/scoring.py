"""Scoring a model on another pipeline's batches, fed as `train_model` feeds it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor
from batchflow_lite.data.splits import refuse_missing_part
from batchflow_lite.expressions import B, Expression, Resource
from batchflow_lite.models.base import SAMPLE_WEIGHTS, FusableModel, group, name_feeds
from batchflow_lite.pipeline.core import BasePipeline, BindContext, BoundStep, Callback, State, Step, state_of
from batchflow_lite.pipeline.engine.accumulators import Accumulator, Compiled, Loss, Scored, accumulator_for
from batchflow_lite.pipeline.engine.run import Run
from batchflow_lite.pipeline.steps.actions import Update
from batchflow_lite.pipeline.steps.collect import copy_rows
from batchflow_lite.pipeline.steps.models import ModelStep, can_fuse, feed_named, targets_of, training_steps
from batchflow_lite.rng import derive_seed

#: What the loss knows: its targets, its mask, and whether it is multilabel.
_DETAILS = ("loss/targets", "loss/mask", "loss/multilabel")


class Scorer:
    """Computes metrics of a model in one pass.

    Args:
        state: The state of the pipeline that has the model.
        name: The model's name.
        source: A dataset, or a pipeline with the steps that prepare its batches.
        metrics: `'loss'`, the name of a metric, a Keras metric, or a function of all the targets and predictions; or a
            list or dict of these.
        feeds: The model's feeds. By default, those of the step that trains it.
    """

    def __init__(self, state: State, name: str, source: Any, metrics: Any, feeds: Mapping[str, Any] = {}) -> None:
        self._state, self.name = state, name
        self.model = state.model(name)
        self._step = ModelStep("predict", name, (), dict(feeds)) if feeds else _training_step(state, name)
        self._other = _own_state(state, source)
        #: What the other pipeline stored with `lazy=True`.
        self.options = self._other.options
        self.metrics = metrics_by_name(metrics)
        self._needs = {key: accumulator_for(each, self.model) for key, each in self.metrics.items()}
        #: What else to compute for the logs of Keras's callbacks.
        self._logged: list[tuple[type[Accumulator], str]] = []

    def log_as_fit(self, has_loss: bool) -> None:
        """Also compute what Keras's `fit` does: the loss and the compiled metrics."""
        self._logged = [(Loss, "loss")] * has_loss + [(Compiled, "predictions")] * bool(self.model.compiled_metrics())

    def __call__(self, batch_size: int, fuse: bool = True, callbacks: Sequence[Callback] = ()) -> dict[str, float]:
        self._accumulators = {need: need[0](need[1], self.model) for need in (*self._needs.values(), *self._logged)}
        steps = (*self._other.plan.steps, *(_InScope(each, self._state) for each in self._scoring_steps()))
        self._other.cursor = Cursor(derive_seed(self._state.cursor.seed, "validation"))  # the same draws each time
        options: dict[str, Any] = {name: self.options[name] for name in ("prefetch", "target") if name in self.options}
        Run(self._other, steps, {**options, "batch_size": batch_size, "fuse": fuse}, callbacks).complete()
        if not all(each.parts for each in self._accumulators.values()):
            raise ValueError("The validation pipeline produced no items to score.")
        scores = {key: self._accumulators[need].result(self.metrics[key]) for key, need in self._needs.items()}
        logged = self.loss_so_far()
        for each in self._accumulators.values():
            logged |= each.scores() if isinstance(each, Compiled) else {}
        return scores | {key: each for key, each in logged.items() if key not in scores}

    def loss_so_far(self) -> dict[str, float]:
        """The loss of the pass under way, if it is computed."""
        loss = self._accumulators.get((Loss, "loss"))
        return {"loss": loss.result("loss")} if loss is not None and loss.parts else {}

    def _scoring_steps(self) -> list[Step]:
        model, accumulators = self.model, list(self._accumulators.values())
        feeds = name_feeds((), self._step.feeds)
        weights, fetches = feed_named(feeds, SAMPLE_WEIGHTS), list(dict.fromkeys(each.fetch for each in accumulators))
        step = replace(self._step, feeds=feeds)
        for name in ("learning_rate", "class_weight"):
            feeds.pop(name, None)
        if not isinstance(model, FusableModel):
            steps, targets = _plain_prediction(step, model, fetches)
        else:
            if (factors := feeds.get("loss_weights", model.live_feeds.get("loss_weights"))) is not None:
                feeds["loss_weights"] = self._state.evaluate(factors, self._state.placeholder_batch("validation"))
            step, targets = replace(step, mode="predict"), targets_of(step.args, feeds)
            if can_fuse(model, "predict"):
                fetches += () if all(isinstance(each, Loss) for each in accumulators) else _DETAILS
                steps = [replace(step, fetches=fetches, save_to=_place("results"))]
                return [*steps, _Gather(accumulators, tuple(fetches), _place("results"), targets, weights)]
            steps = [replace(step, fetches=each, save_to=_place(each)) for each in fetches]
        return [*steps, _Gather(accumulators, tuple(fetches), list(map(_place, fetches)), targets, weights)]


def metrics_by_name(metrics: Any) -> dict[str, Any]:
    """One metric or several, by the names that their scores get."""
    named = dict(metrics) if isinstance(metrics, Mapping) else {}
    for number, each in enumerate([] if named else metrics if isinstance(metrics, list | tuple) else [metrics]):
        inner = getattr(each, "func", each)  # of a partial
        name = str(getattr(inner, "__name__", getattr(inner, "name", inner)))
        named[f"{name} {number}" if name in named else name] = each
    if not named or not all(isinstance(each, str) or callable(each) for each in named.values()):
        raise TypeError(f"Expected a metric's name, a function, or a list of them, found {metrics!r}.")
    return named


def as_asked(scores: Mapping[str, float], metrics: Any) -> Any:
    """A number for one metric, and a dict for a list or dict of them."""
    asked = {name: scores[name] for name in metrics_by_name(metrics)}
    return asked if isinstance(metrics, list | tuple | Mapping) else next(iter(asked.values()))


def _place(fetch: str) -> Expression:
    return B(f"validation {fetch}")


def _plain_prediction(step: ModelStep, model: Any, fetches: Sequence[str]) -> tuple[list[Step], Any]:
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
    targets = left[0] if len(left) == 1 else targets_of(step.args, step.feeds)
    if targets is None:
        raise ValueError("To compute a metric, train_model must be given `targets=` or `labels=`.")
    step, places = replace(step, mode="predict", args=args, feeds=feeds), [_place(each) for each in fetches]
    if takes_any or "fetches" in parameters:
        return [replace(step, fetches=each, save_to=_place(each)) for each in fetches], targets
    copies = [Update(each, places[0], origin=step.origin) for each in places[1:]]
    return [replace(step, fetches=None, save_to=places[0]), *copies], targets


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

    accumulators: list[Accumulator]
    fetches: tuple[str, ...]
    #: An expression for a list with the value of each fetch.
    results: Any
    targets: Any
    weights: Any

    def bind(self, context: BindContext) -> BoundStep:
        binder = context.binder()
        losses = [each for each in self.accumulators if isinstance(each, Loss)]
        others = [each for each in self.accumulators if each not in losses]
        read_results = binder.reader(self.results)
        read_targets = binder.reader(group(self.targets, Expression) if others else None)
        read_weights = binder.reader(group(self.weights, Expression) if others else None)
        needed = binder.effects_of(self.weights).names_read(Resource.BATCH) - {None}

        def add(batch: Batch) -> Batch:
            results, rows = dict(zip(self.fetches, read_results(batch), strict=True)), len(batch)
            for loss in losses:
                loss.add(Scored(None, results[loss.fetch], None, rows))
            if others:
                weights = read_weights(batch) if needed <= set(batch.components) else None  # only training has them
                targets = read_targets(batch)
                for each in others:
                    if (scored := _counted(targets, results[each.fetch], weights, rows, results)).rows:
                        each.add(scored)
            return batch

        return BoundStep(self, add, binder.effects, can_wait=True)

    def __repr__(self) -> str:
        return "validate_model(...)"


def _counted(targets: Any, result: Any, weights: Any, rows: int, details: Mapping[str, Any]) -> Scored:
    """Leave out the positions that are masked or have no weight."""
    mask, own_targets = details.get("loss/mask", True), details.get("loss/targets", False)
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
    return Scored(parts[0], parts[1], None if weights is None else parts[-1], rows, details.get("loss/multilabel"))


def _select(value: Any, mask: Any) -> Any:
    if isinstance(value, dict):
        return {key: _select(each, mask) for key, each in value.items()}
    return tuple(_select(each, mask) for each in value) if isinstance(value, tuple) else value[mask]


def _training_step(state: State, name: str) -> ModelStep:
    for step in training_steps(state.plan):
        if state.evaluate_constant(step.name, "A model's name") == name:
            return step
    raise ValueError(
        f"{name!r} is scored on the inputs and targets of train_model, but no step trains it. "
        "Add one, or give evaluate_model `inputs=` and `targets=`."
    )


def _own_state(state: State, source: Any) -> State:
    """A state of our own for the other pipeline, so that the user's is untouched."""
    refuse_missing_part(source)
    pipeline = source.p if isinstance(source, Dataset) else source
    if not isinstance(pipeline, BasePipeline) or (other := state_of(pipeline)).dataset is None:
        raise TypeError("Expected a pipeline with a dataset to validate on, such as `dataset.validation >> template`.")
    if training_steps(other.plan):
        raise ValueError("The validation pipeline has a train_model step. Give it only the steps that prepare batches.")
    return state_of(other.pipeline << (state.config + other.config))
