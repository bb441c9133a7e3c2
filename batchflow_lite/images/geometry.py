"""Moving pixels. `images` are items × rows × columns × channels, and places are an (x, y) for each item."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from batchflow_lite.errors import check_names

_OPENCV_TYPES = (np.uint8, np.uint16, np.int16, np.float32, np.float64)
MAX_CHANNELS = 4
_BORDERS = {"const": "constant", "wrap": "wrap", "reflect": "reflect", "edge": "edge"}


def each_image(write: Callable[[int, Any, Any], Any], images: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Call `write(number, image, result)` for each, also for types and channels that OpenCV does not take."""
    if images.dtype not in _OPENCV_TYPES:
        results = each_image(write, images.astype(np.float64), shape)
        return (results if images.dtype.kind == "f" else np.rint(results)).astype(images.dtype)
    if images.shape[3] > MAX_CHANNELS:
        channels = np.split(images, images.shape[3], 3)
        return np.concatenate([each_image(write, each.copy(), shape) for each in channels], 3)
    results = np.empty((len(images), *shape, images.shape[3]), images.dtype)
    for number, (image, result) in enumerate(zip(images, results, strict=True)):
        write(number, image, result)
    return results


def resize(images: np.ndarray, shape: tuple[int, int], nearest: bool) -> np.ndarray:
    """At these rows and columns: bilinear, and averaged where they shrink to half or less."""
    old = images.shape[1:3]
    if nearest or old == shape:
        down, across = ((np.arange(new) + 0.5) * side / new for side, new in zip(old, shape, strict=True))
        return np.asarray(images.take(down.astype(int), 1).take(across.astype(int), 2))
    return each_image(lambda number, image, result: _resize_into(image, result), images, shape)


def _resize_into(image: np.ndarray, result: np.ndarray) -> None:
    rows, columns, _ = result.shape
    # OpenCV's averaging is ten times faster by a whole factor, so the fraction is taken first.
    between = columns * (image.shape[1] // columns or 1), rows * (image.shape[0] // rows or 1)
    if between == (columns, rows):
        cv2.resize(image, between, result)
    else:
        cv2.resize(cv2.resize(image, between), (columns, rows), result, interpolation=cv2.INTER_AREA)


def resize_boxes(
    images: np.ndarray, corners: np.ndarray, sizes: np.ndarray, shape: tuple[int, int], nearest: bool
) -> np.ndarray:
    """Each image's own box, as `resize` would give it. `corners` and `sizes` are (x, y)."""
    if nearest:
        down, across = (
            corners[:, [axis]] + ((np.arange(new) + 0.5) * sizes[:, [axis]] / new).astype(int)
            for axis, new in zip((1, 0), shape, strict=True)
        )
        return np.asarray(images[np.arange(len(images))[:, None, None], down[:, :, None], across[:, None]])
    boxes = np.hstack([corners, corners + sizes]).tolist()

    def resize_box(number: int, image: np.ndarray, result: np.ndarray) -> None:
        left, top, right, bottom = boxes[number]
        _resize_into(image[top:bottom, left:right], result)

    return each_image(resize_box, images, shape)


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
    items, rows, columns, channels = images.shape
    across, down = corners.T.tolist()
    left, top = max(-min(across), 0), max(-min(down), 0)
    right, bottom = max(max(across) + shape[1] - columns, 0), max(max(down) + shape[0] - rows, 0)
    if left or top or right or bottom:
        if mode == "const" and (max(left, right) > shape[1] or max(top, bottom) > shape[0]):
            nearer = corners.clip((-shape[1], -shape[0]), (columns, rows))  # farther out is only more of the fill
            return window(images, nearer, shape, fill)
        images, corners = pad(images, (left, top, right, bottom), fill, mode), corners + np.array([left, top])
    # A view in which each line of a box is one value, and a box starts at every pixel.
    images = np.ascontiguousarray(images)
    item, line, pixel = images[0].nbytes, images[0, 0].nbytes, channels * images.itemsize
    starts = (images.nbytes - (shape[0] - 1) * line) // pixel - shape[1] + 1
    boxes = np.ndarray((starts, shape[0]), f"V{shape[1] * pixel}", images, strides=(pixel, line))
    chosen = boxes[np.arange(0, images.nbytes // pixel, item // pixel) + corners @ (1, line // pixel)]
    return np.reshape(chosen.view(images.dtype), (items, *shape, channels))


def flip(images: np.ndarray, mode: str) -> np.ndarray:
    if mode == "ud":
        return images[:, ::-1].copy()
    if images.dtype not in _OPENCV_TYPES or images.shape[3] > MAX_CHANNELS:
        return images[:, :, ::-1].copy()
    return cv2.flip(images.reshape(-1, *images.shape[2:]), 1).reshape(images.shape)  # all as one tall image


def _sampling(nearest: bool, fill: Any) -> tuple[int, int, tuple[float, ...]]:
    colour = tuple(map(float, fill)) if np.ndim(fill) else (float(fill),) * MAX_CHANNELS
    return cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR, cv2.BORDER_CONSTANT, colour


def warp(images: np.ndarray, matrices: np.ndarray, shape: tuple[int, int], nearest: bool, fill: Any) -> np.ndarray:
    """Each image under its own 2 × 3 matrix, which takes a pixel's (x, y, 1) to its new place."""
    how = _sampling(nearest, fill)
    return each_image(
        lambda n, image, result: cv2.warpAffine(image, matrices[n], shape[::-1], result, *how), images, shape
    )


def about(linear: np.ndarray, centres: np.ndarray, moved_to: np.ndarray) -> np.ndarray:
    """Matrices for `warp` that apply 2 × 2 maps about these centres, and put the centres at new places."""
    offsets = moved_to - np.einsum("nij,nj->ni", linear, np.broadcast_to(centres, (len(linear), 2)))
    return np.concatenate([linear, offsets[..., None]], 2)


def rotations(degrees: np.ndarray) -> np.ndarray:
    """The 2 × 2 matrices that rotate an image counterclockwise."""
    cosine, sine = np.cos(np.radians(degrees)).round(15), np.sin(np.radians(degrees)).round(15)
    return np.stack([cosine, sine, -sine, cosine], 1).reshape(-1, 2, 2)


def deform(images: np.ndarray, displacement: Callable[[int], np.ndarray], nearest: bool, fill: Any) -> np.ndarray:
    """Each pixel taken from the (x, y) distance that `displacement` gives for its image."""
    rows, columns = images.shape[1:3]
    grid = np.dstack(np.meshgrid(np.arange(columns), np.arange(rows))).astype(np.float32)
    interpolation, border, colour = _sampling(nearest, fill)

    def deform_one(number: int, image: np.ndarray, result: np.ndarray) -> None:
        cv2.remap(image, grid + displacement(number), None, interpolation, result, border, colour)

    return each_image(deform_one, images, (rows, columns))


def smooth_noise(random: np.random.Generator, shape: tuple[int, int], sigma: float, size: float) -> np.ndarray:
    return cv2.GaussianBlur((random.random((*shape, 2), np.float32) * 2 - 1) * float(size), (0, 0), sigma)
