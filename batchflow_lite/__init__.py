"""Lazy batch pipelines for machine learning on TensorFlow and Keras 3."""

import importlib
from typing import TYPE_CHECKING, Any

from batchflow_lite.config import Config
from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.errors import (
    DivergenceError,
    FileFormatError,
    SkipBatchException,
    SpecError,
    StopPipeline,
    TableError,
    UntrustedFileError,
    WorkerError,
)
from batchflow_lite.expressions import IF, PP, B, C, D, Expression, F, I, L, M, P, R, V, W, eval_expr
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.rng import make_rng
from batchflow_lite.samplers import ConstantSampler, HistoSampler, NumpySampler, Sampler, ScipySampler
from batchflow_lite.saving import load, save

#: BatchFlow's name for it.
NamedExpression = Expression

_IMPORTED_ON_USE = {
    "FilesIndex": "data.files",
    "ImagesBatch": "images.batch",
    **dict.fromkeys(("any_action_failed", "apply_parallel", "inbatch_parallel"), "data.items"),
}

if TYPE_CHECKING:
    from batchflow_lite.data.files import FilesIndex
    from batchflow_lite.data.items import any_action_failed, apply_parallel, inbatch_parallel
    from batchflow_lite.images.batch import ImagesBatch as ImagesBatch
else:

    def __getattr__(name: str) -> Any:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_IMPORTED_ON_USE[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_IMPORTED_ON_USE]


# Without `ImagesBatch`, so that `import *` needs no extra.
__all__ = [
    "IF", "PP", "B", "Batch", "C", "Config", "ConstantSampler", "D", "Dataset", "DatasetIndex", "DivergenceError",
    "Expression", "F", "FileFormatError", "FilesIndex", "HistoSampler", "I", "L", "M", "NamedExpression",
    "NumpySampler", "P", "Pipeline", "R", "Sampler", "ScipySampler", "SkipBatchException", "SpecError",
    "StopPipeline", "TableError", "UntrustedFileError", "V", "W", "WorkerError", "action", "any_action_failed",
    "apply_parallel", "eval_expr", "inbatch_parallel", "load", "make_rng", "save",
]  # fmt: skip
