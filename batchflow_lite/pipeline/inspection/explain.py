"""Telling users what is fused and compiled, and what prevents it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from batchflow_lite.data.batch import RunContext
from batchflow_lite.pipeline.core import BindContext, BoundStep, State
from batchflow_lite.pipeline.engine.bound_plan import BoundPlan
from batchflow_lite.pipeline.engine.fusion import Segment
from batchflow_lite.pipeline.engine.single_batch import batch_class_for
from batchflow_lite.pipeline.steps.models import ModelStep


class Text(str):
    """A string that a notebook or a prompt shows as it is, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def explain(state: State, callbacks: Sequence[str] = (), obstacle: str | None = None) -> Text:
    """The plan, with notes on how `run` would execute each step. `obstacle` is how its `callbacks` prevent fusion."""
    plan, notes, remarks = state.plan, {}, []
    try:
        notes = notes_on(dry_run(state), obstacle)
    except (ValueError, RuntimeError) as error:
        remarks.append(f"It cannot run yet: {error}")
    lines = ["Template with no dataset" if state.dataset is None else f"Pipeline on {state.dataset!r}"]
    lines += [f"    {each!r}" for each in plan.declarations]
    lines += [f"    before: {each!r}" for each in plan.before]
    for number, step in enumerate(plan.steps):
        lines += [f"{number + 1:>2}. {step!r}", *(f"      - {note}" for note in notes.get(number, ()))]
    lines += [f"    between batches: {each!r}" for each in plan.callbacks]
    lines += [f"    callback: {each}" for each in callbacks]
    lines += [f"    after: {each!r}" for each in plan.after]
    return Text("\n".join(lines + remarks))


def dry_run(state: State) -> BoundPlan:
    """Bind the steps to a stand-in for the state, so that the pipeline does not seem to have run."""
    stand_in = State(state.pipeline, state.plan, state.dataset, state.config)
    stand_in.models.held.update(state.models.held)
    stand_in.run = state.run or RunContext(0, total=1)
    index = None if state.dataset is None else state.dataset.index
    context = BindContext(
        stand_in, batch_class_for(state), RunContext(0), index, has_own_data=index is None, at_end=[], files=ExitStack()
    )
    return BoundPlan(state.plan.steps, stand_in, context, fuse=True)


def notes_on(bound_plan: BoundPlan, callback_obstacle: str | None = None) -> dict[int, list[str]]:
    """For the steps by their numbers, how this program runs them."""
    notes: dict[BoundStep, list[str]] = {}
    for bound in bound_plan.bound:
        if any(isinstance(step, ModelStep) for step in bound.step.walk()):
            is_alone = isinstance(bound.step, ModelStep)
            reason = (
                "the model's own `train` or `predict` handles one batch at a time"
                if is_alone
                else "it is in a pipeline that is repeated with `*` or made random with `@`"
            )
            notes[bound] = [f"not fused: {reason if bound_plan.fuses else 'this run handles one batch at a time'}"]
    notes |= {each: ["prefetched in workers"] for each in bound_plan.prefetched}
    notes |= {
        each: ["when the run ends"] for each in bound_plan.written if each.step in (bound_plan.context.at_end or ())
    }
    for segment in bound_plan.segments:
        obstacle = segment.obstacle or callback_obstacle or _exposure(segment, bound_plan)
        how = (
            "many batches are read at once"
            if bound_plan.reads_in_bulk
            else "batches are prepared one by one, and the model runs on many at once"
        )
        verdict = f"fused: {how}" if obstacle is None else f"not fused: {obstacle}"
        notes[segment.call] = [verdict, segment.call.model.describe_compilation(segment.call.mode)]
        notes |= {
            each: ["deferred until the model's results are ready"] for each in segment.followers if obstacle is None
        }
    return {number: notes[bound] for number, bound in enumerate(bound_plan.written) if bound in notes}


def _exposure(segment: Segment, bound_plan: BoundPlan) -> str | None:
    readers = [repr(each.step) for each in bound_plan.bound if each.effects.opaque]
    readers += [f"{bound_plan.context.batch_class.__name__}.__init__"] * bound_plan.has_own_constructor
    if segment.call.model.exposed and readers:
        return f"{readers[0]} could read your Keras model; if it does not, mark it with @action(pure=True)"
    return None
