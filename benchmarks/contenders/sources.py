"""Epochs over windows, an HDF5 file and a stream. Each function returns the seconds of one warm epoch."""

import resource
import statistics

import numpy as np

from batchflow_lite import B, Dataset
from benchmarks.timing import seconds

BATCH_SIZE = 64


def report(figures):
    print(*np.ravel(figures))


def _warm(epoch, runs=3):
    epoch()
    return statistics.median(seconds(epoch) for _ in range(runs))


def _drain(batches):
    for _ in batches:
        pass


def _series(rows):
    return np.random.default_rng(0).random((rows, 8), np.float32)


def our_windows(rows, length):
    values = _series(rows)
    windows = Dataset.from_arrays(x=values, first=values[:, 0]).windows(length, targets={"y": "first"})
    return _warm(lambda: _drain((batch.x, batch.y) for batch in windows.gen_batch(BATCH_SIZE, shuffle=True)))


def keras_windows(rows, length):
    import keras

    values = _series(rows)
    windows = keras.utils.timeseries_dataset_from_array(
        values[:-1], values[length:, 0], length, batch_size=BATCH_SIZE, shuffle=True
    )
    # Counted inside TensorFlow, as `fit` would read it, so that Python's loop is not charged to it.
    return _warm(lambda: windows.reduce(0, lambda count, _: count + 1), runs=1)


def write_hdf5(path, items, item_shape):
    import h5py

    block = np.random.default_rng(0).random((min(items, 1024), *item_shape), np.float32)
    with h5py.File(path, "w") as file:
        file["y"] = np.arange(items) % 10
        x = file.create_dataset("x", (items, *item_shape), np.float32)
        for start in range(0, items, len(block)):
            x[start : start + len(block)] = block[: items - start]


def _hdf5_epoch(path):
    import h5py

    file = h5py.File(path)
    dataset = Dataset.from_arrays(x=file["x"], y=file["y"])
    return lambda: _drain((batch.x, batch.y) for batch in dataset.gen_batch(BATCH_SIZE, shuffle=True))


def our_hdf5(path):
    return _warm(_hdf5_epoch(path))


class _ByItem:
    """Each process opens the file once, and keeps its arrays."""

    def __init__(self, path, items):
        self.path, self.items, self.arrays = path, items, None

    def __len__(self):
        return self.items

    def __getitem__(self, row):
        if self.arrays is None:
            import h5py

            file = h5py.File(self.path)
            self.arrays = file["x"], file["y"]
        return self.arrays[0][row], self.arrays[1][row]


def torch_hdf5(path, items):
    """The better of no workers and two."""
    from torch.utils.data import DataLoader

    choices = {}, {"num_workers": 2, "persistent_workers": True}
    loaders = (DataLoader(_ByItem(path, items), BATCH_SIZE, shuffle=True, **options) for options in choices)
    return min(_warm(lambda loader=loader: _drain(loader), runs=1) for loader in loaders)


def _stream(kind, steps, width):
    import keras
    import tensorflow as tf

    random = np.random.default_rng(0)
    x, y = random.random((steps, 32, width), np.float32), random.random((steps, 32, 1), np.float32)
    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
    if kind == "tf.data":
        return model, tf.data.Dataset.from_tensor_slices((np.concatenate(x), np.concatenate(y))).batch(32).cache()
    return model, lambda: (pair for pair in zip(x, y, strict=True))


def our_stream(kind, steps, width):
    model, source = _stream(kind, steps, width)
    pipeline = (
        Dataset.from_batches(source, ["x", "y"])
        .p.init_model("net", lambda: model, config={"loss": "mse", "optimizer": "adam"})
        .train_model("net", inputs=B.x, targets=B.y)
    )
    return _warm(pipeline.run)


def keras_stream(kind, steps, width, steps_per_execution):
    model, source = _stream(kind, steps, width)
    model.compile("adam", "mse", steps_per_execution=steps_per_execution)
    return _warm(lambda: model.fit(source if kind == "tf.data" else source(), shuffle=False, verbose=0), runs=1)


def _under_cap(cap, epoch):
    """The seconds and the peak MiB of an epoch, in a process that may allocate only `cap` bytes."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    return seconds(epoch), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def capped_hdf5(cap, path):
    return _under_cap(cap, lambda: _hdf5_epoch(path)())


def capped_windows(cap, rows):
    def epoch():
        windows = Dataset.from_arrays(x=np.arange(rows, dtype=np.float32)).windows(500, targets={"y": "x"})
        _drain((batch.x, batch.y) for batch in windows.gen_batch(1024, shuffle=True))

    return _under_cap(cap, epoch)
