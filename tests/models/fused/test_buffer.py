import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite import B, Dataset, DivergenceError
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


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
@pytest.mark.filterwarnings("ignore:overflow")
def test_no_model_predicts_from_a_value_that_is_not_finite(bad):
    class Plain:
        def train(self, x): ...
        def predict(self, x):
            return x.argmax(1)

    x = np.ones((30, 3))
    x[17, 1] = bad
    for model in (linear, Plain) if bad != 1e300 else (linear,):  # that is finite until it becomes a float32
        with pytest.raises(ValueError, match="id 17 cannot be predicted"):
            Dataset(30).p.load(x, dst="x").init_model("net", model).predict_model("net", B.x).run(4)


def test_a_model_that_looks_for_missing_values_itself_gets_them():
    network = dense(1, layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x)))
    assert TFModel(network=network).predict(np.full((1, 3), np.nan)) == 0


def test_one_item_that_gives_nan_is_named_and_the_rate_is_not_blamed():
    y = np.ones(30)
    y[23] = -1
    pipeline = training(
        Dataset.from_arrays(x=np.ones((30, 3)), y=y), config={"loss": lambda y, p: (tf.sqrt(y) - p) ** 2}
    )
    with pytest.raises(DivergenceError, match="id 23 makes the loss") as caught:
        pipeline.run(10)
    assert "learning rate" not in str(caught.value)
    with pytest.raises(DivergenceError, match="lower learning rate"):
        training(table(), config={"optimizer": ("SGD", {"lr": 50.0})}).run(10, n_epochs=100)
