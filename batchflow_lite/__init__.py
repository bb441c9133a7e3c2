"""Lazy batch pipelines for machine learning on TensorFlow and Keras 3."""

from batchflow_lite.config import Config
from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.errors import (
    DivergenceError,
    FileFormatError,
    SkipBatchException,
    StopPipeline,
    TableError,
    UntrustedFileError,
)
from batchflow_lite.expressions import B, C, D, Expression, F, I, M, R, V, W
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.saving import load, save

__all__ = [
    "B",
    "Batch",
    "C",
    "Config",
    "D",
    "Dataset",
    "DatasetIndex",
    "DivergenceError",
    "Expression",
    "F",
    "FileFormatError",
    "I",
    "M",
    "Pipeline",
    "R",
    "SkipBatchException",
    "StopPipeline",
    "TableError",
    "UntrustedFileError",
    "V",
    "W",
    "action",
    "load",
    "save",
]  # fmt: skip
