"""Mixup, cutmix and random resized crop, here and with Keras's layers in `tf.data`. A unit is an epoch."""

import numpy as np

BATCH_SIZE, CLASSES = 64, 10
#: The number of images of each size.
ITEMS = {32: 1280, 224: 128}


def _data(side):
    random = np.random.default_rng(0)
    images = random.integers(256, size=(ITEMS[side], side, side, 3), dtype=np.uint8)
    return images, random.integers(CLASSES, size=len(images))


def _epochs_of(batches, side):
    def run(epochs):
        assert sum(len(images) for images in batches(epochs)) == epochs * ITEMS[side]

    return run


def ours(action, side):
    from batchflow_lite import Dataset, ImagesBatch

    images, labels = _data(side)
    options = {"shape": side} if action == "random_resized_crop" else {"classes": CLASSES}
    pipeline = getattr(Dataset.from_arrays(batch_class=ImagesBatch, images=images, labels=labels).p, action)(**options)
    return _epochs_of(lambda epochs: (each.images for each in pipeline.gen_batch(BATCH_SIZE, n_epochs=epochs)), side)


def keras_layers(action, side):
    import tensorflow as tf
    from keras import layers

    images, labels = _data(side)
    if action == "random_resized_crop":  # Keras has no such layer. A zoom also takes a box of each image.
        layer = layers.RandomZoom((-0.7, 0), (-0.7, 0))
    else:
        layer = layers.MixUp() if action == "mixup" else layers.CutMix()
    rows = tf.data.Dataset.from_tensor_slices({"images": images, "labels": np.eye(CLASSES, dtype="float32")[labels]})
    batches = rows.batch(BATCH_SIZE).cache().repeat().map(layer, tf.data.AUTOTUNE).prefetch(2).as_numpy_iterator()
    return _epochs_of(lambda epochs: (next(batches)["images"] for _ in range(epochs * len(images) // BATCH_SIZE)), side)
