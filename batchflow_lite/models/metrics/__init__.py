"""Metrics that merge across batches."""

from batchflow_lite.models.metrics.base import Metrics
from batchflow_lite.models.metrics.classification import ClassificationMetrics
from batchflow_lite.models.metrics.regression import RegressionMetrics
from batchflow_lite.models.metrics.segmentation import (
    SegmentationMetrics,
    SegmentationMetricsByInstances,
    SegmentationMetricsByPixels,
)

__all__ = [
    "ClassificationMetrics",
    "Metrics",
    "RegressionMetrics",
    "SegmentationMetrics",
    "SegmentationMetricsByInstances",
    "SegmentationMetricsByPixels",
]
