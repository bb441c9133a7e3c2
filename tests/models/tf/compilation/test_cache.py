"""Models of one architecture compile once, and give exactly what a fresh build gives."""

import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite.models.tf.compilation import cache, compiler
from tests.support import assert_same, dense, noisy, state_of, table, training


@pytest.fixture
def compilations(monkeypatch):
    log, compile_loop = [], compiler.Compiler._compile_loop
    monkeypatch.setattr(compiler.Compiler, "_compile_loop", lambda *args: log.append(1) or compile_loop(*args))
    cache._programs.clear()
    return log


def trained(network, seed=0, **config):
    pipeline = training(table(16), network, config).run(8, seed=seed, n_epochs=2)
    return pipeline.v("loss"), state_of(pipeline.m("net"))


def branched(swap=False, factor=2):
    inputs = keras.Input((3,))
    sides = [layers.Dense(1)(inputs), layers.Dense(1)(inputs) * factor]
    return keras.Model(inputs, layers.Subtract()(sides[::-1] if swap else sides))


@pytest.mark.parametrize("network", [noisy, branched])
def test_another_seed_and_rate_reuse_the_loop_and_leave_the_first_model_alone(network, compilations):
    first = training(table(16), network).run(8, seed=0)
    before = state_of(first.m("net"))
    reused = trained(network, 1, optimizer={"lr": 0.1})
    assert len(compilations) == 1
    assert_same(state_of(first.m("net")), before)
    cache._programs.clear()
    assert_same(reused, trained(network, 1, optimizer={"lr": 0.1}))


def ruled(**rules):
    def network():
        layer = layers.Dense(1)
        built = keras.Sequential([keras.Input(table().columns["x"].values.shape[1:]), layer])
        for name, rule in rules.items():
            setattr(layer.kernel, name, rule)
        return built

    return network


def scaled(mean):
    return lambda: dense(1, layers.Normalization(mean=mean, variance=1))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((lambda: dense(1, layers.Dropout(0.1)), {}), (lambda: dense(1, layers.Dropout(0.5)), {})),
        (
            (lambda: dense(1, layers.Activation("relu", name="relu")), {}),
            (lambda: dense(1, layers.Activation("tanh", name="tanh")), {}),
        ),
        ((lambda: dense(1, layers.Lambda(lambda x: x)), {}), (lambda: dense(1, layers.Lambda(lambda x: -x)), {})),
        ((ruled(), {}), (ruled(constraint=keras.constraints.MaxNorm(0.01)), {})),
        ((ruled(regularizer=keras.regularizers.L2(0.0)), {}), (ruled(regularizer=keras.regularizers.L2(1.0)), {})),
        ((scaled(0), {}), (scaled(1), {})),
        ((branched, {}), (lambda: branched(swap=True), {})),
        ((branched, {}), (lambda: branched(factor=3), {})),
        ((dense, {}), (dense, {"loss": "mae"})),
        ((dense, {"loss": lambda y, p: (y - p) ** 2}), (dense, {"loss": lambda y, p: abs(y - p)})),
        ((dense, {}), (dense, {"optimizer": {"beta_1": 0.1}})),
        ((dense, {}), (dense, {"clip_value": 0.1})),
        (
            (dense, {"decay": ("cos", {"decay_steps": 9})}),
            (dense, {"decay": ("cos", {"decay_steps": 9}), "optimizer/lr": 0.1}),
        ),
    ],
)
def test_any_other_difference_compiles_again(first, second, compilations):
    losses = [trained(network, **config)[0] for network, config in (first, second)]
    assert len(compilations) == 2
    assert not np.array_equal(*losses)


def test_a_users_schedule_is_never_taken_for_another(compilations):
    def schedule(rate):
        class Constant(keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return rate

            def get_config(self):
                return {}

        return {"optimizer": keras.optimizers.SGD(Constant())}

    assert trained(dense, **schedule(0.1))[0] != trained(dense, **schedule(0.0))[0]
