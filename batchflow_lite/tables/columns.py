"""Columns that are not plain arrays: text, those that could not be read, and those in a cache on disk."""

from __future__ import annotations

import functools
import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from batchflow_lite.errors import TableError
from batchflow_lite.storage.files import atomic_write
from batchflow_lite.tables.cells import Cells, buffers_of, to_numpy
from batchflow_lite.tables.options import ColumnFormat, ReadOptions

#: A cache of another version is converted again.
_VERSION = 2
_MANIFEST = "columns.json"


class TextColumn:
    """Arrow strings, converted to Python's when first read. With `exact`, they spell numbers of that type."""

    dtype = np.dtype(object)

    def __init__(self, chunks: Sequence[Any], form: ColumnFormat, exact: str | None) -> None:
        self._chunks, self._form, self._exact = chunks, form, exact
        self.shape = (sum(map(len, chunks)),)

    def __len__(self) -> int:
        return self.shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.to_numpy(),)

    def to_numpy(self) -> np.ndarray:
        return self._values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._values, dtype, copy=copy)

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._values.take(rows)

    @functools.cached_property
    def _values(self) -> np.ndarray:
        return np.concatenate([self._as_exact(Cells(each, self._form).convert(self.dtype)) for each in self._chunks])

    def _as_exact(self, values: np.ndarray) -> np.ndarray:
        if self._exact is None:
            return values
        kind = int if self._exact == "int" else Decimal
        return np.array([None if each is None else kind(Decimal(each)) for each in values], object)


class MappedText(TextColumn):
    """Text in two memory-mapped files: its bytes, and where each row's end."""

    def __init__(self, ends: np.ndarray, content: np.ndarray, exact: str | None) -> None:
        self._files = ends, content
        array = pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(content))
        super().__init__([array], ColumnFormat(), exact)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedText, (*self._files, self._exact)  # which a worker maps, where Arrow's own pickle would be a copy

    def take_rows(self, rows: np.ndarray) -> np.ndarray:
        values = to_numpy(self._chunks[0].take(rows))
        values[values == ""] = None
        return self._as_exact(values)


class UnreadableColumn:
    """A column whose error is raised when it is read."""

    dtype = np.dtype(object)

    def __init__(self, error: str, length: int) -> None:
        self.error, self.shape = error, (length,)

    def __len__(self) -> int:
        return self.shape[0]

    def take_rows(self, rows: np.ndarray) -> NoReturn:
        raise TableError(self.error)


def cached(
    paths: Sequence[Path], options: ReadOptions, convert: Callable[[], tuple[Any, Iterable[Mapping[str, Any]]]]
) -> tuple[Any, dict[str, Any]]:
    """What `convert` gives: a description, and the columns mapped. It is called only if the files have changed."""
    root = Path(options.cache or "").expanduser()
    key = _digest([str(path.resolve()) for path in paths], replace(options, cache=None))
    name = f"{key}-{_digest(_VERSION, stamp_of(paths))}"
    manifest = next(root.glob(f"{name}-*/{_MANIFEST}"), None)
    if manifest is None:
        # Always a new folder, since Windows lets nobody replace or delete a file that is mapped.
        manifest = root / f"{name}-{uuid.uuid4().hex[:8]}" / _MANIFEST
        with atomic_write(manifest.parent) as draft:
            draft.mkdir(mode=0o700)  # it is a copy of what may be private data
            about, chunks = convert()
            content = {"version": _VERSION, "about": about, "columns": _write(draft, chunks, options.column_format)}
            (draft / _MANIFEST).write_text(json.dumps(content, default=str))
    for stale in [each for each in root.glob(f"{key}*") if not each.name.startswith(name)]:
        (stale / _MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(stale, ignore_errors=True)
    content = json.loads(manifest.read_text())
    return content["about"], {
        column: _open(manifest.parent, number, dtype, shape, content["about"]["exact"].get(column))
        for number, (column, (dtype, shape)) in enumerate(content["columns"].items())
    }


def stamp_of(paths: Sequence[Path]) -> list[tuple[int, int]]:
    return [(path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _write(folder: Path, chunks: Iterable[Mapping[str, Any]], form: ColumnFormat) -> dict[str, Any]:
    layouts: dict[str, tuple[str, tuple[int, ...]]] = {}
    for chunk in chunks:
        for number, (name, values) in enumerate(chunk.items()):
            is_text = isinstance(values, pa.Array)
            layout = ("O", ()) if is_text else (values.dtype.str, values.shape[1:])
            if layouts.setdefault(name, layout) != layout or (not is_text and values.dtype == object):
                raise TableError(f"The column {name!r} has objects or ragged rows, which cannot be memory-mapped.")
            with (folder / f"{number}.values").open("ab") as file:
                if is_text:
                    offsets, values = buffers_of(Cells(values, form).strings())
                    with (folder / f"{number}.ends").open("ab") as ends:
                        ends.write((offsets.astype(np.int64) + file.tell())[1 if ends.tell() else 0 :].data)
                file.write(np.ascontiguousarray(values).view(np.uint8).data)
    return layouts


def _open(folder: Path, number: int, dtype: str, row_shape: Sequence[int], exact: str | None) -> Any:
    def mapped(suffix: str, kind: Any) -> np.ndarray:
        path = folder / f"{number}.{suffix}"
        return np.memmap(path, kind, "r") if path.stat().st_size else np.empty(0, kind)

    if np.dtype(dtype) == object:
        return MappedText(mapped("ends", np.int64), mapped("values", np.uint8), exact)
    return mapped("values", dtype).reshape(-1, *row_shape)
