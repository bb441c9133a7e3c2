"""Deciding which model steps can wait in a queue without anyone seeing the difference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.binder import SETTINGS
from batchflow_lite.pipeline.core import BoundStep
from batchflow_lite.pipeline.steps.models import BoundModelStep, ModelStep


@dataclass
class Segment:
    """A model step, and the built-in steps right after it that wait with it for its results."""

    call: BoundModelStep
    followers: list[BoundStep]
    #: Why it must run a batch at a time, if it must.
    obstacle: str | None

    @property
    def waiting(self) -> Effects:
        """The effects of all that waits."""
        return Effects.of([self.call.storing, *(each.effects for each in self.followers)])

    @property
    def components_read(self) -> list[str]:
        """The components that must be kept for the steps that wait."""
        read: set[str] = set()
        written: set[str] = set()
        for effects in (self.call.storing, *(each.effects for each in self.followers)):
            read |= _names(Resource.BATCH, effects.reads) - written
            written |= _names(Resource.BATCH, effects.writes)
        return sorted(read)

    @property
    def variables(self) -> set[str]:
        """The variables that no one else may use while steps wait."""
        return _names(Resource.VARIABLE, self.waiting.touches)


def find_segments(steps: Sequence[BoundStep]) -> list[Segment]:
    """A segment for each step of a model that can fuse."""
    everything = Effects.of(each.effects for each in steps)
    config_may_change = everything.runs_user_code or any(kind in SETTINGS for kind, _ in everything.writes)
    segments = []
    for number, call in enumerate(steps):
        if isinstance(call, BoundModelStep):
            followers = _deferred_steps(call, steps[number + 1 :], config_may_change)
            segment = Segment(call, followers, None)
            segment.obstacle = _unfusable_reason(segment, steps[:number], steps[number + 1 + len(followers) :])
            segments.append(segment)
    # What runs ahead of a waiting step must be undone if that step fails, and only waiting models can be.
    waiting = [each.call for each in segments if each.obstacle is None]
    if other := next((each for each in steps if each not in waiting and _trains(each)), None):
        for segment in segments:
            segment.obstacle = segment.obstacle or f"{other.step!r} trains on one batch at a time"
    return segments


def _trains(bound: BoundStep) -> bool:
    return any(isinstance(step, ModelStep) and step.mode == "train" for step in bound.step.walk())


def can_read_in_bulk(steps: Sequence[BoundStep], segment: Segment) -> bool:
    """Whether many batches can be made as one: only built-in, row-wise steps stand between source and model."""
    head = steps[: steps.index(segment.call) + 1]
    is_last = len(head) + len(segment.followers) == len(steps)
    return (
        is_last
        and all(each.rowwise for each in head)
        and not any(isinstance(each, BoundModelStep) for each in head[:-1])
    )


def _deferred_steps(call: BoundModelStep, later: Sequence[BoundStep], config_may_change: bool) -> list[BoundStep]:
    awaited, needed = set(call.storing.touches), 0
    for count, bound in enumerate(later, start=1):
        reads_config = any(kind in SETTINGS for kind, _ in bound.effects.reads)
        if not (bound.can_wait and _has_only_local_effects(bound.effects)) or (reads_config and config_may_change):
            break
        if bound.effects.touches & awaited:
            needed = count
        awaited |= bound.effects.writes
    return list(later[:needed])


def _has_only_local_effects(effects: Effects) -> bool:
    """Whether these effects stay within the batch and the variables, which a queue can guard."""
    return not (effects.runs_user_code or effects.ordered) and all(
        kind in (Resource.BATCH, Resource.VARIABLE) for kind, _ in effects.writes
    )


def _unfusable_reason(segment: Segment, earlier: Sequence[BoundStep], later: Sequence[BoundStep]) -> str | None:
    call = segment.call
    if not _has_only_local_effects(call.storing):
        return "it stores its result outside the batch and the variables"
    if shared := _names(Resource.VARIABLE, call.feeding.touches) & segment.variables:
        return f"it both reads and sets V({min(shared)!r})"
    for other in (*earlier, *later):
        if (Resource.MODEL, id(call.model)) in other.effects.writes:
            return f"{other.step!r} uses the same model"
        is_coupled = isinstance(other, BoundModelStep) and call.model.shares_variables(other.model)
        if is_coupled and (call.mode == "train" or _trains(other)):
            return f"{other.step!r} uses a model that shares its layers"
        if call.mode == "train" and any(kind in SETTINGS for kind, _ in other.effects.writes):
            return f"{other.step!r} changes the config or the dataset"
        if shared := _names(Resource.VARIABLE, other.effects.touches) & segment.variables:
            return f"{other.step!r} uses V({min(shared)!r})"
    if results := _names(Resource.BATCH, segment.waiting.writes):
        for other in later:
            touched = _names(Resource.BATCH, other.effects.touches)
            if other.effects.runs_user_code or None in touched or touched & results:
                return f"{other.step!r} may use B({min(touched & results or results)!r})"
    return None


def _names(kind: Resource, places: set[tuple[Resource, Any]]) -> set[str]:
    return {name for each, name in places if each == kind}
