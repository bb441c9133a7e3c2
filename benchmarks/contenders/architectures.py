"""The first epoch, a warm step, prediction and the peak memory of an architecture.

A contender does its imports, which are not timed, and returns a function to train an epoch and one to predict.
"""

import gc
import resource
from time import perf_counter

import keras
import numpy as np

from benchmarks.architectures import ARCHITECTURES, STEPS, wide

_WARM_SECONDS = 0.6


def padded(sequences):
    """Each as long as the batch's longest."""
    batch = np.zeros((len(sequences), max(map(len, sequences))), np.int32)
    for row, each in zip(batch, sequences, strict=True):
        row[: len(each)] = each
    return batch


def _batches(x, y, batch_size, shuffle):
    order = np.random.default_rng(0).permutation(len(y)) if shuffle else np.arange(len(y))
    for start in range(0, len(y), batch_size):
        rows = order[start : start + batch_size]
        yield padded([x[row] for row in rows]) if isinstance(x, list) else x[rows], y[rows]


def ours(model, x, y, batch_size):
    import batchflow_lite.models.tf  # noqa: F401
    from batchflow_lite import B, Dataset

    data = Dataset.from_arrays(x=x, y=y).p
    data = data.pad_sequences("x") if isinstance(x, list) else data
    train = data.init_model("static", model, "net", {"loss": "mse"}).train_model("net", inputs=B.x, targets=B.y)
    predict = data.import_model("net", train).predict_model("net", inputs=B.x, save_to=B.predicted)
    return lambda: train.run(batch_size, shuffle=True), lambda: predict.collect(B.predicted, batch_size=batch_size)


def fit(model, x, y, batch_size):
    model.compile("adam", "mse")
    if not isinstance(x, list):
        return lambda: model.fit(x, y, batch_size, verbose=0), lambda: model.predict(x, batch_size, verbose=0)
    return (
        lambda: model.fit(_batches(x, y, batch_size, True), steps_per_epoch=STEPS, shuffle=False, verbose=0),
        lambda: model.predict(_batches(x, y, batch_size, False), steps=STEPS, verbose=0),
    )


def pytorch(model, x, y, batch_size):
    import torch
    import torch._dynamo  # the first optimizer imports this

    from benchmarks.contenders.torch_twin import Twin

    network = Twin(model).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam([each for each in network.parameters() if each.requires_grad], fused=True)

    def tensors(shuffle):
        for batch in _batches(x, y, batch_size, shuffle):
            inputs, targets = map(torch.from_numpy, batch)
            yield inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs, targets

    def train():
        network.train()
        for inputs, targets in tensors(True):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(inputs), targets).backward()
            optimizer.step()

    @torch.inference_mode()
    def predict():
        return torch.cat([network.eval()(inputs) for inputs, _ in tensors(False)])

    return train, predict


def _seconds(function):
    start = perf_counter()
    function()
    return perf_counter() - start


def _warm(function):
    """The ms of a step in the fastest of the epochs that fit in `_WARM_SECONDS`."""
    times = [_seconds(function)]
    while sum(times) < _WARM_SECONDS:
        times.append(_seconds(function))
    return min(times) / STEPS * 1e3


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def many_models(contender):
    """Print the MiB by which each further model raises the peak."""
    peaks = []
    for width in range(8, 58):
        architecture = wide(width, 8)
        contender(architecture.network(), *architecture.data(), architecture.batch_size)[0]()
        gc.collect()
        peaks.append(_peak())
    print((peaks[-1] - peaks[-41]) / 40)


def measure(contender, name):
    """Print the first epoch's seconds, a warm step's ms, a predicted batch's ms, and the peak MiB of training."""
    keras.utils.set_random_seed(0)
    architecture = ARCHITECTURES[name]
    train, predict = contender(architecture.network(), *architecture.data(), architecture.batch_size)
    first, warm, peak = _seconds(train), _warm(train), _peak()
    predict()
    print(first, warm, _warm(predict), peak)
