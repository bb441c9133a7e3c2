"""The library's classes as saved files name them. These names are part of the format, and never change."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor
from batchflow_lite.expressions import draws, names, tree
from batchflow_lite.expressions.binder import Bindable
from batchflow_lite.models.metrics import ClassificationMetrics, RegressionMetrics, SegmentationMetrics
from batchflow_lite.pipeline import steps
from batchflow_lite.pipeline.combining import Rebatch
from batchflow_lite.pipeline.model_steps import ModelStep
from batchflow_lite.pipeline.model_store import ImportModel, InitModel
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.table_steps import FittedStep, Stack
from batchflow_lite.pipeline.variables import InitVariable
from batchflow_lite.storage.codec import Kind, Vocabulary
from batchflow_lite.tables.categories import Encoding
from batchflow_lite.tables.transforms import Filling, Scaling, Transformation

_IMAGES, _TF_MODEL = "batchflow_lite.images.batch", "batchflow_lite.models.tf.model"
_METRICS = (ClassificationMetrics, RegressionMetrics, SegmentationMetrics)
_TYPES = (list, dict, set, bool, int, float, np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64, np.bool_)
_CONSTANTS: dict[str, Any] = {
    "print": print,
    "...": ...,
    **{f"{each.__module__}.{each.__name__}": each for each in _TYPES},
    **{each.__name__: each for each in _METRICS},
    **{f"numpy.{each.__name__}": each for each in vars(np).values() if isinstance(each, np.ufunc)},
}


def _record(kind: type, is_harmless: Callable[[Any], bool] = lambda value: True) -> Kind:
    """A dataclass, stored as its fields."""
    fields = {each.name.lstrip("_"): each.name for each in dataclasses.fields(kind) if each.name != "as_action"}

    def take_apart(value: Any) -> dict[str, Any]:
        parts = {name: getattr(value, field) for name, field in fields.items()}
        if "origin" in parts:  # a file's name says enough, and its folder may be private
            parts["origin"] = parts["origin"].replace("\\", "/").rpartition("/")[2]
        return parts

    def put_together(**parts: Any) -> Any:
        return kind(**{fields[name]: value for name, value in parts.items()})

    return Kind(lambda value: type(value) is kind, take_apart, put_together, is_harmless)


def attributes(kind: type) -> Kind:
    """A class that is stored as its attributes."""

    def put_together(**parts: Any) -> Any:
        value: Any = object.__new__(kind)
        vars(value).update({f"_{name}": each for name, each in parts.items()})
        return value

    def take_apart(value: Any) -> dict[str, Any]:
        return {name.removeprefix("_"): each for name, each in vars(value).items()}

    return Kind(lambda value: type(value) is kind, take_apart, put_together)


def _read_tf_model(**fields: Any) -> Any:
    from batchflow_lite.models.tf import TFModel

    return (fields.pop("kind") or TFModel).from_fields(**fields)


def _is_named(value: Any, module: str, name: str) -> bool:
    """Whether it is this class, which is not imported until it is needed."""
    return isinstance(value, type) and (value.__module__, value.__name__) == (module, name)


def _images_batch() -> Any:
    return importlib.import_module(_IMAGES).ImagesBatch


# Expressions are a small language. A file that is not trusted may use only the part of it that reaches no method
# but those that read an array, and calls nothing that an expression has computed.


def _is_literal(value: Any) -> bool:
    return not isinstance(value, Bindable)


def _is_data(place: names.Place) -> bool:
    name = place._name
    return isinstance(name, str) and not name.startswith("_") and not inspect.isroutine(getattr(Batch, name, None))


def _is_own(place: names.Place) -> bool:
    return place._pipeline is None


VOCABULARY = Vocabulary(
    kinds={
        "B": _record(names.Component, lambda each: _is_own(each) and _is_data(each)),
        "V": _record(names.Variable, _is_own),
        "C": _record(names.Option, _is_own),
        "F": _record(names.F, lambda each: _is_literal(each._function)),
        "R": _record(draws.Draw),
        "P": _record(draws.P),
        "PP": _record(draws.PP),
        "IF": _record(names.IF),
        "I": _record(names.Iteration),
        "W": _record(names.W),
        "copy": _record(names.Copy),
        "attribute": _record(tree.Attribute, lambda each: each._name in tree.READING_ATTRIBUTES),
        "subscript": _record(tree.Subscript),
        "call": _record(tree.Call, lambda each: _is_literal(each._function) or type(each._function) is tree.Attribute),
        "operation": _record(tree.Operation),
        "action step": _record(steps.Action, lambda each: each.name != "apply_parallel"),
        "call step": _record(steps.Call, lambda each: _is_literal(each.function)),
        "metrics step": _record(steps.GatherMetrics, lambda each: _is_literal(each.function)),
        "update step": _record(steps.Update),
        "group step": _record(steps.Group),
        "model step": _record(ModelStep, lambda each: each.mode in ("train", "predict")),
        "fitted step": _record(FittedStep),
        "stack step": _record(Stack),
        "rebatch step": _record(Rebatch, lambda each: each.function is None and "batch_class" not in each.options),
        "ImagesBatch": Kind(lambda value: _is_named(value, _IMAGES, "ImagesBatch"), lambda value: {}, _images_batch),
        "encoding": _record(Encoding),
        "scaling": _record(Scaling),
        "filling": _record(Filling),
        "transformation": _record(Transformation),
        "variable": _record(InitVariable),
        "new model": _record(InitModel, lambda each: _is_literal(each.model)),
        "model": _record(ImportModel, lambda each: _is_literal(each.source)),
        "cursor": _record(Cursor),
        "validation progress": Kind(lambda value: False, dict, dict),  # version 1 alone; it is a dict now
        "classification metrics": attributes(ClassificationMetrics),
        "segmentation metrics": attributes(SegmentationMetrics),
        "regression metrics": attributes(RegressionMetrics),
        "TFModel": Kind(
            lambda value: any(_is_named(each, _TF_MODEL, "TFModel") for each in type(value).__mro__),
            lambda value: value.to_fields(),
            _read_tf_model,
        ),
    },
    constants=_CONSTANTS,
    objection=lambda value: "a Dataset or a pipeline" if isinstance(value, Dataset | State) else None,
)
