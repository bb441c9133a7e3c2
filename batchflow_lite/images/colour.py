"""Changing pixels' values. `images` are items × rows × columns × channels."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
#: Noise takes floats a little past 1. Far past it, they are on another scale.
_MOST_FLOAT = 4


def white_of(images: np.ndarray) -> int:
    """The brightest value: 1 for floats, 65535 for 16 bits, and otherwise 255."""
    if images.dtype.kind != "f":
        return 1 if images.dtype == bool else 65535 if images.dtype == np.uint16 else 255
    if (high := images.max()) > _MOST_FLOAT:
        raise ValueError(
            f"This action takes floats to run from 0 to 1, but found {high:g}. Put multiply(1 / 255) before it, "
            "or keep the images whole numbers with preserve_type=True."
        )
    return 1


def per_channel(values: np.ndarray, images: np.ndarray) -> np.ndarray:
    """A row of values for each item, in a form that NumPy applies quickly."""
    if values.shape[1] not in (1, images.shape[3]):
        raise ValueError(f"Expected one value, or one for each of {images.shape[3]} channels, found {values.shape[1]}.")
    if values.shape[1] == 1:
        return values[:, :, None, None]
    return np.repeat(values[:, None, None], images.shape[2], 2)  # whole lines, since a loop over three is slow


def arithmetic(operation: np.ufunc, images: np.ndarray, values: Any, clip: bool, preserve_type: bool) -> np.ndarray:
    floats = images.dtype if images.dtype == np.float64 else np.float32
    result = images.astype(floats)
    operation(result, np.asarray(values, floats), out=result)
    if clip:
        result.clip(0, white_of(images), out=result)
    return as_type_of(images, result) if preserve_type else result


def as_type_of(images: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rounded and clipped where that is a type of whole numbers, which would otherwise wrap round."""
    if images.dtype.kind in "iu":
        limits = np.iinfo(images.dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    return values.astype(images.dtype, copy=False)


def grey(images: np.ndarray) -> np.ndarray:
    """One channel of brightness, as floats."""
    if images.shape[3] < 3:
        return images[..., :1].astype(np.float32)
    return np.asarray(images[..., :3].reshape(-1, 3).astype(np.float32) @ _LUMA).reshape(*images.shape[:3], 1)


def _smoothed(images: np.ndarray) -> np.ndarray:
    return np.stack([cv2.filter2D(image, -1, _SMOOTHING) for image in images]).reshape(images.shape)


#: For each letter of `enhance`, the picture that a factor of 0 gives.
DULL_FORMS: dict[str, Any] = {
    "h": grey,
    "c": lambda images: grey(images).mean((1, 2), keepdims=True),
    "b": lambda images: np.float32(0),
    "s": _smoothed,
}


def enhance(images: np.ndarray, layout: str, factors: np.ndarray) -> np.ndarray:
    white, result = white_of(images), images.astype(np.float32)
    colours = result[..., : -1 if images.shape[3] in (2, 4) else None]  # without alpha
    for letter, factor in zip(layout, factors.T.astype(np.float32), strict=True):
        dull = DULL_FORMS[letter](colours)
        colours -= dull
        colours *= factor[:, None, None, None]
        colours += dull
        colours.clip(0, white, out=colours)
    return as_type_of(images, result)


def fill_boxes(images: np.ndarray, corners: np.ndarray, sizes: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Paint a box on each image. `corners` and `sizes` are (x, y)."""
    painted = images.copy()
    boxes = zip(np.maximum(corners, 0).tolist(), np.maximum(corners + sizes, 0).tolist(), strict=True)
    for image, ((left, top), (right, bottom)), colour in zip(painted, boxes, as_type_of(images, colours), strict=True):
        image[top:bottom, left:right] = colour
    return painted


def spread(marks: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Each mark grown into a box of these rows and columns."""
    grown = marks.copy()
    for down, across in list(np.ndindex(*shape))[1:]:
        grown[:, down:, across:] |= marks[:, : marks.shape[1] - down, : marks.shape[2] - across]
    return grown
