"""The arguments of TensorFlow's convolution, for the forms that stand in for it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Convolution(NamedTuple):
    """A call of `tf.nn.convolution`."""

    input: Any
    filters: Any
    strides: Any = None
    padding: Any = "VALID"
    data_format: str | None = None
    dilations: Any = None
    name: str | None = None

    @property
    def window(self) -> list[int]:
        return list(self.filters.shape[:-2])

    @property
    def steps(self) -> list[int]:
        return per_axis(self.strides, len(self.window))

    @property
    def gaps(self) -> list[int]:
        return per_axis(self.dilations, len(self.window))

    @property
    def is_plain(self) -> bool:
        """Whether it has no groups, and its images are as `has_plain_layout` wants them."""
        is_plain = has_plain_layout(self.input, len(self.window), self.padding, self.data_format)
        return bool(is_plain and self.input.shape[-1] == self.filters.shape[-2])

    @property
    def is_pointwise(self) -> bool:
        """Whether only one place of the kernel ever meets the image."""
        if not self.is_plain or set(self.gaps) != {1}:
            return False
        sizes = zip(self.window, self.input.shape[1:-1], strict=True)
        return all(width == 1 or (size == 1 and self.padding == "SAME") for width, size in sizes)


def has_plain_layout(images: Any, rank: int, padding: Any, data_format: str | None) -> bool:
    """Whether the items have a known shape, with their channels last, and the padding is one of the two named ones."""
    return bool(
        tf.is_tensor(images)
        and images.shape.rank == rank + 2
        and all(images.shape[1:])
        and (data_format or "C").endswith("C")
        and padding in ("VALID", "SAME")
    )


def per_axis(value: Any, rank: int) -> list[int]:
    """TensorFlow takes one number, one for each spatial axis, or one for every axis."""
    values = np.atleast_1d(1 if value is None else value).tolist()
    return list(values[1:-1] if len(values) == rank + 2 else values * rank if len(values) == 1 else values)
