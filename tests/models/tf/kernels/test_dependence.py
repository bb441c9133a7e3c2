import numpy as np
import pytest
import tensorflow as tf

from batchflow_lite.models.tf.kernels.dependence import treats_items_alone

#: All axes are equally long, so that no shape gives away which one an operation works along.
SIDE = 4
TABLE = np.random.default_rng(0).normal(size=(SIDE,) * 3).astype("float32")
ALONG_AN_AXIS = [
    lambda x, axis: x - tf.reduce_mean(x, axis, keepdims=True),
    lambda x, axis: x * tf.reduce_max(x, axis),
    lambda x, axis: tf.cumsum(x, axis),
    lambda x, axis: tf.reverse(x, [axis]),
    lambda x, axis: tf.nn.softmax(x, axis),
    lambda x, axis: tf.roll(x, 1, axis),
    lambda x, axis: tf.concat(tf.split(x, 2, axis)[::-1], axis),
    lambda x, axis: tf.stack(tf.unstack(x, axis=axis), (axis + 1) % 3),
    lambda x, axis: tf.gather(x, [3, 1, 0, 0], axis=axis),
    lambda x, axis: tf.gather(TABLE[0], tf.argmax(x, axis), axis=axis % 2),
    lambda x, axis: tf.one_hot(tf.argmax(x, -1), SIDE, axis=axis % 3),
    lambda x, axis: tf.transpose(x, np.roll([0, 1, 2], axis) if axis else [0, 2, 1]),
    lambda x, axis: x[(*[slice(None)] * (axis % 3), slice(None, None, -1))],
    lambda x, axis: x + x[(*[slice(None)] * (axis % 3), 0)],
    lambda x, axis: x[..., ::-1, :, :] if axis == 0 else x[..., ::-1],
    lambda x, axis: tf.pad(x, np.roll([[1, 0], [0, 0], [0, 0]], axis, 0))[:SIDE, :SIDE, :SIDE],
    lambda x, axis: tf.einsum(["abc,dbe->ade", "abc,acd->abd", "abc,abd->cbd"][axis], x, x),
    lambda x, axis: tf.reshape(tf.matmul(tf.reshape(x, (-1, SIDE)), TABLE[0]), x.shape),
    lambda x, axis: x + tf.matmul(x[:, 0], x[:, 1], transpose_a=axis > 0, transpose_b=axis < 0)[:, None],
    lambda x, axis: tf.matmul(x, x, transpose_a=axis > 0),
    lambda x, axis: tf.reshape(tf.reverse(tf.reshape(x, (2, 2, -1)), [axis]), x.shape),
]


def is_alone(function):
    graph = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(TABLE.shape)).graph
    return treats_items_alone(graph, graph.inputs[:1])


def moves_with_other_items(function):
    random = np.random.default_rng(1)
    for row in [*range(SIDE)] * 2:
        x, other = (random.normal(size=TABLE.shape).astype("float32") for _ in "ab")
        other[row] = x[row]
        if not np.allclose(function(tf.constant(x))[row], function(tf.constant(other))[row]):
            return True
    return False


@pytest.mark.parametrize("operation", ALONG_AN_AXIS)
def test_items_count_as_alone_only_if_no_other_moves_them(operation):
    for axis in (0, 1, -1):
        function = lambda x, axis=axis: operation(x, axis)  # noqa: E731
        assert not (is_alone(function) and moves_with_other_items(function)), axis


@pytest.mark.parametrize("number", [0, 2, 3, 4, 6, 8, 12, 14, 15, 17, 19])
def test_the_usual_operations_on_the_last_axis_are_known(number):
    assert is_alone(lambda x: ALONG_AN_AXIS[number](x, -1))


def test_a_variable_that_takes_in_the_items_would_take_in_the_padding():
    last = tf.Variable(TABLE)
    assert is_alone(lambda x: x + last)
    assert not is_alone(lambda x: [last.assign(x, read_value=False), x + 1][1])
