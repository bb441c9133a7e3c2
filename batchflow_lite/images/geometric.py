"""The actions that move pixels, and so move masks too."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np

from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch, random_of
from batchflow_lite.data.per_item import PerItem, for_row
from batchflow_lite.errors import check_names
from batchflow_lite.images import geometry
from batchflow_lite.images.applying import Part, apply, numbers, placer, shapes
from batchflow_lite.rng import stream

#: Whether each is nearest-neighbour. The numbers are Pillow's.
_RESAMPLING = {"bilinear": False, 2: False, "nearest": True, 0: True}


class GeometricActions(Batch):
    """Where there is no pixel to show, an image gets `fill`. `resample` is `'bilinear'` or `'nearest'`."""

    #: What masks get where there is no pixel to show, such as a label that the loss ignores.
    mask_fill: ClassVar[int] = 0

    @action(pure=True)
    def resize(
        self,
        size: Any = None,
        resample: Any = "bilinear",
        *,
        shape: Any = None,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Resize to a `shape` of (rows, columns), or a `size` of (width, height). A side of `None` keeps the ratio."""
        if (size is None) == (shape is None):
            raise TypeError("Give `resize` either shape=(rows, columns) or size=(width, height).")
        given = size if shape is None else shape

        def resized(part: Part) -> np.ndarray:
            sides = np.broadcast_to(np.array(for_row(given, part.rows[0]), float), 2)[:: -1 if shape is None else 1]
            if np.isnan(sides).any():
                sides = np.maximum(np.multiply(part.shape, np.fmax(*(sides / part.shape))), 1)
            return geometry.resize(part.images, _shape_of(sides), _is_nearest(part, resample))

        is_varied = isinstance(given, PerItem)
        return apply(self, resized, src, dst, p, moves_pixels=True, any_size=True, item_by_item=is_varied)

    @action(pure=True)
    def crop(
        self,
        origin: Any = "center",
        shape: Any = None,
        crop_boundaries: bool = False,
        *,
        fill: Any = 0,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Cut out a box. With `crop_boundaries`, only the part of it that lies inside the image.

        `origin` is `'center'`, `'random'`, a corner such as `'top_left'`, the box's (x, y) in pixels,
        or two floats below 1, for how far across and down its room it stands.
        """
        boxes, place = shapes(self, shape, "shape"), placer(self, origin)

        def cropped(part: Part) -> np.ndarray:
            box = boxes[part.rows[0]]
            corners = place(part.rows, part.size - box[::-1])
            if crop_boundaries:
                ends, corners = np.minimum(corners + box[::-1], part.size), np.maximum(corners, 0)
                box = (ends - corners)[0, ::-1]
            return geometry.window(part.images, corners, _shape_of(box), self._fill(part, fill))

        is_varied = crop_boundaries or isinstance(shape, PerItem)
        return apply(self, cropped, src, dst, p, moves_pixels=True, item_by_item=is_varied)

    @action(pure=True)
    def pad(
        self, border: Any, fill: Any = 0, mode: str = "const", *, src: Any = None, dst: Any = None, p: Any = None
    ) -> Self:
        """Add a border: one width, (x, y), or (left, top, right, bottom). The modes are those of `shift`."""
        margins = numbers(self, border, "border")
        if margins.shape[1] not in (1, 2, 4) or margins.min(initial=0) < 0:
            raise ValueError(f"Expected one, two or four widths of zero or more as `border`, found {border!r}.")

        def padded(part: Part) -> np.ndarray:
            return geometry.pad(part.images, np.resize(margins[part.rows[0]], 4), self._fill(part, fill), mode)

        return apply(self, padded, src, dst, p, moves_pixels=True, item_by_item=isinstance(border, PerItem))

    @action(pure=True)
    def flip(self, mode: Any = "lr", *, src: Any = None, dst: Any = None, p: Any = None) -> Self:
        """Mirror left to right (`'lr'`) or up and down (`'ud'`)."""
        check_names("mode", mode if isinstance(mode, PerItem) else [mode], ["lr", "ud"])

        def flipped(part: Part) -> np.ndarray:
            return geometry.flip(part.images, for_row(mode, part.rows[0]))

        return apply(self, flipped, src, dst, p, moves_pixels=True, item_by_item=isinstance(mode, PerItem))

    @action(pure=True)
    def shift(
        self, offset: Any, mode: str = "const", *, fill: Any = 0, src: Any = None, dst: Any = None, p: Any = None
    ) -> Self:
        """Move right and down by whole pixels. The gap is `'const'`, `'wrap'`, `'reflect'` or `'edge'`."""
        corners = -np.rint(numbers(self, offset, "offset", 2)).astype(int)

        def shifted(part: Part) -> np.ndarray:
            return geometry.window(part.images, corners[part.rows], part.shape, self._fill(part, fill), mode)

        return apply(self, shifted, src, dst, p, moves_pixels=True)

    @action(pure=True)
    def scale(
        self,
        factor: Any,
        preserve_shape: bool = False,
        origin: Any = "center",
        resample: Any = "bilinear",
        *,
        fill: Any = 0,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Enlarge by a factor, or by (x, y) factors. With `preserve_shape`, crop or pad the result at `origin`."""
        factors, place = numbers(self, factor, "factor", 2), placer(self, origin)
        if factors.min(initial=1) <= 0:
            raise ValueError(f"Expected a `factor` above zero, found {factor!r}.")

        def scaled(part: Part) -> np.ndarray:
            sizes = np.maximum(np.rint(part.size * factors[part.rows]), 1).astype(int)
            if not preserve_shape:
                return geometry.resize(part.images, _shape_of(sizes[0, ::-1]), _is_nearest(part, resample))
            linear = np.eye(2) * (sizes / part.size)[:, None]
            corners = place(part.rows, part.size - sizes)
            return self._warp(part, geometry.about(linear, np.full(2, -0.5), corners - 0.5), resample, fill)

        is_varied = isinstance(factor, PerItem) and not preserve_shape
        return apply(self, scaled, src, dst, p, moves_pixels=True, item_by_item=is_varied)

    @action(pure=True)
    def rotate(
        self,
        angle: Any,
        resample: Any = "bilinear",
        expand: bool = False,
        center: Any = None,
        *,
        fill: Any = 0,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Turn counterclockwise by degrees, about the middle or a `center`. `expand` makes room for the corners."""
        linear = geometry.turns(numbers(self, angle, "angle", 1)[:, 0])
        centres = None if center is None else numbers(self, center, "center", 2) - 0.5

        def rotated(part: Part) -> np.ndarray:
            centre = (part.size - 1) / 2 if centres is None or expand else centres[part.rows]
            size = np.ceil(abs(linear[part.rows[0]]) @ part.size - 1e-6) if expand else part.size
            matrices = geometry.about(linear[part.rows], centre, (size - 1) / 2 if expand else centre)
            return self._warp(part, matrices, resample, fill, _shape_of(size[::-1]))

        return apply(self, rotated, src, dst, p, moves_pixels=True, item_by_item=expand and isinstance(angle, PerItem))

    @action(pure=True)
    def affine_transform(
        self,
        matrix: Any = None,
        *,
        angle: Any = 0,
        factor: Any = 1,
        shear: Any = 0,
        offset: Any = 0,
        resample: Any = "bilinear",
        fill: Any = 0,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Scale, shear and turn (by degrees) about the middle, and then move, with one resampling.

        Or give a 2 × 3 `matrix` that takes a pixel's (x, y, 1) to its new place.
        """
        linear = np.eye(2) * numbers(self, factor, "factor", 2)[:, None]
        linear[:, 0, 1] = np.tan(np.radians(numbers(self, shear, "shear", 1)[:, 0])) * linear[:, 1, 1]
        linear = geometry.turns(numbers(self, angle, "angle", 1)[:, 0]) @ linear
        offsets = numbers(self, offset, "offset", 2)
        matrices = None if matrix is None else numbers(self, matrix, "matrix", 6).reshape(-1, 2, 3)

        def transformed(part: Part) -> np.ndarray:
            middle = (part.size - 1) / 2
            own = geometry.about(linear[part.rows], middle, middle + offsets[part.rows])
            return self._warp(part, own if matrices is None else matrices[part.rows], resample, fill)

        return apply(self, transformed, src, dst, p, moves_pixels=True)

    @action(pure=True)
    def elastic_transform(
        self,
        alpha: Any,
        sigma: Any,
        *,
        resample: Any = "bilinear",
        fill: Any = 0,
        src: Any = None,
        dst: Any = None,
        p: Any = None,
    ) -> Self:
        """Displace pixels by uniform noise from -1 to 1, smoothed by a Gaussian of width `sigma`, times `alpha`."""
        alphas, sigmas = numbers(self, alpha, "alpha", 1)[:, 0], numbers(self, sigma, "sigma", 1)[:, 0]
        if sigmas.min(initial=1) <= 0:
            raise ValueError(f"Expected a `sigma` above zero, found {sigma!r}.")
        seed = int(random_of(self).integers(2**63))

        def deformed(part: Part) -> np.ndarray:
            def displacement(number: int) -> np.ndarray:
                row = int(part.rows[number])
                return geometry.smooth_noise(stream(seed, row), part.shape, sigmas[row], alphas[row])

            return geometry.deform(part.images, displacement, _is_nearest(part, resample), self._fill(part, fill))

        return apply(self, deformed, src, dst, p, moves_pixels=True)

    def _warp(self, part: Part, matrices: np.ndarray, resample: Any, fill: Any, shape: Any = None) -> np.ndarray:
        nearest = _is_nearest(part, resample)
        return geometry.warp(part.images, matrices, shape or part.shape, nearest, self._fill(part, fill))

    def _fill(self, part: Part, fill: Any) -> Any:
        return self.mask_fill if part.is_mask else fill


def _is_nearest(part: Part, resample: Any) -> bool:
    check_names("resampling", [resample], _RESAMPLING)
    return part.is_mask or _RESAMPLING[resample]


def _shape_of(sides: np.ndarray) -> tuple[int, int]:
    rows, columns = sides.tolist()
    if not (rows > 0.5 and columns > 0.5):
        raise ValueError(f"The result would have {rows:g} rows and {columns:g} columns, and so no pixels.")
    return round(rows), round(columns)
