"""The losses of each epoch, as a folder of IDX files with Kur's names."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from batchflow_lite.errors import FileFormatError, unknown
from batchflow_lite.storage.files import atomic_write
from batchflow_lite.storage.idx import encode_idx, read_idx

#: Its length is the number of epochs, so it is written last.
_MAIN = "training_loss_total"


def load_column(path: str | os.PathLike[str], column: str) -> np.ndarray:
    """Read one column of a training log.

    Args:
        path: The log's folder.
        column: A name such as `'training_loss_total'`.

    Returns:
        A value for each epoch.
    """
    folder = Path(path).expanduser()
    if not (folder / _file_name(column)).is_file():
        known = [each.name for each in folder.iterdir() if not each.name.startswith(".")]
        raise FileNotFoundError(unknown(f"column of the log {path}:", column, known))
    return read_idx(folder / _file_name(column))


def _file_name(column: str) -> str:
    return re.sub(r'[\0-\x1f%/\\:*?"<>|]', lambda found: f"%{ord(found[0]):02X}", column)


def is_log(path: Path) -> bool:
    """A link in it would lead what is written elsewhere."""
    return path.is_dir() and not any(each.is_symlink() for each in path.iterdir())


class Log:
    """The columns in a folder or, with none, in memory. An epoch that has no value in a column has NaN."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._columns: dict[str, list[float]] = {}
        self._row: dict[str, float] = {}
        self.epochs = len(self._read(_MAIN))

    def column(self, name: str) -> np.ndarray:
        return np.array(self._aligned(name), np.float32)

    def latest(self) -> dict[str, float]:
        """What was added for the last epoch."""
        return dict(self._row)

    def add_epoch(self, row: Mapping[str, float]) -> None:
        for name in sorted(row, key=_MAIN.__eq__):
            values = self._aligned(name)
            values.append(row[name])
            if self._folder is not None:
                with atomic_write(self._folder / _file_name(name), durable=False) as draft:
                    draft.write_bytes(encode_idx(np.array(values, np.float32)))
        self._row = dict(row)
        self.epochs += 1

    def _aligned(self, name: str) -> list[float]:
        values = self._columns[name] if name in self._columns else self._read(name)
        values[self.epochs :] = [math.nan] * (self.epochs - len(values))
        return values

    def _read(self, name: str) -> list[float]:
        exists = self._folder is not None and (self._folder / _file_name(name)).exists()
        values = load_column(self._folder, name) if self._folder is not None and exists else np.empty(0)
        if values.ndim != 1:
            raise FileFormatError(f"{name} in {self._folder} is not a column of a log.")
        return self._columns.setdefault(name, values.tolist())
