"""Models and metrics. TensorFlow loads only with `batchflow_lite.models.tf`."""

from batchflow_lite.models.base import Model
from batchflow_lite.models.sklearn import SklearnModel

__all__ = ["Model", "SklearnModel"]
