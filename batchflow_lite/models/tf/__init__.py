"""Keras 3 models on TensorFlow. No other package imports either."""

from batchflow_lite.models.tf.architectures import VGG, ResNet, UNet
from batchflow_lite.models.tf.layouts import conv_block
from batchflow_lite.models.tf.model import TFModel

__all__ = ["VGG", "ResNet", "TFModel", "UNet", "conv_block"]
