from tests.support import ROOT, run_python

PROGRAM = """
import os
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
import keras, numpy as np, tensorflow as tf
from keras import layers
from batchflow_lite.models.tf.kernels import onednn
from batchflow_lite.models.tf.kernels.fused_kernels import fused_kernels

for seed in range(30):
    random = np.random.default_rng(seed)
    rank = [2, 2, 2, 1, 3][seed % 5]
    options = {"kernel_size": random.integers(1, 4, rank).tolist(), "padding": str(random.choice(["same", "valid"]))}
    options[str(random.choice(["strides", "strides", "dilation_rate"]))] = int(random.integers(1, 3))
    kind = ["Conv{}D", "Conv{}DTranspose", "SeparableConv{}D", "DepthwiseConv{}D"][seed % (2 if rank == 3 else 4)]
    options |= {"depth_multiplier": int(random.integers(1, 3))} if kind[0] != "C" else {}
    options |= {} if kind[0] == "D" else {"filters": 4}
    options |= {"dilation_rate": 1} if "Transpose" in kind or rank == 3 else {}
    options |= {"groups": 2, "kernel_size": 2} if seed == 20 else {}
    is_point = seed % 7 == 3 and options["padding"] == "same"
    sides = random.integers(6, 10, rank) // (6 if is_point else 1)
    model = keras.Sequential([getattr(layers, kind.format(rank))(**options), layers.BatchNormalization()])
    x = tf.constant(random.normal(size=(3, *sides, 2)), tf.float32)
    model(x)

    def compute(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = model(x, training=seed % 3 > 0)
            loss = tf.reduce_mean(tf.sin(output + 1))
        return [output, *tape.gradient(loss, [x, *model.trainable_weights])]

    with fused_kernels(10**5, False):
        traced = tf.function(compute, autograph=False).get_concrete_function(tf.TensorSpec((None, *x.shape[1:])))
    for found, expected in zip(traced(x), compute(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-3, err_msg=f"{kind} {options}")
    has_kernels = any(each.type.startswith("_Mkl") for each in traced.graph.get_operations())
    assert rank != 2 or has_kernels == (bool(onednn._available()) and seed != 20), (kind, options)
print("agreed")
"""


def test_the_kernels_give_the_outputs_and_gradients_of_keras():
    assert run_python(PROGRAM, cwd=ROOT) == "agreed\n"
