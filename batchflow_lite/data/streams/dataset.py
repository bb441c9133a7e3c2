"""The dataset of a stream, which refuses by name whatever needs an index."""

from __future__ import annotations

from typing import Any, NoReturn, Self

import numpy as np

from batchflow_lite.data.batch import Batch, RunContext, declare
from batchflow_lite.data.batch_factory import BatchFactory, attach_to_run, has_own_constructor
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.streams.iterator import needs_index
from batchflow_lite.data.streams.source import Rows, Stream, regroup


class StreamIndex(DatasetIndex):
    """Numbers the items of a batch by their place in the epoch. The whole stream has no ids."""

    @property
    def positions(self) -> np.ndarray:
        if self._root is None:
            raise needs_index("Looking items up, as `load`, `indices` and class_weight='balanced' do,")
        return self._places

    @positions.setter
    def positions(self, places: np.ndarray) -> None:
        self._places = places

    @property
    def indices(self) -> np.ndarray:
        return self.positions

    def detached(self) -> DatasetIndex:
        return self


def _refused(what: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise needs_index(what)

    return refuse


class StreamDataset(Dataset):
    """What `Dataset.from_batches` returns."""

    def __init__(self, stream: Stream, batch_class: type[Batch]) -> None:
        super().__init__(StreamIndex(0), batch_class)
        self._stream = stream

    split, cv_split, windows = _refused("`split`"), _refused("`cv_split`"), _refused("`windows`")
    create_subset, create_batch = _refused("`create_subset`"), _refused("`create_batch`")
    with_columns, __len__ = _refused("`with_columns`"), _refused("`len`")
    size, data = property(_refused("`size`")), property(_refused("`data`"))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        first = self._stream.first
        names = ", ".join(first.components if first else self._stream.names)
        return f"<{type(self).__name__}{': ' * bool(names)}{names}>"

    def _repr_html_(self) -> Any:
        return None  # a preview would use up a batch

    def _for_workers(self) -> Self:
        """They are sent the rows of each batch, and a source is seldom one that can be pickled."""
        twin = self.copy()
        twin._stream = Stream((), ())
        return twin

    def _first_items(self, count: int) -> Any:
        return next(regroup([self._stream.first or next(iter(self._stream))], count))

    def _batch_factory(self, batch_class: type[Batch], run: RunContext) -> BatchFactory:
        index, has_constructor = self.index, has_own_constructor(batch_class)

        def make(rows: Rows, number: int) -> Batch:
            positions = np.arange(rows.start, rows.start + rows.size)
            # Copies, since the rows may run again after a step has changed them in place.
            components = {name: values.copy() for name, values in rows.components.items()}
            if has_constructor:
                batch = batch_class(index.at_root_positions(positions), dataset=self, pipeline=run.pipeline)
            else:
                batch = object.__new__(batch_class)
                batch.__dict__ = {"_whole": index, "_columns": {}, "_positions": positions}
            declare(batch, tuple(components))
            batch.__dict__.update(components)
            return attach_to_run(batch, run, number)

        return make
