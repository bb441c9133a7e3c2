"""Models and metrics. TensorFlow loads only with `batchflow_lite.models.tf`."""

from batchflow_lite.models.protocol import Model

__all__ = ["Model"]
