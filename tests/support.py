"""Data, networks and comparisons that many tests share."""

import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from batchflow_lite import B, Dataset, V
from batchflow_lite.models.fused.buffer import StepBuffer
from tests.numpy_model import NumpyModel

ROOT = Path(__file__).parent.parent


def table(items=50, features=3, seed=0):
    """A dataset with features `x`, a linear target `y` and a `label` of three classes."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(items, features))
    return Dataset.from_arrays(x=x, y=x.sum(1) + 1, label=np.digitize(x[:, 0], [-0.5, 0.5]))


def values(dataset, name):
    return dataset.p.collect(B(name))


def dense(outputs=1, *middle, features=3):
    import keras

    return keras.Sequential([keras.Input((features,)), *middle, keras.layers.Dense(outputs)])


def linear():
    return dense()


def noisy():
    """A network with every kind of state: weights, running statistics and a random generator."""
    from keras import layers

    return dense(1, layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3))


def training(dataset, network=linear, config=None, mode="dynamic", target="y", **feeds):
    """A pipeline that trains `net` and keeps each step's `loss`."""
    return (
        dataset.p.init_variable("loss")
        .init_model(mode, network, "net", {"loss": "mse"} | (config or {}))
        .train_model("net", inputs=B.x, targets=B(target), save_to=V("loss", mode="a"), **feeds)
    )


def state_of(model):
    """The weights, random state and optimizer state of a `TFModel` or a `NumpyModel`."""
    if isinstance(model, NumpyModel):
        return list(model.get_state().values())
    return [np.array(each) for each in (*model.model.variables, *model.optimizer.variables)]


def assert_same(first, second):
    np.testing.assert_equal(first, second)


def assert_close(first, second, tolerance=1e-5):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


class FlushLog(list):
    """The number of steps in each call of a compiled program."""

    def __enter__(self):
        flush = StepBuffer.flush

        def logged(window, *args):
            outcome = flush(window, *args)
            self.append(outcome.done)
            return outcome

        self._patch = pytest.MonkeyPatch()
        self._patch.setattr(StepBuffer, "flush", logged)
        return self

    def __exit__(self, *error):
        self._patch.undo()


def run_python(code, *args, cwd=None):
    """Run a program in a new process, and return what it printed."""
    command = [sys.executable, "-c", code, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def edit_document(path, old, new):
    """Change the JSON of a saved file."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in members["document.json"]
    members["document.json"] = members["document.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
