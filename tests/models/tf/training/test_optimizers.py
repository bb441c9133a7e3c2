"""An optimizer behaves as the one given."""

import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import B, Pipeline, load, save
from tests.support import assert_close, assert_same, dense, linear, table, training, values

DATA = table(40)
X, Y = values(DATA, "x"), values(DATA, "y")


def two_layers():
    return dense(1, layers.Dense(3, name="base"))


def test_exclusions_from_weight_decay_outlast_a_saved_file(tmp_path):
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=9.0)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    trained = training(DATA, config={"optimizer": optimizer}).run(10)
    save(Pipeline().import_model("net", trained).train_model("net", B.x, B.y), tmp_path / "net.bfl")
    loaded = (DATA >> load(tmp_path / "net.bfl")).run(10, n_epochs=5)
    assert_close(loaded.m("net").get_weights(), trained.run(10, n_epochs=5).m("net").get_weights())


def test_an_optimizer_that_has_trained_the_model_brings_its_state_beside_a_changed_option():
    ours, theirs = linear(), linear()
    theirs.set_weights(ours.get_weights())
    for network in (ours, theirs):
        network.compile(keras.optimizers.Adam(0.1), "mse")
        network.fit(X, Y, batch_size=10, shuffle=False, verbose=0)
    training(DATA, ours, {"clip_norm": 1e9}, "static").run(10)
    theirs.fit(X, Y, batch_size=10, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())


def test_a_rate_that_is_set_on_the_given_optimizer_takes_effect():
    optimizer = keras.optimizers.SGD(0.25)
    pipeline = training(DATA, config={"optimizer": optimizer}, fetches="learning_rate").run(40)
    optimizer.learning_rate = 0.125
    assert pipeline.run(40).v("loss") == [0.25, 0.125]


def test_a_layer_that_is_frozen_midway_keeps_its_weights_under_moving_averages():
    config = {"optimizer": {"use_ema": True, "ema_overwrite_frequency": 3, "lr": 0.1}}
    pipeline = training(DATA, two_layers, config)
    pipeline.next_batch(10), pipeline.next_batch(10)
    base = pipeline.m("net").model.get_layer("base")
    base.trainable, before = False, base.get_weights()
    pipeline.run(10, n_epochs=2)
    assert_same(base.get_weights(), before)


def test_a_later_compile_replaces_the_config_or_is_refused_with_the_conflict():
    pipeline = training(DATA, config={"optimizer": "Adam"}).run(40)
    network = pipeline.m("net").model
    network.compile(keras.optimizers.SGD(0.0), "mae")
    assert pipeline.run(40, n_epochs=2).v("loss")[-1] == pytest.approx(np.abs(network(X)[:, 0] - Y).mean(), 1e-5)
    decaying = training(DATA, config={"decay": ("cos", {"decay_steps": 9})}).run(40)
    decaying.m("net").model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="compiled again with an optimizer"):
        decaying.run(40)


def test_values_are_clipped_and_then_the_norm():
    network, design = linear(), np.c_[X, np.ones(40)]
    before = np.vstack(network.get_weights())[:, 0]
    training(DATA, network, {"optimizer": ("SGD", {"lr": 1.0}), "clip_value": 0.5, "clip_norm": 0.6}, "static").run(40)
    gradient = np.clip(2 * design.T @ (design @ before - Y) / 40, -0.5, 0.5)
    assert_close(before - np.vstack(network.get_weights())[:, 0], gradient * min(1, 0.6 / np.linalg.norm(gradient)))
