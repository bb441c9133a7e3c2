"""Applying a transform to selected images, and parsing its arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from batchflow_lite.data.batch import AnyBatch, Batch, as_names, random_of, set_component
from batchflow_lite.data.items import choose
from batchflow_lite.data.per_item import PerItem
from batchflow_lite.data.types import Names
from batchflow_lite.errors import ItemError, check_names
from batchflow_lite.rows import stack_items

_END = 1 - 1e-9
#: A box's offset, as a fraction of the free space across and down.
_ORIGINS = {
    "top_left": (0, 0), "top_right": (_END, 0), "bottom_left": (0, _END), "bottom_right": (_END, _END),
    "center": (_END / 2, _END / 2), "random": None,
}  # fmt: skip


#: One number, several, or `P(...)` with either for each item.
Numbers: TypeAlias = float | Sequence[float | None] | np.ndarray | PerItem
Origin: TypeAlias = str | Numbers


class Where(TypedDict, total=False):
    """The keywords that every image action takes: which components and items it changes."""

    src: Names
    dst: Names
    p: Numbers | None


class ImageGroup(NamedTuple):
    """Images of one shape from one component."""

    #: Items × rows × columns × channels. A transform returns a new array, and leaves this one as it is.
    images: np.ndarray
    #: Their rows in the batch.
    rows: np.ndarray
    is_mask: bool

    @property
    def size(self) -> np.ndarray:
        """Width and height."""
        return np.array(self.images.shape[2:0:-1])

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.images.shape[1], self.images.shape[2]


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def apply(
    batch: AnyBatch,
    transform: Callable[[ImageGroup], np.ndarray],
    on: Where,
    *,
    moves_pixels: bool = False,
    any_size: bool = False,
    item_by_item: bool = False,
) -> AnyBatch:
    """Transform the chosen items of each source.

    With no `src`, masks follow their images if pixels move. They must be of the same size, unless `any_size`.
    `item_by_item` is for a transform that gives each item a shape of its own.
    """
    if extra := on.keys() - Where.__optional_keys__:
        raise TypeError(f"This action got an unexpected keyword argument {min(extra)!r}.")
    src, dst = on.get("src"), on.get("dst")
    sources = as_names(src) or ("images",)
    if src is None and dst is None and moves_pixels:
        sources += masks_in(batch)
    destinations = as_names(dst) or sources
    if len(destinations) != len(sources):
        raise ValueError(f"Expected a `dst` for each of {list(sources)}, found {dst!r}.")
    arrays, chosen = [images_in(batch, name) for name in sources], choose(batch, on.get("p"))
    if moves_pixels and not any_size and len(arrays) > 1:
        _check_aligned(sources, arrays)
    for source, destination, images in zip(sources, destinations, arrays, strict=True):
        if len(images):
            images = _transform_component(
                images, transform, chosen, is_mask(source) or source == "labels", item_by_item
            )
        set_component(batch, destination, images)
    return batch


def masks_in(batch: Batch) -> tuple[str, ...]:
    """The names of the components that hold masks."""
    return tuple(name for name in _mask_names(*batch.components, *vars(batch)) if _holds_images(batch, name))


@functools.lru_cache
def _mask_names(*names: str) -> list[str]:
    return [name for name in dict.fromkeys(names) if is_mask(name) and not name.startswith("_")]


def _holds_images(batch: Batch, name: str) -> bool:
    values = getattr(batch, name)
    return isinstance(values, np.ndarray | list) and len(values) > 0 and np.ndim(values[0]) >= 2


def images_in(batch: Batch, name: str) -> np.ndarray:
    """A component as one array, or as an array of arrays where shapes differ."""
    values = getattr(batch, name)
    if values is None or (len(values) and isinstance(values[0], str | bytes)):
        raise ValueError(f"The component {name!r} holds no images. Put load(fmt='image') first.")
    if not isinstance(values, np.ndarray) or values.dtype == object:
        values = stack_items([np.asarray(each) for each in values])
    if values.ndim in (3, 4):
        return values  # type: ignore[no-any-return]
    for row, image in enumerate(values):
        if image.ndim not in (2, 3):
            raise ItemError(f"has the shape {image.shape} in {name!r}. Expected rows, columns and any channels.", row)
    return values  # type: ignore[no-any-return]


def uniform_images(batch: Batch, name: str) -> np.ndarray:
    """A component whose images must have one shape."""
    images = images_in(batch, name)
    if images.dtype == object:
        first, second, *_ = dict.fromkeys(each.shape for each in images)
        raise ValueError(f"The items of {name!r} have shapes such as {first} and {second}. Resize or crop them first.")
    return images


def _check_aligned(names: tuple[str, ...], arrays: list[np.ndarray]) -> None:
    is_ragged = any(each.dtype == object for each in arrays)
    for row in range(len(arrays[0]) if is_ragged else min(1, len(arrays[0]))):
        if len({each[row].shape[:2] for each in arrays}) > 1:
            found = " and ".join(f"{each[row].shape[:2]} in {name!r}" for name, each in zip(names, arrays, strict=True))
            raise ItemError(f"has the shapes {found}, which cannot be transformed together. Resize them first.", row)


def _transform_component(
    images: np.ndarray, transform: Callable[[ImageGroup], np.ndarray], chosen: Any, mask: bool, item_by_item: bool
) -> np.ndarray:
    def transform_rows(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        changed = transform(ImageGroup(pixels[..., None] if pixels.ndim == 3 else pixels, rows, mask))
        return changed[..., 0] if pixels.ndim == 3 and changed.shape[3] == 1 else changed

    everything = np.arange(len(images))
    rows = everything if chosen is None else chosen.nonzero()[0]
    tried = rows if len(rows) else everything[:1]  # the type of the result must not depend on the draw
    changed: Any
    if images.dtype == object or item_by_item:
        changed = [transform_rows(images[row][None], everything[row : row + 1])[0] for row in tried]
    else:
        changed = transform_rows(images if len(tried) == len(images) else images.take(tried, 0), tried)
        if len(rows) == len(images):
            return changed  # type: ignore[no-any-return]
        if changed.shape[1:] == images.shape[1:]:
            merged = images.astype(changed.dtype)  # a copy, since another component may be the same array
            merged[rows] = changed[: len(rows)]
            return merged
    new, dtype = dict(zip(rows.tolist(), changed, strict=False)), changed[0].dtype
    return stack_items([new[row] if row in new else image.astype(dtype) for row, image in enumerate(images)])


def numbers(batch: Batch, value: Any, name: str, width: int | None = None) -> np.ndarray:
    """An argument as a row of numbers for each item. A single number stands for all `width` of them."""
    if type(value) in (int, float) and math.isfinite(value):
        return np.full((len(batch), width or 1), value, float)
    given = np.asarray(value)
    if given.dtype.kind in "fiub" and given.size and np.isfinite(given).all():
        given = given.reshape(len(value) if isinstance(value, PerItem) else 1, -1)
        if width is None or given.shape[1] in (1, width):
            rows = np.empty((len(batch), width or given.shape[1]))
            rows[...] = given
            return rows
    expected = "a number" if width == 1 else f"a number or {width or 'several'} numbers"
    raise ValueError(f"Expected {expected} as `{name}`, found {value!r}. For a value for each item, use P(...).")


def shapes(batch: Batch, value: Any, name: str) -> np.ndarray:
    """An argument as rows and columns for each item."""
    if type(value) is int and value > 0:
        return np.full((len(batch), 2), value)
    found: np.ndarray = np.rint(numbers(batch, value, name, 2)).astype(int)
    if found.min(initial=1) < 1:
        raise ValueError(f"Expected at least one row and one column as `{name}`, found {value!r}.")
    return found


def corner_sampler(batch: Batch, origin: Any) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function from items' rows, and the free space around each box, to the boxes' (x, y) corners.

    Any draw is made here, once, so that a mask gets the same place as its image.
    """
    given = np.asarray(origin)
    if given.dtype.kind == "U":
        kinds = set(given.ravel().tolist())
        check_names("origin", kinds, _ORIGINS)
        fractions = random_of(batch).random((len(batch), 2)) if "random" in kinds else np.empty((len(batch), 2))
        for kind in kinds - {"random"}:
            fractions[given == kind] = _ORIGINS[kind]
    else:
        fractions = numbers(batch, origin, "origin", 2)
        if not (given.dtype.kind == "f" and given.min() >= 0 and given.max() < 1):
            return lambda rows, space: np.rint(fractions[rows]).astype(int)
    return lambda rows, space: (fractions.take(rows, 0) * (space + np.sign(space))).astype(int)
