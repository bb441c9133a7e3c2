"""Digests that are the same in every process: of a config, and of what a trial function computes."""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import json
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from batchflow_lite.data.dataset import Dataset
from batchflow_lite.parallel.parcels import is_users_own
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.rng import digest

_PLAIN = (bool, int, float, str, bytes, type(None), type(...), complex, range, np.generic, PurePath)
#: Code with these changes a list, set or dict, which is then its log or cache and not its setting.
_CHANGES = frozenset(("append", "extend", "add", "update", "setdefault", "pop", "STORE_SUBSCR"))
_REBINDS = ("STORE_GLOBAL", "STORE_DEREF")


def describe_config(config: Mapping[str, Any]) -> str:
    """A config as text, whatever the order of its keys."""

    def name(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.ndarray | np.generic | PurePath):
            return value.as_posix() if isinstance(value, PurePath) else value.tolist()
        if hasattr(value, "__qualname__") and not inspect.ismethod(value):
            return f"{value.__qualname__} {fingerprint(value) if _is_own(value) else ''}"
        raise TypeError(
            f"A config cannot hold {type(value).__name__} objects, which a later run could not recognise. "
            "Use numbers, text, lists, functions or classes, and make the object in the trial."
        )

    return json.dumps(dict(config), default=name, sort_keys=True)


def fingerprint(function: Any) -> str:
    """It changes with the function's code, and with the user's own functions, classes and data that it names.

    Comments and line numbers do not count.
    """
    return digest(repr(_describe(function, {})))


def _is_own(value: Any) -> bool:
    return is_users_own(sys.modules.get(getattr(value, "__module__", None) or "__main__"))


def _describe(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in seen:
        return "again"
    is_collection = isinstance(value, list | tuple | set | frozenset | Mapping)
    seen = seen | {id(value): value} if is_collection else seen
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(each, seen)) for each in value)
    if is_collection:
        return [_describe(each, seen) for each in (value.items() if isinstance(value, Mapping) else value)]
    seen[id(value)] = value
    if isinstance(value, np.ndarray):
        content = repr(_describe(value.tolist(), seen)) if value.dtype.hasobject else value
        return value.shape, value.dtype.str, digest(content)
    return _describe(_parts_of(value), seen)


def _parts_of(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType | classmethod | staticmethod | property):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
    if inspect.isfunction(value) and _is_own(value):
        return value.__code__, value.__defaults__, value.__kwdefaults__, dict(_named_by(value))
    if inspect.isclass(value) and _is_own(value):
        members = {name: each for name, each in vars(value).items() if name[0] != "_" or inspect.isfunction(each)}
        return value.__bases__, members
    if isinstance(value, Dataset):
        return value.batch_class, value.indices, {name: each.values for name, each in value.columns.items()}
    if isinstance(value, Pipeline):
        return value.dataset, value._plan, value._config, value._options
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__name__", None)
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if each.name not in ("origin", "shared"))
        return type(value), {name: getattr(value, name) for name in fields}
    if hasattr(type(value), "to_numpy"):
        return list(map(str, getattr(value, "columns", ()))), value.to_numpy()
    return type(value), getattr(value, "__dict__", None) if _is_own(type(value)) else None


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables that a function reads and does not itself change."""
    steps = [step for code in _codes_in(function.__code__) for step in dis.get_instructions(code)]
    names = dict.fromkeys(step.argval for step in steps if isinstance(step.argval, str) and step.opname != "LOAD_CONST")
    changes = not _CHANGES.isdisjoint({*names, *(step.opname for step in steps)})
    rebound = {step.argval for step in steps if step.opname in _REBINDS}
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    values = {name: function.__globals__[name] for name in sorted(read & function.__globals__.keys())}
    values |= {
        name: cell.cell_contents
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    }
    for name, value in values.items():
        if inspect.ismodule(value) and is_users_own(value):
            yield name, {each: vars(value)[each] for each in names if each in vars(value)}
        elif name not in rebound and not (
            changes and isinstance(value, list | set | dict) and _is_changed(name, steps)
        ):
            yield name, value


def _is_changed(name: str, steps: list[dis.Instruction]) -> bool:
    """Whether the name and a change stand on one line."""
    lines = {step.positions.lineno for step in steps if step.positions and step.argval == name}
    on_them = (step for step in steps if step.positions and step.positions.lineno in lines)
    return any(
        step.opname in _CHANGES or (isinstance(step.argval, str) and step.argval in _CHANGES) for step in on_them
    )


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _codes_in(each)
