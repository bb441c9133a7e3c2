"""Reading files that may be compressed, as the ending of their names shows."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from batchflow_lite.errors import FileFormatError, import_extra

_SAMPLE_BYTES = 2**22


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it has {len(names)} files, not one. Extract the one that you need")
    return archive.open(names[0])


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(import_extra("pyarrow", "tables").CompressedInputStream(file, "zstd"))


OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd, ".zip": _open_zip,
}  # fmt: skip


def without_compression(path: Path) -> Path:
    """The name that the file would have if it were not compressed."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """The content of a file, to be read from start to end."""
    with path.open("rb") as file, _decompressing(path, file) as content:
        yield content


def decompressed_size(path: Path) -> int:
    """About how many bytes `open_decompressed` gives, judged by the start of the file."""
    if path.suffix.lower() not in OPENERS:
        return path.stat().st_size
    with path.open("rb") as file, _decompressing(path, file) as content:
        sample = len(content.read(_SAMPLE_BYTES))
        return sample if sample < _SAMPLE_BYTES else sample * path.stat().st_size // file.tell()


@contextmanager
def _decompressing(path: Path, file: IO[bytes]) -> Iterator[IO[bytes]]:
    if path.suffix.lower() not in OPENERS:
        yield file
        return
    try:
        with OPENERS[path.suffix.lower()](file) as content:
            yield content
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise FileFormatError(f"{path} cannot be decompressed: {error}.") from error
