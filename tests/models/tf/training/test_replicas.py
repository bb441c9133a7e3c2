"""Two virtual CPU devices, which must be made before TensorFlow starts, and so in a process of their own."""

import pytest

from tests.support import ROOT, linear, run_python, table, training

CODE = """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from keras import layers, losses
from batchflow_lite import B, V
from tests.support import assert_close, dense, state_of, table, training

def normalized():
    return dense(1, layers.Dense(4, "tanh", kernel_regularizer="l2"), layers.BatchNormalization(momentum=0.5))

def embedded():
    return dense(1, layers.Discretization([0.0]), layers.Embedding(2, 2), layers.Flatten())

for items, network, config in [
    (19, normalized, {"loss": "mse", "clip_norm": 0.5}),  # the last batch is shared as 1 and 2
    (17, normalized, {"loss": lambda y, p: losses.MeanSquaredError()(y, p) + tf.reduce_mean(abs(y - p))}),  # 1 item
    (16, embedded, {"loss": "mse", "optimizer/name": "Adam"}),
    (16, dense, {"loss": "mse", "microbatch": 3}),
]:
    found = []
    for device in (None, "cpu:*"):
        pipeline = table(items).p.init_variables("loss", "outputs")
        settings = {"device": device, "optimizer/name": "momentum"} | config
        pipeline = pipeline.init_model("dynamic", network, "net", settings)
        places = [V("loss", "a"), V("outputs", "e")]
        pipeline = pipeline.train_model("net", B.x, B.y, fetches=["loss", "predictions"], save_to=places)
        pipeline.run(8, shuffle=0, n_epochs=3)
        found.append([pipeline.v("loss"), pipeline.v("outputs"), *state_of(pipeline.m("net"))])
    assert_close(*found, 1e-4)
graph = pipeline.m("net")._compiler.latest["train"]._traces[0].graph
print({op.device[-5:] for op in graph.get_operations() if op.type == "MatMul"} == {"CPU:0", "CPU:1"})
print("shared among 2 replicas" in pipeline.explain())
print("compiled with XLA" in training(table(), config={"device": "cpu:1"}).run(8).explain())
"""


def test_two_devices_train_as_one_does():
    assert run_python(CODE, cwd=ROOT).split() == ["True"] * 3


def test_an_unknown_device():
    with pytest.raises(ValueError, match="Unknown device 'gpu:7'"):
        training(table(), linear, {"device": "/GPU:7"}).run(8)
    with pytest.raises(ValueError, match="Unknown device '0'"):
        training(table(), linear, {"device": 0}).run(8)


def test_a_summed_loss_cannot_be_divided():
    with pytest.raises(ValueError, match="must be a mean over items"):
        training(table(), linear, {"loss": ("mse", {"reduction": "sum"}), "microbatch": 2}).run(8)
