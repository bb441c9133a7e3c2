"""Drawing a step's random numbers from its model's seed generator, so that they repeat and resume.

TensorFlow's own generators, and Keras's global one, hold state that no checkpoint has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.models.tf import internals

#: For each stateful operation, its stateless form, with the seed first.
_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "random_standard_normal": lambda seed, shape, dtype: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "truncated_normal": lambda seed, shape, dtype: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "random_uniform": lambda seed, shape, dtype: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "random_uniform_int": lambda seed, shape, low, high: tf.random.stateless_uniform(shape, seed, low, high, low.dtype),
    "random_shuffle": lambda seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "multinomial": lambda seed, logits, count, output_dtype: tf.random.stateless_categorical(
        logits, count, seed, output_dtype
    ),
    "random_gamma": lambda seed, shape, alpha: tf.random.stateless_gamma(
        _each_of(shape, alpha), seed, alpha, dtype=alpha.dtype
    ),
    "random_poisson_v2": lambda seed, shape, rate, dtype: tf.random.stateless_poisson(
        _each_of(shape, rate), seed, rate, dtype
    ),
}


@contextmanager
def drawing_from(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """What is traced in this block takes its random numbers from this generator, unless it has one of its own."""

    def draw(stateless: Callable[..., tf.Tensor], original: Any, *args: Any, **options: Any) -> tf.Tensor:
        options = {key: value for key, value in options.items() if key not in ("seed", "seed2", "name")}
        return stateless(tf.cast(generator.next(), tf.int32), *args, **options)

    with ExitStack() as patches:
        patches.enter_context(internals.as_global_seed_generator(generator))
        for name, stateless in _STATELESS.items():
            patches.enter_context(internals.replaced_random_operation(name, functools.partial(draw, stateless)))
        yield


def _each_of(shape: tf.Tensor, parameter: Any) -> tf.Tensor:
    """The stateful operations draw `shape` values for each element of their parameter."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)
