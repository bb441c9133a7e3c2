"""Columns on disk, for tables that are larger than memory."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from batchflow_lite.errors import TableError
from batchflow_lite.storage.files import replacing
from batchflow_lite.tables.options import ReadOptions

#: A cache of another version is converted again.
_VERSION = 1
_MANIFEST = "columns.json"


class MappedText:
    """A column of text in two memory-mapped files: its bytes, and where each row's end."""

    dtype = np.dtype(object)

    def __init__(self, ends: np.ndarray, content: np.ndarray) -> None:
        self._files = ends, content
        self._array = pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(content))

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedText, self._files  # which a worker process maps, where Arrow's own pickle would be a copy

    def __len__(self) -> int:
        return len(self._array)

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        values: np.ndarray = self._array.take(rows).to_numpy(zero_copy_only=False)
        values[values == ""] = None
        return values


def cached(
    paths: Sequence[Path], options: ReadOptions, convert: Callable[[], Iterable[Mapping[str, np.ndarray]]]
) -> dict[str, Any]:
    """The mapped columns of these files, converted now unless they have been since they last changed."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "batchflow_lite", "tables")
    root = Path(options.cache or default).expanduser()
    key = repr(([str(path.resolve()) for path in paths], replace(options, cache=None)))
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:24]
    stamp = {"version": _VERSION, "files": [[path.stat().st_size, path.stat().st_mtime_ns] for path in paths]}
    if not (folder / _MANIFEST).exists() or json.loads((folder / _MANIFEST).read_text())["stamp"] != stamp:
        with replacing(folder) as draft:
            draft.mkdir(mode=0o700)  # it is a copy of what may be private data
            (draft / _MANIFEST).write_text(json.dumps({"stamp": stamp, "columns": _write(draft, convert())}))
    columns = json.loads((folder / _MANIFEST).read_text())["columns"]
    return {name: _open(folder, number, *form) for number, (name, form) in enumerate(columns.items())}


def _write(folder: Path, chunks: Iterable[Mapping[str, np.ndarray]]) -> dict[str, tuple[str, tuple[int, ...]]]:
    forms: dict[str, tuple[str, tuple[int, ...]]] = {}
    for chunk in chunks:
        for number, (name, values) in enumerate(chunk.items()):
            if forms.setdefault(name, (values.dtype.str, values.shape[1:])) != (values.dtype.str, values.shape[1:]):
                raise TableError(f"The rows of the column {name!r} differ in shape, so it cannot be memory-mapped.")
            with ExitStack() as files:
                file = files.enter_context((folder / f"{number}.values").open("ab"))
                if values.dtype == object:
                    _write_text(name, values, file, files.enter_context((folder / f"{number}.ends").open("ab")))
                else:
                    file.write(np.ascontiguousarray(values).view(np.uint8).data)
    return forms


def _write_text(name: str, values: np.ndarray, content: Any, ends: Any) -> None:
    try:
        encoded = [b"" if each is None else each.encode() for each in values]
    except AttributeError:
        raise TableError(f"The column {name!r} holds objects, which cannot be memory-mapped. Leave it out.") from None
    offsets = np.cumsum([content.tell(), *map(len, encoded)], dtype=np.int64)
    ends.write(offsets[1 if ends.tell() else 0 :].data)
    content.write(b"".join(encoded))


def _open(folder: Path, number: int, dtype: str, row_shape: Sequence[int]) -> Any:
    def mapped(suffix: str, kind: Any) -> np.ndarray:
        path = folder / f"{number}.{suffix}"
        return np.memmap(path, kind, "r") if path.stat().st_size else np.empty(0, kind)

    if np.dtype(dtype) == object:
        return MappedText(mapped("ends", np.int64), mapped("values", np.uint8))
    return mapped("values", dtype).reshape(-1, *row_shape)
