"""Deciding which steps can run ahead of the caller without anyone seeing the difference."""

from __future__ import annotations

from collections.abc import Sequence

from batchflow_lite.expressions import Effects
from batchflow_lite.models.protocol import FusableModel
from batchflow_lite.pipeline.model_steps import ModelStep
from batchflow_lite.pipeline.plan import Bound, Setting


def count_leading(steps: Sequence[Bound], setting: Setting, with_predictions: bool = False) -> int:
    """How many of the first steps change nothing but their batch, and read nothing that another batch changes."""
    changed = Effects.of(each.effects for each in steps).writes
    # Users' code can read a Keras model that they hold without a call that would make it wait.
    is_exposed = any(isinstance(each, FusableModel) and each.exposed for each in setting.trained)
    is_stateful = any(isinstance(each, FusableModel) and each.is_stateful for each in setting.models.values())
    allowed = "BM" if with_predictions and not setting.trained and not is_stateful else "B"
    for count, bound in enumerate(steps):
        effects = bound.effects
        suits = all(
            "M" in allowed and step is bound.step
            if isinstance(step, ModelStep)
            else step.suits_workers(setting.batch_class)
            for step in bound.step.walk()
        )
        is_settled = all(_is_settled(*place, changed) for place in effects.reads)
        is_private = all(kind in allowed for kind, _ in effects.writes)
        if not (suits and is_settled and is_private) or (effects.opaque and is_exposed):
            return count
    return len(steps)


def _is_settled(kind: str, name: object, changed: set[tuple[str, object]]) -> bool:
    """Whether what is read is the batch's own, or a part of the config or dataset that no step stores in."""
    if kind not in "CD":
        return kind in "BI"
    branch = str(name).split("/")[0]
    return not any(each == kind and (name is None or str(key).split("/")[0] == branch) for each, key in changed)
