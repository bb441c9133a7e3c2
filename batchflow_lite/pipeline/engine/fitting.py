"""`Pipeline.fit` and `Pipeline.inverse`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.pipeline.core import BindContext, BoundStep, Plan, State, Step
from batchflow_lite.pipeline.engine.run import Run
from batchflow_lite.pipeline.steps.column_readers import read_columns
from batchflow_lite.pipeline.steps.columns import FittedStep, Stack, with_formats
from batchflow_lite.pipeline.steps.models import training_steps
from batchflow_lite.tables.transforms import LEARNERS, Learner


def fit(pipeline: Any, plan: Plan, config: Config, dataset: Dataset, batch_size: int) -> Plan:
    """The plan with each step fitted on what the steps before it make of the dataset."""
    every = [step for step in plan.walk() if isinstance(step, FittedStep)]
    if not every:
        raise TypeError(
            "This pipeline has nothing to fit. `fit` learns columns' statistics; to train a model, use `run`."
        )
    if any(step.is_inverse or step not in plan.steps for step in every):
        raise TypeError("Fit the steps before you invert them, or put them under `*` or `@`.")
    steps, start = (
        [replace(each, formats=None) if isinstance(each, FittedStep | Stack) else each for each in plan.steps],
        0,
    )
    while (start := next((n for n in range(start, len(steps)) if isinstance(steps[n], FittedStep)), -1)) >= 0:
        earlier = Plan(
            plan.declarations, steps=tuple(steps[:start]), namespaces=plan.namespaces, batch_classes=plan.batch_classes
        )
        if training_steps(earlier):
            raise TypeError(
                "`fit` would train the model of an earlier step. Fit a pipeline of the preparing steps alone."
            )
        state = State(pipeline, earlier, dataset, config.copy())
        learners = [_Learn(step, _learners(step, state), origin=step.origin) for step in _independent(steps[start:])]
        Run(state, (*earlier.steps, *learners), {"batch_size": batch_size, "seed": 0}).complete()
        for each in learners:
            try:
                steps[start] = replace(each.step, fitted=tuple(learner.result() for learner in each.learners))
            except Exception as error:
                each.step.annotate_error(error)
                raise
            start += 1
    return replace(plan, steps=with_formats(steps, dataset))


def invert(plan: Plan) -> Plan:
    """The fitted steps, undone in reverse order."""
    others = [step for step in plan.steps if not isinstance(step, FittedStep)]
    if others or not plan.steps:
        found = f"{others[0]!r} has none" if others else "this pipeline has no steps"
        raise TypeError(f"Only encode, standardize, impute and transform have an inverse, and {found}.")
    return Plan(steps=tuple(step.inverse() for step in reversed(plan.steps) if isinstance(step, FittedStep)))


def _independent(steps: list[Step]) -> list[FittedStep]:
    """The leading fitted steps that read nothing of each other's, and so can learn in one pass."""
    found: list[FittedStep] = []
    for step in steps:
        written = {name for each in found for _, destinations in each.links for name in destinations}
        if not isinstance(step, FittedStep) or any(written.intersection(sources) for sources, _ in step.links):
            break
        found.append(step)
    return found


def _learners(step: FittedStep, state: State) -> list[Learner]:
    options = state.evaluate_constant(step.options, f"An option of {step.kind}")
    return [LEARNERS[step.kind](", ".join(sources), **options) for sources, _ in step.links]


@dataclass(frozen=True, eq=False, repr=False)
class _Learn(Step):
    step: FittedStep
    learners: list[Learner]

    def bind(self, context: BindContext) -> BoundStep:
        def learn(batch: Batch) -> Batch:
            for (sources, _), learner in zip(self.step.links, self.learners, strict=True):
                learner.add(read_columns(batch, sources))
            return batch

        return BoundStep(self, learn, Effects(reads={(Resource.BATCH, None)}))

    def __repr__(self) -> str:
        return repr(self.step)
