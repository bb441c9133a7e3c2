"""Moving pixels. `images` are items × rows × columns × channels, and places are an (x, y) for each item."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from batchflow_lite.errors import check_names

_OPENCV_TYPES = (np.uint8, np.uint16, np.int16, np.float32, np.float64)
_MOST_CHANNELS = 4
_BORDERS = {"const": "constant", "wrap": "wrap", "reflect": "reflect", "edge": "edge"}


def _for_opencv(change: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """`change(image)`, also for the types and numbers of channels that OpenCV does not take."""
    if image.dtype not in _OPENCV_TYPES:
        changed = _for_opencv(change, image.astype(np.float64))
        return (changed if image.dtype.kind == "f" else np.rint(changed)).astype(image.dtype)
    if image.ndim == 3 and image.shape[2] > _MOST_CHANNELS:
        return np.dstack([change(np.ascontiguousarray(channel)) for channel in np.moveaxis(image, 2, 0)])
    changed = change(image)
    return changed[..., None] if changed.ndim < image.ndim else changed


def resize_one(image: np.ndarray, shape: tuple[int, int], nearest: bool = False) -> np.ndarray:
    """One image at these rows and columns: bilinear, and averaged where it shrinks to half or less."""
    rows, columns = shape
    if image.shape[:2] == shape:
        return image
    if nearest:
        down, across = (
            ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(image.shape, shape, strict=False)
        )
        return np.asarray(image.take(down, 0).take(across, 1))
    # OpenCV's averaging is ten times faster by a whole factor, so the fraction is taken first.
    between = columns * max(1, image.shape[1] // columns), rows * max(1, image.shape[0] // rows)

    def resize(pixels: np.ndarray) -> np.ndarray:
        pixels = cv2.resize(pixels, between)
        return (
            pixels if between == (columns, rows) else cv2.resize(pixels, (columns, rows), interpolation=cv2.INTER_AREA)
        )

    return _for_opencv(resize, image)


def resize(images: np.ndarray, shape: tuple[int, int], nearest: bool) -> np.ndarray:
    resized = np.empty((len(images), *shape, images.shape[3]), images.dtype)
    for number, image in enumerate(images):
        resized[number] = resize_one(image, shape, nearest)
    return resized


def pad(images: np.ndarray, margins: Any, fill: Any, mode: str = "const") -> np.ndarray:
    """With margins at the left, top, right and bottom."""
    check_names("mode", [mode], _BORDERS)
    left, top, right, bottom = map(int, margins)
    items, rows, columns, channels = images.shape
    if mode != "const":
        return np.asarray(np.pad(images, ((0, 0), (top, bottom), (left, right), (0, 0)), _BORDERS[mode]))  # type: ignore[call-overload]
    padded = np.zeros((items, top + rows + bottom, left + columns + right, channels), images.dtype)
    if np.any(fill):
        padded[...] = fill
    padded[:, top : top + rows, left : left + columns] = images
    return padded


def window(
    images: np.ndarray, corners: np.ndarray, shape: tuple[int, int], fill: Any, mode: str = "const"
) -> np.ndarray:
    """From each image the box of this shape at its own corner, in one gather. A box may reach outside."""
    size, box = np.array(images.shape[2:0:-1]), np.array(shape[::-1])
    if mode == "const":
        corners = corners.clip(-box, size)  # farther out there is only more of the fill
    before, after = np.maximum(-corners.min(0), 0), np.maximum(corners.max(0) + box - size, 0)
    if before.any() or after.any():
        images, corners = pad(images, (*before, *after), fill, mode), corners + before
    items, rows, _, channels = images.shape
    # With columns and channels as one axis, NumPy copies whole rows of a box at a time.
    lines = np.ascontiguousarray(images).reshape(items, rows, -1)
    width = shape[1] * channels
    boxes = np.ndarray(
        (items, rows - shape[0] + 1, lines.shape[2] - width + 1, shape[0], width),
        lines.dtype,
        lines,
        strides=(*lines.strides, *lines.strides[1:]),
    )
    return np.reshape(boxes[np.arange(items), corners[:, 1], corners[:, 0] * channels], (items, *shape, channels))


def flip(images: np.ndarray, mode: str) -> np.ndarray:
    if mode == "ud":
        return images[:, ::-1].copy()
    if images.dtype not in _OPENCV_TYPES or images.shape[3] > _MOST_CHANNELS:
        return images[:, :, ::-1].copy()
    return cv2.flip(images.reshape(-1, *images.shape[2:]), 1).reshape(images.shape)  # all as one tall image


def _sampling(nearest: bool, fill: Any) -> tuple[int, int, tuple[float, ...]]:
    colour = tuple(map(float, fill)) if np.ndim(fill) else (float(fill),) * _MOST_CHANNELS
    return cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR, cv2.BORDER_CONSTANT, colour


def warp(images: np.ndarray, matrices: np.ndarray, shape: tuple[int, int], nearest: bool, fill: Any) -> np.ndarray:
    """Each image under its own 2 × 3 matrix, which takes a pixel's (x, y, 1) to its new place."""
    warped, sampling = np.empty((len(images), *shape, images.shape[3]), images.dtype), _sampling(nearest, fill)
    for number, (image, matrix) in enumerate(zip(images, matrices, strict=True)):
        warped[number] = _for_opencv(lambda pixels: cv2.warpAffine(pixels, matrix, shape[::-1], None, *sampling), image)  # noqa: B023
    return warped


def about(linear: np.ndarray, centres: np.ndarray, moved_to: np.ndarray) -> np.ndarray:
    """Matrices for `warp` that apply 2 × 2 maps about these centres, and put the centres at new places."""
    offsets = moved_to - np.einsum("nij,nj->ni", linear, np.broadcast_to(centres, (len(linear), 2)))
    return np.concatenate([linear, offsets[..., None]], 2)


def turns(degrees: np.ndarray) -> np.ndarray:
    """The 2 × 2 maps that turn a picture counterclockwise."""
    cosine, sine = np.cos(np.radians(degrees)).round(15), np.sin(np.radians(degrees)).round(15)
    return np.stack([cosine, sine, -sine, cosine], 1).reshape(-1, 2, 2)


def deform(image: np.ndarray, noise: np.ndarray, alpha: float, sigma: float, nearest: bool, fill: Any) -> np.ndarray:
    """One image with each pixel taken from `alpha` times the smoothed noise away."""
    places = cv2.GaussianBlur(noise, (0, 0), sigma) * np.float32(alpha)
    places[..., 0] += np.arange(image.shape[1], dtype=np.float32)
    places[..., 1] += np.arange(image.shape[0], dtype=np.float32)[:, None]
    interpolation, border, colour = _sampling(nearest, fill)
    return _for_opencv(lambda pixels: cv2.remap(pixels, places, None, interpolation, None, border, colour), image)
