"""`Pipeline.fit`, `Pipeline.inverse` and `Pipeline.get_statistics`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.pipeline.core import BindContext, BoundStep, Plan, State, Step
from batchflow_lite.pipeline.engine.run import Run
from batchflow_lite.pipeline.steps.column_readers import read_column, read_columns
from batchflow_lite.pipeline.steps.columns import CalendarFeatures, ColumnStep, FittedStep, with_formats
from batchflow_lite.pipeline.steps.models import training_steps
from batchflow_lite.pipeline.steps.padding import PadSequences
from batchflow_lite.pipeline.steps.stacking import Stack, Unstack
from batchflow_lite.pipeline.steps.time_axes import time_axis_test, time_steps_of
from batchflow_lite.tables.transforms import LEARNERS, Learner, PerTimeStep, per_time_step, row_shape_after
from batchflow_lite.tables.values import is_ragged
from batchflow_lite.text.tokenization import TokenizationLearner

_LEARNERS: Mapping[str, Callable[..., Learner]] = {**LEARNERS, "tokenize": TokenizationLearner}


def fit(pipeline: Any, plan: Plan, config: Config, dataset: Dataset, batch_size: int) -> Plan:
    """The plan with each step fitted on what the steps before it make of the dataset."""
    every = [step for step in plan.walk() if isinstance(step, FittedStep)]
    if not every:
        raise TypeError(
            "This pipeline has nothing to fit. `fit` learns columns' statistics; to train a model, use `run`."
        )
    if any(step.is_inverse or step not in plan.steps for step in every):
        raise TypeError("Call `fit` first, and only then use `inverse`, `*` or `@` on these steps.")
    _refuse_scaled_padding(plan.steps)
    steps, start = [each.for_dataset(None) if isinstance(each, ColumnStep) else each for each in plan.steps], 0
    while (start := next((n for n in range(start, len(steps)) if _learns(steps[n])), -1)) >= 0:
        earlier = Plan(
            plan.declarations, steps=tuple(steps[:start]), namespaces=plan.namespaces, batch_classes=plan.batch_classes
        )
        if training_steps(earlier):
            raise TypeError(
                "`fit` would train the model of an earlier step. Fit a pipeline that has only the preprocessing steps."
            )
        state = State(pipeline, earlier, dataset, config.copy())
        learners = [_Learn(step, _learners(step, state), origin=step.origin) for step in _independent(steps[start:])]
        Run(state, (*earlier.steps, *learners), {"batch_size": batch_size, "seed": 0}).complete()
        for each in learners:
            try:
                steps[start] = each.result()
            except Exception as error:
                each.step.annotate_error(error)
                raise
            start += 1
    return replace(plan, steps=with_formats(steps, dataset))


def invert(plan: Plan) -> Plan:
    """The fitted steps and `stack`, undone in reverse order."""
    others = [step for step in plan.steps if not isinstance(step, ColumnStep | Unstack | PadSequences)]
    if others or not plan.steps:
        found = f"{others[0]!r} has none" if others else "this pipeline has no steps"
        raise TypeError(f"Only the fitted steps and `stack` have an inverse, and {found}.")
    undone: list[Step] = []
    row_shapes: dict[str, tuple[int, ...]] = {}
    for step in plan.steps:  # the other steps for columns leave nothing to undo
        if isinstance(step, FittedStep):
            undone.append(step.inverse())
            for (sources, destinations), fitted in zip(step.links, step.learnt(), strict=True):
                row_shapes |= dict.fromkeys(destinations, row_shape_after(fitted, row_shapes.get(sources[0], ())))
        elif isinstance(step, CalendarFeatures):
            row_shapes |= step.row_shapes
        elif isinstance(step, Stack):
            shapes = tuple(row_shapes.get(name, ()) for name in step.sources)
            undone.append(Unstack(step, shapes, origin=step.origin))
            row_shapes[step.destination] = (sum(map(math.prod, shapes)),)
        elif isinstance(step, Unstack):
            undone.append(step.stack)
    return Plan(steps=tuple(reversed(undone)))


def statistics(plan: Plan, name: str) -> dict[str, Any]:
    """A copy of what the steps that read or write a component have learnt."""
    steps = [step for step in plan.walk() if isinstance(step, FittedStep)]
    links = [pair for step in steps for pair in zip(step.links, step.learnt(), strict=True)]
    check_names("fitted column", [name], {each for link, _ in links for names in link for each in names})
    found: dict[str, Any] = {}
    # A step's inverse holds the same object as the step.
    for fitted in {id(fitted): fitted for link, fitted in links if any(name in names for names in link)}.values():
        if repeated := found.keys() & (own := fitted.statistics()):
            raise ValueError(f"Several steps have learnt the {min(repeated)} of {name!r}. Name the `dst` of one.")
        found |= own
    return copy.deepcopy(found)


def _refuse_scaled_padding(steps: Sequence[Step]) -> None:
    padded: set[str] = set()
    for step in steps:
        if isinstance(step, PadSequences):
            padded.update(step.destinations)
        elif isinstance(step, Stack) and padded.intersection(step.sources):
            padded.add(step.destination)
        elif isinstance(step, FittedStep) and step.kind == "standardize" and padded.intersection(step.sources):
            raise ValueError(f"{step!r} would include the padding in its statistics. Put it before pad_sequences.")


def _learns(step: Step) -> TypeGuard[FittedStep]:
    return isinstance(step, FittedStep) and not step.is_pretrained


def _independent(steps: list[Step]) -> list[FittedStep]:
    """The leading fitted steps that read nothing of each other's, and so can learn in one pass."""
    found: list[FittedStep] = []
    for step in steps:
        written = {name for each in found for _, destinations in each.links for name in destinations}
        if not _learns(step) or any(written.intersection(sources) for sources, _ in step.links):
            break
        found.append(step)
    return found


def _learners(step: FittedStep, state: State) -> list[Learner]:
    options = state.evaluate_constant(step.options, f"An option of {step.kind}")
    return [_LEARNERS[step.kind](", ".join(sources), **options) for sources, _ in step.links]


@dataclass(frozen=True, eq=False, repr=False)
class _Learn(Step):
    step: FittedStep
    learners: list[Learner]
    #: For each learner, whether its columns have a time axis, and if so its length.
    over_time: dict[int, bool] = field(default_factory=dict)
    steps: dict[int, int | None] = field(default_factory=dict)

    def bind(self, context: BindContext) -> BoundStep:
        has_time_axis = time_axis_test(time_steps_of(context.run.dataset), context)

        def is_sequence(name: str, values: np.ndarray) -> bool:
            return has_time_axis(name, values) or (self.step.kind == "standardize" and is_ragged(values))

        def learn(batch: Batch) -> Batch:
            for number, ((sources, _), learner) in enumerate(zip(self.step.links, self.learners, strict=True)):
                if number not in self.over_time:
                    self.over_time[number] = all(is_sequence(name, read_column(batch, name)) for name in sources)
                values = read_columns(batch, sources, over_time=self.over_time[number])
                if self.over_time[number]:
                    self.steps[number] = values.shape[1] if values.ndim > 1 else None
                    per_time_step(learner.add, ", ".join(sources), values)
                else:
                    learner.add(values)
            return batch

        return BoundStep(self, learn, Effects(reads={(Resource.BATCH, None)}))

    def result(self) -> FittedStep:
        learnt = (learner.result() for learner in self.learners)
        fitted = tuple(PerTimeStep(each, self.steps[n]) if n in self.steps else each for n, each in enumerate(learnt))
        return replace(self.step, fitted=fitted)

    def __repr__(self) -> str:
        return repr(self.step)
