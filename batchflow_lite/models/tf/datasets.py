"""Batches as a `tf.data.Dataset`, and the datasets that Keras downloads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def as_tf_dataset(generate: Callable[[], Iterator[Any]]) -> tf.data.Dataset:
    """The dataset of what `generate` yields: arrays, in tuples and dicts. Each pass over it calls that again."""
    elements = generate()
    first = next(elements, None)
    if first is None:
        raise ValueError("The pipeline gave no batch.")
    begun = [itertools.chain([first], elements)]  # the batch that showed the shapes is not lost

    def spec_of(values: Any) -> tf.TensorSpec:
        array = np.asarray(values)
        if array.dtype == object and not isinstance(array.flat[0], str | bytes):
            raise ValueError("The items have different shapes. Resize, pad or crop them in a step.")
        dtype = tf.string if array.dtype.kind in "OUST" else tf.as_dtype(array.dtype)
        return tf.TensorSpec((None, *array.shape[1:]) if array.ndim else (), dtype)

    signature = tf.nest.map_structure(spec_of, first)
    return tf.data.Dataset.from_generator(lambda: begun.pop() if begun else generate(), output_signature=signature)


def download(name: str) -> Any:
    """The train and test arrays of one of `keras.datasets`."""
    return getattr(keras.datasets, name).load_data()
