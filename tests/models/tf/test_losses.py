import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from sklearn.metrics import log_loss

from batchflow_lite.models.tf import TFModel
from tests.support import dense, table, values

X, Y, LABEL = (values(table(12), name) for name in ("x", "y", "label"))


def flat():
    return keras.Sequential([keras.Input((3,)), layers.Dense(1), layers.Reshape(())])


def squared(targets, predictions):
    return (targets - predictions) ** 2


@pytest.mark.parametrize("loss", ["mse", "mean_squared_error", keras.losses.MeanSquaredError(), squared])
@pytest.mark.parametrize(("network", "targets"), [(dense, Y), (flat, Y[:, None])])
def test_a_vector_and_a_column_match_item_by_item(loss, network, targets):
    model = TFModel({"loss": loss}, network())
    predictions, found = model.predict(X, targets, sample_weight=LABEL, fetches=["predictions", "loss"])
    assert found == pytest.approx(np.mean(LABEL * (predictions.ravel() - Y) ** 2), 1e-5)


@pytest.mark.parametrize("loss", ["mse", "bce", squared])
def test_any_other_mismatch_is_an_error(loss):
    with pytest.raises(ValueError, match=r"Targets of shape \(12,\) do not match predictions of shape \(12, 12\)"):
        TFModel({"loss": loss}, dense(12)).train(X, Y)


@pytest.mark.parametrize("activation", [None, "softmax"])
@pytest.mark.parametrize("targets", [LABEL, LABEL[:, None] * 1.0, np.eye(3)[LABEL]])
def test_cross_entropy_takes_labels_or_one_hot_and_logits_or_probabilities(activation, targets):
    model = TFModel({"loss": "ce"}, keras.Sequential([layers.Dense(3, activation)]))
    proba, found = model.predict(X, targets, fetches=["proba", "loss"])
    assert found == pytest.approx(log_loss(LABEL, proba), 1e-5)


@pytest.mark.parametrize(("loss", "activation"), [("ce", None), ("bce", None), ("bce", "sigmoid")])
def test_one_output_is_binary(loss, activation):
    model = TFModel({"loss": loss}, keras.Sequential([layers.Dense(1, activation)]))
    proba, found = model.predict(X, LABEL > 0, fetches=["proba", "loss"])
    assert found == pytest.approx(log_loss(LABEL > 0, proba), 1e-5)


def test_a_function_may_take_class_labels():
    model = TFModel({"loss": tf.nn.sparse_softmax_cross_entropy_with_logits}, dense(3))
    proba, found = model.predict(X, LABEL, fetches=["proba", "loss"])
    assert found == pytest.approx(log_loss(LABEL, proba), 1e-5)


def test_weights_cannot_apply_to_a_functions_mean():
    model = TFModel({"loss": lambda *pair: tf.reduce_mean(squared(*pair))}, dense())
    with pytest.raises(ValueError, match="a loss for each item"):
        model.train(X, Y, sample_weight=LABEL)
