"""BatchFlow's other names and argument orders, translated once at the edge."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.errors import check_names, nearest

Method = TypeVar("Method", bound=Callable[..., Any])
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_MODES = ("static", "dynamic")
_METRICS = {
    **dict.fromkeys(("class", "classification"), "ClassificationMetrics"),
    **dict.fromkeys(("segmentation", "mask"), "SegmentationMetrics"),
    "instance": "SegmentationMetricsByInstances",
    "regression": "RegressionMetrics",
}
#: For options of `run` and parts of `reset`.
SYNONYMS = {"notifier": "bar", "vars": "variables"}


def translated(translate: Callable[..., Arguments]) -> Callable[[Method], Method]:
    """Let a method also take the arguments that `translate` turns into its own."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = translate(*args, **kwargs)
            return method(self, *args, **kwargs)

        return cast(Method, call)

    return decorate


def init_model_arguments(*args: Any, **kwargs: Any) -> Arguments:
    """The mode may come first, as in `init_model(mode, model, name, config)`."""
    starts_with_mode = bool(args) and isinstance(args[0], str) and (args[0] in _MODES or "name" in kwargs)
    order = ("mode", "model", "name", "config") if starts_with_mode else ("name", "model", "mode", "config")
    if len(args) > len(order):
        raise TypeError(f"Expected at most {len(order)} arguments, found {len(args)}.")
    named = {"model" if key in ("model_class", "source") else key: value for key, value in kwargs.items()}
    check_names("argument of init_model", named, order)
    given = dict(**dict(zip(order, args, strict=False)), **named)
    if "model" not in given or "name" not in given:
        raise TypeError("Give init_model a name and a model: init_model('name', model).")
    if (mode := given.get("mode", "dynamic")) not in _MODES:
        misspelt = [each for each in (given["name"], mode) if isinstance(each, str) and nearest(each, _MODES)]
        check_names("model mode", misspelt or [mode], _MODES)
    return (), given


def load_model_arguments(*args: Any, name: Any = None, path: Any = None, **kwargs: Any) -> Arguments:
    """A mode and a class may stand beside the name and the path, and are not needed."""
    given = [each for each in args if not isinstance(each, type) and not (isinstance(each, str) and each in _MODES)]
    given = [each for each in (name, *given, path) if each is not None]
    if len(given) != 2:
        raise TypeError("Give load_model a name and a path: load_model('name', path).")
    return tuple(given), kwargs


def model_step_arguments(*args: Any, **kwargs: Any) -> Arguments:
    """`outputs` means `fetches`."""
    if kwargs.get("fetches") is not None and "outputs" in kwargs:
        raise TypeError("`fetches` and `outputs` mean the same thing. Pass only one of them.")
    return args, {"fetches" if name == "outputs" else name: each for name, each in kwargs.items()}


def transform_arguments(*args: Any, **kwargs: Any) -> Arguments:
    """The transformer may come before the columns."""
    return args[::-1] if len(args) == 2 and hasattr(args[0], "transform") else args, kwargs


def metrics_class(given: Any) -> Any:
    """A kind of metrics may be given by name."""
    if not isinstance(given, str):
        return given
    check_names("kind of metrics", [given], _METRICS)
    return getattr(importlib.import_module("batchflow_lite.models.metrics"), _METRICS[given])


def _same_as(name: str, **fixed: Any) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **fixed, **kwargs)

    method.__doc__ = f"The same as `{name}({', '.join(f'{key}={each}' for key, each in fixed.items())})`."
    return method


class BatchFlowMethods:
    """BatchFlow's further names for what a pipeline does."""

    run_now, run_later = _same_as("run"), _same_as("run", lazy=True)
    assign_variable, del_variable = _same_as("set_variable"), _same_as("delete_variable")

    def save_to(self: Any, dst: object, value: object = None) -> Any:
        """The same as `update(dst, value)`."""
        return self.update(dst, value)

    def delete_all_variables(self: Any) -> None:
        """The same as `delete_variable()` for each."""
        for name in list(self.variables):
            self.delete_variable(name)

    def set_config(self: Any, config: Mapping[str, object], clear: bool = False) -> Any:
        """Change the config of this very pipeline.

        Args:
            config: The values to merge in.
            clear: Remove all other values first.

        Returns:
            This pipeline.
        """
        if clear:
            self.config.clear()
        self.config.update(config)
        return self

    update_config = set_config

    def create_batch(self: Any, ids: object) -> Batch:
        """Run the steps on some items.

        Args:
            ids: The ids of the items.

        Returns:
            Their batch, with the steps done.
        """
        return cast(Batch, self.execute_for(_dataset_of(self).create_batch(ids)))

    def show_profile_info(self: Any) -> object:
        """The same as `profile_info`."""
        return self.profile_info

    @property
    def index(self) -> DatasetIndex:
        """The dataset's index."""
        return _dataset_of(self).index

    @property
    def indices(self) -> np.ndarray:
        """The dataset's ids."""
        return self.index.indices

    def __len__(self) -> int:
        return len(self.index)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def _dataset_of(pipeline: Any) -> Dataset:
    if pipeline.dataset is None:
        raise TypeError("This pipeline is a template. Bind a dataset with `dataset >> pipeline`.")
    return pipeline.dataset  # type: ignore[no-any-return]
