"""Digests that are the same in every process: of a config, and of what a trial function computes."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import dis
import enum
import functools
import inspect
import json
import numbers
import re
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
from batchflow_lite.samplers import Sampler

#: Their `repr` is their whole value.
_PLAIN = (
    *(numbers.Number, str, bytes, type(None), type(...), range, slice, np.generic, np.dtype, PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, enum.Enum, re.Pattern),
)
#: Code with these changes a list, set or dict, which is then its log or cache and not its setting.
_CHANGES = frozenset(("append", "extend", "add", "update", "setdefault", "pop", "STORE_SUBSCR"))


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
        return value.__bases__, {name: each for name, each in vars(value).items() if _is_written(name, each)}
    if inspect.isfunction(wrapped := getattr(value, "__wrapped__", None)) and _is_own(wrapped):
        return wrapped
    if isinstance(value, Dataset):
        return value.batch_class, _splits_of(value), {name: each.values for name, each in value.columns.items()}
    if isinstance(value, Pipeline):
        return value.dataset, value._plan, value._config, value._options
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__name__", None)
    if dataclasses.is_dataclass(value):
        fields = (each.name for each in dataclasses.fields(value) if each.name not in ("origin", "shared"))
        return type(value), {name: getattr(value, name) for name in fields}
    if hasattr(type(value), "to_numpy"):
        return list(map(str, getattr(value, "columns", ()))), value.to_numpy()
    if hasattr(type(value), "get_params"):
        return type(value), value.get_params(deep=False)
    if isinstance(value, np.random.Generator):
        return getattr(value.bit_generator.seed_seq, "entropy", None)
    if _is_own(type(value)) or isinstance(value, types.SimpleNamespace | argparse.Namespace | Sampler):
        members = dict(getattr(value, "__dict__", {}))
        if isinstance(value, Sampler):
            members.pop("_own", None)  # its generator, which appears at the first draw
        return type(value), members
    return type(value)


def _is_written(name: str, member: Any) -> bool:
    """Whether a class has this member from its author, and not from Python or as a private cache."""
    is_code = callable(member) or isinstance(member, classmethod | property)
    if name.startswith("__"):
        return inspect.isfunction(member)
    return name[0] != "_" or is_code or (member is not None and isinstance(member, (*_PLAIN, tuple)))


def _splits_of(dataset: Dataset) -> Any:
    parts = (dataset.train, dataset.test, dataset.validation, *dataset._folds)
    return dataset.indices, [None if each is None else _splits_of(each) for each in parts]


def _named_by(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables that a function reads and does not itself change."""
    steps = _steps_of(function)
    names = dict.fromkeys(step.argval for step in steps if isinstance(step.argval, str) and step.opname != "LOAD_CONST")
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    values = {name: function.__globals__[name] for name in sorted(read & function.__globals__.keys())}
    values |= {
        name: cell.cell_contents
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    }
    helpers = (each for each in values.values() if getattr(each, "__globals__", None) is function.__globals__)
    rebound = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    rebound |= {step.argval for each in helpers for step in _steps_of(each) if step.opname == "STORE_GLOBAL"}
    for name, value in values.items():
        if inspect.ismodule(value) and is_users_own(value):
            yield name, {each: vars(value)[each] for each in names if each in vars(value)}
        elif name not in rebound and not (isinstance(value, list | set | dict) and _is_changed(name, steps)):
            yield name, value


def _is_changed(name: str, steps: list[dis.Instruction]) -> bool:
    """Whether a change, such as `log.append(...)`, begins with the name."""
    placed = [(step, step.positions[::2]) for step in steps if step.positions and step.opname != "LOAD_CONST"]
    starts = {start for step, start in placed if step.argval == name}
    return any(not _CHANGES.isdisjoint((step.opname, str(step.argval))) for step, start in placed if start in starts)


def _steps_of(function: Any) -> list[dis.Instruction]:
    return [step for code in _codes_in(function.__code__) for step in dis.get_instructions(code)]


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _codes_in(each)
