"""Training from equal weights agrees with Keras `fit`."""

import keras
import numpy as np
import pytest
from keras import layers, losses

from batchflow_lite import B, Dataset, V
from batchflow_lite.models.tf import TFModel
from tests.support import assert_close, dense, linear, table, training, values

DATA = table(45)
X, Y, LABEL = (values(DATA, name) for name in ("x", "y", "label"))


def twins(make):
    ours, theirs = make(), make()
    theirs.set_weights(ours.get_weights())
    return ours, theirs


def regularized():
    hidden = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1", kernel_constraint="non_neg")
    return dense(1, hidden, layers.BatchNormalization())


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.layer = layers.Dense(1)
        self(np.zeros((1, 3)))

    def call(self, inputs):
        return self.layer(inputs)


@pytest.mark.parametrize(
    ("make", "target", "config", "loss", "optimizer"),
    [
        (regularized, "y", {}, "mse", lambda: "adam"),
        (Subclassed, "y", {"loss": "l1", "optimizer": "Momentum"}, "mae", lambda: keras.optimizers.SGD(momentum=0.9)),
        (
            lambda: dense(3),
            "label",
            {"loss": "ce", "optimizer": ("RMSProp", {"lr": 0.01}), "clip_norm": 0.1},
            losses.SparseCategoricalCrossentropy(from_logits=True),
            lambda: keras.optimizers.RMSprop(0.01, global_clipnorm=0.1),
        ),
        (
            lambda: keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")]),
            "label",
            {"loss": "ce", "optimizer": keras.optimizers.AdamW(0.05, use_ema=True), "clip_value": 0.01},
            "sparse_categorical_crossentropy",
            lambda: keras.optimizers.AdamW(0.05, use_ema=True, clipvalue=0.01),
        ),
        (
            linear,
            "y",
            {
                "loss": {"name": "huber", "delta": 0.5},
                "optimizer": {"name": "GradientDescent", "learning_rate": 0.1},
                "decay": ("exp", {"decay_steps": 3, "decay_rate": 0.5}),
            },
            losses.Huber(0.5),
            lambda: keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5)),
        ),
    ],
)
def test_weights_and_the_epochs_loss_agree(make, target, config, loss, optimizer):
    ours, theirs = twins(make)
    pipeline = training(DATA, ours, config, "static", target).run(10, n_epochs=3)
    theirs.compile(optimizer(), loss)
    history = theirs.fit(X, values(DATA, target), batch_size=10, epochs=3, shuffle=False, verbose=0).history
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)
    assert np.average(pipeline.v("loss")[:5], weights=[10, 10, 10, 10, 5]) == pytest.approx(history["loss"][0], 1e-4)


def branched():
    left, right = keras.Input((3,), name="left"), keras.Input((1,), name="right")
    joined = layers.Concatenate()([left, right])
    return keras.Model([left, right], [layers.Dense(1, name="value")(joined), layers.Dense(3, name="kind")(joined)])


@pytest.mark.parametrize(
    "feeds",
    [
        {"inputs": [B.x, B.y], "targets": [B.y, B.label]},
        {"right": B.y, "left": B.x, "targets": {"kind": B.label, "value": B.y}},
        {"make_data": lambda batch: {"inputs": {"right": batch.y, "left": batch.x}, "labels": [batch.y, batch.label]}},
    ],
)
def test_several_inputs_and_outputs_with_sample_weights_agree(feeds):
    ours, theirs = twins(branched)
    config = {"loss": {"value": "mse", "kind": "ce"}, "loss_weights": [1, 0.3]}
    pipeline = DATA.p.init_model("static", ours, "net", config)
    pipeline.train_model("net", sample_weight=B.label + 1, **feeds).run(15, n_epochs=2)
    theirs.compile("adam", ["mse", losses.SparseCategoricalCrossentropy(from_logits=True)], loss_weights=[1, 0.3])
    theirs.fit([X, Y[:, None]], [Y, LABEL], 15, 2, 0, shuffle=False, sample_weight=[LABEL + 1.0] * 2)
    assert_close(ours.get_weights(), theirs.get_weights())
    predicted = pipeline.predict_model("net", [B.x, B.y], save_to=[B.value, B.kind]).collect((B.value, B.kind), 20)
    assert_close(predicted, theirs([X, Y[:, None]]))


def test_a_compiled_model_brings_its_loss_optimizer_and_metrics():
    ours, theirs = twins(linear)
    for network in (ours, theirs):
        network.compile(keras.optimizers.Adam(0.1), "huber", metrics=["mae"])
        network.fit(X, Y, batch_size=45, verbose=0)
    expected = np.abs(theirs(X)[:, 0] - Y).mean()
    pipeline = DATA.p.init_variable("mae").init_model("static", ours, "net")
    pipeline = pipeline.train_model("net", B.x, B.y, fetches="mae", save_to=V("mae", "a")).run(45, n_epochs=2)
    theirs.fit(X, Y, batch_size=45, epochs=2, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert pipeline.v("mae")[0] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("piece", [4, 5, 30])
def test_microbatches_give_the_whole_batchs_step(piece):
    whole, pieces = (
        TFModel({"loss": "ce", "optimizer": "SGD", "microbatch": each}, network)
        for each, network in zip((None, piece), twins(lambda: dense(3, layers.Dense(2, "tanh"))), strict=True)
    )
    results = [model.train(X, LABEL, fetches=["loss", "predictions", "accuracy"]) for model in (whole, pieces)]
    assert_close(*results)
    assert_close(whole.get_weights(), pieces.get_weights())


def test_weights_are_fetched_after_each_step():
    pipeline = training(DATA, fetches="weights").run(10)
    history, stepped = pipeline.v("loss"), training(DATA, fetches="weights")
    assert len(history) == 5
    assert_close(history[-1], pipeline.m("net").get_weights(), 0)
    assert not np.array_equal(history[0][0], history[1][0])
    stepped.next_batch(10)
    assert_close(stepped.v("loss")[0], stepped.m("net").get_weights(), 0)


def test_text_is_fed_to_a_model_that_takes_it():
    def network():
        lookup = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
        return keras.Sequential([keras.Input((), dtype="string"), lookup, layers.Dense(1)])

    dataset = Dataset.from_arrays(x=["a", "b", "a"], y=[1, -1, 1])
    pipeline = training(dataset, network, {"optimizer": ("SGD", {"lr": 0.3})}).run(2, n_epochs=30)
    assert pipeline.m("net").predict(np.array(["b", "a"]))[:, 0] == pytest.approx([-1, 1], abs=0.01)


@pytest.mark.parametrize("declared", [["b", "a"], ["b"]])
def test_named_inputs_go_by_name_whatever_the_config_lists(declared):
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    model = TFModel(
        {"inputs": {name: {"transform": keras.ops.square} if name == "b" else {} for name in declared}},
        keras.Model([a, b], a - b),
    )
    ten, two = np.array([[10.0]]), np.array([[2.0]])
    assert model.predict(b=two, a=ten).item() == model.predict([ten, two]).item() == 6


def test_a_list_of_losses_meets_a_dict_of_outputs_as_in_keras():
    inputs = keras.Input((3,))
    network = keras.Model(inputs, {"z": layers.Dense(1)(inputs), "a": layers.Dense(1)(inputs)})
    network.compile("sgd", ["mse", "mae"])
    targets = {"z": Y[:, None] * 9, "a": Y[:, None]}
    expected = network.evaluate(X, targets, batch_size=45, verbose=0, return_dict=True)["loss"]
    assert TFModel(network=network).predict(X, targets, fetches="loss") == pytest.approx(expected, 1e-5)


def test_compiling_again_takes_effect():
    network = linear()
    network.compile(keras.optimizers.SGD(0.01), "mse")
    pipeline = training(DATA, network, {"loss": None}, "static").run(45)
    network.compile(keras.optimizers.SGD(0.0), "mae")
    weights = network.get_weights()
    assert pipeline.run(45).v("loss")[-1] == pytest.approx(np.abs(network(X)[:, 0] - Y).mean(), 1e-5)
    assert_close(network.get_weights(), weights, 0)
