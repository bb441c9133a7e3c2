"""The ids of a dataset's items."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from batchflow_lite.data.sources import Column, as_array, check_paired
from batchflow_lite.data.splits import Splittable
from batchflow_lite.data.types import Ids
from batchflow_lite.errors import UnknownNameError
from batchflow_lite.rng import Seed, fresh_seed, read_shuffle, stream

if TYPE_CHECKING:
    from batchflow_lite.data.dataset import Dataset


class DatasetIndex(Splittable):
    """Unique ids in a fixed order: `DatasetIndex(1000)` or `DatasetIndex(['a', 'b'])`.

    A subclass overrides `build_index`, which receives the constructor's arguments and returns the ids.
    Subsets keep the subclass and its attributes.

    Args:
        *args: A size or a sequence of unique ids, or whatever a subclass's `build_index` takes.
        **kwargs: Keywords for `build_index`.

    Examples:
        >>> DatasetIndex(["a", "b", "c"]).get_pos("c")
        2
    """

    _lookup: dict[Any, int] | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        built = self.build_index(*args, **kwargs)
        if isinstance(built, DatasetIndex):
            self._become(built.root, built.positions)
            return
        #: Whether the index was made from a size, so that its ids are row numbers.
        self.numbers_rows = isinstance(built, int | np.integer) and not isinstance(built, bool)
        if self.numbers_rows and built < 0:
            raise ValueError(f"Expected a size of zero or more, found {built}.")
        ids, lookup = (np.arange(built), None) if self.numbers_rows else self._read_ids(built)
        self._ids = _read_only(ids)
        self._become(None, self._ids if self.numbers_rows else np.arange(len(self._ids)))
        self._lookup = lookup

    def _read_ids(self, built: Any) -> tuple[np.ndarray, dict[Any, int] | None]:
        return _unique_ids(built)

    def _become(self, root: DatasetIndex | None, positions: np.ndarray) -> None:
        self._root = root
        #: Where each item stands in `root`.
        self.positions = positions
        self._indices: np.ndarray | None = None
        self._lookup = None
        self._dataset: Dataset | None = None
        self._forget_parts()

    @staticmethod
    def build_index(*args: object, **kwargs: object) -> Any:
        """Make the ids from the constructor's arguments.

        Args:
            *args: The constructor's arguments.
            **kwargs: Its keywords.

        Returns:
            A size or the ids.
        """
        given = (*args, *kwargs.values())
        if len(given) != 1:
            raise TypeError(f"Expected a size or a sequence of ids, found {len(given)} arguments.")
        return given[0]

    @classmethod
    def from_index(cls, *args: Any, **kwargs: Any) -> Self:
        """The same as the constructor."""
        return cls(*args, **kwargs)

    @classmethod
    def concat(cls, *indices: DatasetIndex) -> DatasetIndex:
        """Join indices.

        Args:
            *indices: The indices, which must not overlap.

        Returns:
            One index with the items of all.
        """
        joined = DatasetIndex(np.concatenate([index.indices for index in indices]))
        if all(index.root is indices[0].root for index in indices):
            return indices[0].root.create_subset(joined)
        return joined

    @property
    def root(self) -> DatasetIndex:
        """The whole index that this one is a subset of. Sources have a row for each of its items."""
        return self if self._root is None else self._root

    @property
    def indices(self) -> np.ndarray:
        """The ids, as a read-only array."""
        if self._indices is None:
            self._indices = self._ids if self._root is None else _read_only(self._root._ids[self.positions])
        return self._indices

    @property
    def index(self) -> np.ndarray:
        """The same as `indices`."""
        return self.indices

    @property
    def size(self) -> int:
        """The number of items."""
        return len(self.positions)

    def __len__(self) -> int:
        return len(self.positions)

    def __add__(self, other: DatasetIndex) -> DatasetIndex:
        return self.concat(self, other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({np.array2string(self.indices, separator=', ', threshold=10)})"

    def get_pos(self, ids: Hashable | Ids | slice) -> Any:
        """Find items in this index.

        Args:
            ids: An id, or a list, an array or a slice of ids.

        Returns:
            A position, or an array of positions.
        """
        if isinstance(ids, slice):
            start, stop = (None if end is None else self.get_pos(end) for end in (ids.start, ids.stop))
            return np.arange(len(self))[start : stop : ids.step]
        if isinstance(ids, tuple) or not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
            return int(self._positions_of(_as_ids([ids]))[0])
        return self._positions_of(ids if type(ids) is list and ids and type(ids[0]) is str else _as_ids(ids))

    def subset_by_pos(self, positions: Sequence[int] | np.ndarray | slice) -> np.ndarray:
        """Look up ids by position.

        Args:
            positions: Positions in this index.

        Returns:
            The ids at these positions.
        """
        return np.asarray(self.indices[positions])

    def create_subset(self, ids: DatasetIndex | Ids) -> Self:
        """Take some of the items.

        Args:
            ids: Their ids, with no duplicates.

        Returns:
            The index of these ids, in the order given.
        """
        wanted, _ = _unique_ids(ids.indices if isinstance(ids, DatasetIndex) else ids)
        return self._subset_at(self._positions_of(wanted))

    def create_batch(self, index: DatasetIndex | Ids | Hashable, pos: bool = True, as_array: bool = False) -> Any:
        """Take the items of one batch, which may repeat.

        Args:
            index: Their positions, or their ids.
            pos: Whether `index` holds positions.
            as_array: Return the ids alone.

        Returns:
            An index, or an array of ids.
        """
        items: Any = index.indices if isinstance(index, DatasetIndex) else index
        batch = self.at_root_positions(np.atleast_1d(self.positions[items if pos else self.get_pos(items)]))
        return batch.indices if as_array else batch

    def gen_batch(self, *args: object, **options: Any) -> Iterator[DatasetIndex]:
        """The same as `Pipeline.gen_batch`, but it yields the index of each batch."""
        return (batch.index for batch in self._as_dataset().gen_batch(*args, **options))

    def next_batch(self, *args: object, **options: Any) -> DatasetIndex:
        """The same as `Pipeline.next_batch`, but it returns the batch's index."""
        return self._as_dataset().next_batch(*args, **options).index

    def reset(self, what: str = "iter") -> None:
        """Start `gen_batch` and `next_batch` from the beginning.

        Args:
            what: `'iter'`, as for `Pipeline.reset`.
        """
        self._as_dataset().reset(what)

    def shuffle(self, shuffle: Seed = True) -> np.ndarray:
        """Draw an order for the items. The index does not change.

        Args:
            shuffle: `True` for a fresh random order, a seed for a fixed one, `False` for the index's order.

        Returns:
            The positions of the items, in that order.
        """
        shuffled, seed = read_shuffle(shuffle)
        random = stream(fresh_seed() if seed is None else seed, "order", 0)
        return random.permutation(len(self)) if shuffled else np.arange(len(self))

    def _as_dataset(self) -> Dataset:
        from batchflow_lite.data.dataset import Dataset

        if self._dataset is None:
            self._dataset = Dataset(self)
        return self._dataset

    def at_root_positions(self, positions: np.ndarray) -> Self:
        """Take items of `root`, with no check for duplicates: a batch drawn with replacement has some.

        Args:
            positions: Their positions in `root`.

        Returns:
            Their index.
        """
        subset = object.__new__(type(self))
        subset.__dict__.update(self.__dict__)
        subset._become(self.root, positions)
        return subset

    def detached(self) -> DatasetIndex:
        """Copy the index, so that it can be pickled without its root.

        Returns:
            An index of the same items, whose root has no others.
        """
        distinct, positions = np.unique(self.positions, return_inverse=True)
        own = self._index_of_own(self.root.indices[distinct])
        return own.at_root_positions(positions)

    def _index_of_own(self, ids: np.ndarray) -> DatasetIndex:
        return DatasetIndex(ids)

    def _subset_at(self, positions: np.ndarray) -> Self:
        return self.at_root_positions(positions if self._root is None else self.positions[positions])

    def _labels(self, labels: Any, option: str, beside: Iterable[Column] = ()) -> np.ndarray:
        """Labels are matched to items as a source's rows are; a part also takes one for each of its own items."""
        count = len(as_array(option, labels))
        if count >= len(self.root):
            column = Column(option, labels, self.root)
            check_paired([*beside, column], self.root)
            return column.take(self.positions)
        if count != len(self):
            raise ValueError(f"Expected one `{option}` value for each of the {len(self)} items, found {count}.")
        own = DatasetIndex(self.indices if hasattr(labels, "iloc") and not self.root.numbers_rows else count)
        return Column(option, labels, own).take(own.positions)

    def _positions_of(self, ids: Any) -> np.ndarray:
        kind = "O" if isinstance(ids, list) else ids.dtype.kind
        if self._root is None and self.numbers_rows and kind in "iu":
            found = np.where(ids < len(self), ids.astype(np.intp), -1)
        else:
            if self._lookup is None:
                self._lookup = dict(zip(self.indices.tolist(), range(len(self)), strict=True))
            keys = ids.astype(self.indices.dtype) if kind == self.indices.dtype.kind == "M" else ids
            keys = keys if isinstance(keys, list) else keys.tolist()
            found = np.fromiter(map(self._lookup.get, keys, itertools.repeat(-1)), np.intp, len(keys))
        if (found < 0).any():
            raise UnknownNameError(f"The index has no item with id {_as_ids(ids)[found < 0].tolist()[0]!r}.")
        return found


#: An index, or what one is made from.
Items = DatasetIndex | int | Ids


def _as_ids(ids: Any) -> np.ndarray:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"Expected a size or a sequence of ids, found {ids!r}.")
    if hasattr(ids, "__array__"):
        return np.array(ids)
    items = list(ids)
    kinds = set(map(type, items))
    if len(kinds) > 1 or tuple in kinds:  # NumPy would turn 1 into '1', and tuples into a second axis
        numbers = all(issubclass(kind, int | np.integer) for kind in kinds)
        return np.fromiter(items, np.int64 if numbers else object, len(items))
    return np.array(items, f"U{max(map(len, items))}" if kinds == {str} else None)  # NumPy finds the width slowly


def _unique_ids(given: Any) -> tuple[np.ndarray, dict[Any, int] | None]:
    """The ids, and the position of each if checking them has found that out."""
    ids, lookup = _as_ids(given), None
    if ids.ndim != 1:
        raise ValueError(f"Expected a flat sequence of ids, found an array of shape {ids.shape}.")
    if ids.dtype.kind in "iu":
        ordered = np.sort(ids)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]][:1].tolist()
    else:
        keys = given if type(given) is list and ids.dtype.kind == "U" else ids.tolist()
        lookup = dict(zip(keys, range(len(keys)), strict=True))
        repeated = [each for at, each in enumerate(keys) if lookup[each] != at] if len(lookup) < len(keys) else []
    if repeated:
        raise ValueError(f"Ids must be unique, but the id {repeated[0]!r} is a duplicate.")
    return ids, lookup


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
