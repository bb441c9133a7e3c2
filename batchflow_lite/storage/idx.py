"""The IDX format, of MNIST's files and Kur's logs: a type, a shape, and big-endian values."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from batchflow_lite.errors import FileFormatError

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_BYTES = 2**32


def read_idx(path: Path) -> np.ndarray:
    """The array in a file, which may be gzipped whatever its name."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _TYPES:
                raise FileFormatError(f"{path} is not an IDX file.")
            dtype, shape = np.dtype(_TYPES[code]), struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * dtype.itemsize
            if size > MAX_BYTES:
                raise FileFormatError(f"{path} claims {size:,} bytes, and the limit for an IDX file is 4 GiB.")
            content = file.read(size + 1)  # to the end, where gzip checks its sum
            if len(content) != size:
                raise EOFError
        except (struct.error, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FileFormatError(f"{path} is truncated or damaged.") from error
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("=")).reshape(shape)


def encode_idx(array: np.ndarray) -> bytes:
    """The content of a file for this array."""
    dtype = array.dtype.newbyteorder(">")
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.astype(dtype).tobytes()
