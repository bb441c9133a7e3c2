"""Keras 3 models on TensorFlow. No package below this one imports either."""

from batchflow_lite.models.tf.quiet import quietly

with quietly():
    import tensorflow as tf

    from batchflow_lite.models.tf.blocks.conv_block import conv_block
    from batchflow_lite.models.tf.model import TFModel
    from batchflow_lite.models.tf.zoo import VGG, ResNet, UNet

    tf.config.list_physical_devices()  # it reports on them the first time

__all__ = ["VGG", "ResNet", "TFModel", "UNet", "conv_block"]
