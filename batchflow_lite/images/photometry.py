"""Changing pixels' values. `images` are items × rows × columns × channels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from PIL import Image

from batchflow_lite.images.files import as_pillow
from batchflow_lite.images.geometry import each_image

_LUMA = np.array([0.299, 0.587, 0.114])
_SMOOTHING = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
#: Noise takes floats a little past 1. Far past it, they are on another scale.
MAX_FLOAT = 4


def white_of(images: np.ndarray) -> int:
    """The brightest value: 1 for floats, 65535 for 16 bits, and otherwise 255."""
    if images.dtype.kind != "f":
        return 1 if images.dtype == bool else 65535 if images.dtype == np.uint16 else 255
    if (high := images.max()) > MAX_FLOAT:
        raise ValueError(
            f"This action expects float images in the range 0 to 1, but found {high:g}. "
            "Put multiply(1 / 255) before it, "
            "or keep the images as integers with preserve_type=True."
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


def _saturate(image: np.ndarray, factor: float) -> np.ndarray:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA) if image.shape[2:] == (3,) else image


def _contrast(image: np.ndarray, factor: float) -> np.ndarray:
    means = cv2.mean(image)
    middle = float(_LUMA @ means[:3]) if image.shape[2:] == (3,) else means[0]
    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * middle)


#: For each letter of `enhance`, its function of an image and a factor.
ENHANCEMENTS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "h": _saturate,
    "c": _contrast,
    "b": lambda image, factor: cv2.addWeighted(image, factor, image, 0, 0),
    "s": lambda image, factor: cv2.addWeighted(image, factor, cv2.filter2D(image, -1, _SMOOTHING), 1 - factor, 0),
}


def enhance(images: np.ndarray, layout: str, factors: np.ndarray) -> np.ndarray:
    white, colours = white_of(images), images.shape[3] - (images.shape[3] in (2, 4))  # without alpha

    def enhance_one(number: int, image: np.ndarray, result: np.ndarray) -> None:
        for letter, factor in zip(layout, factors[number].tolist(), strict=True):
            image = ENHANCEMENTS[letter](image, factor)
            image = image if image.dtype.kind == "u" else image.clip(0, white)  # OpenCV clips those itself
        result[...] = image.reshape(result.shape)

    enhanced = each_image(enhance_one, np.ascontiguousarray(images[..., :colours]), images.shape[1:3])
    return enhanced if colours == images.shape[3] else np.concatenate([enhanced, images[..., colours:]], 3)


def clip(images: np.ndarray, low: Any, high: Any) -> np.ndarray:
    # As whole lines, for which NumPy has vector instructions.
    low, high = (as_type_of(images, each + np.zeros(images.shape[2:])) for each in (low, high))
    clipped: np.ndarray = np.maximum(images, low)
    np.minimum(clipped, high, out=clipped)
    return clipped


def convert(images: np.ndarray, mode: str) -> Any:
    """To one of Pillow's modes, with all the images as one tall one."""
    tall = images.reshape(-1, *images.shape[2:])
    if mode == "L" and images.shape[3] == 3:
        return cv2.cvtColor(tall, cv2.COLOR_RGB2GRAY).reshape(*images.shape[:3], 1)
    return np.array(as_pillow(tall).convert(mode, dither=Image.Dither.NONE)).reshape(*images.shape[:3], -1)


def fill_boxes(images: np.ndarray, corners: np.ndarray, sizes: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Paint a box on each image. `corners` and `sizes` are (x, y)."""
    painted = images.copy()
    boxes = zip(np.maximum(corners, 0).tolist(), np.maximum(corners + sizes, 0).tolist(), strict=True)
    for image, ((left, top), (right, bottom)), colour in zip(painted, boxes, as_type_of(images, colours), strict=True):
        image[top:bottom, left:right] = colour
    return painted


def blend(images: np.ndarray, partners: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each image's share of itself, and the rest of its partner."""
    if images.dtype not in (np.uint8, np.float32):
        own = shares[:, None, None, None]
        return as_type_of(images, own * images + (1 - own) * images[partners])
    flat, blended = images.reshape(len(images), 1, -1), np.empty(images.shape, images.dtype)
    pairs = zip(flat, blended.reshape(flat.shape), partners.tolist(), shares.tolist(), strict=True)
    for image, result, partner, share in pairs:  # OpenCV needs no floats in between, and no gathered copy
        cv2.addWeighted(image, share, flat[partner], 1 - share, 0, result)
    return blended


def paste_boxes(images: np.ndarray, partners: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Give each image a box of its partner. `starts` and `ends` are (x, y)."""
    pasted = images.copy()
    for number, (partner, left, top, right, bottom) in enumerate(np.column_stack([partners, starts, ends]).tolist()):
        pasted[number, top:bottom, left:right] = images[partner, top:bottom, left:right]
    return pasted


def spread(marks: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Each mark grown into a box of these rows and columns."""
    grown = marks.copy()
    for down, across in list(np.ndindex(*shape))[1:]:
        grown[:, down:, across:] |= marks[:, : marks.shape[1] - down, : marks.shape[2] - across]
    return grown
