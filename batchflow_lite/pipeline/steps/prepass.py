"""Reading an expression for every item before a run, with only the steps that it needs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from batchflow_lite.data.batch import RunContext, index_of
from batchflow_lite.data.batch_factory import batch_factory
from batchflow_lite.errors import ItemError, SkipBatchException
from batchflow_lite.expressions import Resource
from batchflow_lite.pipeline.core import BindContext, BoundStep, State, Step, bind_all, run_all
from batchflow_lite.pipeline.core.plan import PipelineState
from batchflow_lite.pipeline.steps.combining import Join, Merge, Rebatch

#: Users' own steps get the run's batch size instead, since they may load large items.
_BATCH_SIZE = 4096

Value = TypeVar("Value")


def scratch_context(state: PipelineState) -> BindContext:
    """For steps that use the pipeline's data and models, and leave its variables and config as they are."""
    assert state.dataset is not None
    scratch = State(state.pipeline, state.plan, state.dataset, state.config.copy())
    scratch.models = state.models
    for name in state.variables.names:
        scratch.variables.declare(name, lambda: None)
    return BindContext(scratch, state.batch_class, RunContext(0, state.pipeline, state.dataset), state.dataset.index)


def read_every_batch(
    state: PipelineState, source: Any, earlier: Sequence[BoundStep], batch_size: int, convert: Callable[[Any], Value]
) -> Iterator[Value]:
    """The value of `source` after the `earlier` steps, for each batch in order that no step skips."""
    context, dataset = scratch_context(state), state.dataset
    assert dataset is not None
    binder = context.binder()
    read = binder.reader(source)
    steps = bind_all(_making(binder.effects.names_read(Resource.BATCH), earlier), context)
    effects = [binder.effects, *(each.effects for each in steps)]
    for name in {name for each in effects for name in each.names_read(Resource.VARIABLE)}:
        context.state.variables.values[name] = copy.deepcopy(state.variables.get(name))
    size = batch_size if any(each.runs_user_code for each in effects) else _BATCH_SIZE
    make, positions = batch_factory(dataset, context.batch_class, context.run), dataset.index.positions
    for number, start in enumerate(range(0, len(positions), size)):
        batch = make(positions[start : start + size], number)
        try:
            batch = run_all(steps, batch)
            yield convert(read(batch))
        except SkipBatchException:
            continue
        except ItemError as error:  # its row is one of this batch, and not of one of the run's
            error.item = index_of(batch).indices.item(error.row) if error.item is None else error.item
            raise


def _making(components: set[Any], earlier: Sequence[BoundStep]) -> tuple[Step, ...]:
    """Those of the earlier steps that these components may depend on. `None` stands for all components."""
    needed, kept = set(components), []
    for bound in reversed(earlier):
        effects, step, inner = bound.effects, bound.step, list(bound.step.walk())
        if isinstance(step, Merge):
            raise TypeError("The items that `merge` adds cannot be counted before the run. Pass explicit weights.")
        written, has_model = effects.names_written(Resource.BATCH), any(each.uses_model for each in inner)
        may_write = effects.runs_user_code and not has_model and not isinstance(step, Rebatch)
        if may_write or isinstance(step, Join) or written & (needed | {None}) or (written and None in needed):
            if any(getattr(each, "mode", None) == "train" for each in inner):
                raise TypeError(
                    "Targets that come from training cannot be counted before the run. Pass explicit weights."
                )
            kept.append(step)
            needed |= {None} if effects.runs_user_code else effects.names_read(Resource.BATCH)
    return tuple(reversed(kept))
