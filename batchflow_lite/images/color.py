"""The actions that change pixels' values, and leave masks alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, Unpack

import numpy as np
from PIL import ImageFilter

from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch, random_of
from batchflow_lite.data.items import call_for
from batchflow_lite.data.types import Names
from batchflow_lite.errors import check_names
from batchflow_lite.images import photometry
from batchflow_lite.images.files import as_pillow
from batchflow_lite.images.transform import (
    ImageGroup,
    Numbers,
    Origin,
    Where,
    apply,
    corner_sampler,
    numbers,
    shapes,
)
from batchflow_lite.parallel.ordering import wait_in_order
from batchflow_lite.parallel.pools import map_items
from batchflow_lite.samplers import Sampler

#: Gives the operand for a group of images.
_Values = Callable[[ImageGroup], Any]
Noise = Numbers | Sampler | Callable[..., np.ndarray]


class ColorActions(Batch):
    """Values run from 0 to 255 for 8 bits, and from 0 to 1 for floats. One may be given for each channel."""

    @action(pure=True)
    def multiply(
        self, multiplier: Numbers = 1.0, clip: bool = False, preserve_type: bool = False, **on: Unpack[Where]
    ) -> Self:
        """Multiply the pixels' values.

        Args:
            multiplier: A number, or one for each channel.
            clip: Keep values between black and white.
            preserve_type: Keep the images' type. By default the result is float32.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        return self._combine(np.multiply, self._constant(multiplier, "multiplier"), clip, preserve_type, on)

    @action(pure=True)
    def add(self, term: Numbers = 1.0, clip: bool = False, preserve_type: bool = False, **on: Unpack[Where]) -> Self:
        """Add to the pixels' values.

        Args:
            term: A number, or one for each channel.
            clip: Keep values between black and white.
            preserve_type: Keep the images' type. By default the result is float32.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        return self._combine(np.add, self._constant(term, "term"), clip, preserve_type, on)

    @action(pure=True)
    def additive_noise(
        self, noise: Noise, clip: bool = False, preserve_type: bool = False, **on: Unpack[Where]
    ) -> Self:
        """Add noise.

        Args:
            noise: The standard deviation of Gaussian noise, a `Sampler`, or a function of `size`.
            clip: Keep values between black and white.
            preserve_type: Keep the images' type. By default the result is float32.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        return self._combine(np.add, self._noise(noise, 0), clip, preserve_type, on)

    @action(pure=True)
    def multiplicative_noise(
        self, noise: Noise, clip: bool = False, preserve_type: bool = False, **on: Unpack[Where]
    ) -> Self:
        """Multiply by noise. The Gaussian has a mean of 1.

        Args:
            noise: The standard deviation of Gaussian noise, a `Sampler`, or a function of `size`.
            clip: Keep values between black and white.
            preserve_type: Keep the images' type. By default the result is float32.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        return self._combine(np.multiply, self._noise(noise, 1), clip, preserve_type, on)

    @action(pure=True)
    def salt(
        self, p_noise: Numbers = 0.015, color: Numbers | None = None, size: Numbers = 1, **on: Unpack[Where]
    ) -> Self:
        """Scatter specks over the images.

        Args:
            p_noise: The probability that a speck starts at a pixel.
            color: The specks' colour. By default, white.
            size: A speck's rows and columns.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        chances, speck = numbers(self, p_noise, "p_noise", 1), shapes(self, size, "size")
        paint = None if color is None else self._constant(color, "color")

        def salted(group: ImageGroup) -> np.ndarray:
            marks = random_of(self).random(group.images.shape[:3], np.float32) < chances[group.rows, :, None]
            value = np.array(photometry.white_of(group.images)) if paint is None else paint(group)
            marks = photometry.spread(marks, tuple(speck[group.rows[0]]))
            return np.where(marks[..., None], photometry.as_type_of(group.images, value), group.images)

        return apply(self, salted, on, item_by_item=bool((speck != speck[:1]).any()))

    @action(pure=True)
    def cutout(
        self, origin: Origin = "random", shape: Numbers | None = None, color: Numbers = 0, **on: Unpack[Where]
    ) -> Self:
        """Fill a box with a colour.

        Args:
            origin: Where the box is, as for `crop`.
            shape: Its rows and columns.
            color: A number, or one for each channel.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        sizes = shapes(self, shape, "shape")[:, ::-1]
        place, colours = corner_sampler(self, origin), numbers(self, color, "color")

        def cut(group: ImageGroup) -> np.ndarray:
            corners = place(group.rows, group.size - sizes[group.rows])
            return photometry.fill_boxes(group.images, corners, sizes[group.rows], colours[group.rows])

        return apply(self, cut, on)

    @action(pure=True)
    def clip(self, low: Numbers = 0, high: Numbers = 255, **on: Unpack[Where]) -> Self:
        """Limit the pixels' values.

        Args:
            low: The minimum.
            high: The maximum.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        lower, upper = self._constant(low, "low"), self._constant(high, "high")
        return apply(self, lambda group: photometry.clip(group.images, lower(group), upper(group)), on)

    @action(pure=True)
    def invert(self, channels: str | int | list[int] = "all", **on: Unpack[Where]) -> Self:
        """Make a negative.

        Args:
            channels: The channels to invert. `'all'` leaves out alpha.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """

        def inverted(group: ImageGroup) -> np.ndarray:
            negative: np.ndarray = photometry.white_of(group.images) - group.images
            count = group.images.shape[3]
            chosen = range(count - (count in (2, 4))) if isinstance(channels, str) else np.arange(count)[channels,].flat
            kept = sorted(set(range(count)).difference(chosen))
            negative[..., kept] = group.images[..., kept]
            return negative

        return apply(self, inverted, on)

    @action(pure=True)
    def posterize(self, bits: Numbers = 4, **on: Unpack[Where]) -> Self:
        """Keep the highest bits of 8-bit images.

        Args:
            bits: How many, from 1 to 8.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        counts = numbers(self, bits, "bits", 1).astype(int)
        if not ((counts >= 1) & (counts <= 8)).all():
            raise ValueError(f"Expected from 1 to 8 `bits`, found {bits!r}.")
        kept = (256 - 2 ** (8 - counts)).astype(np.uint8)[..., None, None]
        return apply(self, lambda group: _eight_bits(group) & kept[group.rows], on)

    @action(pure=True)
    def enhance(self, layout: str = "hcbs", factor: Numbers = 1, **on: Unpack[Where]) -> Self:
        """Scale saturation, contrast, brightness and sharpness.

        Args:
            layout: What to scale, in order: saturation (`h`), contrast (`c`), brightness (`b`) and sharpness (`s`).
            factor: A factor, or one for each letter.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        check_names("letter of the layout", layout, photometry.ENHANCEMENTS)
        factors = numbers(self, factor, "factor", len(layout))
        return apply(self, lambda group: photometry.enhance(group.images, layout, factors[group.rows]), on)

    @action(pure=True)
    def pil_convert(self, mode: str = "L", **on: Unpack[Where]) -> Self:
        """Convert 8-bit images to one of Pillow's modes.

        Args:
            mode: The mode, such as `'L'` for grey, `'RGB'` or `'HSV'`.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        return apply(self, lambda group: photometry.convert(_eight_bits(group), mode), on)

    @action(pure=True)
    def filter(
        self, mode: str, *args: object, src: Names = None, dst: Names = None, p: Numbers | None = None, **kwargs: object
    ) -> Self:
        """Apply a filter of `PIL.ImageFilter` to 8-bit images, as in `filter('GaussianBlur', radius=2)`.

        Args:
            mode: The filter's name.
            *args: Its arguments.
            src: The component to filter, or several. By default, `images`.
            dst: Where the results go. By default, `src`.
            p: The probability that an item is changed.
            **kwargs: The filter's keywords.

        Returns:
            This batch.
        """
        check_names("filter", [mode], [name for name, each in vars(ImageFilter).items() if hasattr(each, "filter")])

        def filtered(group: ImageGroup) -> np.ndarray:
            calls = (call_for(row, (), {}, args, kwargs) for row in group.rows)
            filters = (getattr(ImageFilter, mode)(*call.args, **call.kwargs) for call in calls)
            results = map_items(_filter_one, list(zip(_eight_bits(group), filters, strict=True)), "threads", None)
            return np.array(results).reshape(group.images.shape)

        return apply(self, filtered, {"src": src, "dst": dst, "p": p})

    def _combine(self, operation: np.ufunc, values: _Values, clip: bool, keep: bool, on: Where) -> Self:
        return apply(self, lambda group: photometry.arithmetic(operation, group.images, values(group), clip, keep), on)

    def _constant(self, value: Any, name: str) -> Callable[[ImageGroup], Any]:
        values = numbers(self, value, name)
        if isinstance(value, int | float):
            return lambda group: values[0, 0]  # which NumPy applies fastest
        return lambda group: photometry.per_channel(values[group.rows], group.images)

    def _noise(self, noise: Any, mean: float) -> Callable[[ImageGroup], np.ndarray]:
        random = random_of(self)
        if isinstance(noise, Sampler):
            return lambda group: noise.draw(group.images.size, random).reshape(group.images.shape)
        if callable(noise):
            wait_in_order()  # it draws from a generator that all batches share
            return lambda group: noise(size=group.images.shape)
        deviations = self._constant(noise, "noise")
        return lambda group: (
            random.standard_normal(group.images.shape, np.float32) * np.float32(deviations(group)) + mean
        )


def _filter_one(pair: tuple[np.ndarray, Any]) -> np.ndarray:
    return np.asarray(as_pillow(pair[0]).filter(pair[1]))


def _eight_bits(group: ImageGroup) -> np.ndarray:
    if group.images.dtype != np.uint8:
        raise TypeError(
            f"This action needs 8-bit images, but found {group.images.dtype}. Put it before the conversion."
        )
    return group.images
