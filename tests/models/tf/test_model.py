import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite import B, Config, Dataset, I, V
from batchflow_lite.models.tf import TFModel
from tests.support import FlushLog, assert_close, assert_same, dense, linear, table, training, values

DATA = table(40)
X, Y, LABEL = (values(DATA, name) for name in ("x", "y", "label"))


class Regression(TFModel):
    @classmethod
    def default_config(cls):
        return Config({"body/units": 1, "loss": "mse"})

    @classmethod
    def body(cls, inputs, units, name="body", **kwargs):
        return layers.Dense(units, name=name)(inputs)


def test_blocks_are_built_from_declared_or_first_seen_shapes():
    declared = Regression({"inputs": {"features/shape": 3, "labels/shape": 1}, "initial_block/inputs": "features"})
    assert declared.model.input_shape == (None, 3)
    inferred = Regression()
    with pytest.raises(ValueError, match="first batch"):
        _ = inferred.model
    inferred.train(features=X[:, 0], labels=Y)
    assert inferred.model.input_shape == (None, 1)


def test_outputs_are_fetched_by_name():
    model = Regression({"body/units": 3, "loss": "ce", "output": {"ops": ["accuracy", tf.exp], "negated": tf.negative}})
    logits, exp, negated, proba, labels, accuracy = model.predict(
        features=X, labels=LABEL, fetches=["predictions", "exp", "negated", "proba", "labels", "accuracy"]
    )
    assert_close([exp, negated, proba], [np.exp(logits), -logits, exp / exp.sum(1, keepdims=True)])
    assert np.array_equal(labels, logits.argmax(1))
    assert accuracy == pytest.approx(np.mean(labels == LABEL))


def test_the_predictions_config_leaves_the_loss_on_the_raw_output():
    model = Regression({"body/units": 3, "loss": "ce", "predictions": "proba"})
    proba, loss = model.predict(X, LABEL, outputs=["predictions", "loss"])
    assert loss == pytest.approx(-np.log(proba[np.arange(40), LABEL]).mean(), 1e-5)


def test_inputs_are_transformed_as_their_config_says():
    inputs = {"kind": {"classes": 3, "transform": "ohe"}, "answer": {"name": "targets", "transform": tf.negative}}
    model = Regression({"inputs": inputs})
    predictions, loss = model.predict(kind=LABEL, answer=Y, fetches=["predictions", "loss"])
    assert_close(predictions, model.get_weights()[0][LABEL])
    assert loss == pytest.approx(np.mean((predictions[:, 0] + Y) ** 2), 1e-5)


def test_a_function_receives_the_config():
    model = TFModel({"size/units": 4}, lambda config: dense(config["size/units"]))
    assert model.predict(X).shape == (40, 4)


def test_a_subclasss_own_train_is_called():
    class Counting(Regression):
        calls = 0

        def train(self, *args, **kwargs):
            self.calls += 1
            return super().train(*args, **kwargs)

    assert training(DATA, Counting, fetches="loss").run(10).m("net").calls == 4


@pytest.mark.parametrize(
    ("network", "config", "feeds", "message"),
    [
        (Regression, {"optimiser": "Adam"}, {}, "Did you mean 'optimizer'"),
        (Regression, {"body/unit": 2}, {}, "Did you mean 'body/units'"),
        (Regression, {"head/units": 2}, {}, "'head/units'"),
        (Regression, {"inputs/features/shap": 3}, {}, "Did you mean 'shape'"),
        (Regression, {"inputs/features/shape": 4}, {}, r"shape \(4,\).*found \(3,\)"),
        (lambda config: dense(config.get("units", 1)), {"unit": 2}, {}, "Did you mean 'units'"),
        (linear, {"depth": 2}, {}, "Nothing reads the model config key 'depth'"),
        (linear, {"optimizer": "Adamm"}, {}, "Did you mean 'Adam'"),
        (linear, {"optimizer/learnig_rate": 1}, {}, "Did you mean 'learning_rate'"),
        (linear, {"loss": "mes"}, {}, "Unknown loss 'mes'"),
        (linear, {"loss": None}, {}, "no loss"),
        (linear, {}, {"fetches": "prediction"}, "Did you mean 'predictions'"),
        (linear, {}, {"sample_wieght": B.y}, "Did you mean 'sample_weight'"),
        (linear, {}, {"fetchs": "loss"}, "Did you mean 'fetches'"),
        (linear, {"frozen": "nothing"}, {}, "Unknown layer 'nothing'"),
        (lambda: 3, {}, {}, "return a Keras model"),
    ],
)
def test_mistakes_are_explained(network, config, feeds, message):
    with pytest.raises((TypeError, ValueError), match=message):
        training(DATA, network, config, **feeds).run(10)


def test_tensorflow_1_calls_show_the_keras_3_form():
    class Old(TFModel):
        @classmethod
        def body(cls, inputs):
            return tf.layers.dense(inputs, units=1)

    with pytest.raises(AttributeError, match=r"keras.layers.Dense\(units\)"):
        training(DATA, Old).run(10)
    with pytest.raises(AttributeError, match="a loss function returns its value"):
        training(DATA, config={"loss": lambda targets, output: tf.losses.add_loss(output)}).run(10)


def test_frozen_layers_keep_their_weights_until_they_are_unfrozen():
    network = dense(1, layers.Dense(2, name="base"))
    base, head = network.get_weights()[0], network.get_weights()[2]
    pipeline = training(DATA, network, {"frozen": ["base"]}, "static")
    pipeline.next_batch(10)
    assert_same(network.get_weights()[0], base)
    assert not np.array_equal(network.get_weights()[2], head)
    network.layers[0].trainable = True
    pipeline.next_batch(10)
    assert not np.array_equal(network.get_weights()[0], base)


@pytest.mark.parametrize("where", ["config", "feed"])
def test_a_learning_rate_follows_an_expression_in_one_fused_program(where):
    rate, network = 0.1 / I(), linear()
    weights = np.vstack(network.get_weights())[:, 0]
    config, feeds = ({"optimizer/lr": rate}, {}) if where == "config" else ({}, {"learning_rate": rate})
    with FlushLog() as windows:
        pipeline = training(DATA, network, {"optimizer/name": "SGD"} | config, "static", **feeds).run(40, n_epochs=30)
    design = np.c_[X, np.ones(40)]
    for step in range(1, 31):
        weights = weights - 0.1 / step * 2 * design.T @ (design @ weights - Y) / 40
    assert_close(np.vstack(network.get_weights())[:, 0], weights)
    assert max(windows) > 1
    assert len(pipeline.m("net")._compiler._programs) == 1


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_trains_float32_weights_and_leaves_keras_as_it_was(precision):
    config = {"mixed_precision": precision, "optimizer": ("Adam", {"lr": 0.1})}
    pipeline = training(DATA, config=config).run(10, n_epochs=40, seed=0)
    model = pipeline.m("net")
    assert model.model.layers[0].compute_dtype == precision
    assert model.predict(X).dtype == model.get_weights()[0].dtype == np.float32
    assert pipeline.v("loss")[-1] < 0.01
    assert keras.config.dtype_policy().name == "float32"


def test_a_sequential_without_an_input_takes_integers():
    dataset = Dataset.from_arrays(x=np.arange(8), y=np.arange(8) * 2)
    pipeline = training(dataset, lambda: keras.Sequential([layers.Dense(1)]), {"optimizer": "SGD"})
    assert pipeline.run(8, n_epochs=2000).v("loss")[-1] < 1e-4
    assert V("loss").get(pipeline=pipeline) is pipeline.v("loss")
