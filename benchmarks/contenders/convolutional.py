"""The first epoch, a warm step and the peak memory of a convolutional network."""

import resource
from time import perf_counter

import keras
import numpy as np

import batchflow_lite.models.tf  # noqa: F401  # so that no contender's time includes its imports
from batchflow_lite import B, Dataset
from benchmarks.convolutional import NETWORKS

#: In an epoch. The last is short.
STEPS = 20


def ours(model, x, y, batch_size):
    pipeline = Dataset.from_arrays(x=x, y=y).p.init_model("static", model, "net", {"loss": "mse", "optimizer": "adam"})
    pipeline = pipeline.train_model("net", inputs=B.x, targets=B.y)
    return lambda: pipeline.run(batch_size, shuffle=True)


def fit(model, x, y, batch_size):
    model.compile("adam", "mse")
    return lambda: model.fit(x, y, batch_size, verbose=0)


def measure(contender, name):
    """Print the first epoch's seconds, the ms of a step in the best of three more, and the peak MiB."""
    shape, batch_size, body = NETWORKS[name]
    random, items = np.random.default_rng(0), STEPS * batch_size - batch_size // 2
    x, y = random.random((items, *shape), np.float32), random.random((items, 1), np.float32)
    inputs = keras.Input(shape)
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling2D()(body(inputs))))
    train, seconds = contender(model, x, y, batch_size), []
    for _ in range(4):
        start = perf_counter()
        train()
        seconds.append(perf_counter() - start)
    print(seconds[0], min(seconds[1:]) / STEPS * 1e3, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
