import keras  # noqa: F401  # so that no contender's time includes its imports
import numpy as np

from benchmarks.timing import COLD_UNITS
from benchmarks.workloads import HELD_OUT, TABLE, TABLE_EPOCHS, WORKLOADS


def _compiled(name, **settings):
    workload = WORKLOADS[name]
    network = workload.keras_network()
    network.compile(workload.optimizer, "mse", **settings)
    return workload, network, *workload.data()


def fit(name, settings):
    workload, network, x, y = _compiled(name, **settings)
    return lambda epochs: network.fit(x, y, batch_size=workload.batch_size, epochs=epochs, verbose=0)


def train_on_batch(name):
    workload, network, x, y = _compiled(name)
    random = np.random.default_rng(0)

    def train(epochs):
        for _ in range(epochs):
            order = random.permutation(workload.items)
            for start in range(0, workload.items, workload.batch_size):
                rows = order[start : start + workload.batch_size]
                network.train_on_batch(x[rows], y[rows])

    return train


def validated():
    _, network, x, y = _compiled("MLP 8-64-64-1")
    held_out = x[:HELD_OUT], y[:HELD_OUT]
    return lambda units: network.fit(
        x[HELD_OUT:], y[HELD_OUT:], TABLE.batch_size, units * TABLE_EPOCHS // COLD_UNITS, 0, validation_data=held_out
    )
