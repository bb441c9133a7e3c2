import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import B, Dataset, DivergenceError, V
from batchflow_lite.models.tf import TFModel
from batchflow_lite.models.tf.kernels import onednn
from tests.support import assert_close, assert_same, state_of


class Doubled(layers.BatchNormalization):
    def call(self, inputs, training=None, mask=None):
        return 2 * super().call(inputs, training=training, mask=mask)


def network(shape, norm):
    middle = [layers.DepthwiseConv2D(2, padding="same", use_bias=False), norm, layers.Activation("tanh")]
    return keras.Sequential([keras.Input(shape), *middle, layers.Flatten(), layers.Dense(1)])


def operations(model):
    graph = model._compiler.latest["train"]._function.graph.as_graph_def()
    return {each.op for each in (*graph.node, *(node for inner in graph.library.function for node in inner.node_def))}


def train_beside_keras(kind, options, random):
    """Our model, once it has agreed with Keras's on the loss, the weights, the moving statistics and predictions."""
    items, *shape = random.integers(2, 6, 4).tolist()
    ours, theirs = (network(shape, kind(**options)) for _ in "ab")
    weights = [random.uniform(0.1, 0.5, each.shape) for each in ours.weights]
    ours.set_weights(weights)
    theirs.set_weights(weights)
    model = TFModel({"loss": "mse", "optimizer": ("SGD", {"lr": 0.01})}, ours)
    theirs.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
    for size in (items, items, 1):
        x, y = random.normal(1, 2, (size, *shape)), random.normal(size=(size, 1))
        theirs.reset_metrics()
        assert model.train(x, y, fetches="loss") == pytest.approx(theirs.train_on_batch(x, y), 1e-3, 1e-5)
    for found, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(model.predict(x), theirs.predict_on_batch(x), rtol=1e-4, atol=1e-4)
    return model


@pytest.mark.parametrize("seed", range(6))
def test_the_fused_kernel_trains_and_predicts_as_keras_does(seed, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_VALUES", 0)
    random = np.random.default_rng(seed)
    options = {"scale": seed % 2 == 0, "center": seed % 3 > 0, "trainable": seed < 4}
    options |= {"momentum": random.uniform(0.3, 0.99), "epsilon": 10 ** random.uniform(-4, -1)}
    assert "FusedBatchNormV3" in operations(train_beside_keras(layers.BatchNormalization, options, random))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Doubled, {}), (layers.BatchNormalization, {"axis": 1}), (layers.BatchNormalization, {"epsilon": 1e-7})],
)
def test_an_unusual_layer_takes_the_plain_form(kind, options):
    assert "FusedBatchNormV3" not in operations(train_beside_keras(kind, options, np.random.default_rng(0)))


def test_large_convolutions_run_in_a_plain_graph_and_agree_fused_unfused_and_resumed(tmp_path):
    def large():
        middle = [layers.Conv2D(16, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
        return keras.Sequential([keras.Input((64, 64, 16)), *middle, layers.GlobalAveragePooling2D(), layers.Dense(1)])

    random = np.random.default_rng(0)
    dataset = Dataset.from_arrays(x=random.random((75, 64, 64, 16), np.float32), y=random.random(75))

    def run(n_epochs, **options):
        pipeline = dataset.p.init_variable("loss").init_model("dynamic", large, "net", {"loss": "mse"})
        pipeline = pipeline.train_model("net", B.x, B.y, save_to=V("loss", "a"))
        return pipeline.run(32, shuffle=True, seed=0, n_epochs=n_epochs, **options)

    run(1, checkpoint=tmp_path)
    fused = run(2)
    assert "its convolutions are not tiny" in fused.explain()
    for other in (run(2, fuse=False), run(2, checkpoint=tmp_path)):
        assert_same(state_of(other.m("net")), state_of(fused.m("net")))


@pytest.mark.parametrize(
    ("make", "is_fused"),
    [
        (lambda: keras.optimizers.Adam(0.02, 0.7, 0.9, 1e-3, clipnorm=0.5), True),
        (lambda: keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.05, 6), 0.1, use_ema=True), True),
        (lambda: keras.optimizers.Adam(0.02, gradient_accumulation_steps=2), None),
        (lambda: keras.optimizers.Adam(0.02, amsgrad=True), False),
    ],
)
def test_adam_in_a_plain_graph_takes_the_steps_of_keras(make, is_fused):
    ours, theirs = (network((3, 3, 2), layers.ReLU()) for _ in "ab")
    theirs.set_weights(ours.get_weights())
    model = TFModel({"loss": "mse", "optimizer": make()}, ours)
    theirs.compile(make(), "mse", jit_compile=False)
    random = np.random.default_rng(0)
    for _ in range(7):
        x, y = random.normal(size=(4, 3, 3, 2)), random.normal(size=(4, 1))
        model.train(x, y)
        theirs.train_on_batch(x, y)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert is_fused is None or ("ResourceApplyAdam" in operations(model)) == is_fused


def test_a_step_that_diverges_leaves_the_weights_and_the_moments_as_they_were():
    model = TFModel({"loss": "mse", "optimizer": "adam"}, network((3, 3, 2), layers.BatchNormalization()))
    x = np.random.default_rng(0).normal(size=(4, 3, 3, 2))
    model.train(x, np.ones((4, 1)))
    before = state_of(model)
    with pytest.raises(DivergenceError):
        model.train(x, np.full((4, 1), 3e38))
    assert_same(state_of(model), before)
