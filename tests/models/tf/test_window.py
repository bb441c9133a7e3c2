import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite import Dataset, DivergenceError
from batchflow_lite.models.tf import TFModel
from tests.support import assert_same, dense, linear, noisy, state_of, table, training, values


@pytest.mark.parametrize(("bad", "outputs"), [(3, 3), (-1, 3), (0.5, 3), (np.nan, 3), (2, 1)])
def test_a_label_outside_the_classes_names_its_item_after_the_steps_before_it(bad, outputs):
    labels = np.arange(60.0) % 2
    labels[53] = bad
    dataset = Dataset([f"item{n}" for n in range(60)], preloaded={"x": values(table(60), "x"), "y": labels})
    pipeline = training(dataset, lambda: dense(outputs), {"loss": "ce"})
    with pytest.raises(ValueError, match=f"id 'item53' has the label {float(bad)}"):
        pipeline.run(4)
    assert len(pipeline.v("loss")) == int(pipeline.m("net").optimizer.iterations) == 13


def embedding(*before):
    inputs = keras.Input((2,), dtype="int32")
    return keras.Sequential([inputs, *before, layers.Embedding(5, 2), layers.Flatten(), layers.Dense(1)])


def test_an_embedding_id_out_of_range_is_never_clamped():
    ids = np.ones((40, 2), int)
    ids[33, 1] = 5
    dataset = Dataset.from_arrays(x=ids, y=np.ones(40))
    direct = training(dataset, embedding)
    with pytest.raises(ValueError, match="id 33 has the embedding id 5"):
        direct.run(2)
    assert "compiled with XLA" in direct.explain()
    computed = training(dataset, lambda: embedding(layers.Lambda(lambda x: x * x)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)25 is not in \[0, 5\).*ids \[32, 33\]"):
        computed.run(2)
    assert len(computed.v("loss")) == int(computed.m("net").optimizer.iterations) == 16


def test_divergence_stops_the_run_at_the_last_finite_weights():
    config = {"optimizer": ("SGD", {"lr": 50.0})}
    diverged = training(table(), linear, config)
    with pytest.raises(DivergenceError, match=r"(?s)training step \d+.*with ids \["):
        diverged.run(10, n_epochs=100, seed=0)
    stopped = training(table(), linear, config).run(10, n_iters=len(diverged.v("loss")), seed=0)
    assert np.isfinite(diverged.v("loss")).all()
    assert_same(state_of(diverged.m("net")), state_of(stopped.m("net")))


def test_a_finite_loss_with_a_nan_gradient_is_undone_too():
    model = TFModel({"loss": lambda targets, output: tf.sqrt(tf.square(output - output))}, noisy)
    before = state_of(model)
    with pytest.raises(DivergenceError):
        model.train(np.ones((4, 3)), np.ones(4))
    assert_same(state_of(model), before)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, "is None"),
        (np.ones((3, 3)), "same length"),
        (np.array([np.ones(2), np.ones(3)], object), "different shapes"),
        (np.array([[1, None, 2]] * 2), "Expected numbers"),
        (np.ma.masked_equal([[1, 2, 3], [4, 0, 6]], 0), "Row 1 of the batch has a masked value"),
    ],
)
def test_bad_feeds_are_explained(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TFModel({"loss": "mse"}, linear).train(inputs, np.ones(2))
