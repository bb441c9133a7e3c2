import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite.models.tf import UNet
from tests.support import assert_close

CONFIG = {"head/filters": 3, "body/filters": [2, 4], "body/layout": "ca"}


def unpadded():
    inputs = keras.Input((None, None, 3))
    scaled = layers.Normalization(name="scaling")
    scaled.adapt(np.random.default_rng(0).normal(5, 2, (4, 2, 2, 3)))
    half = layers.Conv2D(2, 5, 2, name="half")(scaled(inputs))
    gate = layers.Conv2D(2, 1)(layers.GlobalAveragePooling2D(keepdims=True)(half))
    gated = layers.Multiply(name="gated")([half, gate])
    return keras.Model(inputs, layers.Conv2D(4, 3, 2, name="quarter")(layers.ZeroPadding2D()(gated)))


def test_a_model_is_copied_and_gives_its_last_map_of_each_size():
    encoder, images = unpadded(), np.random.default_rng(0).random((2, 21, 18, 1))
    before, model = encoder.get_weights(), UNet(CONFIG | {"body/encoder": encoder})
    logits, maps = model.predict(images, fetches=["predictions", "encoder"])
    wanted = keras.Model(encoder.inputs[0], [encoder.get_layer(name).output for name in ("gated", "quarter")])
    assert logits.shape == (2, 21, 18, 3)
    assert_close(maps, wanted(images.repeat(3, -1)))
    model.train(images, np.zeros((2, 21, 18), int))
    assert_close(encoder.get_weights(), before)


def test_an_application_is_found_by_name_and_can_be_frozen():
    encoder = ("MobileNet", {"weights": None, "alpha": 0.25})
    model = UNet(CONFIG | {"body/encoder": encoder, "frozen": "encoder", "inputs/images/shape": (70, 64, 3)}).model
    assert model.output_shape == (None, 70, 64, 3)
    assert [each.shape[2] for each in model.get_layer("encoder").outputs] == [32, 16, 8, 4, 2]
    assert not model.get_layer("encoder").trainable_weights


def test_a_classifier_with_its_top_is_refused():
    inputs = keras.Input((8, 8, 3))
    with pytest.raises(ValueError, match="include_top=False"):
        UNet(CONFIG | {"body/encoder": keras.Model(inputs, layers.Flatten()(inputs))}).predict(np.ones((1, 8, 8, 3)))
