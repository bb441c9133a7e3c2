"""Forms of convolution, pooling and random draws that XLA compiles well for a CPU.

They stand in for TensorFlow's functions only on the thread that traces a step, and only while it does,
so neither Keras nor the model is changed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from batchflow_lite.models.tf.internals import replaced_while_tracing
from batchflow_lite.models.tf.kernels import adam, recurrent
from batchflow_lite.models.tf.kernels.convolution import Convolution, has_plain_layout, per_axis
from batchflow_lite.models.tf.kernels.dependence import Dependence, declare

#: Past this many bytes of patches and kernels in a step, the gain over a plain graph is not worth compiling for.
MAX_CONVOLUTION_BYTES = 2 * 2**20
MAX_TAPS = 49


class SlowConvolution(BaseException):
    """Ends a trace early, with the reason that XLA does not suit it. Keras would rewrap an `Exception`."""


@contextmanager
def lowered() -> Iterator[None]:
    """Trace with the forms in this module. The caller keeps other threads from doing so at once."""
    stand_ins: list[tuple[Any, str, Callable[..., Any]]] = [
        (tf.nn, "convolution", _Convolutions().apply),
        *((tf.nn, name, _refuse) for name in ("depthwise_conv2d", "separable_conv2d", "conv_transpose")),
        (tf.nn, "max_pool", _max_pool),
        (keras.layers.RNN, "inner_loop", functools.partial(recurrent.inner_loop, None)),
        (keras.optimizers.Adam, "update_step", adam.update_step),
        (tf.nn.experimental, "stateless_dropout", functools.partial(_with_threefry, "rng_alg")),
        *((tf.random, f"stateless_{name}", functools.partial(_with_threefry, "alg")) for name in _DISTRIBUTIONS),
    ]
    with ExitStack() as patches:
        for each in stand_ins:
            patches.enter_context(replaced_while_tracing(*each))
        yield


_DISTRIBUTIONS = ("uniform", "normal", "truncated_normal")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise SlowConvolution("XLA runs its kind of convolution slowly on a CPU")


def _with_threefry(option: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """TensorFlow's default algorithm makes a small step with dropout about ten times slower."""
    return original(*args, **{option: "threefry"} | kwargs)


class _Convolutions:
    """Convolutions as one matrix product over patches. XLA's own are some thirty times slower inside a loop."""

    def __init__(self) -> None:
        self._bytes = 0

    def apply(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> tf.Tensor:
        given = Convolution(*args, **kwargs)
        input, filters = given.input, given.filters
        *window, channels, units = filters.shape
        if not given.is_plain or not _has_few_taps(input, window):
            _refuse()
        taps = _taps(input, window, given.steps, given.gaps, given.padding, fill=0)
        self._bytes += (len(taps) * taps[0].shape.num_elements() + math.prod(filters.shape)) * input.dtype.size
        if self._bytes > MAX_CONVOLUTION_BYTES:
            raise SlowConvolution("its convolutions are not tiny")
        patches = tf.reshape(tf.concat(taps, -1), (-1, len(taps) * channels))
        return tf.reshape(patches @ tf.reshape(filters, (-1, units)), (*taps[0].shape[:-1], units))


def _max_pool(
    original: Callable[..., Any],
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Max pooling from slices, since XLA's gradient for it is a slow scatter."""
    rank = len(input.shape) - 2
    window, steps = per_axis(ksize, rank), per_axis(strides, rank)
    is_plain = has_plain_layout(input, rank, padding, data_format) and input.dtype.is_floating
    if not is_plain or not _has_few_taps(input, window):
        return original(input, ksize, strides, padding, data_format, name)
    if window == steps and (padding == "VALID" or not any(np.mod(input.shape[1:-1], window))):
        return _pool_tiles(input, window)
    taps = _taps(input, window, steps, [1] * rank, padding, fill=-np.inf)
    return functools.reduce(tf.maximum, taps)  # as in TensorFlow, the first of equal values takes the gradient


def _pool_tiles(images: tf.Tensor, window: Sequence[int]) -> tf.Tensor:
    """Pooling of windows that do not overlap, whose gradient is then a single pass."""
    items, *sizes, channels = images.shape
    counts = [size // width for size, width in zip(sizes, window, strict=True)]
    kept = [count * width for count, width in zip(counts, window, strict=True)]

    def per_tile(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, (items, *_interleave(counts, [1] * len(counts)), channels))

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def pool(tiles: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        everything = [slice(None)] * len(window)
        taps = [tiles[(slice(None), *_interleave(everything, offset))] for offset in np.ndindex(*window)]
        largest = functools.reduce(tf.maximum, taps)
        winner = tf.fill(largest.shape, len(taps) - 1)
        for number in reversed(range(len(taps) - 1)):
            winner = tf.where(taps[number] == largest, number, winner)
        numbers = tf.reshape(tf.range(len(taps)), (*_interleave([1] * len(window), window), 1))
        return largest, lambda upstream: tf.where(per_tile(winner) == numbers, per_tile(upstream), 0)

    cropped = images[(slice(None), *map(slice, kept))]
    pooled = pool(tf.reshape(cropped, (items, *_interleave(counts, window), channels)))
    declare(Dependence.BY_ITEM, pooled, images)
    return pooled


def _has_few_taps(images: tf.Tensor, window: Sequence[int]) -> bool:
    return bool(images.shape.is_fully_defined() and math.prod(window) <= MAX_TAPS)


def _taps(
    images: tf.Tensor, window: Sequence[int], steps: Sequence[int], gaps: Sequence[int], padding: str, fill: float
) -> list[tf.Tensor]:
    """For each place in the window, what lies under it at every position of the window."""
    margins, slices = [], []
    for size, width, step, gap in zip(images.shape[1:-1], window, steps, gaps, strict=True):
        reach = (width - 1) * gap + 1
        count = -(-size // step) if padding == "SAME" else (size - reach) // step + 1
        span = (count - 1) * step + 1
        missing = max(span + reach - 1 - size, 0)
        margins.append([missing // 2, missing - missing // 2])
        slices.append([slice(start, start + span, step) for start in range(0, reach, gap)])
    padded = tf.pad(images, [[0, 0], *margins, [0, 0]], constant_values=fill)
    return [padded[(slice(None), *place)] for place in itertools.product(*slices)]


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [each for pair in zip(first, second, strict=True) for each in pair]
