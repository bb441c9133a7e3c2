"""The actions that move pixels, and so move masks too."""

from __future__ import annotations

from typing import Any, ClassVar, Self, Unpack

import numpy as np

from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch, random_of
from batchflow_lite.data.per_item import PerItem, for_row
from batchflow_lite.errors import check_names
from batchflow_lite.images import geometry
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
from batchflow_lite.rng import stream

#: Whether each is nearest-neighbour. The numbers are Pillow's.
_RESAMPLING = {"bilinear": False, 2: False, "nearest": True, 0: True}
#: If none of this many random boxes fits in an image, the largest with an allowed ratio is taken.
_CROP_TRIES = 10

Resample = str | int
Shape = Numbers | None


class GeometricActions(Batch):
    """Where there is no pixel to show, an image gets `fill`. `resample` is `'bilinear'` or `'nearest'`."""

    #: What masks get where there is no pixel to show, such as a label that the loss ignores.
    mask_fill: ClassVar[int] = 0

    @action(pure=True)
    def resize(
        self, size: Shape = None, resample: Resample = "bilinear", *, shape: Shape = None, **on: Unpack[Where]
    ) -> Self:
        """Resize to a `size` or a `shape`. A side of `None` keeps the aspect ratio.

        Args:
            size: The new (width, height).
            resample: `'bilinear'` or `'nearest'`.
            shape: The new (rows, columns).
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        if (size is None) == (shape is None):
            raise TypeError("Give `resize` either shape=(rows, columns) or size=(width, height).")
        given = size if shape is None else shape

        def resized(group: ImageGroup) -> np.ndarray:
            sides = np.broadcast_to(np.array(for_row(given, group.rows[0]), float), 2)[:: -1 if shape is None else 1]
            if np.isnan(sides).any():
                sides = np.maximum(np.multiply(group.shape, np.fmax(*(sides / group.shape))), 1)
            return geometry.resize(group.images, _shape_of(sides), _is_nearest(group, resample))

        is_varied = isinstance(given, PerItem)
        return apply(self, resized, on, moves_pixels=True, any_size=True, item_by_item=is_varied)

    @action(pure=True)
    def crop(
        self,
        origin: Origin = "center",
        shape: Shape = None,
        crop_boundaries: bool = False,
        *,
        fill: Numbers = 0,
        **on: Unpack[Where],
    ) -> Self:
        """Cut out a box.

        Args:
            origin: `'center'`, `'random'`, a corner such as `'top_left'`, the box's (x, y) in pixels, or two floats
                below 1, as fractions of the free space across and down.
            shape: The box's rows and columns.
            crop_boundaries: Keep only the part of the box that lies inside the image.
            fill: The value of pixels that lie outside the original image.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        boxes, place = shapes(self, shape, "shape"), corner_sampler(self, origin)

        def cropped(group: ImageGroup) -> np.ndarray:
            box = boxes[group.rows[0]]
            corners = place(group.rows, group.size - box[::-1])
            if crop_boundaries:
                ends, corners = np.minimum(corners + box[::-1], group.size), np.maximum(corners, 0)
                box = (ends - corners)[0, ::-1]
            return geometry.window(group.images, corners, _shape_of(box), self._fill(group, fill))

        is_varied = crop_boundaries or isinstance(shape, PerItem)
        return apply(self, cropped, on, moves_pixels=True, item_by_item=is_varied)

    @action(pure=True)
    def random_resized_crop(
        self,
        shape: Numbers,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        resample: Resample = "bilinear",
        **on: Unpack[Where],
    ) -> Self:
        """Cut out a box of a random area, aspect ratio and place, and resize it.

        Args:
            shape: The result's rows and columns.
            scale: The least and the greatest share of the image's area that the box covers.
            ratio: The least and the greatest width of the box, over its height.
            resample: `'bilinear'` or `'nearest'`.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        if np.shape(scale) != (2,) or not 0 < scale[0] <= scale[1] <= 1:
            raise ValueError(f"Expected a low and a high share, above 0 and up to 1, as `scale`, found {scale!r}.")
        if np.shape(ratio) != (2,) or not 0 < ratio[0] <= ratio[1]:
            raise ValueError(f"Expected a low and a high number above 0 as `ratio`, found {ratio!r}.")
        wanted, random, tries = shapes(self, shape, "shape"), random_of(self), (len(self), _CROP_TRIES)
        areas, ratios = random.uniform(*scale, tries), ratio[0] * (ratio[1] / ratio[0]) ** random.random(tries)
        sides, place = np.sqrt(np.stack([areas * ratios, areas / ratios], 2)), corner_sampler(self, "random")

        def cropped(group: ImageGroup) -> np.ndarray:
            (width, height), rows = group.size, group.rows
            tried = np.rint(sides[rows] * np.sqrt(width * height))
            fits = (tried <= group.size).all(2)
            largest = np.rint([min(width, height * ratio[1]), min(height, width / ratio[0])])
            sizes = np.where(fits.any(1)[:, None], tried[np.arange(len(rows)), fits.argmax(1)], largest)
            sizes = np.maximum(sizes, 1).astype(int)
            corners, nearest = place(rows, group.size - sizes), _is_nearest(group, resample)
            return geometry.resize_boxes(group.images, corners, sizes, _shape_of(wanted[rows[0]]), nearest)

        return apply(self, cropped, on, moves_pixels=True, item_by_item=isinstance(shape, PerItem))

    @action(pure=True)
    def pad(self, border: Numbers, fill: Numbers = 0, mode: str = "const", **on: Unpack[Where]) -> Self:
        """Add a border.

        Args:
            border: One width, (x, y), or (left, top, right, bottom).
            fill: The value of pixels that lie outside the original image.
            mode: How new pixels are filled: `'const'`, `'wrap'`, `'reflect'` or `'edge'`.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        margins = numbers(self, border, "border")
        if margins.shape[1] not in (1, 2, 4) or margins.min(initial=0) < 0:
            raise ValueError(f"Expected one, two or four widths of zero or more as `border`, found {border!r}.")

        def padded(group: ImageGroup) -> np.ndarray:
            return geometry.pad(group.images, np.resize(margins[group.rows[0]], 4), self._fill(group, fill), mode)

        return apply(self, padded, on, moves_pixels=True, item_by_item=isinstance(border, PerItem))

    @action(pure=True)
    def flip(self, mode: str | PerItem = "lr", **on: Unpack[Where]) -> Self:
        """Mirror the images.

        Args:
            mode: `'lr'` for left to right, or `'ud'` for up and down.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        check_names("mode", mode if isinstance(mode, PerItem) else [mode], ["lr", "ud"])

        def flipped(group: ImageGroup) -> np.ndarray:
            return geometry.flip(group.images, for_row(mode, group.rows[0]))

        return apply(self, flipped, on, moves_pixels=True, item_by_item=isinstance(mode, PerItem))

    @action(pure=True)
    def shift(self, offset: Numbers, mode: str = "const", *, fill: Numbers = 0, **on: Unpack[Where]) -> Self:
        """Move right and down by whole pixels.

        Args:
            offset: The pixels to move by, as (x, y).
            mode: How new pixels are filled: `'const'`, `'wrap'`, `'reflect'` or `'edge'`.
            fill: The value of pixels that lie outside the original image.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        corners = -np.rint(numbers(self, offset, "offset", 2)).astype(int)

        def shifted(group: ImageGroup) -> np.ndarray:
            return geometry.window(group.images, corners[group.rows], group.shape, self._fill(group, fill), mode)

        return apply(self, shifted, on, moves_pixels=True)

    @action(pure=True)
    def scale(
        self,
        factor: Numbers,
        preserve_shape: bool = False,
        origin: Origin = "center",
        resample: Resample = "bilinear",
        *,
        fill: Numbers = 0,
        **on: Unpack[Where],
    ) -> Self:
        """Enlarge or shrink the images.

        Args:
            factor: The scale, or (x, y) scales.
            preserve_shape: Crop or pad the result to the original shape.
            origin: Where to crop or pad, as for `crop`.
            resample: `'bilinear'` or `'nearest'`.
            fill: The value of pixels that lie outside the original image.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        factors, place = numbers(self, factor, "factor", 2), corner_sampler(self, origin)
        if factors.min(initial=1) <= 0:
            raise ValueError(f"Expected a `factor` above zero, found {factor!r}.")

        def scaled(group: ImageGroup) -> np.ndarray:
            sizes = np.maximum(np.rint(group.size * factors[group.rows]), 1).astype(int)
            if not preserve_shape:
                return geometry.resize(group.images, _shape_of(sizes[0, ::-1]), _is_nearest(group, resample))
            linear = np.eye(2) * (sizes / group.size)[:, None]
            corners = place(group.rows, group.size - sizes)
            return self._warp(group, geometry.about(linear, np.full(2, -0.5), corners - 0.5), resample, fill)

        is_varied = isinstance(factor, PerItem) and not preserve_shape
        return apply(self, scaled, on, moves_pixels=True, item_by_item=is_varied)

    @action(pure=True)
    def rotate(
        self,
        angle: Numbers,
        resample: Resample = "bilinear",
        expand: bool = False,
        center: Numbers | None = None,
        *,
        fill: Numbers = 0,
        **on: Unpack[Where],
    ) -> Self:
        """Rotate the images.

        Args:
            angle: Degrees counterclockwise.
            resample: `'bilinear'` or `'nearest'`.
            expand: Enlarge the result to hold the corners.
            center: The (x, y) to rotate about. By default, the middle.
            fill: The value of pixels that lie outside the original image.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        linear = geometry.rotations(numbers(self, angle, "angle", 1)[:, 0])
        centres = None if center is None else numbers(self, center, "center", 2) - 0.5

        def rotated(group: ImageGroup) -> np.ndarray:
            centre = (group.size - 1) / 2 if centres is None or expand else centres[group.rows]
            size = np.ceil(abs(linear[group.rows[0]]) @ group.size - 1e-6) if expand else group.size
            matrices = geometry.about(linear[group.rows], centre, (size - 1) / 2 if expand else centre)
            return self._warp(group, matrices, resample, fill, _shape_of(size[::-1]))

        return apply(self, rotated, on, moves_pixels=True, item_by_item=expand and isinstance(angle, PerItem))

    @action(pure=True)
    def affine_transform(
        self,
        matrix: Numbers | None = None,
        *,
        angle: Numbers = 0,
        factor: Numbers = 1,
        shear: Numbers = 0,
        offset: Numbers = 0,
        resample: Resample = "bilinear",
        fill: Numbers = 0,
        **on: Unpack[Where],
    ) -> Self:
        """Scale, shear and rotate about the middle, and then move, with one resampling.

        Args:
            matrix: In place of the next four, a 2 × 3 matrix that takes a pixel's (x, y, 1) to its new place.
            angle: Degrees counterclockwise.
            factor: The scale, or (x, y) scales.
            shear: The shear along x, in degrees.
            offset: The pixels to move by, as (x, y).
            resample: `'bilinear'` or `'nearest'`.
            fill: The value of pixels that lie outside the original image.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        linear = np.eye(2) * numbers(self, factor, "factor", 2)[:, None]
        linear[:, 0, 1] = np.tan(np.radians(numbers(self, shear, "shear", 1)[:, 0])) * linear[:, 1, 1]
        linear = geometry.rotations(numbers(self, angle, "angle", 1)[:, 0]) @ linear
        offsets = numbers(self, offset, "offset", 2)
        matrices = None if matrix is None else numbers(self, matrix, "matrix", 6).reshape(-1, 2, 3)

        def transformed(group: ImageGroup) -> np.ndarray:
            middle = (group.size - 1) / 2
            own = geometry.about(linear[group.rows], middle, middle + offsets[group.rows])
            return self._warp(group, own if matrices is None else matrices[group.rows], resample, fill)

        return apply(self, transformed, on, moves_pixels=True)

    @action(pure=True)
    def elastic_transform(
        self, alpha: Numbers, sigma: Numbers, *, resample: Resample = "bilinear", fill: Numbers = 0, **on: Unpack[Where]
    ) -> Self:
        """Displace pixels by smoothed uniform noise from -1 to 1.

        Args:
            alpha: What the smoothed noise is multiplied by.
            sigma: The width of the Gaussian that smooths it.
            resample: `'bilinear'` or `'nearest'`.
            fill: The value of pixels that lie outside the original image.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        alphas, sigmas = numbers(self, alpha, "alpha", 1)[:, 0], numbers(self, sigma, "sigma", 1)[:, 0]
        if sigmas.min(initial=1) <= 0:
            raise ValueError(f"Expected a `sigma` above zero, found {sigma!r}.")
        seed = int(random_of(self).integers(2**63))

        def deformed(group: ImageGroup) -> np.ndarray:
            def displacement(number: int) -> np.ndarray:
                row = int(group.rows[number])
                return geometry.smooth_noise(stream(seed, row), group.shape, sigmas[row], alphas[row])

            return geometry.deform(group.images, displacement, _is_nearest(group, resample), self._fill(group, fill))

        return apply(self, deformed, on, moves_pixels=True)

    def _warp(self, group: ImageGroup, matrices: np.ndarray, resample: Any, fill: Any, shape: Any = None) -> np.ndarray:
        nearest = _is_nearest(group, resample)
        return geometry.warp(group.images, matrices, shape or group.shape, nearest, self._fill(group, fill))

    def _fill(self, group: ImageGroup, fill: Any) -> Any:
        return self.mask_fill if group.is_mask else fill


def _is_nearest(group: ImageGroup, resample: Any) -> bool:
    check_names("resampling", [resample], _RESAMPLING)
    return group.is_mask or _RESAMPLING[resample]


def _shape_of(sides: np.ndarray) -> tuple[int, int]:
    rows, columns = sides.tolist()
    if not (rows > 0.5 and columns > 0.5):
        raise ValueError(f"The result would have {rows:g} rows and {columns:g} columns, and so no pixels.")
    return round(rows), round(columns)
