"""The job of Kur's tutorial, with validation, a log and the best weights saved. A unit is an epoch."""

import atexit
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np

_FILE = """
model: [input: point, dense: 128, activation: tanh, dense: 1, {activation: tanh, name: above}]
loss: [{target: above, name: mean_squared_error}]
train: {data: [pickle: train.pkl], weights: best.w, log: log, epochs: 1}
validate: {data: [pickle: validate.pkl], weights: best.w}
"""


def _points():
    folder, random, sets = tempfile.mkdtemp(), np.random.default_rng(0), {}
    atexit.register(shutil.rmtree, folder)
    os.chdir(folder)
    for name, count in {"train": 10_000, "validate": 1_000}.items():
        points = random.uniform([-np.pi, -1], [np.pi, 1], (count, 2))
        sets[name] = points, np.sign(points[:, 1] - np.sin(points[:, 0])).astype("float32")
        Path(f"{name}.pkl").write_bytes(pickle.dumps(dict(zip(("point", "above"), sets[name], strict=True))))
    return sets


def ours():
    """With its bars, and with the `last` weights too, so that every epoch saves as an improving one does."""
    from batchflow_lite.spec import Job

    _points()
    Path("job.yml").write_text(_FILE.replace("weights: best.w, log", "weights: {initial: best.w, last: last.w}, log"))
    job = Job("job.yml")

    def train(epochs):
        job.limits = job.limits._replace(epochs=epochs)
        job.train()

    train.multiple = 10
    return train


def keras_fit():
    sets = _points()
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(128, "tanh"), keras.layers.Dense(1, "tanh")])
    network.compile("adam", "mse")
    callbacks = [
        keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
        keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True),
        keras.callbacks.CSVLogger("log.csv", append=True),
    ]
    return lambda epochs: network.fit(*sets["train"], 32, epochs, 0, callbacks, validation_data=sets["validate"])
