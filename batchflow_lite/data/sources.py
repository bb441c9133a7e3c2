"""Users' arrays, frames and files as named columns with a row for each item."""

from __future__ import annotations

import copy
import datetime
import itertools
import numbers
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.lazy import as_lazy, is_sparse
from batchflow_lite.errors import check_names

if TYPE_CHECKING:
    from batchflow_lite.data.index import DatasetIndex

_IMMUTABLE = (str, bytes, numbers.Number, type(None), datetime.date, np.generic)
_warned_of_unused_rows: weakref.WeakSet[DatasetIndex] = weakref.WeakSet()


class Column:
    """One component's values, and which row belongs to each item of an index."""

    #: A copy of the rows of the items at these positions of the root index.
    take: Callable[[np.ndarray], np.ndarray]

    def __init__(self, name: str, values: Any, root: DatasetIndex) -> None:
        self.name = name
        #: The row labels of a pandas source.
        self.labels = values.index if hasattr(values, "iloc") else None
        #: The names of a DataFrame's columns, if it is one component.
        self.names = frame_names(values)
        #: What `take` raises, for a table's column that could not be read.
        self.error: str | None = getattr(values, "error", None) if hasattr(values, "take_rows") else None
        keyed = isinstance(values, Mapping) and not is_sparse(values)
        self.values = as_array(name, [values[key] for key in root.indices.tolist()] if keyed else values)
        #: The row of each item, or `None` where that is the item's position.
        self.rows = None if keyed else self._find_rows(root)
        self.take = self._choose_take()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_column, ({name: value for name, value in vars(self).items() if name != "take"},)

    @property
    def has_own_labels(self) -> bool:
        """Whether pandas labels say more than the row numbers do."""
        return self.labels is not None and not np.array_equal(self.labels, np.arange(len(self.values)))

    def _find_rows(self, root: DatasetIndex) -> np.ndarray | None:
        ids, length = root.indices, len(self.values)
        if root.numbers_rows and length >= len(root):
            return None
        if self.has_own_labels and not root.numbers_rows:
            rows = self._find_labels(ids)
        elif ids.dtype.kind in "iu" and len(ids) and ids.min() >= 0 and ids.max() < length:
            rows = ids.astype(np.intp)
        elif length == len(root):
            return None
        else:
            raise ValueError(
                f"The index has {len(root)} items, but {self.name!r} has {length} rows. "
                "A source needs a row for each item of the whole dataset, also when a part of it is run."
            )
        return None if np.array_equal(rows, root.positions) else rows

    def _find_labels(self, ids: np.ndarray) -> np.ndarray:
        assert self.labels is not None
        if not self.labels.is_unique:
            raise ValueError(f"The pandas index of {self.name!r} repeats labels, so ids cannot pick its rows.")
        rows = np.asarray(self.labels.get_indexer(ids))
        if (rows < 0).any():
            raise ValueError(f"The pandas index of {self.name!r} has no row for the id {ids[rows < 0].tolist()[0]!r}.")
        return rows

    def _choose_take(self) -> Callable[[np.ndarray], np.ndarray]:
        values, rows = self.values, self.rows
        take: Callable[[np.ndarray], np.ndarray]
        if hasattr(values, "take_rows"):
            take = values.take_rows
        elif values.dtype == object and not all(issubclass(kind, _IMMUTABLE) for kind in set(map(type, values.flat))):
            take = lambda at: copy.deepcopy(values[at])  # noqa: E731  # an action may edit an item in place
        elif values.flags.c_contiguous and values.flags.aligned:
            take = lambda at: values.take(at, 0)  # noqa: E731
        else:
            take = values.__getitem__  # `take` would first copy the whole array
        return take if rows is None else lambda at: take(rows[at])


def frame_names(values: Any) -> tuple[str, ...]:
    """The names of a DataFrame's columns, if all are strings."""
    names = tuple(getattr(values, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else ()


def _restore_column(fields: dict[str, Any]) -> Column:
    column = object.__new__(Column)
    vars(column).update(fields)
    column.take = column._choose_take()
    return column


def read_source(source: Any, dst: Any, declared: Sequence[str], index: DatasetIndex) -> dict[str, Column]:
    """The columns of `source`, named by `dst` or else by the batch class's `declared` components."""
    named = name_parts(source, dst, declared)
    columns = {name: Column(name, values, index.root) for name, values in named.items() if values is not None}
    check_paired(list(columns.values()), index.root)
    return columns


def count_rows(source: Any) -> int:
    """The length of a source's first component."""
    parts = source.values() if isinstance(source, Mapping) else source if isinstance(source, tuple) else [source]
    return len(as_array("data", next(iter(parts))))


def check_paired(columns: Sequence[Column], root: DatasetIndex) -> None:
    """Refuse columns whose rows may belong to different items, and warn once of rows that no item uses."""
    labelled = [column for column in columns if column.labels is not None]
    by_label = [] if root.numbers_rows else [column for column in labelled if column.has_own_labels]
    by_row = [column for column in columns if column not in by_label]
    for first, second in itertools.pairwise(by_row):
        if len(first.values) != len(second.values):
            raise ValueError(
                f"Components must have the same length, but {first.name!r} has {len(first.values)} rows "
                f"and {second.name!r} has {len(second.values)}."
            )
    if root.numbers_rows:
        for first, second in itertools.pairwise(labelled):
            if not first.labels.equals(second.labels):  # type: ignore[union-attr]
                _refuse_pairing(first, second, "their pandas indices differ")
        if columns and len(columns[0].values) > len(root) and root not in _warned_of_unused_rows:
            _warned_of_unused_rows.add(root)
            unused = len(columns[0].values) - len(root)
            message = f"The dataset has {len(root)} items, so the last {unused} rows of its source are unused."
            warnings.warn(message, stacklevel=2)
    for first, second in itertools.product(by_label, by_row[:1]):
        if len(first.values) == len(second.values) and not np.array_equal(first.rows, second.rows):  # type: ignore[arg-type]
            _refuse_pairing(first, second, "the first is matched to ids by its pandas index and the second has none")


def _refuse_pairing(first: Column, second: Column, reason: str) -> None:
    raise ValueError(
        f"Cannot pair the rows of {first.name!r} and {second.name!r}: {reason}. "
        "To pair them by position, pass both as NumPy arrays; to pair them by label, join them in one DataFrame."
    )


def name_parts(source: Any, dst: Any, declared: Sequence[str]) -> Mapping[str, Any]:
    """The components of a source, by the names that `read_source` gives them."""
    names = [dst] if isinstance(dst, str) else list(declared if dst is None else dst)
    is_frame = hasattr(source, "columns")
    if (isinstance(source, Mapping) and not is_sparse(source)) or is_frame:
        keys = list(source.columns if is_frame else source)
        if is_frame and len(names) == 1 and names[0] not in keys:
            return {names[0]: source}
        if dst is None and (not is_frame or not declared):
            check_names("component", keys if declared else (), declared)
            return {str(key): source[key] for key in keys}
        check_names("column", names, keys)
        return {name: source[name] for name in names}
    # A list is one component's rows, unless several components are expected.
    parts = source if isinstance(source, tuple) or (isinstance(source, list) and len(names) > 1) else (source,)
    if not names:
        return {"data": parts[0]} if len(parts) == 1 else {f"data_{place}": each for place, each in enumerate(parts)}
    if len(parts) != len(names):
        advice = "Specify their components with `dst=` or a dict."
        raise ValueError(f"Found {len(parts)} arrays for the components {tuple(names)}. {advice}")
    return dict(zip(names, parts, strict=True))


def as_array(name: str, values: Any) -> np.ndarray:
    """One component's values as an array, without a copy where they are one already, or as a reader of their rows."""
    if isinstance(values, str | os.PathLike):
        if Path(values).suffix != ".npy":
            raise ValueError(f"Expected an array or the path of a .npy file for {name!r}, found {values!r}.")
        values = np.load(values, mmap_mode="r")
    if isinstance(values, np.ma.MaskedArray) or hasattr(values, "take_rows"):
        return values  # type: ignore[no-any-return]
    if not isinstance(values, np.ndarray) and (lazy := as_lazy(values)) is not None:
        return lazy  # type: ignore[return-value]
    try:
        array = np.asarray(values)
    except ValueError:  # items of different shapes
        array = np.fromiter(values, object, len(values))
    if array.ndim == 0:
        raise TypeError(f"Expected an array with a row for each item as {name!r}, found {type(values).__name__}.")
    return array
