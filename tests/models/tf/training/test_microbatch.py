"""Pieces give the whole batch's step, or are refused."""

import keras
import pytest
import tensorflow as tf
from keras import layers, losses

from batchflow_lite.models.tf import TFModel
from tests.support import assert_close, dense, table, values

X, LABEL = (values(table(14), name) for name in ("x", "label"))


class Penalized(layers.Layer):
    def call(self, inputs):
        self.add_loss(tf.reduce_sum(inputs**2))
        return inputs


@pytest.mark.parametrize(
    ("loss", "middle"),
    [
        (losses.Dice(axis=-1), lambda: layers.Dense(2, activity_regularizer="l2")),
        (lambda y, p: tf.reduce_mean(abs(y - p)), lambda: layers.Dense(2, kernel_regularizer="l1")),
        ("mse", lambda: layers.BatchNormalization(trainable=False)),
    ],
)
def test_a_mean_over_items_is_divided(loss, middle):
    networks = [dense(3, middle()) for _ in "ab"]
    networks[1].set_weights(networks[0].get_weights())
    models = [TFModel({"loss": loss, "microbatch": piece}, each) for piece, each in zip((0, 4), networks, strict=True)]
    assert_close(*([each.train(X, keras.utils.to_categorical(LABEL), fetches="loss")] for each in models))
    assert_close(*(each.get_weights() for each in models))


@pytest.mark.parametrize(
    ("loss", "middle"),
    [
        ("tversky", layers.Identity),
        (losses.Huber(reduction=None), layers.Identity),
        (("ce", {"ignore_class": 0}), layers.Identity),
        (lambda y, p: tf.sqrt(tf.reduce_mean((y - p) ** 2)), layers.Identity),
        ("mse", layers.BatchNormalization),
        ("mse", Penalized),
    ],
)
def test_anything_else_is_refused(loss, middle):
    targets = LABEL if isinstance(loss, tuple) else keras.utils.to_categorical(LABEL)
    with pytest.raises(ValueError, match="microbatch"):
        TFModel({"loss": loss, "microbatch": 4}, dense(3, middle())).train(X * (1 + 9 * (LABEL[:, None] > 1)), targets)
