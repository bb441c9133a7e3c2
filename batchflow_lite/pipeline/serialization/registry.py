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
from batchflow_lite.models.metrics import (
    ClassificationMetrics,
    RegressionMetrics,
    SegmentationMetrics,
    SegmentationMetricsByInstances,
)
from batchflow_lite.pipeline.core import State
from batchflow_lite.pipeline.steps import actions
from batchflow_lite.pipeline.steps.columns import CalendarFeatures, FittedStep
from batchflow_lite.pipeline.steps.combining import Rebatch
from batchflow_lite.pipeline.steps.declarations import ImportModel, InitModel, InitVariable
from batchflow_lite.pipeline.steps.models import ModelStep
from batchflow_lite.pipeline.steps.padding import PadSequences
from batchflow_lite.pipeline.steps.stacking import Stack, Unstack
from batchflow_lite.storage.codec import Registry, StoredType
from batchflow_lite.tables.categories import Encoding
from batchflow_lite.tables.transforms import Filling, PerTimeStep, Scaling, Transformation
from batchflow_lite.text.tokenization import Tokenization

_IMAGES, _TF_MODEL = "batchflow_lite.images.batch", "batchflow_lite.models.tf.model"
_METRICS = (ClassificationMetrics, RegressionMetrics, SegmentationMetrics, SegmentationMetricsByInstances)
_TYPES = (list, dict, set, bool, int, float, np.float16, np.float32, np.float64, np.uint8, np.int32, np.int64, np.bool_)
_CONSTANTS: dict[str, Any] = {
    "print": print,
    "...": ...,
    **{f"{each.__module__}.{each.__name__}": each for each in _TYPES},
    **{each.__name__: each for each in _METRICS},
    **{f"numpy.{each.__name__}": each for each in vars(np).values() if isinstance(each, np.ufunc)},
}


def _record(kind: type, names: str, is_harmless: Callable[[Any], bool] = lambda value: True) -> StoredType:
    """A dataclass, stored as its fields. `names` are their keys in files, in the order of the constructor's."""
    declared = sorted(
        (each for each in dataclasses.fields(kind) if each.compare), key=lambda each: each.name == "origin"
    )
    fields = dict(zip(names.split(), (each.name for each in declared), strict=True))

    def get_fields(value: Any) -> dict[str, Any]:
        parts = {name: getattr(value, field) for name, field in fields.items()}
        if "origin" in parts:  # a file's name says enough, and its folder may be private
            parts["origin"] = parts["origin"].replace("\\", "/").rpartition("/")[2]
        return parts

    def from_fields(**parts: Any) -> Any:
        return kind(**{fields[name]: value for name, value in parts.items()})

    return StoredType(lambda value: type(value) is kind, get_fields, from_fields, is_harmless)


def _attributes(kind: type) -> StoredType:
    """A class that is stored as its attributes, whose names are so part of the format."""

    def from_fields(**parts: Any) -> Any:
        value: Any = object.__new__(kind)
        vars(value).update({f"_{name}": each for name, each in parts.items()})
        return value

    def get_fields(value: Any) -> dict[str, Any]:
        return {name.removeprefix("_"): each for name, each in vars(value).items()}

    return StoredType(lambda value: type(value) is kind, get_fields, from_fields)


def _read_tf_model(**fields: Any) -> Any:
    from batchflow_lite.models.tf import TFModel

    return (fields.pop("kind") or TFModel).from_fields(**fields)


def _is_torch_model(value: Any) -> bool:
    return any(_is_named(each, "batchflow_lite.models.torch.model", "TorchModel") for each in type(value).__mro__)


def _read_torch_model(**fields: Any) -> Any:
    from batchflow_lite.models.torch import TorchModel

    return (fields.pop("kind") or TorchModel).from_fields(**fields)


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


REGISTRY = Registry(
    kinds={
        "B": _record(names.Component, "name mode pipeline", lambda each: _is_own(each) and _is_data(each)),
        "V": _record(names.Variable, "name mode pipeline", _is_own),
        "C": _record(names.Option, "name mode pipeline default", _is_own),
        "F": _record(names.F, "function", lambda each: _is_literal(each._function)),
        "R": _record(draws.Draw, "distribution args kwargs seed"),
        "P": _record(draws.P, "values"),
        "PP": _record(draws.PP, "values"),
        "IF": _record(names.IF, "condition true false"),
        "I": _record(names.Iteration, "kind"),
        "W": _record(names.W, "wrapped"),
        "copy": _record(names.Copy, "original"),
        "attribute": _record(tree.Attribute, "owner name", lambda each: each._name in tree.READING_ATTRIBUTES),
        "subscript": _record(tree.Subscript, "owner key"),
        "call": _record(
            tree.Call,
            "function args kwargs",
            lambda each: _is_literal(each._function) or type(each._function) is tree.Attribute,
        ),
        "operation": _record(tree.Operation, "name operands"),
        "action step": _record(actions.Action, "name args kwargs origin", lambda each: each.name != "apply_parallel"),
        "call step": _record(
            actions.CallStep, "function args kwargs save_to origin", lambda each: _is_literal(each.function)
        ),
        "metrics step": _record(
            actions.GatherMetrics, "function args kwargs save_to origin", lambda each: _is_literal(each.function)
        ),
        "update step": _record(actions.Update, "target value origin"),
        "group step": _record(actions.Group, "steps times probability origin"),
        "model step": _record(
            ModelStep, "mode name args feeds fetches save_to origin", lambda each: each.mode in ("train", "predict")
        ),
        "fitted step": _record(FittedStep, "kind links options fitted is_inverse formats origin"),
        "stack step": _record(Stack, "sources destination formats time_steps origin"),
        "unstack step": _record(Unstack, "stack row_shapes origin"),
        "pad step": _record(PadSequences, "sources destinations masks options origin"),
        "calendar step": _record(CalendarFeatures, "sources features cyclical formats origin"),
        "rebatch step": _record(
            Rebatch,
            "batch_size function options origin",
            lambda each: each.function is None and "batch_class" not in each.options,
        ),
        "ImagesBatch": StoredType(
            lambda value: _is_named(value, _IMAGES, "ImagesBatch"), lambda value: {}, _images_batch
        ),
        "encoding": _record(Encoding, "labels has_pool one_hot"),
        "scaling": _record(Scaling, "mean spread"),
        "filling": _record(Filling, "value"),
        "transformation": _record(Transformation, "transformer row_shape takes_numbers"),
        "tokenization": _record(Tokenization, "json pad_id empty"),
        "per time step": _record(PerTimeStep, "fitted steps"),
        "variable": _record(InitVariable, "name default on_each_run origin"),
        "new model": _record(InitModel, "mode model name config shared origin", lambda each: _is_literal(each.model)),
        "model": _record(ImportModel, "name source origin", lambda each: _is_literal(each.source)),
        "cursor": _record(Cursor, "seed first_epoch first_batch epoch batch offset"),
        "validation progress": StoredType(lambda value: False, dict, dict),  # version 1 alone; it is a dict now
        "classification metrics": _attributes(ClassificationMetrics),
        "segmentation metrics": _attributes(SegmentationMetrics),
        "instance metrics": _attributes(SegmentationMetricsByInstances),
        "regression metrics": _attributes(RegressionMetrics),
        "TFModel": StoredType(
            lambda value: any(_is_named(each, _TF_MODEL, "TFModel") for each in type(value).__mro__),
            lambda value: value.to_fields(),
            _read_tf_model,
        ),
        "TorchModel": StoredType(_is_torch_model, lambda value: value.to_fields(), _read_torch_model),
    },
    constants=_CONSTANTS,
    describe_data=lambda value: "a Dataset or a pipeline" if isinstance(value, Dataset | State) else None,
)
