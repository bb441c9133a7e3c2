"""The training jobs, described apart from any framework."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    item_shape: tuple[int, ...]
    #: Each a kind and its size. A dense output of one unit follows.
    layers: tuple[tuple[str, float], ...]
    items: int
    batch_size: int
    optimizer: str = "adam"

    @property
    def epoch_steps(self) -> int:
        return -(-self.items // self.batch_size)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(0)
        x = random.normal(size=(self.items, *self.item_shape)).astype("float32")
        signal = x.reshape(self.items, -1)[:, :8].mean(1, keepdims=True)
        return x, (signal + random.normal(size=signal.shape)).astype("float32")

    def keras_network(self):
        import keras
        from keras import layers

        makers = {
            "dense": lambda units: [layers.Dense(units, activation="relu")],
            "dropout": lambda rate: [layers.Dropout(rate)],
            "norm": lambda _: [layers.BatchNormalization()],
            "conv": lambda filters: [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPool2D()],
            "flatten": lambda _: [layers.Flatten()],
        }
        hidden = [layer for kind, size in self.layers for layer in makers[kind](size)]
        return keras.Sequential([keras.Input(self.item_shape), *hidden, layers.Dense(1)])


SMALL = {
    "linear 13-1": Workload((13,), (), 800, 100, "sgd"),
    "MLP 2-128-1": Workload((2,), (("dense", 128),), 1000, 32),
    "MLP 8-64-64-1": Workload((8,), (("dense", 64), ("dense", 64)), 10_000, 64),
    "MLP 20-64-1, dropout": Workload((20,), (("dense", 64), ("dropout", 0.2)), 5000, 32),
    "MLP 16-32-1, batch norm": Workload((16,), (("dense", 32), ("norm", 0)), 5000, 64),
}
WORKLOADS = SMALL | {
    "CNN 16-32 on 28×28": Workload((28, 28, 1), (("conv", 16), ("conv", 32), ("flatten", 0)), 2000, 64),
}

#: A table of 10,000 rows, of which a fifth is held out for validation.
TABLE, HELD_OUT, TABLE_EPOCHS = SMALL["MLP 8-64-64-1"], 2000, 50
