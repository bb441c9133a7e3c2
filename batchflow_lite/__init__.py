"""Lazy batch pipelines for machine learning on TensorFlow and Keras 3."""

from batchflow_lite.config import Config
from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.errors import DivergenceError, SkipBatchException, StopPipeline
from batchflow_lite.expressions import B, C, D, Expression, F, I, M, R, V, W
from batchflow_lite.pipeline import Pipeline

__all__ = [
    "B", "Batch", "C", "Config", "D", "Dataset", "DatasetIndex", "DivergenceError", "Expression", "F", "I", "M",
    "Pipeline", "R", "SkipBatchException", "StopPipeline", "V", "W", "action",
]  # fmt: skip
