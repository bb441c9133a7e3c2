"""A small classifier that is validated after each epoch, with Keras's callbacks."""

import tempfile
from pathlib import Path

import keras
import numpy as np

import batchflow_lite.models.tf  # noqa: F401  # so that no contender's time includes its imports
from batchflow_lite import B, Dataset

BATCH_SIZE = 32


def _job(items):
    """The compiled model, the training data, a fifth as much validation data, and the callbacks."""
    x = np.random.default_rng(0).normal(size=(items + items // 5, 20)).astype("float32")
    y = (x[:, :1] > 0).astype("float32")
    model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")])
    folder = tempfile.TemporaryDirectory()

    def callbacks():
        return [
            keras.callbacks.ReduceLROnPlateau(),
            keras.callbacks.EarlyStopping(patience=10**6),
            keras.callbacks.CSVLogger(Path(folder.name, "log.csv")),
        ]

    return model, (x[:items], y[:items]), (x[items:], y[items:]), callbacks


def ours(items):
    model, *parts, callbacks = _job(items)
    training, validation = (Dataset.from_arrays(x=x, y=y) for x, y in parts)
    pipeline = training.p.init_model("net", model, "static", {"loss": "bce"}).train_model("net", B.x, B.y)
    pipeline = pipeline.validate_model("net", validation, restore_best=False)
    return lambda epochs: pipeline.run(BATCH_SIZE, shuffle=True, n_epochs=epochs, callbacks=callbacks())


def fit(items, steps_per_execution):
    model, training, validation, callbacks = _job(items)
    model.compile("adam", "binary_crossentropy", steps_per_execution=steps_per_execution)
    return lambda epochs: model.fit(*training, BATCH_SIZE, epochs, 0, callbacks(), validation_data=validation)
