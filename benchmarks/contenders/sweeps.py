"""A grid of two widths, four rates and three folds, each 100 epochs on 2,000 points. Workers import TensorFlow."""

import itertools
import multiprocessing
import tempfile
import time

import numpy as np

GRID = {"units": [8, 32], "rate": [0.001, 0.003, 0.01, 0.03], "fold": [0, 1, 2]}
BATCH_SIZE, EPOCHS, WORKERS = 32, 100, 2


def _fold(number):
    points = np.random.default_rng(0).normal(size=(3000, 2)).astype("float32")
    sides, is_held_out = (points[:, 1] > np.sin(2 * points[:, 0])).astype(int), np.arange(3000) % 3 == number
    return [(points[rows], sides[rows]) for rows in (~is_held_out, is_held_out)]


def _network(units):
    import keras

    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(units, "tanh"), keras.layers.Dense(2)])


def _our_trial(config):
    from batchflow_lite import B, Dataset

    train, test = (Dataset.from_arrays(x=x, y=y) for x, y in _fold(config["fold"]))
    model = {"loss": "ce", "optimizer/learning_rate": config["rate"]}
    trained = train.p.init_model("dynamic", lambda: _network(config["units"]), "net", model).train_model(
        "net", B.x, B.y
    )
    trained.run(BATCH_SIZE, shuffle=True, seed=config["seed"], n_epochs=EPOCHS)
    scoring = test.p.import_model("net", trained).predict_model("net", B.x, save_to=B.logits)
    return {"accuracy": scoring.collect(B.logits.argmax(-1) == B.y).mean()}


def _keras_trial(units, rate, fold):
    import keras

    train, (x, y) = _fold(fold)
    network = _network(units)
    network.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    network.fit(*train, BATCH_SIZE, EPOCHS, verbose=0)
    return (network.predict(x, 256, verbose=0).argmax(-1) == y).mean()


def timed(side):
    """Print the seconds that the whole sweep takes."""
    start = time.perf_counter()
    if side == "ours":
        from batchflow_lite.research import Domain, Research

        with tempfile.TemporaryDirectory() as folder:
            scores = Research(_our_trial, Domain(GRID), folder).run(WORKERS).accuracy
    else:
        with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
            scores = pool.starmap(_keras_trial, itertools.product(*GRID.values()), 1)
    assert len(scores) == 24
    assert max(scores) > 0.98
    print(time.perf_counter() - start)
