import keras
import numpy as np
import pytest
import tensorflow as tf

from batchflow_lite.models.tf.compilation.seeded_random import drawing_from

SHAPE = (4000,)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.normal(SHAPE, 3, 2),
        lambda: tf.random.truncated_normal(SHAPE, 3, 2),
        lambda: tf.random.uniform(SHAPE, 2, 5),
        lambda: tf.random.uniform(SHAPE, 2, 5, tf.int32),
        lambda: tf.random.shuffle(tf.range(4000)),
        lambda: tf.random.categorical([[0.0, 1.0, 2.0]], 4000),
        lambda: tf.random.gamma(SHAPE, [2.0, 3.0], 2.0),
        lambda: tf.random.poisson(SHAPE, [2.0, 3.0]),
        lambda: tf.nn.dropout(tf.ones(SHAPE), 0.25),
        lambda: keras.random.normal(SHAPE, 3, 2),
    ],
)
def test_draws_keep_their_distribution_and_follow_the_generator(draw):
    generator = keras.random.SeedGenerator(0)
    with drawing_from(generator):
        traced = tf.function(draw, autograph=False).get_concrete_function()
    start = generator.state.numpy()
    first, second, plain = traced().numpy(), traced().numpy(), draw().numpy()
    generator.state.assign(start)
    assert np.array_equal(traced(), first)
    assert not np.array_equal(first, second)
    assert (first.shape, first.dtype) == (plain.shape, plain.dtype)
    assert [first.mean(), first.std()] == pytest.approx([plain.mean(), plain.std()], rel=0.15)
