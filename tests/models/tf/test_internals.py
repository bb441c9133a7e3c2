"""The private API of Keras and TensorFlow is what `internals` takes it for."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite.models.tf import internals
from tests.support import dense


def test_layers_are_found_at_any_depth():
    inner = dense(2)
    outer = dense(1, inner)
    assert internals.layers_in(outer) == [inner, *inner.layers, outer.layers[-1]]


def test_calls_come_in_order_with_their_arguments():
    inputs, first, second = keras.Input((3,)), layers.Dense(2), layers.Dropout(0.5)
    hidden = first(inputs)
    outputs = second(hidden, training=True)
    calls = list(internals.calls_in(keras.Model(inputs, outputs)))
    assert [call[0] for call in calls[1:]] == [first, second]
    _, args, kwargs, results = calls[-1]
    assert args[0] is hidden
    assert kwargs["training"] is True
    assert results[0] is outputs


def test_masks_are_read_from_layers_and_reach_them():
    embedded = layers.Embedding(3, 1, mask_zero=True)(tf.constant([[2, 0]]))
    assert internals.mask_of(embedded).numpy().tolist() == [[True, False]]
    values = tf.constant([[[1.0], [3.0]]])
    assert internals.mask_of(values) is None
    assert layers.GlobalAveragePooling1D()(internals.with_mask(values, internals.mask_of(embedded))) == 1


@pytest.mark.parametrize(("activation", "expected"), [("softmax", True), ("sigmoid", True), ("tanh", False)])
def test_probabilities_keep_their_logits(activation, expected):
    assert internals.has_logits(layers.Dense(2, activation)(tf.ones((1, 3)))) is expected


def test_a_lambda_keeps_its_output_shape():
    assert internals.lambda_output_shape(layers.Lambda(abs, output_shape=len)) is len


def test_added_losses_are_those_of_the_last_call():
    layer = layers.Dense(1, activity_regularizer="l2", kernel_regularizer="l2")
    assert internals.count_added_losses(layer) == 0
    for _ in range(2):
        layer(tf.ones((1, 3)))
    assert internals.count_added_losses(layer) == 1


def test_each_compile_can_be_told_from_the_last():
    model = dense()
    assert internals.last_compile(model) is None
    model.compile(loss="mse", loss_weights=[2.0])
    first = internals.last_compile(model)
    model.compile(loss="mse", loss_weights=[2.0])
    assert internals.last_compile(model) is not first
    assert internals.compiled_loss_weights(model) == [2.0]


def test_a_layer_can_rule_out_xla():
    model = dense()
    model.layers[0].supports_jit = False
    assert not internals.keras_allows_xla(model)


def test_only_the_users_own_compile_turns_xla_off(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *kind: [])
    model = dense()
    model.compile(loss="mse", jit_compile=False)
    assert internals.is_compiled_without_xla(model)
    model.compile_from_config(model.get_compile_config())
    assert not internals.is_compiled_without_xla(model)


def test_keras_still_loads_a_model_with_its_loss_and_optimizer(tmp_path):
    model = dense()
    model.compile("SGD", "mae")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.loss, type(loaded.optimizer)) == ("mae", keras.optimizers.SGD)


def test_safe_mode_decides_whether_code_loads():
    config = keras.saving.serialize_keras_object(layers.Lambda(lambda x: x + 1))
    with internals.safe_mode(True), pytest.raises(ValueError, match="Lambda"):
        keras.saving.deserialize_keras_object(config, safe_mode=False)
    with internals.safe_mode(False):
        assert keras.saving.deserialize_keras_object(config).function(1) == 2


def test_an_optimizer_tells_its_weights_rate_and_exclusions():
    kernel, bias = dense().weights
    optimizer = keras.optimizers.AdamW(0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.build([kernel, bias])
    assert list(map(id, internals.optimized_weights(optimizer))) == [id(kernel), id(bias)]
    assert [internals.is_excluded_from_weight_decay(optimizer, each) for each in (kernel, bias)] == [False, True]
    assert internals.rate_of(optimizer).numpy() == 0.5
    schedule = keras.optimizers.schedules.CosineDecay(0.5, 10)
    assert internals.rate_of(keras.optimizers.SGD(schedule)) is schedule


@pytest.mark.parametrize("xla", [False, True])
def test_a_trace_knows_whether_xla_will_compile_it(xla):
    def step(x):
        return internals.is_in_xla(), internals.materialized([x + 1])[0]

    is_in_xla, value = tf.function(step, jit_compile=xla)(tf.constant(1.0))
    assert (bool(is_in_xla), float(value)) == (xla, 2)


def test_the_tapes_that_watch_a_tensor_are_counted():
    x = tf.constant(1.0)
    with tf.GradientTape() as outer, tf.GradientTape() as inner:
        orders = [internals.gradient_order([x])]
        inner.watch(x)
        orders.append(internals.gradient_order([x]))
        outer.watch(x)
        orders.append(internals.gradient_order([x]))
    assert orders == [0, 1, 2]


def test_a_flat_call_takes_arguments_and_then_captures():
    factor = tf.Variable(3.0)
    function = tf.function(lambda x: [x * factor, x + 1]).get_concrete_function(tf.TensorSpec(()))
    results = internals.call_flat(function, [tf.constant(2.0), *function.captured_inputs])
    assert np.array(results).tolist() == [6, 3]


def test_a_stand_in_serves_only_the_graphs_of_its_thread():
    module = SimpleNamespace(one=lambda: 1)

    def traced():
        return int(tf.function(lambda: module.one(), autograph=False)())

    with internals.replaced_while_tracing(module, "one", lambda original: original() + 1), ThreadPoolExecutor() as pool:
        assert [traced(), module.one(), pool.submit(traced).result()] == [2, 1, 1]
    assert traced() == 1


def test_a_stand_in_takes_the_place_of_the_compiled_loss():
    model, ones = dense(), np.ones((2, 3))
    model.compile(loss="mse", metrics=["mae"])
    with internals.with_compiled_loss(model, lambda targets, output, weights: targets + output + weights):
        assert model.compute_loss(None, 1, 2, 4) == 7
    assert model.compute_loss(None, ones, ones) == 0
    assert internals.compile_arguments(model)["metrics"] == ["mae"]


def test_a_layer_is_frozen_without_its_weights():
    layer = dense().layers[0]
    with internals.as_frozen(layer):
        assert (layer.trainable, layer.kernel.trainable) == (False, True)
    assert layer.trainable


def test_keras_own_attributes_are_told_from_the_users():
    class Scaled(keras.Model):
        def call(self, inputs):
            return inputs * self.factor

    model, ones = Scaled(), np.ones((2, 1))
    model.factor = 2
    model.compile(loss="mse")
    model.evaluate(ones, ones, verbose=0)
    assert set(internals.users_attributes(model)) == {"factor", "optimizer"}
