"""`pipeline.before` and `pipeline.after`."""

from __future__ import annotations

import functools
from typing import Any, Self

from batchflow_lite.pipeline.builder import Builder
from batchflow_lite.pipeline.core import Plan, Step
from batchflow_lite.pipeline.steps.actions import find_function


class Once(Builder):
    """`pipeline.before` or `pipeline.after`. As in BatchFlow, its methods add to that pipeline itself."""

    def __init__(self, pipeline: Any, section: str) -> None:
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
