"""`pipeline.before` and `pipeline.after`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Self

from batchflow_lite.pipeline.chain import Chain
from batchflow_lite.pipeline.plan import Plan, Step
from batchflow_lite.pipeline.steps import find_function

if TYPE_CHECKING:
    from batchflow_lite.pipeline.pipeline import Pipeline


class Once(Chain):
    """`pipeline.before` or `pipeline.after`. As in BatchFlow, its methods add to that pipeline itself."""

    def __init__(self, pipeline: Pipeline, section: str) -> None:
        self.pipeline = pipeline
        self._section = section

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if hasattr(type(self.pipeline), name):
            return getattr(self.pipeline, name)
        function = find_function(name, self.pipeline._plan.namespaces)
        if function is None:
            raise AttributeError(f"`{self._section}` has no batch, so {name!r} must come from add_namespace.")
        return functools.partial(self.call, function)

    def _extend(self, addition: Plan) -> Self:
        self.pipeline._plan += addition
        if "_state" in vars(self.pipeline):
            self.pipeline._state.extend(addition)
        return self

    def _add(self, step: Step) -> Self:
        return self._extend(Plan(before=(step,)) if self._section == "before" else Plan(after=(step,)))
