import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite import B, Dataset, F, I, V
from batchflow_lite.models.tf import TFModel
from tests.support import ROOT, assert_close, assert_same, dense, noisy, run_python, state_of, table, training


def test_runs_of_any_length_with_short_batches_compile_once():
    pipeline = training(table(47), noisy).run(10).run(10, n_iters=3).run(10, n_epochs=30, fuse=False)
    pipeline.next_batch(10)
    assert len(pipeline.m("net")._compiler._programs) == 1


def test_shapes_that_differ_from_the_first_batchs_share_one_plain_graph():
    def network():
        return keras.Sequential([keras.Input((None, 3)), layers.GlobalAveragePooling1D(), layers.Dense(1)])

    template = Dataset(7).p.update([B.x, B.y], (F(np.ones)((B.size, I(), 3)), B.indices))
    template += training(template.dataset, network)
    fused, unfused = ((template << {}).run(2, n_epochs=4, seed=0, fuse=fuse) for fuse in (True, False))
    assert_same(state_of(fused.m("net")), state_of(unfused.m("net")))
    assert "shapes of its batches change" in fused.explain()
    assert len(fused.m("net")._compiler._programs) == 2


def compiled(**options):
    def network():
        model = dense(1, layers.Dense(2, "tanh"))
        model.compile("adam", "mse", **options)
        return model

    return network


@pytest.mark.parametrize(
    ("network", "config", "form"),
    [
        (compiled(jit_compile=False), {}, "jit_compile=False"),
        (compiled(), {"jit_compile": False}, "jit_compile=False"),
        (compiled(run_eagerly=True), {}, "run eagerly"),
    ],
)
def test_xla_and_graphs_can_be_turned_off(network, config, form):
    expected, found = training(table(), compiled()).run(8, seed=0), training(table(), network, config).run(8, seed=0)
    assert "compiled with XLA" in expected.explain()
    assert form in found.explain()
    assert_close(found.v("loss"), expected.v("loss"))


def test_an_eager_model_may_use_numpy():
    class Rounding(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)
            self.compile("sgd", "mse", run_eagerly=True)

        def call(self, inputs):
            return self.dense(inputs.numpy().round())

    losses = training(table(), Rounding).run(50, n_epochs=5).v("loss")
    assert losses[-1] < losses[0]


def test_op_determinism_turns_xla_off_as_in_keras():
    code = """
import tensorflow as tf
from tests.support import table, training
tf.config.experimental.enable_op_determinism()
print(training(table()).run(8).explain())
"""
    assert "under op determinism" in run_python(code, cwd=ROOT)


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
