import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import softmax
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


TOKENS = np.random.default_rng(0).integers(3, size=(12, 4))


@pytest.mark.parametrize(("units", "activation", "loss"), [(3, "softmax", "ce"), (1, "sigmoid", "bce")])
def test_an_activation_is_seen_through_time_distributed(units, activation, loss):
    network = keras.Sequential([layers.Embedding(3, 2), layers.TimeDistributed(layers.Dense(units, activation))])
    targets = TOKENS % max(units, 2)
    proba, found = TFModel({"loss": loss}, network).predict(TOKENS, targets, fetches=["proba", "loss"])
    np.testing.assert_allclose(proba, network(TOKENS), rtol=1e-5)
    assert found == pytest.approx(log_loss(targets.ravel(), proba.reshape(48, units)), 1e-5)


def test_under_a_binary_loss_each_unit_is_a_label():
    model, targets = TFModel({"loss": "bce"}, dense(3)), X > 0
    logits, proba, labels, accuracy = model.predict(X, targets, fetches=["predictions", "proba", "labels", "accuracy"])
    np.testing.assert_allclose(proba, 1 / (1 + np.exp(-logits)), rtol=1e-5)
    assert np.array_equal(labels, logits >= 0)
    assert accuracy == pytest.approx(np.mean(labels == targets))


@pytest.mark.parametrize("loss", ["ce", lambda *pair: keras.losses.sparse_categorical_crossentropy(*pair)])
def test_padding_counts_in_neither_loss_nor_accuracy(loss):
    network = keras.Sequential([layers.Embedding(3, 2, mask_zero=True), layers.Dense(3, "softmax")])
    proba, found, accuracy = TFModel({"loss": loss}, network).predict(
        TOKENS, TOKENS, fetches=["proba", "loss", "accuracy"]
    )
    real = TOKENS > 0
    assert found == pytest.approx(log_loss(TOKENS[real], proba[real], labels=[0, 1, 2]), 1e-5)
    assert accuracy == pytest.approx(np.mean(proba[real].argmax(-1) == TOKENS[real]))
    with pytest.raises(ValueError, match="masked output"):
        TFModel({"loss": loss, "microbatch": 4}, network).train(TOKENS, TOKENS)


def test_an_ignored_class_is_no_bad_label_and_text_is():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model = TFModel({"loss": loss}, dense(3))
    assert model.predict(X, LABEL - 1, fetches="loss") == pytest.approx(float(loss(LABEL - 1, model.predict(X))))
    with pytest.raises(TypeError, match="targets are text"):
        model.train(X, LABEL.astype(str))


IMAGES = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype("float32")
MASKS = np.random.default_rng(1).integers(3, size=(2, 4, 4))


def pixel_loss(loss, masks=MASKS):
    network = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Identity()])
    return TFModel({"loss": loss}, network).predict(IMAGES, masks, fetches="loss")


def dice_by_hand(kept=Ellipsis, axis=None):
    shares, one_hot = softmax(IMAGES, -1)[kept], np.eye(3)[MASKS][kept]
    return np.mean(1 - 2 * np.sum(shares * one_hot, axis) / np.sum(shares + one_hot, axis))


def test_dice_takes_masks_of_class_numbers():
    assert pixel_loss("dice", MASKS[..., None]) == pytest.approx(dice_by_hand(), 1e-5)
    assert pixel_loss(("dice", {"axis": (0, 1, 2)})) == pytest.approx(dice_by_hand(axis=(0, 1, 2)), 1e-5)
    with pytest.raises(ValueError, match="has the label 3"):
        pixel_loss("dice", MASKS + 1)


def test_a_list_of_losses_for_one_output_is_their_sum():
    entropies = -np.log(np.take_along_axis(softmax(IMAGES, -1), MASKS[..., None], -1))
    expected = entropies.mean() + dice_by_hand() / 2
    assert pixel_loss([("dice", {"weight": 0.5}), "ce"]) == pytest.approx(expected, 1e-5)
    expected = entropies[MASKS != 1].mean() + dice_by_hand(MASKS != 1)
    ignoring = pixel_loss([("ce", {"ignore_class": 255}), "dice"], np.where(MASKS == 1, 255, MASKS))
    assert ignoring == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="disagree"):
        pixel_loss(["ce", "bce"])


def test_sums_that_differ_only_in_a_name_share_no_program():
    first, second = (TFModel({"loss": [{"name": name}, "huber"]}, dense) for name in ("mse", "mae"))
    squares, distances = (each.predict(0 * X, Y, fetches="loss") for each in (first, second))
    assert squares - distances == pytest.approx(np.mean(Y**2 - abs(Y)), 1e-4)
