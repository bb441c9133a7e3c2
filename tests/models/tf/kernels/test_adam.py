import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import DivergenceError
from batchflow_lite.models.tf import TFModel
from batchflow_lite.models.tf.kernels.adam import MIN_FLAT_SIZE
from tests.support import assert_close, assert_same, state_of


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 6])
def test_an_embedding_with_repeated_ids_takes_the_steps_of_keras(seed):
    random = np.random.default_rng(seed)
    rows, width = random.integers(5, 30), int(random.integers(1, 5))
    rows *= MIN_FLAT_SIZE if seed > 3 else 1
    settings = {"learning_rate": 0.05, "beta_1": random.uniform(0.1, 0.95), "beta_2": random.uniform(0.5, 0.999)}
    kind = keras.optimizers.AdamW if seed % 4 > 1 else keras.optimizers.Adam
    ours, theirs = (
        keras.Sequential([keras.Input((6,)), layers.Embedding(rows, width), layers.Flatten(), layers.Dense(1)])
        for _ in "ab"
    )
    theirs.set_weights(ours.get_weights())
    model = TFModel({"loss": "mse", "optimizer": kind(**settings), "jit_compile": seed % 2 == 0}, ours)
    theirs.compile(kind(**settings), "mse", jit_compile=False)
    for _ in range(8):
        x, y = random.integers(0, random.integers(1, rows), (4, 6)), random.normal(size=(4, 1))
        model.train(x, y)
        theirs.train_on_batch(x, y)
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)
    assert_close(model.optimizer.variables, theirs.optimizer.variables, 1e-4)


@pytest.mark.parametrize(("optimizer", "xla"), [("Adam", False), ("SGD", False), ("Adam", True)])
def test_thousands_of_repeated_ids_give_the_same_weights_each_time(optimizer, xla):
    random = np.random.default_rng(0)
    x, y = random.integers(50, size=(64, 128)), random.normal(size=(64, 1))

    def trained():
        keras.utils.set_random_seed(0)
        network = keras.Sequential([layers.Embedding(1000, 64), layers.Flatten(), layers.Dense(1)])
        model = TFModel({"loss": "mse", "optimizer": optimizer, "jit_compile": xla}, network)
        for _ in range(4):
            model.train(x, y)
        return state_of(model)

    assert_same(trained(), trained())


def test_a_step_that_diverges_leaves_the_table_and_its_moments_as_they_were():
    network = keras.Sequential([keras.Input((2,)), layers.Embedding(5, 2), layers.Flatten(), layers.Dense(1)])
    model, x = TFModel({"loss": "mse", "jit_compile": False}, network), np.array([[1, 2], [2, 3]])
    model.train(x, np.ones(2))
    before = state_of(model)
    with pytest.raises(DivergenceError):
        model.train(x, np.full(2, 3e38))
    assert_same(state_of(model), before)
