"""Every kind of model trains, validates, resumes after SIGKILL, saves, loads and is swept in the same way."""

import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np
import pytest

import batchflow_lite as bf
from batchflow_lite import B, C, Pipeline, V
from batchflow_lite.research import Domain, Research
from tests.support import ROOT, assert_same, table, values

EPOCHS, BATCH_SIZE, RATE = 6, 10, 0.05


def keras_network():
    import keras

    return keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.05), keras.layers.Dense(1)])


def own_step_network():
    import keras
    import tensorflow as tf

    class Noisy(keras.Sequential):
        def train_step(self, data):
            x, y = data
            return super().train_step((x + 0.05 * tf.random.normal(tf.shape(x)), y))

    return Noisy([keras.Input((3,)), keras.layers.Dense(1)])


def torch_network():
    from torch import nn

    return nn.Sequential(nn.Dropout(0.05), nn.Linear(3, 1))


def estimator(rate):
    from sklearn.linear_model import SGDRegressor

    return SGDRegressor(eta0=rate)


class PlainModel:
    """A class of the user's own, which holds a PyTorch optimizer."""

    def __init__(self, config):
        import torch

        self.weights = torch.zeros(4, dtype=torch.float64, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weights], config["rate"], momentum=0.5)

    def train(self, inputs, targets):
        self.optimizer.zero_grad()
        (self._forward(inputs) - self.weights.new_tensor(targets)).square().mean().backward()
        self.optimizer.step()

    def predict(self, inputs):
        return self._forward(inputs).detach().numpy()

    def _forward(self, inputs):
        return self.weights.new_tensor(inputs) @ self.weights[1:] + self.weights[0]


class Kind(NamedTuple):
    """A regression from three features, whose learning rate is `C('rate')`."""

    model: Any
    config: dict
    #: Whether its checkpoints hold objects of the user's own.
    needs_trust: bool = False


WITH_MOMENTUM = {"loss": "mse", "optimizer": ("SGD", {"learning_rate": C("rate"), "momentum": 0.5})}
KINDS = {
    "TFModel": Kind(keras_network, WITH_MOMENTUM),
    "own step": Kind(own_step_network, WITH_MOMENTUM),
    "TorchModel": Kind(torch_network, WITH_MOMENTUM),
    "SklearnModel": Kind(bf.F(estimator)(C("rate")), {}, needs_trust=True),
    "plain class": Kind(PlainModel, {"rate": C("rate")}, needs_trust=True),
}
DATA = table().split(0.8)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def trained(name, rate=RATE, at_step_11=lambda: None, **options):
    kind = KINDS[name]
    return (
        (DATA.train.p << {"rate": rate})
        .init_variable("scores")
        .init_model("net", kind.model, config=kind.config)
        .train_model("net", inputs=B.x, targets=B.y)
        .validate_model("net", DATA.test.p, metric="mse", save_to=V("scores", mode="a"))
        .every(at_step_11, batches=11)
        .run(BATCH_SIZE, shuffle=True, seed=0, n_epochs=EPOCHS, trust=kind.needs_trust, **options)
    )


def predictor(pipeline):
    return Pipeline().import_model("net", pipeline).predict_model("net", inputs=B.x, save_to=B.guess)


def guesses(template):
    return (DATA.test >> template).collect(B.guess).ravel()


@pytest.mark.parametrize("name", KINDS)
def test_the_contract(name, tmp_path):
    folder = tmp_path / "checkpoints"
    options = {"checkpoint": str(folder), "checkpoint_every": 3}
    code = f"from tests.models.test_contract import kill, trained; trained({name!r}, at_step_11=kill, **{options})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as killed:
        whole = trained(name)
    expected, scores, y = guesses(predictor(whole)), whole.v("scores"), values(DATA.test, "y")
    assert len(scores) == EPOCHS
    assert min(scores) == pytest.approx(np.mean((expected - y) ** 2), rel=1e-4)
    assert min(scores) < 0.1 * y.var()

    assert killed.returncode == -signal.SIGKILL
    assert max(folder.glob("*.checkpoint")).stem.endswith("009")
    resumed = trained(name, **options)
    assert_same((resumed.v("scores"), guesses(predictor(resumed))), (scores, expected))

    bf.save(predictor(resumed), tmp_path / "saved.bfl")
    assert_same(guesses(bf.load(tmp_path / "saved.bfl", trust=True)), expected)

    def trial(config):
        return {"best": min(trained(name, config["rate"]).v("scores"))}

    first, again = (Research(trial, Domain(rate=[RATE, 1e-4]), tmp_path / "sweep").run() for _ in range(2))
    assert first["best"][0] == min(scores) < first["best"][1]
    assert again["seconds"].equals(first["seconds"])  # so no trial ran twice
