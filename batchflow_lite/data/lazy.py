"""Arrays that are read a batch at a time: HDF5, Zarr, sparse matrices, and anything else with a shape and indexing."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from batchflow_lite.parallel.hdf5 import hdf5_opener, is_hdf5

#: Rows of a file that are no further apart are read together, with those between them.
MAX_SKIPPED_BYTES = 2**13
MAX_READ_BYTES = 2**24
#: What arrays in memory have: pandas, Polars and Arrow tables, and tensors.
_IN_MEMORY = ("iloc", "__arrow_c_stream__", "__dlpack__", "numpy")


def as_lazy(values: Any) -> LazyArray | None:
    """A reader for these values, or `None` if they are better converted to an array."""
    if is_sparse(values):
        return SparseArray(values.tocsr())
    package = type(values).__module__.partition(".")[0]
    is_in_memory = package in ("builtins", "numpy", "pandas") or any(hasattr(type(values), each) for each in _IN_MEMORY)
    if is_in_memory or not (hasattr(values, "__getitem__") and getattr(values, "shape", None)):
        return None
    if is_hdf5(values) and (opener := hdf5_opener(values)):
        return HDF5Array(values, opener)
    return ZarrArray(values) if package == "zarr" else LazyArray(values)


def is_sparse(values: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(values))


class LazyArray:
    """Reads the rows of a batch in increasing order, with one slice for each run of consecutive rows."""

    def __init__(self, source: Any) -> None:
        self._source, self.shape = source, tuple(source.shape)
        dtype = getattr(source, "dtype", None)
        self.dtype = dtype if isinstance(dtype, np.dtype) else self.take_rows(np.arange(min(len(self), 1))).dtype

    def __len__(self) -> int:
        return int(self.shape[0])

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.shape[1:]), getattr(self, "dtype", None))
        if (rows[1:] > rows[:-1]).all():
            return self._read_sorted(rows)
        distinct, places = np.unique(rows, return_inverse=True)
        return self._read_sorted(distinct).take(places, 0)

    def _read_sorted(self, rows: np.ndarray) -> np.ndarray:
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        return np.concatenate([self._read_slice(int(run[0]), int(run[-1]) + 1) for run in runs])

    def _read_slice(self, start: int, stop: int) -> np.ndarray:
        try:
            values = np.asarray(self._source[start:stop])
        except TypeError:  # a user's class may take only one number, as PyTorch's datasets do
            values = np.stack([self._source[row] for row in range(start, stop)])
        if values.shape != (expected := (stop - start, *self.shape[1:])):
            kind = type(self._source).__name__
            raise ValueError(f"Expected the shape {expected} from {kind}[{start}:{stop}], found {values.shape}.")
        return values


class SparseArray(LazyArray):
    """A CSR matrix, whose rows become dense."""

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._source[rows].toarray())


class ZarrArray(LazyArray):
    """Zarr itself reads each chunk that a selection needs once, in threads."""

    def _read_sorted(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self._source.oindex[rows])


class HDF5Array(LazyArray):
    """It opens the file again by its path in a worker, or once the user has closed it."""

    def __init__(self, source: Any, opener: Callable[[], Any]) -> None:
        super().__init__(source)
        self._open = opener
        self._row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        self._use(source)

    def __getstate__(self) -> dict[str, Any]:
        if self._source:
            self._source.file.flush()
        return vars(self) | {"_source": None}

    def _use(self, source: Any) -> None:
        if (source.shape, source.dtype) != (self.shape, self.dtype):
            raise ValueError(f"{source.name} in {source.file.filename} has changed. Make the dataset again.")
        self._chunk_rows = source.chunks[0] if source.chunks else 1
        self._place = _place_in_file(source)
        self._source = source

    def _read_sorted(self, rows: np.ndarray) -> np.ndarray:
        if not self._source:  # which is also so for a closed one
            self._use(self._open())
        # Rows of one chunk are read together, so that it is decompressed once.
        chunks = rows // self._chunk_rows
        is_far = (np.diff(chunks) - 1) * (self._chunk_rows * self._row_bytes) > MAX_SKIPPED_BYTES
        is_far |= np.diff(chunks // max(1, MAX_READ_BYTES // (self._chunk_rows * self._row_bytes))) > 0
        begins = np.append(0, np.flatnonzero(is_far) + 1)
        ends = np.append(begins[1:], len(rows))
        result, read = np.empty((len(rows), *self.shape[1:]), self.dtype), self._read_into
        runs = (each.tolist() for each in (begins, ends, rows[begins], rows[ends - 1] + 1))
        for begin, end, start, stop in zip(*runs, strict=True):
            if stop - start == end - begin:
                read(result[begin:end], start)
            else:
                read(block := np.empty((stop - start, *self.shape[1:]), self.dtype), start)
                result[begin:end] = block[rows[begin:end] - start]
        return result

    def _read_into(self, block: np.ndarray, start: int) -> None:
        place = self._place
        if place is None or os.preadv(place[0], [block.data], place[1] + start * self._row_bytes) < block.nbytes:
            block[:] = self._source[start : start + len(block)]


def _place_in_file(source: Any) -> tuple[int, int] | None:
    """The file descriptor and offset of numbers that lie on disk as NumPy has them, which is h5py's default.

    Reading them directly is several times as fast as through HDF5, and lets other threads run.
    """
    file, stored = source.file, source.id
    is_plain = source.dtype.kind in "biuf" and stored.get_type() == sys.modules["h5py"].h5t.py_create(source.dtype)
    is_whole = stored.get_offset() is not None and stored.get_storage_size() == source.nbytes
    if is_plain and is_whole and file.mode == "r" and hasattr(os, "preadv"):
        return file.id.get_vfd_handle(), stored.get_offset()
    return None
