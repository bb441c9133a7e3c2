"""Reading a pickle of data without running code from it, and telling what a pickle of code can store by name."""

from __future__ import annotations

import collections
import pickle
import sys
import types
from typing import IO, Any

import numpy as np

from batchflow_lite.errors import FileFormatError, UntrustedFileError

_PLAIN_KINDS = "biufcSUMmO"


class _Type:
    """Stands in for `np.dtype`, whose own `__setstate__` would let a file pass off its bytes as pointers."""

    def __init__(self, name: str | bytes, *flags: Any) -> None:
        self.dtype = np.dtype(_text(name))
        if self.dtype.kind not in _PLAIN_KINDS:
            raise ValueError(f"it has an array of records, or of the type {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype.kind in "Mm":
            unit, count, *_ = state[-1][1]
            self.dtype = np.dtype(f"{self.dtype.char}8[{int(count)}{_text(unit)}]")
        self.dtype = self.dtype.newbyteorder(_text(state[1]))  # type: ignore[arg-type]


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        *_, shape, kind, is_fortran, content = state
        if len(content) != np.prod(shape, dtype=object) * (1 if kind.dtype.hasobject else kind.dtype.itemsize):
            raise ValueError("an array's content does not fit its shape")
        super().__setstate__((1, shape, kind.dtype, is_fortran, _bytes(content)))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _bytes(value: Any, encoding: str = "latin-1") -> Any:
    return value.encode("latin-1") if isinstance(value, str) else value


def _from_buffer(content: Any, kind: _Type, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    array = np.frombuffer(bytes(memoryview(content)), kind.dtype).reshape(shape, order="C" if axes else order)
    return (array.transpose(axes) if axes else array).copy().view(_Array)


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Type,
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): lambda *args: _Array(0),
    ("numpy._core.multiarray", "scalar"): lambda kind, content: np.frombuffer(_bytes(content), kind.dtype)[0],
    ("numpy._core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _bytes,
    ("collections", "OrderedDict"): lambda *args: collections.OrderedDict(*args),
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "set"): lambda items: set(items),
    ("builtins", "frozenset"): lambda items: frozenset(items),
}


def read_plain_pickle(file: IO[bytes], name: object) -> Any:
    """A pickle of arrays, numbers, strings and plain containers. Anything else in it is refused, and is never run."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, attribute: str) -> Any:
            key = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins"), attribute
            if key not in _ALLOWED:
                raise UntrustedFileError(
                    f"{name} refers to {module}.{attribute}. A data pickle may hold only arrays, numbers, strings, "
                    "lists, tuples, sets and dicts, since anything else could run code."
                )
            return _ALLOWED[key]

    try:
        return _as_arrays(Unpickler(file, encoding="latin-1").load(), {})
    except UntrustedFileError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise FileFormatError(f"{name} is not a pickle, or is truncated or damaged: {error}.") from error


def is_importable(value: Any) -> bool:
    """Whether it is a class or a function that its module has under its name.

    dill looks for the module as an attribute of its package. `torch.optim` deletes those, so dill would copy the code.
    """
    if not isinstance(value, type | types.FunctionType) or value.__module__ == "__main__":
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


def _as_arrays(value: Any, done: dict[int, Any]) -> Any:
    """With plain arrays in place of the checking ones. `done` keeps what is shared from being expanded."""
    if not isinstance(value, _Array | dict | list | tuple):
        return value
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {key: _as_arrays(each, done) for key, each in value.items()}
        elif not isinstance(value, _Array):
            done[id(value)] = type(value)(_as_arrays(each, done) for each in value)
        elif value.dtype.hasobject:
            items = (_as_arrays(each, done) for each in value.flat)
            done[id(value)] = np.fromiter(items, object, value.size).reshape(value.shape)
        else:
            done[id(value)] = np.asarray(value)
    return done[id(value)]
