"""Several batches as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch, filled, set_component
from batchflow_lite.data.batch_factory import attach_to_run
from batchflow_lite.data.index import DatasetIndex


def merge(
    batch_class: type[Batch], batches: Sequence[Batch], batch_size: int | None, names: Sequence[str]
) -> tuple[Batch, Batch | None]:
    """See `Batch.merge`. Items keep their ids if all are of one dataset, and are otherwise numbered from 0."""
    names = names or list(dict.fromkeys(name for batch in batches for name, _ in filled(batch)))
    joined = {name: batch_class.merge_component(name, _parts(batches, name)) for name in names}
    first, positions = batches[0], np.concatenate([batch._positions for batch in batches])
    whole = first._whole
    if any(batch._whole.root is not whole.root for batch in batches):
        whole, positions = DatasetIndex(len(positions)), np.arange(len(positions))

    def part(rows: slice) -> Batch:
        batch = batch_class(whole.at_root_positions(positions[rows]))
        attach_to_run(batch, first._run, first._number)
        for name, values in joined.items():
            set_component(batch, name, getattr(values, "iloc", values)[rows])
        return batch

    size = len(positions) if batch_size is None else batch_size
    return part(slice(size)), part(slice(size, None)) if size < len(positions) else None


def _parts(batches: Sequence[Batch], name: str) -> list[Any]:
    parts: list[Any] = [getattr(batch, name, None) for batch in batches]
    if any(each is None for each in parts):
        raise ValueError(
            f"Cannot merge the batches: some lack {name!r}. List the components to keep with `components=`."
        )
    if [len(each) if hasattr(each, "__len__") else None for each in parts] != list(map(len, batches)):
        raise ValueError(
            f"Cannot merge the batches: {name!r} does not have a row for each item. "
            "List the components to keep with `components=`."
        )
    return parts
