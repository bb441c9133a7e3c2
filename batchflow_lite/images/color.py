"""The actions that change pixels' values, and leave masks alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from PIL import ImageFilter

from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch, random_of
from batchflow_lite.data.items import call_for
from batchflow_lite.errors import check_names
from batchflow_lite.images import photometry
from batchflow_lite.images.applying import Part, apply, numbers, placer, shapes
from batchflow_lite.images.files import as_pillow
from batchflow_lite.parallel.ordering import wait_in_order
from batchflow_lite.parallel.pools import map_items
from batchflow_lite.samplers import Sampler


class ColorActions(Batch):
    """Values run from 0 to 255 for 8 bits, and from 0 to 1 for floats. One may be given for each channel."""

    @action(pure=True)
    def multiply(
        self,
        multiplier: Any = 1.0,
        clip: bool = False,
        preserve_type: bool = False,
        *,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Multiply, giving float32 unless `preserve_type`. `clip` keeps values between black and white."""
        return self._combine(np.multiply, self._constant(multiplier, "multiplier"), clip, preserve_type, src, dst, p)

    @action(pure=True)
    def add(
        self,
        term: Any = 1.0,
        clip: bool = False,
        preserve_type: bool = False,
        *,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Add. The options are those of `multiply`."""
        return self._combine(np.add, self._constant(term, "term"), clip, preserve_type, src, dst, p)

    @action(pure=True)
    def additive_noise(
        self,
        noise: Any,
        clip: bool = False,
        preserve_type: bool = False,
        *,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Add noise: Gaussian with this standard deviation, from a `Sampler`, or from a function of `size`."""
        return self._combine(np.add, self._noise(noise, 0), clip, preserve_type, src, dst, p)

    @action(pure=True)
    def multiplicative_noise(
        self,
        noise: Any,
        clip: bool = False,
        preserve_type: bool = False,
        *,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Multiply by noise, as for `additive_noise`. The Gaussian has a mean of 1."""
        return self._combine(np.multiply, self._noise(noise, 1), clip, preserve_type, src, dst, p)

    @action(pure=True)
    def salt(
        self, p_noise: Any = 0.015, color: Any = None, size: Any = 1, *, src: Any = None, dst: Any = None, p: Any = None
    ) -> Self:
        """Start a speck of `size` rows and columns, white by default, at each pixel with probability `p_noise`."""
        chances, speck = numbers(self, p_noise, "p_noise", 1), shapes(self, size, "size")
        paint = None if color is None else self._constant(color, "color")

        def salted(part: Part) -> np.ndarray:
            marks = random_of(self).random(part.images.shape[:3], np.float32) < chances[part.rows, :, None]
            value = np.array(photometry.white_of(part.images)) if paint is None else paint(part)
            marks = photometry.spread(marks, tuple(speck[part.rows[0]]))
            return np.where(marks[..., None], photometry.as_type_of(part.images, value), part.images)

        return apply(self, salted, src, dst, p, item_by_item=bool((speck != speck[:1]).any()))

    @action(pure=True)
    def cutout(
        self,
        origin: Any = "random",
        shape: Any = None,
        color: Any = 0,
        *,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Fill a box with a colour. `origin` and `shape` are those of `crop`."""
        sizes, place, colours = (
            shapes(self, shape, "shape")[:, ::-1],
            placer(self, origin),
            numbers(self, color, "color"),
        )

        def cut(part: Part) -> np.ndarray:
            corners = place(part.rows, part.size - sizes[part.rows])
            return photometry.fill_boxes(part.images, corners, sizes[part.rows], colours[part.rows])

        return apply(self, cut, src, dst, p)

    @action(pure=True)
    def clip(self, low: Any = 0, high: Any = 255, *, src: Any = None, dst: Any = None, p: Any = None) -> Self:
        """Keep values from `low` to `high`."""
        least, most = self._constant(low, "low"), self._constant(high, "high")
        return apply(self, lambda part: photometry.clip(part.images, least(part), most(part)), src, dst, p)

    @action(pure=True)
    def invert(self, channels: Any = "all", *, src: Any = None, dst: Any = None, p: Any = None) -> Self:
        """Make a negative of these channels; by default, of all but alpha."""

        def inverted(part: Part) -> np.ndarray:
            negative: np.ndarray = photometry.white_of(part.images) - part.images
            count = part.images.shape[3]
            chosen = range(count - (count in (2, 4))) if isinstance(channels, str) else np.arange(count)[channels,].flat
            kept = sorted(set(range(count)).difference(chosen))
            negative[..., kept] = part.images[..., kept]
            return negative

        return apply(self, inverted, src, dst, p)

    @action(pure=True)
    def posterize(self, bits: Any = 4, *, src: Any = None, dst: Any = None, p: Any = None) -> Self:
        """Keep the highest bits of 8-bit images."""
        counts = numbers(self, bits, "bits", 1).astype(int)
        if not ((counts >= 1) & (counts <= 8)).all():
            raise ValueError(f"Expected from 1 to 8 `bits`, found {bits!r}.")
        kept = (256 - 2 ** (8 - counts)).astype(np.uint8)[..., None, None]
        return apply(self, lambda part: _eight_bits(part) & kept[part.rows], src, dst, p)

    @action(pure=True)
    def enhance(
        self, layout: str = "hcbs", factor: Any = 1, *, src: Any = None, dst: Any = None, p: Any = None
    ) -> Self:
        """Scale saturation (`h`), contrast (`c`), brightness (`b`) and sharpness (`s`), by a factor for each letter."""
        check_names("letter of the layout", layout, photometry.ENHANCEMENTS)
        factors = numbers(self, factor, "factor", len(layout))
        return apply(self, lambda part: photometry.enhance(part.images, layout, factors[part.rows]), src, dst, p)

    @action(pure=True)
    def pil_convert(self, mode: str = "L", *, src: Any = None, dst: Any = None, p: Any = None) -> Self:
        """Convert 8-bit images to one of Pillow's modes, such as `'L'` for grey, `'RGB'` or `'HSV'`."""
        return apply(self, lambda part: photometry.convert(_eight_bits(part), mode), src, dst, p)

    @action(pure=True)
    def filter(self, mode: str, *args: Any, src: Any = None, dst: Any = None, p: Any = None, **kwargs: Any) -> Self:
        """Apply a filter of `PIL.ImageFilter` to 8-bit images, as in `filter('GaussianBlur', radius=2)`."""
        check_names("filter", [mode], [name for name, each in vars(ImageFilter).items() if hasattr(each, "filter")])

        def filtered(part: Part) -> np.ndarray:
            calls = (call_for(row, (), {}, args, kwargs) for row in part.rows)
            filters = (getattr(ImageFilter, mode)(*call.args, **call.kwargs) for call in calls)
            results = map_items(_filter_one, list(zip(_eight_bits(part), filters, strict=True)), "threads", None)
            return np.array(results).reshape(part.images.shape)

        return apply(self, filtered, src, dst, p)

    def _combine(self, operation: np.ufunc, values: Callable[[Part], Any], clip: bool, keep: bool, *where: Any) -> Self:
        return apply(self, lambda part: photometry.arithmetic(operation, part.images, values(part), clip, keep), *where)

    def _constant(self, value: Any, name: str) -> Callable[[Part], Any]:
        values = numbers(self, value, name)
        if isinstance(value, int | float):
            return lambda part: values[0, 0]  # which NumPy applies fastest
        return lambda part: photometry.per_channel(values[part.rows], part.images)

    def _noise(self, noise: Any, mean: float) -> Callable[[Part], np.ndarray]:
        random = random_of(self)
        if isinstance(noise, Sampler):
            return lambda part: noise.draw(part.images.size, random).reshape(part.images.shape)
        if callable(noise):
            wait_in_order()  # it draws from a generator that all batches share
            return lambda part: noise(size=part.images.shape)
        deviations = self._constant(noise, "noise")
        return lambda part: random.standard_normal(part.images.shape, np.float32) * np.float32(deviations(part)) + mean


def _filter_one(pair: tuple[np.ndarray, Any]) -> np.ndarray:
    return np.asarray(as_pillow(pair[0]).filter(pair[1]))


def _eight_bits(part: Part) -> np.ndarray:
    if part.images.dtype != np.uint8:
        raise TypeError(f"This action needs 8-bit images, but found {part.images.dtype}. Put it before the conversion.")
    return part.images
