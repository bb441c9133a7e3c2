"""The actions that mix each image with another of its batch, and mix their labels to match."""

from __future__ import annotations

from typing import Any, Self, Unpack

import numpy as np

from batchflow_lite.data.actions import action
from batchflow_lite.data.batch import Batch, as_names, random_of, set_component
from batchflow_lite.data.items import choose
from batchflow_lite.data.types import Names
from batchflow_lite.errors import ItemError
from batchflow_lite.images import photometry
from batchflow_lite.images.transform import ImageGroup, Where, apply, masks_in, uniform_images


class MixingActions(Batch):
    """The images must have one shape. Class numbers become rows of probabilities, which the loss `'ce'` takes."""

    @action(pure=True)
    def mixup(
        self, alpha: float = 0.2, *, classes: int | None = None, labels: Names = "labels", **on: Unpack[Where]
    ) -> Self:
        """Blend each image with another, and their labels in the same proportion.

        Args:
            alpha: Each item's share is drawn from Beta(alpha, alpha). A larger value mixes more strongly.
            classes: The number of classes, if the labels are class numbers.
            labels: The component with the labels, several, or `None` if there are none.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        if on.get("src") is None and (masks := masks_in(self)):
            raise ValueError(f"mixup cannot blend the labels in {masks[0]!r}. Use cutmix, or name the images as `src`.")
        self._shape_to_mix(on)
        partners, shares = self._draw_partners(alpha, on.pop("p", None))
        self._mix_labels(labels, classes, partners, shares)
        return apply(self, lambda group: photometry.blend(group.images, partners, shares), on)

    @action(pure=True)
    def cutmix(
        self, alpha: float = 1.0, *, classes: int | None = None, labels: Names = "labels", **on: Unpack[Where]
    ) -> Self:
        """Paste a box of another image into each, and mix their labels by area. Masks get the same box.

        Args:
            alpha: The share of an image that is to stay is drawn from Beta(alpha, alpha).
            classes: The number of classes, if the labels are class numbers.
            labels: The component with the labels, several, or `None` if there are none.
            **on: The components to read (`src`) and write (`dst`), and the probability that an item changes (`p`).

        Returns:
            This batch.
        """
        size = np.array(self._shape_to_mix(on)[::-1])
        partners, shares = self._draw_partners(alpha, on.pop("p", None))
        sides = np.rint(np.sqrt(1 - shares)[:, None] * size).astype(int)
        corners = random_of(self).integers(size, size=(len(self), 2)) - sides // 2
        starts, ends = corners.clip(0, size), (corners + sides).clip(0, size)
        if labels == "labels" and getattr(self, "labels", None) is None and masks_in(self):
            labels = None
        self._mix_labels(labels, classes, partners, 1 - (ends - starts).prod(1) / size.prod())

        def pasted(group: ImageGroup) -> np.ndarray:
            return photometry.paste_boxes(group.images, partners, starts, ends)

        return apply(self, pasted, on, moves_pixels=True)

    def _shape_to_mix(self, on: Where) -> tuple[int, ...]:
        first, *_ = (uniform_images(self, name) for name in as_names(on.get("src")) or ("images",))
        return first.shape[1:3]

    def _draw_partners(self, alpha: float, p: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each item another one, and the share that it keeps of its own."""
        if not alpha > 0:
            raise ValueError(f"Expected an `alpha` above zero, found {alpha!r}.")
        random, chosen = random_of(self), choose(self, p)
        order, shares = random.permutation(len(self)), random.beta(alpha, alpha, len(self))
        partners = np.empty_like(order)
        partners[order] = np.roll(order, 1)
        return partners, shares if chosen is None else np.where(chosen, shares, 1)

    def _mix_labels(self, names: Names, classes: int | None, partners: np.ndarray, shares: np.ndarray) -> None:
        for name in as_names(names):
            if (values := getattr(self, name, None)) is None:
                raise ValueError(f"There is no component {name!r} to mix with the images. Name yours with `labels=`.")
            rows = _as_mixable(name, np.asarray(values), classes)
            own = shares.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))
            other = rows[partners]
            set_component(self, name, other + own * (rows - other))


def _as_mixable(name: str, labels: np.ndarray, classes: int | None) -> np.ndarray:
    """Class numbers as one-hot rows, and other labels as floats."""
    if labels.dtype.kind not in "fiub":
        raise TypeError(f"Expected numbers as the labels in {name!r}, found {labels.dtype}. Encode them first.")
    is_column = labels.size == len(labels)
    if not is_column or (classes is None and labels.dtype.kind in "fb"):
        return labels if labels.dtype.kind == "f" else labels.astype(np.float32)
    if classes is None:
        raise ValueError(
            f"{name!r} holds whole numbers. If they are classes, give their number as `classes=`. "
            "For regression targets, convert them to floats."
        )
    rows = labels.reshape(-1, 1) == np.arange(classes)
    if not (is_known := rows.any(1)).all():
        row = int(is_known.argmin())
        raise ItemError(f"has the label {labels.flat[row]}, but there are {classes} classes, from 0.", row)
    return np.asarray(rows, np.float32)
