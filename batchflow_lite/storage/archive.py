"""The file format: an uncompressed zip of one JSON document, its arrays, and perhaps one pickle."""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.errors import FileFormatError, NewerFormatError, UntrustedFileError
from batchflow_lite.storage.codec import Decoder, Encoder, Registry
from batchflow_lite.storage.files import atomic_write
from batchflow_lite.storage.moved import current_name
from batchflow_lite.storage.pickles import is_importable

FORMAT, VERSION = "batchflow_lite", 2
_DOCUMENT, _PICKLE = "document.json", "objects.dill"


def write(path: str | os.PathLike[str], holds: str, value: Any, registry: Registry) -> None:
    """Write a value in one atomic step. `holds` says what it is, such as `'pipeline'`."""
    with atomic_write(path) as draft:
        _write(draft, holds, value, registry)


def to_bytes(holds: str, value: Any, registry: Registry) -> bytes:
    """What `write` would write, for another process of our own."""
    content = io.BytesIO()
    _write(content, holds, value, registry)
    return content.getvalue()


def from_bytes(content: bytes, holds: str, registry: Registry) -> Any:
    """The reverse of `to_bytes`."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _read_archive(archive, "The model", holds, registry, trust=True)


def _write(file: Path | io.BytesIO, holds: str, value: Any, registry: Registry) -> None:
    encoder = Encoder(registry)
    tree = encoder.encode(value)
    for array in encoder.arrays:
        _refuse(array, registry, "A step, a variable or the config")
    code = sorted({_name_of(each) for each in encoder.foreign})
    document = {"format": FORMAT, "version": VERSION, "holds": holds, "code": code, "value": tree}
    pickled = _pickle(encoder.foreign, registry) if encoder.foreign else None
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_DOCUMENT, json.dumps(document, allow_nan=False))
        for number, array in enumerate(encoder.arrays):
            with archive.open(f"arrays/{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        if pickled is not None:
            archive.writestr(_PICKLE, pickled)


def read(path: str | os.PathLike[str], holds: str, registry: Registry, trust: bool) -> Any:
    """Read what `write` wrote. Without `trust`, no code from the file runs."""
    with Path(path).expanduser().open("rb") as file:
        start = file.read(64)
        if not (start.startswith(b"PK") and _DOCUMENT.encode() in start):
            raise FileFormatError(f"{path} is {'not a batchflow_lite file' if start else 'empty'}.")
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, path, holds, registry, trust)
        except (FileFormatError, UntrustedFileError):
            raise
        except (zipfile.BadZipFile, EOFError) as error:
            raise FileFormatError(f"{path} is truncated or damaged: {error}.") from error
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise FileFormatError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


def _read_archive(archive: zipfile.ZipFile, path: Any, holds: str, registry: Registry, trust: bool) -> Any:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise FileFormatError(f"{path} has been compressed. Only a file as it was saved can be read.")
    document = json.loads(archive.read(_DOCUMENT))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FileFormatError(f"{path} is not a batchflow_lite file.")
    if document["version"] > VERSION:
        newer = f"version {document['version']} of the format, which is newer than this library's {VERSION}"
        raise NewerFormatError(f"{path} is in {newer}. Upgrade batchflow_lite to read it.")
    if document["holds"] != holds:
        raise FileFormatError(f"{path} holds a {document['holds']}, not a {holds}.")

    foreign = []
    if _PICKLE in archive.namelist():
        if trust is not True:
            raise UntrustedFileError(
                f"{path} holds Python code ({', '.join(document['code'])}), which would run as it is opened. "
                "If you trust where the file came from, pass trust=True."
            )
        foreign = _unpickle(archive.read(_PICKLE))

    def read_array(number: int) -> np.ndarray:
        with archive.open(f"arrays/{number}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    return Decoder(registry, read_array, foreign).decode(document["value"])


def _unpickle(content: bytes) -> Any:
    import dill

    class Unpickler(dill.Unpickler):  # type: ignore[misc]
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(*current_name(module, name))

    return Unpickler(io.BytesIO(content)).load()


def _pickle(objects: Sequence[Any], registry: Registry) -> bytes:
    """Users' objects with the globals that they use, so that those from a notebook load anywhere."""
    import dill

    class Pickler(dill.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> None:
            _refuse(value, registry, "it")

        def reducer_override(self, value: Any) -> Any:
            return value.__qualname__ if is_importable(value) else NotImplemented

    def dump(value: Any) -> bytes:
        stream = io.BytesIO()
        Pickler(stream, recurse=True).dump(value)
        dill.loads(stream.getvalue())  # what saves must load
        return stream.getvalue()

    try:
        return dump(list(objects))
    except Exception:
        for each in objects:  # one at a time, to name the one at fault
            try:
                dump(each)
            except Exception as error:
                raise TypeError(f"Cannot save {_name_of(each)}: {error}") from error
        raise


def _refuse(value: Any, registry: Registry, holder: str) -> None:
    if (found := registry.describe_data(value)) is not None:
        raise TypeError(
            f"{holder} refers to {found}, and a saved file holds no data. Keep only what it needs, such as a mean."
        )


def _name_of(value: Any) -> str:
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__
