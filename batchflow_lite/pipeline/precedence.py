"""Users' actions come before the pipeline's own methods, so that a new method never hides one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from batchflow_lite.data.actions import is_action
from batchflow_lite.pipeline.compat import BatchFlowMethods
from batchflow_lite.pipeline.steps.actions import Action, is_any_action

Class = TypeVar("Class", bound=type)

#: The only methods that come before actions. No name is ever added.
RESERVED = frozenset((
    "run", "gen_batch", "next_batch", "execute_for", "reset", "update", "call", "print", "add_namespace",
    "init_variable", "init_variables", "update_variable", "get_variable", "v", "has_variable", "set_variable",
    "delete_variable", "init_model", "import_model", "load_model", "load_model_now", "save_model", "save_model_now",
    "train_model", "predict_model", "gather_metrics", "get_model_by_name", "m", *vars(BatchFlowMethods),
))  # fmt: skip


def actions_first(pipeline_class: Class) -> Class:
    """Make each public method that is not reserved give way to an action of its name."""
    for name, method in inspect.getmembers(pipeline_class, inspect.isfunction):
        if not name.startswith("_") and name not in RESERVED:
            setattr(pipeline_class, name, _UnlessAction(name, method))
    return pipeline_class


class _UnlessAction:
    """A method that the class gives as it is, so that `Pipeline.fit(pipeline)` always means the library's."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name, self._method = name, method

    def __get__(self, pipeline: Any, owner: type | None = None) -> Any:
        if pipeline is None:
            return self._method
        batch_class = pipeline._batch_class()
        if batch_class is None:
            return functools.wraps(self._method.__get__(pipeline))(functools.partial(self._on_template, pipeline))
        return (
            pipeline.__getattr__(self._name) if is_action(batch_class, self._name) else self._method.__get__(pipeline)
        )

    def _on_template(self, template: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The batch class is not known yet. A step keeps the call, to become the action of a class that has one."""
        action = Action(self._name, args, kwargs)
        try:
            result = self._method(template, *args, **kwargs)
        except (TypeError, ValueError):
            if is_any_action(self._name):  # the call makes no sense for the method
                return template._add(action)
            raise
        if isinstance(result, type(template)) and len(steps := result._plan.steps) > len(template._plan.steps):
            return result._with_plan(replace(result._plan, steps=(*steps[:-1], replace(steps[-1], as_action=action))))
        return result
