"""Keras 3 models on TensorFlow. No other package imports either."""

from batchflow_lite.models.tf.model import TFModel

__all__ = ["TFModel"]
