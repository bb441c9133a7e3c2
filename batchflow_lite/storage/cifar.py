"""The files of CIFAR-10 and CIFAR-100, in their Python or binary form, unpacked or not."""

from __future__ import annotations

import io
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from batchflow_lite.errors import FileFormatError
from batchflow_lite.storage.pickles import read_plain_pickle

_PART = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")
_PIXELS = 3 * 32 * 32
MAX_BYTES = 2**28

#: Images and their labels.
Part = tuple[np.ndarray, np.ndarray]


def read_cifar(path: Path, classes: int) -> dict[str, Part]:
    """The images and labels of each file, by its name, such as `data_batch_1`. `path` is a folder or a tar file."""
    parts = {}
    for name, content in _files(path, classes):
        if ("batch" in name) == (classes == 10):
            parts[name.removesuffix(".bin")] = _read_part(name, content, classes)
    if not parts:
        example = "data_batch_1" if classes == 10 else "train"
        raise FileNotFoundError(f"{path} has no files of CIFAR-{classes}, such as {example}.")
    return dict(sorted(parts.items()))


def join_parts(parts: Mapping[str, Part], names: Sequence[str], path: Path) -> Part:
    """These of the parts that were read from `path`, end to end."""
    if missing := [name for name in names if name not in parts]:
        raise FileNotFoundError(f"{path} lacks the file {missing[0]}.")
    images, labels = zip(*(parts[name] for name in names), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _files(path: Path, classes: int) -> Iterator[tuple[str, bytes]]:
    if path.is_dir():
        loose = [each for depth in ("*", "*/*") for each in path.glob(depth) if _PART.fullmatch(each.name)]
        yield from ((each.name, each.read_bytes()) for each in loose if each.is_file())
        packed = sorted(path.glob(f"cifar-{classes}-*.tar*"))
        if loose or not packed:
            return
        path = packed[0]
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if member.size > MAX_BYTES:
                    raise FileFormatError(f"{path} holds {name}, which is too large to be a file of CIFAR.")
                if _PART.fullmatch(name) and member.isfile() and (file := archive.extractfile(member)):
                    yield name, file.read()
    except (tarfile.TarError, EOFError) as error:
        raise FileFormatError(f"{path} is not a tar file, or is truncated or damaged.") from error


def _read_part(name: str, content: bytes, classes: int) -> Part:
    part = None if name.endswith(".bin") else read_plain_pickle(io.BytesIO(content), name)
    try:
        if part is None:
            records = np.frombuffer(content, np.uint8).reshape(-1, _PIXELS + (1 if classes == 10 else 2))
            pixels, labels = records[:, -_PIXELS:], records[:, -_PIXELS - 1]
        else:
            part = {key.decode() if isinstance(key, bytes) else key: value for key, value in part.items()}
            pixels, labels = part["data"], part["labels" if classes == 10 else "fine_labels"]
        return pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), np.asarray(labels, np.int64)
    except (KeyError, AttributeError, ValueError) as error:
        raise FileFormatError(f"{name} is truncated, or is not a file of CIFAR-{classes}.") from error
