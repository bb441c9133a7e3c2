"""h5py's datasets cannot be pickled, so another process opens them by their path."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def is_hdf5(value: Any) -> bool:
    """Whether it is an `h5py.Dataset`."""
    return isinstance(value, getattr(sys.modules.get("h5py"), "Dataset", ()))


def hdf5_opener(dataset: Any) -> Callable[[], Any] | None:
    """A function that opens this dataset for reading in any process, or `None` if it has no file on disk."""
    file = dataset.file
    if file.driver not in ("sec2", "windows") or dataset.name is None:
        return None
    path = Path(file.filename).absolute()
    if not path.exists():
        return None
    file.flush()
    return functools.partial(_open, path, dataset.name, path.stat().st_mtime_ns if file.mode == "r" else None)


def _open(path: Path, name: str, modified: int | None) -> Any:
    if modified not in (None, path.stat().st_mtime_ns):
        raise ValueError(f"{path} has changed since it was opened. Make the dataset again.")
    h5py = importlib.import_module("h5py")
    try:
        return h5py.File(path)[name]
    except OSError:  # the caller may still have it open for writing
        return h5py.File(path, locking=False)[name]
