"""Digests of code and data that are the same in every process. They decide whether two runs are the same job."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import hashlib
import inspect
import io
import numbers
import os
import random
import re
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from batchflow_lite.references import (
    class_members,
    environment_of,
    is_user_code,
    is_user_module,
    module_references,
    only_logs,
    references_of,
)
from batchflow_lite.rng import digest

#: Their `repr` is their whole value.
_PLAIN = (
    *(numbers.Number, str, bytes, type(None), type(...), range, slice, np.generic, np.dtype, PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, enum.Enum, re.Pattern),
)
_COLLECTIONS = (list, tuple, set, frozenset, Mapping)
_STATELESS_MODULES = ("_thread", "threading", "logging", "tqdm", "typing")
_STATELESS = (types.MemberDescriptorType, types.GetSetDescriptorType)
#: Where a Keras config has the names of layers, which Keras numbers through the whole process.
_NAME_KEYS = ("name", "keras_history", "input_layers", "output_layers")
MAX_STRINGS = 1000
_BYTES_AT_ONCE = 2**24
#: A file this new could change again within the resolution of its modification time.
_RECENT_SECONDS = 2

#: For a digest taken after a run, the digest from before it.
_before_run: dict[str, str] = {}


class Fingerprint:
    """A digest of a value, with the user's code, data and objects that it refers to.

    Comments and line numbers do not count, and installed libraries count by name. What cannot be compared makes the
    digest different each time.

    Args:
        value: Anything.
        ignored: Objects that do not count, such as the model that the run trains.
    """

    def __init__(self, value: Any, ignored: Iterable[Any] = ()) -> None:
        self._value, self._ignored = value, list(ignored)
        self._seen: dict[int, tuple[Any, Any]] = {id(each): (each, None) for each in self._ignored}
        #: The names of the types that could not be compared.
        self.incomparable: list[str] = []
        #: The first strings and paths in the value, any of which may name a file.
        self.strings: set[str] = set()
        own = digest(repr(self._describe(value)))
        self.digest = _before_run.get(own, own)

    @property
    def objects(self) -> list[Any]:
        """All that it covers, other than numbers, strings and containers."""
        return [each for each, description in self._seen.values() if description is not None]

    @contextmanager
    def ignoring_own_changes(self) -> Iterator[None]:
        """Keep the digest, in this process, though running the code in this block changes a cache or a counter."""
        try:
            yield
        finally:
            _before_run.setdefault(self.digest, self.digest)
            _before_run.setdefault(Fingerprint(self._value, self._ignored).digest, self.digest)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            if isinstance(value, str | PurePath) and len(self.strings) < MAX_STRINGS:
                self.strings.add(str(value))
            return repr(value)
        if id(value) in self._seen:
            description = self._seen[id(value)][1]
            return "again" if description is None else digest(repr(description))
        self._seen[id(value)] = value, None
        try:
            description = self._describe_parts(value)
        except Exception:  # pickling, which is the last resort, can raise anything
            self.incomparable.append(type(value).__name__)
            description = os.urandom(16).hex()
        if isinstance(value, _COLLECTIONS):  # whether equal tuples are one object is an accident
            del self._seen[id(value)]
        else:
            self._seen[id(value)] = value, description
        return description

    def _describe_parts(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(repr(self._describe(each)) for each in value)
        if isinstance(value, _COLLECTIONS):
            items = [*value.items(), getattr(value, "default_factory", None)] if isinstance(value, Mapping) else value
            return [self._describe(each) for each in items]
        if isinstance(value, np.ma.MaskedArray):
            return self._describe((value.data, value.mask))
        if isinstance(value, np.ndarray):
            content = repr(self._describe(value.tolist())) if value.dtype.hasobject else value
            return value.shape, value.dtype.str, digest(content)
        return self._describe(parts_of(value))


def fingerprint(value: Any) -> str:
    """The digest of a `Fingerprint`."""
    return Fingerprint(value).digest


@functools.singledispatch
def parts_of(value: Any) -> Any:
    """The values that decide how an object behaves. The library's own classes register theirs."""
    kind = type(value)
    if inspect.isfunction(value) and is_user_code(value):
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__code__, defaults, vars(value), _named_values(value), environment_of(value)
    if inspect.isclass(value) and is_user_code(value):
        return value.__bases__, class_members(value)
    if isinstance(value, types.MethodType | classmethod | staticmethod | property):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
    if inspect.isfunction(wrapped := getattr(value, "__wrapped__", None)) and is_user_code(wrapped):
        return wrapped
    if is_stateless(value) or _is_global_generator(value):
        return kind.__name__
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return _library_parts(value)
    if is_keras_object(value) and hasattr(kind, "get_config"):
        return kind, without_layer_names(value.get_config()), list(getattr(value, "weights", ()))
    if dataclasses.is_dataclass(value) and not is_user_code(kind):
        return kind, {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if hasattr(kind, "to_numpy"):
        index = value.index if hasattr(kind, "iloc") else None
        return list(map(str, getattr(value, "columns", ()))), value.to_numpy(), index
    if kind.__module__.partition(".")[0] in ("h5py", "zarr") and getattr(value, "shape", None):  # never read whole
        rows = max(1, value.shape[0] * _BYTES_AT_ONCE // max(1, value.nbytes))
        return [fingerprint(value[start : start + rows]) for start in range(0, value.shape[0], rows)]
    if hasattr(kind, "__array__"):
        with suppress(TypeError, RuntimeError):  # a tensor may refuse, and can still be pickled
            return np.asarray(value.detach().cpu() if hasattr(kind, "detach") else value)
    return kind, [list(each) if isinstance(each, Iterator) else _without_ids(each) for each in value.__reduce_ex__(4)]


def _is_global_generator(value: Any) -> bool:
    """Libraries hold NumPy's and Python's, and every process seeds them anew."""
    return any(value is each.__self__ for each in (np.random.rand, random.random))  # type: ignore[attr-defined]


def _without_ids(state: Any) -> Any:
    """Some objects, such as scikit-learn's vectorizers, note the `id` of an attribute, which each process changes."""
    if not isinstance(state, dict):
        return state
    ids = set(map(id, state.values()))
    return {name: each for name, each in state.items() if type(each) is not int or each not in ids}


def is_from_keras(value: Any) -> bool:
    """Whether Keras itself defines this function, this class, or this object's class."""
    return str(getattr(value, "__module__", "")).startswith("keras.")


def is_keras_object(value: Any) -> bool:
    """Whether its class is one of Keras's, or derives from one."""
    return any(map(is_from_keras, type(value).__mro__))


@parts_of.register
def _(code: types.CodeType) -> Any:
    return code.co_code, code.co_consts, code.co_names


@parts_of.register(functools.partial)
def _(partial: functools.partial[Any]) -> Any:
    return partial.func, partial.args, partial.keywords


@parts_of.register(functools.cached_property)
def _(member: functools.cached_property[Any]) -> Any:
    return member.func


def is_stateless(value: Any) -> bool:
    """Whether it is a lock, a stream or the like, which holds nothing that a result could depend on."""
    if isinstance(value, io.IOBase):
        is_log = value is sys.stdout or value is sys.stderr or "a" in str(getattr(value, "mode", ""))
        return is_log or value.closed or not value.readable()
    kind = type(value)
    is_writer = (kind.__module__, kind.__name__) == ("_csv", "writer") or kind.__name__.endswith("SummaryWriter")
    return is_writer or isinstance(value, _STATELESS) or kind.__module__.partition(".")[0] in _STATELESS_MODULES


def _library_parts(value: Any) -> Any:
    """A library's code counts by its name, with any object or closure that it is bound to."""
    package, owner = str(getattr(value, "__module__", "")).partition(".")[0], getattr(value, "__self__", None)
    name = package, getattr(value, "__qualname__", getattr(value, "__name__", None))
    if owner is not None and not inspect.ismodule(owner) and not only_logs(owner, value.__name__):
        return name, owner
    if inspect.isfunction(value) and "<locals>" in value.__qualname__:
        return name, [each.value for each in references_of(value) if each.namespace is None]
    return name


def _named_values(function: types.FunctionType) -> dict[str, Any]:
    def expand(value: Any, outer: tuple[Any, ...] = ()) -> Any:
        if not inspect.ismodule(value) or not is_user_module(value) or value in outer:
            return value
        return {each.name: expand(each.value, (*outer, value)) for each in module_references(function, value)}

    return {each.name: each.entries or expand(each.value) for each in references_of(function) if each.is_read}


def without_layer_names(config: Any) -> Any:
    """A Keras config with numbers, in order of appearance, in place of the names of its layers."""
    numbers: dict[str, int] = {}

    def rename(value: Any, is_name: bool) -> Any:
        if isinstance(value, dict):
            kept = {key: each for key, each in value.items() if key not in ("shared_object_id", "build_config")}
            return {key: rename(each, is_name or key in _NAME_KEYS) for key, each in kept.items()}
        if isinstance(value, list | tuple):
            return [rename(each, is_name) for each in value]
        return numbers.setdefault(value, len(numbers)) if is_name and isinstance(value, str) else value

    return rename(config, False)


def file_digest(path: str | os.PathLike[str]) -> str | None:
    """The digest of a file's content, or `None` if it cannot be read."""
    try:
        status = Path(path).stat()
        read = _read_digest if time.time() - status.st_mtime > _RECENT_SECONDS else _read_digest.__wrapped__
        return read(Path(path).absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=4096)
def _read_digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]
