"""A user's iterator of batches as named arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.data.batch import refuse_reserved
from batchflow_lite.data.sources import as_array, name_parts
from batchflow_lite.errors import check_names

#: The most batches to fetch from `tf.data` at once, and the most bytes of one item from each of them.
MAX_FETCHED, MAX_FETCHED_BYTES = 128, 2**16
_ADVICE = "Give from_batches a function that makes a new iterator each time that it is called."


class Rows(NamedTuple):
    """Consecutive items of a stream."""

    components: dict[str, np.ndarray]
    #: The first one's number in its epoch.
    start: int
    size: int
    #: The type and the shape of an item of each component. Only rows that agree in it are joined.
    layout: list[tuple[np.dtype[Any], tuple[int, ...]]]

    def cut(self, start: int, stop: int) -> Rows:
        components = {name: values[start:stop] for name, values in self.components.items()}
        return Rows(components, self.start + start, min(stop, self.size) - start, self.layout)


def join(pieces: Sequence[Rows]) -> Rows:
    """Consecutive rows of one layout, as one."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    components = {name: np.concatenate([each.components[name] for each in pieces]) for name in first.components}
    return Rows(components, first.start, sum(each.size for each in pieces), first.layout)


def regroup(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same items in batches of this size. A batch is short at the end, and before items of another shape."""
    held: list[Rows] = []
    count = 0
    for piece in pieces:
        if held and [shape for _, shape in piece.layout] != [shape for _, shape in held[0].layout]:
            yield _describe(join(held))
            held, count = [], 0
        if not held and piece.size == size:
            yield piece
            continue
        held.append(piece)
        count += piece.size
        if count >= size:
            joined, whole = _describe(join(held)), count - count % size
            yield from (joined.cut(start, start + size) for start in range(0, whole, size))
            held, count = [joined.cut(whole, count)] if count > whole else [], count - whole
    if held:
        yield _describe(join(held))


def _describe(rows: Rows) -> Rows:
    return rows._replace(layout=_layout_of(rows.components))


def _layout_of(components: Mapping[str, np.ndarray]) -> list[tuple[np.dtype[Any], tuple[int, ...]]]:
    return [(values.dtype, values.shape[1:]) for values in components.values()]


class Stream:
    """Starts a pass over a source of batches whenever it is iterated.

    Args:
        source: An iterable of batches, or a function that returns one.
        names: The names of the arrays of a batch that is a tuple, or the keys to keep of one that is a dict.
    """

    def __init__(self, source: Any, names: tuple[str, ...]) -> None:
        if not (callable(source) or isinstance(source, Iterable)) or isinstance(source, str | Mapping | np.ndarray):
            raise TypeError(
                "Expected a function that returns an iterator of batches, a tf.data.Dataset or a DataLoader, "
                f"found {type(source).__name__}."
            )
        self.source, self.names = source, names
        #: The first batch of the latest pass.
        self.first: Rows | None = None
        self._used: Iterator[Any] | None = None
        self._grouped: tuple[Any, Any] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.source, self.names)

    def __iter__(self) -> Iterator[Rows]:
        batches = self.source if isinstance(self.source, Iterable) else self.source()
        if not isinstance(batches, Iterable):
            raise TypeError(f"Expected an iterator of batches from the function, found {type(batches).__name__}.")
        if batches is self._used:
            raise ValueError(f"The stream's iterator has been used, and cannot start another epoch. {_ADVICE}")
        self._used = batches if isinstance(batches, Iterator) else None
        start, names = 0, None
        for components in self._unpack(batches) if hasattr(batches, "ragged_batch") else map(self._name, batches):
            if names is None:
                refuse_reserved(names := components.keys())
            elif components.keys() != names:
                raise ValueError(f"The stream's first batch has {list(names)}, and a later one {list(components)}.")
            arrays = {name: _own_array(name, components[name]) for name in names}
            if len(sizes := set(map(len, arrays.values()))) != 1:
                lengths = {name: len(values) for name, values in arrays.items()}
                raise ValueError(f"Expected components of one length in each batch of the stream, found {lengths}.")
            if size := sizes.pop():
                rows = Rows(arrays, start, size, _layout_of(arrays))
                self.first = self.first if start else rows
                start += size
                yield rows
        if not start:
            raise ValueError(f"The stream gave no items, so its iterator may be used up. {_ADVICE}")

    def count_batches(self) -> int | None:
        """How many batches a pass has, if the source says."""
        try:
            return len(self.source)
        except TypeError:
            return None

    def _unpack(self, dataset: Any) -> Iterator[Mapping[str, Any]]:
        """The batches of a `tf.data.Dataset`. A call into it outlasts a small model's step, so one fetches many."""
        specs = self._name(dataset.element_spec).values()
        is_plain = all(type(each).__name__ == "TensorSpec" and each.shape.rank for each in specs)
        if not (is_plain and all(each.shape[1:].is_fully_defined() for each in specs)):
            yield from map(self._name, dataset)
            return
        item_bytes = sum(each.shape[1:].num_elements() * each.dtype.size for each in specs)
        if self._grouped[0] is not dataset:  # grouping traces a function, so later epochs reuse it
            self._grouped = dataset, dataset.ragged_batch(min(MAX_FETCHED, 1 + MAX_FETCHED_BYTES // max(1, item_bytes)))
        for group in self._grouped[1]:
            arrays = {name: values.numpy() for name, values in self._name(group).items()}
            yield from (dict(zip(arrays, batch, strict=True)) for batch in zip(*arrays.values(), strict=True))

    def _name(self, batch: Any) -> Mapping[str, Any]:
        if hasattr(batch, "column_names"):  # Arrow's `columns` are not their names
            batch = {name: batch[name] for name in batch.column_names}
        if hasattr(batch, "_asdict") and not self.names:
            batch = batch._asdict()
        if isinstance(batch, Mapping):
            check_names("component", self.names, batch)
            return {name: batch[name] for name in self.names} if self.names else batch
        if not isinstance(batch, tuple | list):
            return name_parts(batch, None, self.names)
        # Keras's `(inputs, targets)` may have a dict in either place, whose keys are then names.
        unnamed = tuple(part for part in batch if not isinstance(part, Mapping))
        if len(unnamed) != len(self.names) and self.names:
            raise ValueError(f"A batch of the stream has {len(unnamed)} arrays for the components {self.names}.")
        components = dict(name_parts(unnamed, None, self.names))
        for part in batch if len(unnamed) < len(batch) else ():
            if isinstance(part, Mapping):
                if shared := components.keys() & part.keys():
                    raise ValueError(f"A batch of the stream has two components called {shared.pop()!r}.")
                components |= part
        return components


def _own_array(name: str, values: Any) -> np.ndarray:
    """A copy, since a source may fill the same buffer for its next batch."""
    if type(values) is not np.ndarray:
        values = values.numpy() if hasattr(values, "numpy") else values
        values = np.asarray(values) if np.isscalar(values) else as_array(name, values)
        if hasattr(values, "take_rows"):
            values = values.take_rows(np.arange(len(values)))
    if not values.ndim:
        raise TypeError(f"Expected a batch of items as {name!r}, found one value. Batch the stream's items first.")
    return values.copy()  # type: ignore[no-any-return]
