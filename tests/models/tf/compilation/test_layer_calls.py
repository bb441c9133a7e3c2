import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import B
from batchflow_lite.models.tf import TFModel
from tests.support import assert_close, dense, table

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")


def test_a_layer_is_fetched_by_its_name_also_when_programs_are_shared():
    for names in (("first", "second"), ("second", "first")):
        network = dense(1, *(layers.Dense(3, name=name) for name in names))
        expected = keras.Model(network.inputs[0], network.get_layer("first").output)(X)
        model = TFModel({"loss": "mse"}, network)
        assert_close([model.predict(X, fetches="first")], [expected])
    assert_close([model.train(X, X[:, 0], fetches="first")], [expected])
    with pytest.raises(LookupError, match="'second'"):
        model.predict(X, fetches="secnod")


def test_layers_of_one_name_are_told_apart_and_a_shared_layer_gives_each_call():
    left, right = (keras.Sequential([layers.Dense(3, name="inner")], name=name) for name in ("left", "right"))
    model = TFModel({}, keras.Model(inputs := keras.Input((3,)), left(right(right(inputs)))))
    assert_close(model.predict(X, fetches="right/inner"), [right(X), right(right(X))])
    with pytest.raises(ValueError, match="Several layers are called 'inner'"):
        model.predict(X, fetches="inner")


def test_training_true_samples_dropout_and_changes_no_weight():
    middle = layers.SpectralNormalization(layers.Dense(50)), layers.BatchNormalization(name="normalized")
    model = TFModel({}, dense(1, *middle, layers.Dropout(0.5, name="dropped")))
    before, fetches = model.get_weights(), ["normalized", "dropped"]
    (normalized, first), (_, second) = (model.predict(X, fetches=fetches, training=True) for _ in range(2))
    assert 0.4 < np.mean(first == 0) < 0.6
    assert not np.array_equal(first, second)
    assert np.allclose(first[first != 0], 2 * normalized[first != 0])
    assert np.allclose(model.predict(X[:1], fetches=fetches, training=True)[0], normalized[:1], atol=1e-5)
    assert all(map(np.array_equal, before, model.get_weights()))
    assert np.all(model.predict(X, fetches="dropped", training=False) != 0)
    with pytest.raises(ValueError, match="is for predictions"):
        model.train(X, X[:, 0], training=True)


def test_monte_carlo_dropout_is_the_same_fused_and_in_workers():
    def sample(**options):
        pipeline = table(20).p.init_model("net", lambda: dense(1, layers.Dropout(0.5)))
        pipeline = pipeline.predict_model("net", B.x, training=True, save_to=B.drawn)
        return pipeline.collect(B.drawn, batch_size=5, seed=0, **options)

    assert np.array_equal(sample(), sample(fuse=False, prefetch=2, target="processes"))
