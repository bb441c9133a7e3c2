from types import SimpleNamespace

import keras
import numpy as np
import pytest
from sklearn.linear_model import SGDRegressor

from batchflow_lite import B, Dataset, I
from tests.support import assert_same, table, training

ONE, DATA = Dataset.from_arrays(x=[0]), table(20)
SCORES = np.random.default_rng(0).random(40).round(1) + np.linspace(1, 0.5, 40)


class Scripted:
    def __init__(self, config):
        self.learning_rate, self.rates = 1.0, []

    def train(self, inputs, targets, fetches=None):
        self.rates.append(self.learning_rate)
        return SCORES[len(self.rates) - 1]

    def predict(self, inputs):
        return SCORES[[len(self.rates) - 1]]


def scripted(decay, model=Scripted, **options):
    return ONE.p.init_model("net", model, config={"decay": decay}).train_model("net", B.x, B.x, **options)


@pytest.mark.parametrize("watches_loss", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"patience": 2}, {"patience": 0, "cooldown": 2}, {"patience": 1, "mode": "max", "min_lr": 0.2, "min_delta": 0.2}],
)
def test_the_rates_are_those_of_keras(options, watches_loss):
    options = options | {"factor": 0.5}
    theirs, rates = keras.callbacks.ReduceLROnPlateau(**options), []
    theirs.set_model(SimpleNamespace(optimizer=keras.optimizers.SGD(1.0), metrics=[]))
    for epoch, score in enumerate(SCORES):
        rates.append(float(theirs.model.optimizer.learning_rate))
        theirs.on_epoch_end(epoch, {"val_loss": score})
    ours = scripted(("plateau", options), fetches="loss")
    ours = ours if watches_loss else ours.validate_model("net", ONE, metric="mae", restore_best=False)
    assert ours.run(1, n_epochs=15).run(1, n_epochs=25).m("net").rates == pytest.approx(rates)
    assert rates[-1] < 0.3


@pytest.mark.parametrize("is_keras", [True, False])
def test_a_resumed_run_has_the_same_rate_and_weights(is_keras, tmp_path):
    decay = {"name": "plateau", "patience": 2, "factor": 0.5, "min_delta": 100}

    def trained(n_iters, **options):
        if is_keras:
            pipeline = training(DATA, config={"decay": decay, "optimizer/lr": 0.01})
        else:
            pipeline = DATA.p.init_model("net", SGDRegressor(), config={"decay": decay}).train_model("net", B.x, B.y)
            pipeline = pipeline.validate_model("net", DATA, metric="mse", restore_best=False)
        return pipeline.run(5, seed=0, n_iters=n_iters, **options).m("net")

    trained(18, checkpoint=tmp_path)
    resumed, whole = trained(30, checkpoint=tmp_path, trust=True), trained(30, fuse=False)
    assert resumed.learning_rate == whole.learning_rate == pytest.approx(0.01 / 8)
    assert_same(resumed.predict(np.eye(3)), whole.predict(np.eye(3)))


class WithoutRate(Scripted):
    def __init__(self, config):
        pass


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (scripted(("plateau", {"patiense": 1})), "Did you mean 'patience'"),
        (scripted(("plateau", {"factor": 2})), "between 0 and 1"),
        (scripted(("plateau", {"monitor": "los"}), fetches="loss"), "Did you mean 'loss'"),
        (scripted("plateau"), "no metric to monitor"),
        (scripted("plateau", WithoutRate), "lacks"),
        (scripted("plateau", learning_rate=I()), "both an expression"),
        (scripted("plateau", SGDRegressor(learning_rate="optimal")), "cannot be changed"),
    ],
)
def test_mistakes_are_refused(pipeline, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pipeline.run(1)
