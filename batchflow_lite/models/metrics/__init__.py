"""Metrics that merge across batches."""

from batchflow_lite.models.metrics.base import Metrics
from batchflow_lite.models.metrics.classification import ClassificationMetrics
from batchflow_lite.models.metrics.regression import RegressionMetrics

__all__ = ["ClassificationMetrics", "Metrics", "RegressionMetrics"]
