import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import B, Dataset, V, load, save
from batchflow_lite.models.tf import VGG, ResNet, TFModel, UNet, conv_block


def test_a_layout_equals_its_layers_written_out():
    inputs = keras.Input((8, 8, 2))
    ours = keras.Model(inputs, conv_block(inputs, "cna cnap f", filters=[4, 6], kernel_size=[3, (1, 3)], units=5))
    stages = [
        [layers.Conv2D(n, k, padding="same"), layers.BatchNormalization(), layers.ReLU()]
        for n, k in [(4, 3), (6, (1, 3))]
    ]
    theirs = keras.Sequential([inputs, *stages[0], *stages[1], layers.MaxPool2D(), layers.Flatten(), layers.Dense(5)])
    theirs.set_weights(ours.get_weights())
    images = np.random.default_rng(0).normal(size=(3, 8, 8, 2))
    np.testing.assert_allclose(ours(images), theirs(images), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "layout", "options", "result"),
    [
        ((9, 9, 2), "Rcac+", {"filters": 4, "strides": [2, 1]}, (5, 5, 4)),
        ((8, 2), "Rc. v P", {"channels": 3}, (5,)),
        ((4, 4, 4, 1), "t V", {"filters": 3, "strides": 2}, (3,)),
        ((4, 4, 1), "w C N b l", {"filters": 3}, (16, 16, 3)),
        ((6,), "R fad f *", {"units": [4, 2], "dropout_rate": 0.1}, (2,)),
    ],
)
def test_shapes(shape, layout, options, result):
    assert conv_block(keras.Input(shape), layout, **options).shape[1:] == result


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("cx", {"filters": 1}, "letter of the layout 'x'"),
        ("c", {"filter": 1}, "Did you mean 'filters'"),
        ("c", {}, "needs 'filters'"),
        ("cc", {"filters": [1, 2, 3]}, "has 2 layers"),
        ("c", {"filters": 1, "dropout_rate": 0.5}, "No layer .* takes 'dropout_rate'"),
        ("Rc", {"filters": 1}, "to end it"),
        ("Vc", {"filters": 1}, "flat items"),
    ],
)
def test_mistakes(layout, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        conv_block(keras.Input((4, 4, 1)), layout, **options)


def bars():
    """A bright line across or down a 7 × 7 picture."""
    random = np.random.default_rng(0)
    labels, masks = random.integers(2, size=64), np.zeros((64, 7, 7), int)
    masks[np.arange(64), random.integers(7, size=64)] = 1
    masks[labels == 1] = masks[labels == 1].transpose(0, 2, 1)
    return Dataset.from_arrays(
        images=masks[..., None] + random.normal(0, 0.1, (64, 7, 7, 1)), labels=labels, masks=masks
    )


@pytest.mark.parametrize(
    ("kind", "config", "target"),
    [
        (
            TFModel,
            {"body": {"layout": "caP", "filters": 8}, "head": {"layout": "f", "units": 2}, "loss": "ce"},
            "labels",
        ),
        (VGG, {"body": {"filters": [8], "depth": 1}, "inputs/labels/classes": 2}, "labels"),
        (ResNet, {"body/filters": [4, 4], "head/units": 2}, "labels"),
        (UNet, {"body": {"filters": [4, 4], "layout": "ca"}, "head/filters": 2}, "masks"),
    ],
)
def test_networks_learn_and_load_without_trust(kind, config, target, tmp_path):
    pipeline = bars().p.init_variable("loss").init_model("dynamic", kind, "net", config | {"optimizer/lr": 0.02})
    pipeline = pipeline.train_model("net", B.images, B(target), save_to=V("loss")).run(16, seed=0, n_epochs=30)
    test = bars().p.import_model("net", pipeline).predict_model("net", B.images, save_to=B.logits)
    save(test, tmp_path / "p.bfl")
    assert (bars() >> load(tmp_path / "p.bfl")).collect(B.logits.argmax(-1) == B(target)).mean() > 0.95


@pytest.mark.parametrize("shape", [(12, 9), (4, 4)])
def test_a_layout_does_not_guess_between_grey_images_and_signals(shape):
    config, items = {"head/units": 2, "body/filters": [2], "body/depth": 1}, np.zeros((2, *shape))
    with pytest.raises(ValueError, match=r"axis of channels.*'inputs/inputs/shape': \(\d+, \d+\)"):
        VGG(config).predict(items)
    assert VGG(config | {"inputs/inputs/shape": shape}).predict(items).shape == (2, 2)


def test_a_layer_for_signals_that_the_user_wrote_is_no_guess():
    class Signals(TFModel):
        @classmethod
        def body(cls, inputs):
            return keras.layers.Conv1D(2, 3)(inputs)

    assert Signals({"head": {"layout": "pf", "units": 2}}).predict(images=np.zeros((2, 9, 9))).shape == (2, 2)
