"""Train, test and validation parts, and cross-validation folds."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from batchflow_lite.data.types import Labels
from batchflow_lite.errors import check_names
from batchflow_lite.rng import Seed, permutation, read_shuffle, stream

_DEFAULT_SEED = 0
_ROUNDING = 1e-9

Shares = float | Sequence[float]


class Splittable(ABC):
    """The splitting that an index and a dataset share. Each split replaces the one before it."""

    train: Any
    test: Any
    validation: Any
    _folds: Sequence[Any]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _subset_at(self, positions: np.ndarray) -> Self: ...

    @abstractmethod
    def _labels(self, labels: Any, option: str) -> np.ndarray:
        """The value of `stratify` or `groups` as one label for each item."""

    @property
    def is_split(self) -> bool:
        """Whether `train` is set."""
        return self.train is not None

    def split(
        self, shares: Shares = 0.8, shuffle: Seed = True, *, stratify: Labels = None, groups: Labels = None
    ) -> Self:
        """Set `train`, `test` and `validation`. A part with no share is `None`.

        Args:
            shares: The shares of train, test and validation. What is left over makes the next part.
            shuffle: `True` for one fixed random order, a seed for another, `False` for the index's order: the first
                items train, the next validate and the last test.
            stratify: A class for each item. Every part gets its share of each class.
            groups: A group for each item. No group is divided between parts.

        Returns:
            This object, with its parts set.

        Examples:
            >>> dataset = Dataset(10).split([0.6, 0.2, 0.2])
            >>> len(dataset.train), len(dataset.test), len(dataset.validation)
            (6, 2, 2)
        """
        named = dict(zip(("train", "test", "validation"), _part_sizes(shares, len(self)), strict=True))
        # In order, a model must not train on what comes after its test. Shuffled, each seed keeps its parts.
        names = ("validation", "test", "train") if read_shuffle(shuffle)[0] else ("train", "validation", "test")
        sizes = [named[name] for name in names]
        order, classes, members = self._arrange(shuffle, stratify, groups)
        if classes is None and members is None:
            parts = np.split(order, np.cumsum(sizes[:-1]))
        else:
            part = _assign(sizes, classes, members)
            parts = [order[part == number] for number in range(len(sizes))]
        self._forget_parts()
        for name, positions in zip(names, parts, strict=True):
            setattr(self, name, self._subset_at(positions) if len(positions) else None)
        return self

    def cv_split(
        self,
        method: str = "kfold",
        n_splits: int = 5,
        shuffle: Seed = True,
        *,
        stratify: Labels = None,
        groups: Labels = None,
    ) -> Self:
        """Make folds `cv(0)`, `cv(1)`, ..., each with `train` and `test`.

        Args:
            method: `'kfold'`.
            n_splits: The number of folds.
            shuffle: `True` for one fixed random order, a seed for another, `False` for the index's order.
            stratify: A class for each item. Every fold gets its share of each class.
            groups: A group for each item. No group is divided between folds.

        Returns:
            This object, with its folds set.

        Examples:
            >>> Dataset(6).cv_split(n_splits=3, shuffle=False).cv(1).test.indices
            array([2, 3])
        """
        check_folds(method, n_splits, len(self))
        sizes = [len(self) // n_splits + (fold < len(self) % n_splits) for fold in range(n_splits)]
        order, classes, members = self._arrange(shuffle, stratify, groups)
        if classes is not None and members is None:
            part = np.empty(len(self), np.intp)
            part[np.argsort(classes, kind="stable")] = np.arange(len(self)) % n_splits  # deal each class round
        else:
            part = _assign(sizes, classes, members)
        self._forget_parts()
        self._folds = [self._subset_at(np.arange(len(self))) for _ in sizes]
        for number, fold in enumerate(self._folds):
            fold.train, fold.test = self._subset_at(order[part != number]), self._subset_at(order[part == number])
        return self

    def cv(self, fold: int) -> Self:
        """One fold of `cv_split`, also reached as `cv0`, `cv1`, ...

        Args:
            fold: Its number, from 0.

        Returns:
            All the items, split into that fold's `train` and `test`.
        """
        if not self._folds:
            raise ValueError("There are no folds: call cv_split first.")
        if not 0 <= fold < len(self._folds):
            raise ValueError(f"Expected a fold from 0 to {len(self._folds) - 1}, found {fold}.")
        chosen: Self = self._folds[fold]
        return chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("cv") and name[2:].isdigit() and int(name[2:]) < len(self._folds):
            return self._folds[int(name[2:])]
        return object.__getattribute__(self, name)

    def _forget_parts(self) -> None:
        self.train = self.test = self.validation = None
        self._folds = ()

    def _arrange(
        self, shuffle: Any, stratify: Any, groups: Any
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
        """The order of the items, and their class and group numbers in that order."""
        shuffled, seed = read_shuffle(shuffle)
        random = stream(_DEFAULT_SEED if seed is None else seed, "split")
        order = permutation(random, len(self)) if shuffled else np.arange(len(self))
        classes = None if stratify is None else number_labels(self._labels(stratify, "stratify")[order])
        members = None if groups is None else number_labels(self._labels(groups, "groups")[order])
        return order, classes, members


def refuse_missing_part(dataset: object) -> None:
    """For a dataset that may be `None`, which is what a split leaves of a part that it did not make."""
    if dataset is None:
        raise TypeError(
            "Expected a dataset, found None, which is a part that `split` did not make. Call `split` first, with a "
            "share for each part that you use: split([0.7, 0.15, 0.15]) makes train, test and validation."
        )


def check_folds(method: str, n_splits: int, items: int) -> None:
    if not isinstance(method, str):
        raise TypeError(f"Give the number of folds by name: cv_split(n_splits={method!r}).")
    check_names("cross-validation method", [method], ["kfold"])
    if not 2 <= n_splits <= items:
        raise ValueError(f"Expected `n_splits` from 2 to the number of items, {items}, found {n_splits}.")


def read_shares(shares: Any) -> list[float]:
    """The shares of train, test and validation."""
    given = [float(share) for share in ([shares] if isinstance(shares, numbers.Real) else shares)]
    if not 1 <= len(given) <= 3 or not all(share >= 0 for share in given) or sum(given) > 1 + _ROUNDING:
        raise ValueError(f"Expected one to three shares, none negative, with a sum of at most 1, found {shares!r}.")
    rest = 1 - sum(given[:2])
    train, test, validation = (given[0], rest, 0.0) if len(given) == 1 else (*given[:2], rest)
    if len(given) == 3 and given[2] < rest - _ROUNDING:
        raise ValueError(f"Three shares must sum to 1, found {shares!r}, which would leave items in no part.")
    return [share if share > _ROUNDING else 0.0 for share in (train, test, validation)]


def _part_sizes(shares: Any, total: int) -> list[int]:
    """The sizes of train, test and validation. A part that is asked for has at least one item."""
    sizes = [max(1, round(share * total)) if share else 0 for share in read_shares(shares)]
    if total < np.count_nonzero(sizes):
        raise ValueError(f"Cannot split {total} items into {np.count_nonzero(sizes)} parts.")
    first = next(number for number, size in enumerate(sizes) if size)
    sizes[first] = max(1, total - sum(sizes[first + 1 :]))
    sizes[int(np.argmax(sizes))] -= sum(sizes) - total
    return sizes


def number_labels(labels: np.ndarray) -> np.ndarray:
    """Number distinct labels (or rows of labels) in order of first appearance."""
    if labels.dtype == object:
        labels = labels.astype(str)  # objects of mixed types cannot be sorted
    axis = 0 if labels.ndim > 1 else None
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True, axis=axis)
    return np.argsort(np.argsort(first))[codes.ravel()]


def _assign(sizes: Sequence[int], classes: np.ndarray | None, members: np.ndarray | None) -> np.ndarray:
    """A part number for each item."""
    if members is not None:
        return np.asarray(_assign_groups(sizes, classes, members)[members])
    part = np.repeat(np.arange(len(sizes)), sizes)
    if classes is not None:
        part[np.argsort(_depth_in_class(classes, np.ones(len(classes))), kind="stable")] = part.copy()
    return part


def _assign_groups(sizes: Sequence[int], classes: np.ndarray | None, members: np.ndarray) -> np.ndarray:
    """A part number for each group. A group counts toward its most frequent class."""
    weights = np.bincount(members)
    if len(weights) < np.count_nonzero(sizes):
        raise ValueError(f"Cannot split {len(weights)} groups into {np.count_nonzero(sizes)} parts.")
    majority = np.zeros(len(weights), np.intp)
    if classes is not None:
        pairs, counts = np.unique(members * (classes.max() + 1) + classes, return_counts=True)
        group, label = np.divmod(pairs[np.argsort(counts, kind="stable")], classes.max() + 1)
        majority[group] = label  # the last write, with the highest count, stays
    order = np.argsort(_depth_in_class(majority, weights), kind="stable")
    part = np.empty(len(weights), np.intp)
    part[order] = np.searchsorted(np.cumsum(sizes), np.cumsum(weights[order]) - weights[order] / 2)
    for number in np.flatnonzero(sizes):
        if not (part == number).any():  # a large group lay across this whole part
            spare = np.flatnonzero(part == np.bincount(part).argmax())
            part[spare[weights[spare].argmin()]] = number
    return part


def _depth_in_class(classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How far through its class each unit lies, from 0 to 1. Sorting by it interleaves the classes evenly."""
    order = np.argsort(classes.astype(np.min_scalar_type(classes.max())), kind="stable")  # a radix sort, if few
    totals = np.bincount(classes, weights)
    before_class = (np.cumsum(totals) - totals)[classes[order]]
    depth = np.empty(len(classes))
    depth[order] = (np.cumsum(weights[order]) - weights[order] / 2 - before_class) / totals[classes[order]]
    return depth
