"""Making batches in the run loop, without the checks that users' own calls need."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.batch import Batch, RunContext, take_shadowed

if TYPE_CHECKING:
    from batchflow_lite.data.dataset import Dataset
    from batchflow_lite.data.index import DatasetIndex

#: Makes the batch with this number from what a run's iterator gives: positions in the root index, or a stream's rows.
BatchFactory = Callable[[Any, int], Batch]


def has_own_constructor(batch_class: type[Batch]) -> bool:
    """Whether making a batch of this class runs users' code."""
    return batch_class.__init__ is not Batch.__init__


def has_code(batch_class: type[Batch]) -> bool:
    """Whether a batch class does more than name its components."""
    members = [pair for base in batch_class.__mro__ if base not in Batch.__mro__ for pair in vars(base).items()]
    return any(
        name != "components" and (inspect.isroutine(value) or not name.startswith("__")) for name, value in members
    )


def batch_factory(dataset: Dataset, batch_class: type[Batch], run: RunContext) -> BatchFactory:
    """The fastest way to make this dataset's batches."""
    _keep_freed_memory()
    return dataset._batch_factory(batch_class, run)


def indexed_batch_factory(dataset: Dataset, batch_class: type[Batch], run: RunContext) -> BatchFactory:
    """For batches that take their components from the dataset's columns."""
    index, columns = dataset.index, dataset.columns

    def construct(positions: np.ndarray, number: int) -> Batch:
        batch = batch_class(index.at_root_positions(positions), dataset=dataset, pipeline=run.pipeline)
        return attach_to_run(batch, run, number)

    if has_own_constructor(batch_class):
        return construct

    components = tuple(dict.fromkeys((*batch_class.components, *columns)))
    shared = {"_whole": index, "_columns": columns, "_run": run, "components": components}
    has_shadowed = any(hasattr(batch_class, name) for name in columns)
    new = object.__new__

    def make(positions: np.ndarray, number: int) -> Batch:
        batch = new(batch_class)
        batch.__dict__ = {**shared, "_positions": positions, "_number": number}
        if has_shadowed:
            take_shadowed(batch)
        return batch

    return make


def attach_to_run(batch: Batch, run: RunContext, number: int, random: np.random.Generator | None = None) -> Batch:
    """Make a batch from elsewhere the one with this number in a run. Only here is a batch's context set."""
    batch._run, batch._number, batch._random = run, number, random
    return batch


def take_place_of(new: Batch, old: Batch, run: RunContext | None = None) -> Batch:
    """Give a batch the context of another, perhaps in another run."""
    return attach_to_run(new, run or old._run, old._number, old._random)


def detach(batch: Batch, root: DatasetIndex) -> Any:
    """What a worker sends back of a batch. The caller has the index, and the columns that are still unread."""
    if batch._whole.root is not root:
        return batch
    state = {name: value for name, value in vars(batch).items() if name not in ("_whole", "_index", "_run")}
    return type(batch), state | {"_columns": bool(batch._columns)}


def reattach(detached: Any, run: RunContext) -> Batch:
    """The reverse of `detach`."""
    if isinstance(detached, Batch):
        return take_place_of(detached, detached, run)
    batch_class, state = detached
    batch: Batch = object.__new__(batch_class)
    columns = run.dataset.columns if state["_columns"] else {}
    batch.__dict__ = state | {"_whole": run.dataset.index, "_run": run, "_columns": columns}
    return batch


def snapshot(batch: Batch, names: Iterable[str]) -> tuple[Batch, int]:
    """A batch of the same items with copies of these components alone, and their size in bytes."""
    components, size = {}, 0
    for name in names:
        if _is_stored(batch, name):
            value = getattr(batch, name)
            components[name] = value.copy() if type(value) is np.ndarray else copy.deepcopy(value)
            size += getattr(value, "nbytes", 0)
    return _bare(batch, batch._positions, batch._number, components), size


def cut(joined: Batch, names: Iterable[str], rows: slice, step: int) -> Batch:
    """The batch at `rows` of several that were made as one, with these components alone."""
    components = {name: getattr(joined, name)[rows] for name in names if _is_stored(joined, name)}
    return _bare(joined, joined._positions[rows], joined._number + step, components)


def _is_stored(batch: Batch, name: str) -> bool:
    """Not for `size` or `indices`, which a batch evaluates, nor for a missing name, which its reader reports."""
    return name in batch.__dict__ or name in batch._columns


def _bare(like: Batch, positions: np.ndarray, number: int, components: Mapping[str, Any]) -> Batch:
    batch = object.__new__(type(like))
    batch.__dict__ = {
        **components,
        "components": like.components,
        "_whole": like._whole,
        "_columns": {},
        "_run": like._run,
        "_positions": positions,
        "_number": number,
    }
    return batch


@functools.cache
def _keep_freed_memory() -> None:
    """Until a block this large has been freed, glibc hands each freed batch back to the system.

    It then faults the pages in again for the next, which makes batches of images three times slower.
    """
    np.empty(30 * 2**20, np.uint8)  # it is never touched
