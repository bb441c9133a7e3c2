import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite.models.tf.kernels.fused_kernels import fused_kernels
from batchflow_lite.models.tf.kernels.lowering import lowered
from tests.support import assert_close

FORMS = {
    "XLA": lambda: (lowered(), True, True),
    "compiled loop": lambda: (fused_kernels(4, True), False, True),
    "any shape": lambda: (fused_kernels(4, True), False, False),
    "no XLA": lambda: (fused_kernels(4, False), False, False),
}


class Subclassed(layers.LSTM):
    pass


def differentiated(layer):
    def compute(x, mask, states, factor):
        with tf.GradientTape() as tape:
            tape.watch([x, *states])
            outputs = tf.nest.flatten(layer(x, initial_state=states, mask=mask, training=True))
            loss = sum(tf.reduce_sum(tf.sin(each * factor + number)) for number, each in enumerate(outputs))
        return [*outputs, *tape.gradient(loss, [x, *states, *layer.trainable_weights])]

    return compute


def traced(function, form, arguments):
    forms, xla, is_static = FORMS[form]()

    def spec(each):
        return tf.TensorSpec(each.shape if is_static else [None] * (each.ndim - 1) + [each.shape[-1]], each.dtype)

    x, mask, states, factor = arguments
    mask = None if mask is None else tf.TensorSpec(mask.shape if is_static else (None, None), bool)
    with forms:
        wrapped = tf.function(function, jit_compile=xla, autograph=False)
        return wrapped.get_concrete_function(spec(x), mask, [spec(each) for each in states], factor)


def arguments_for(layer, random, is_masked, states):
    items, steps = random.integers(1, 40), random.integers(1, 60)
    x = tf.constant(random.normal(size=(items, steps, 3)), tf.float32)
    layer.build(x.shape)
    layer.set_weights([random.normal(0, 0.3, each.shape) for each in layer.weights])
    first, last = np.sort(random.integers(steps + 1, size=(2, items, 1)), 0)
    is_inside = (first <= np.arange(steps)) & (np.arange(steps) < last)
    mask = tf.constant(is_inside & (random.random((items, steps)) < 0.8)) if is_masked else None
    return x, mask, [tf.constant(random.normal(size=(items, 4)), tf.float32) for _ in range(states)], 0.7


def has_own_gradient(function):
    return "PreventGradient" in {each.type for each in function.graph.get_operations()}


@pytest.mark.parametrize("seed", range(16))
def test_outputs_and_gradients_are_those_of_keras(seed):
    random = np.random.default_rng(seed)
    kind, states = [(layers.LSTM, 2), (layers.GRU, 1), (layers.SimpleRNN, 1)][seed % 3]
    flags = ("return_sequences", "return_state", "go_backwards", "use_bias", "zero_output_for_mask")
    layer = kind(4, str(random.choice(["tanh", "softsign"])), **{name: random.random() < 0.5 for name in flags})
    if not layer.go_backwards and seed % 5 < 2:
        layer, states = layers.Bidirectional(layer), 2 * states
    arguments = arguments_for(layer, random, random.random() < 0.7, states)
    function = traced(differentiated(layer), list(FORMS)[seed % 4], arguments)
    assert has_own_gradient(function)
    assert_close(function(*arguments), differentiated(layer)(*arguments), 2e-4)


@pytest.mark.parametrize(("is_zeroed", "go_backwards"), [(False, False), (False, True), (True, False)])
def test_skipping_the_padding_changes_nothing(is_zeroed, go_backwards):
    layer = layers.LSTM(
        4, return_sequences=True, return_state=True, zero_output_for_mask=is_zeroed, go_backwards=go_backwards
    )
    x, mask, states, factor = arguments_for(layer, np.random.default_rng(0), True, 2)
    function = traced(differentiated(layer), "any shape", (x, mask, states, factor))
    for each in (mask, tf.zeros_like(mask), tf.ones_like(mask)):
        assert_close(function(x, each, states, factor), differentiated(layer)(x, each, states, factor), 2e-4)


@pytest.mark.parametrize("form", ["XLA", "any shape"])
def test_prediction_is_that_of_keras(form):
    layer = layers.Bidirectional(layers.GRU(4, return_sequences=True, dropout=0.5))
    arguments = arguments_for(layer, np.random.default_rng(0), True, 2)

    def predict(x, mask, states, _):
        return layer(x, initial_state=states, mask=mask)

    assert_close(traced(predict, form, arguments)(*arguments), predict(*arguments))


def test_a_users_function_that_was_traced_for_xla_still_runs_without_it():
    layer = layers.GRU(4)
    arguments = arguments_for(layer, np.random.default_rng(0), False, 1)
    own = tf.function(layer.__call__, autograph=False)
    traced(lambda x, *_: own(x), "XLA", arguments)
    assert_close([tf.function(lambda x: own(x))(arguments[0])], [layer(arguments[0])])


def test_dropout_draws_the_mask_of_keras():
    ours, theirs = (layers.LSTM(4, dropout=0.5, seed=1) for _ in "ab")
    arguments = arguments_for(ours, np.random.default_rng(0), False, 2)
    arguments_for(theirs, np.random.default_rng(0), False, 2)
    found = traced(differentiated(ours), "no XLA", arguments)(*arguments)
    assert_close(found, differentiated(theirs)(*arguments), 2e-4)


@pytest.mark.parametrize(
    ("layer", "states"),
    [
        (lambda: Subclassed(4), 2),
        (lambda: layers.GRU(4, reset_after=False), 1),
        (lambda: layers.LSTM(4, recurrent_dropout=0.1), 2),
        (lambda: layers.LSTM(4, activation=lambda x: keras.ops.tanh(x)), 2),
    ],
)
def test_an_unusual_layer_takes_the_plain_form(layer, states):
    layer = layer()
    arguments = arguments_for(layer, np.random.default_rng(0), False, states)
    assert not has_own_gradient(traced(differentiated(layer), "no XLA", arguments))


def test_a_gradient_of_a_gradient_is_that_of_keras():
    layer = layers.GRU(4, unroll=False)
    arguments = arguments_for(layer, np.random.default_rng(0), False, 1)

    def penalty(x, mask, states, factor):
        with tf.GradientTape() as outer:
            slope = differentiated(layer)(x, mask, states, factor)[1]
            loss = tf.reduce_sum(slope**2)
        return outer.gradient(loss, layer.trainable_weights)

    assert_close(traced(penalty, "compiled loop", arguments)(*arguments), penalty(*arguments), 2e-4)
