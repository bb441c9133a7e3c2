import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite import B, Dataset, F, I, V
from batchflow_lite.models.tf import TFModel, compiler
from tests.support import assert_close, assert_same, dense, noisy, state_of, table, training


def test_runs_of_any_length_with_short_batches_compile_once(monkeypatch):
    compiled, compile_program = [], compiler._compiled
    monkeypatch.setattr(compiler, "_compiled", lambda *args: compiled.append(1) or compile_program(*args))
    pipeline = training(table(47), noisy).run(10).run(10, n_iters=3).run(10, n_epochs=30, fuse=False)
    pipeline.next_batch(10)
    assert len(compiled) == 1


def test_shapes_that_keep_changing_move_to_one_plain_graph(monkeypatch):
    def network():
        return keras.Sequential([keras.Input((None, 3)), layers.GlobalAveragePooling1D(), layers.Dense(1)])

    monkeypatch.setattr(compiler, "_MOST_LOOPS", 2)
    template = Dataset(7).p.update([B.x, B.y], (F(np.ones)((B.size, I(), 3)), B.indices))
    template += training(template.dataset, network)
    fused, unfused = ((template << {}).run(2, n_epochs=4, seed=0, fuse=fuse) for fuse in (True, False))
    assert_same(state_of(fused.m("net")), state_of(unfused.m("net")))
    assert "keep changing" in fused.explain()
    assert [len(each) for each in fused.m("net")._compiler._programs.values()] == [3]


class Unique(layers.Layer):
    def call(self, inputs):
        return inputs * tf.cast(tf.strings.length(tf.strings.as_string(inputs)), inputs.dtype)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda: [layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))], "RandomStandardNormal"),
        (lambda: [Unique()], "XLA cannot compile"),
        (lambda: [layers.Reshape((3, 1, 1)), layers.Conv2DTranspose(1, 2), layers.Flatten()], "slowly on a CPU"),
    ],
)
def test_what_xla_does_badly_runs_fused_in_a_plain_graph(middle, reason):
    pipeline = training(table(), lambda: dense(1, *middle())).run(10, n_epochs=3)
    assert reason in pipeline.explain()
    assert len(pipeline.v("loss")) == 15


def test_dropout_drops_its_share_anew_at_each_step_and_tensorflow_is_left_as_it_was():
    functions = tf.nn.experimental.stateless_dropout, tf.nn.convolution
    network = keras.Sequential([layers.Dense(500, bias_initializer="ones"), layers.Dropout(0.3)])
    dataset = Dataset.from_arrays(x=np.zeros((8, 1)), y=np.ones((8, 500)))
    pipeline = dataset.p.init_variable("out").init_model("static", network, "net", {"loss": "mse"})
    pipeline = pipeline.train_model("net", B.x, B.y, fetches="predictions", save_to=V("out", "a")).run(8, n_epochs=5)
    masks = np.array(pipeline.v("out")) == 0
    assert masks.mean() == pytest.approx(0.3, abs=0.02)
    assert (masks[1:] & masks[:-1]).mean() == pytest.approx(0.09, abs=0.02)
    assert functions == (tf.nn.experimental.stateless_dropout, tf.nn.convolution)


@pytest.mark.parametrize(
    ("shape", "middle"),
    [
        ((9, 8, 2), lambda: [layers.Conv2D(3, 3, activation="relu"), layers.MaxPool2D(), layers.Conv2D(2, 2)]),
        ((9, 8, 2), lambda: [layers.Conv2D(3, (3, 2), 2, "same"), layers.ReLU(), layers.MaxPool2D(3, 2, "same")]),
        (
            (9, 8, 1),
            lambda: [layers.Conv2D(2, 3, padding="same", dilation_rate=2), layers.MaxPool2D(2, padding="same")],
        ),
        ((11, 2), lambda: [layers.Conv1D(3, 3, padding="causal"), layers.MaxPool1D(3), layers.GRU(2)]),
        ((4, 5, 4, 1), lambda: [layers.Conv3D(2, 2, strides=(1, 2, 1)), layers.MaxPool3D()]),
    ],
)
def test_lowered_convolutions_and_pooling_train_as_tensorflows_own(shape, middle):
    ours, theirs = (keras.Sequential([keras.Input(shape), *middle(), layers.Flatten(), layers.Dense(1)]) for _ in "ab")
    theirs.set_weights(ours.get_weights())
    random = np.random.default_rng(0)
    x, y = random.normal(size=(6, *shape)), random.normal(size=(6, 1))
    if len(shape) < 4:  # ties in the pooling windows, whose gradient TensorFlow counts many times over in 3D
        x[:3] = 1
    model = TFModel({"loss": "mse", "optimizer": ("SGD", {"lr": 0.1})}, ours)
    theirs.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    assert model.train(x, y, fetches="loss") == pytest.approx(theirs.train_on_batch(x, y), 1e-5)
    assert_close(ours.get_weights(), theirs.get_weights())
    assert model.describe_compilation("train") == "compiled with XLA"
