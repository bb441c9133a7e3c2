"""Finding what a user's code refers to: its globals, its closure, and the attributes of the modules that it uses."""

from __future__ import annotations

import collections
import dataclasses
import dis
import functools
import importlib.util
import inspect
import io
import itertools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

LIBRARY_FOLDERS = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
    f"{Path(__file__).parent}{os.sep}",
)
_LOGGING_METHODS = frozenset(("append", "extend", "add", "write"))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_ATTR")
_MUTATORS = _LOGGING_METHODS | {"update", "setdefault", "pop", "clear", "remove", "insert"}
_SCALARS = frozenset((bool, int, float, str, bytes, type(None)))


class Reference(NamedTuple):
    """A name that a function uses."""

    #: The globals that hold it, or `None` for a closure variable.
    namespace: dict[str, Any] | None
    name: str
    value: Any
    #: Whether the function's results can depend on the value.
    is_read: bool = True
    #: Whether the function changes the value, or gives the name another.
    is_written: bool = False
    #: All that it reads of the value, if it only takes attributes or keys by name, as in `args.scale`.
    entries: dict[Any, Any] | None = None
    cell: types.CellType | None = None


def is_namespace(value: Any) -> bool:
    """Whether it is a `SimpleNamespace` or `argparse`'s, which is slow to import."""
    return isinstance(value, types.SimpleNamespace) or type(value).__module__ == "argparse"


def only_logs(owner: Any, method: Any) -> bool:
    """Whether a method only adds to a list, a set or a stream, so that no result depends on what that holds."""
    return isinstance(owner, list | set | collections.deque | io.IOBase) and method in _LOGGING_METHODS


def is_user_module(module: Any) -> bool:
    """Whether a module is a script, a notebook or a file beside them, and not an installed library."""
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return bool(file and not file.startswith(LIBRARY_FOLDERS))


def is_user_code(value: Any) -> bool:
    """Whether a function or a class is defined in such a module."""
    return is_user_module(sys.modules.get(getattr(value, "__module__", None) or "__main__"))


def references_of(function: types.FunctionType) -> Iterator[Reference]:
    """The globals and closure variables that a function names, and the user's modules that it imports."""
    instructions = _instructions(function.__code__)
    used = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    found: list[tuple[dict[str, Any] | None, str, Any]]
    found = [
        (function.__globals__, name, function.__globals__[name]) for name in sorted(used & {*function.__globals__})
    ]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found += [(None, name, each.cell_contents) for name, each in cells.items() if each != types.CellType()]
    for namespace, name, value in found:
        uses = [instructions[at + 1 : at + 3] for at, each in enumerate(instructions) if _loads(each, name)]
        is_read = not uses or not all(use[0].opname in _ATTRIBUTES and only_logs(value, use[0].argval) for use in uses)
        is_written, cell = _is_written(name, instructions), None if namespace else cells[name]
        yield Reference(namespace, name, value, is_read, is_written, _entries(value, uses), cell)
    for name in dict.fromkeys(each.argval for each in instructions if each.opname == "IMPORT_NAME"):
        for module in _import_user_module(name, function.__globals__.get("__package__")):
            yield Reference(None, f"import {module.__name__}", module)


def module_references(function: types.FunctionType, module: types.ModuleType) -> Iterator[Reference]:
    """The attributes of a module that a function may use."""
    names = _names(function.__code__)
    if "getattr" in names:
        names = tuple(name for name in vars(module) if not name.startswith("__"))
    return (Reference(vars(module), name, vars(module)[name]) for name in names if name in vars(module))


def all_references(function: types.FunctionType) -> Iterator[Reference]:
    """`references_of`, followed into the user's modules."""
    pending, seen = list(references_of(function)), set()
    for each in pending:
        if not inspect.ismodule(each.value):
            yield each
        elif is_user_module(each.value) and each.value not in seen:
            seen.add(each.value)
            pending += module_references(function, each.value)


def modules_named(function: types.FunctionType) -> list[str]:
    """The names of the modules that a function uses or imports."""
    used = [each.value.__name__ for each in references_of(function) if inspect.ismodule(each.value)]
    return used + [each.argval for each in _instructions(function.__code__) if each.opname == "IMPORT_NAME"]


def environment_of(function: types.FunctionType) -> dict[str, str]:
    """The environment variables that a function asks for by name."""
    if {"environ", "getenv"}.isdisjoint(_names(function.__code__)):
        return {}
    named = (each.argval for each in _instructions(function.__code__) if isinstance(each.argval, str))
    return {name: os.environ[name] for name in named if name in os.environ}


def class_members(kind: type) -> dict[str, Any]:
    """What a class's author gave it, without what Python adds."""
    members = vars(kind).items()
    return {name: each for name, each in members if not name.startswith(("__", "_abc_")) or inspect.isfunction(each)}


def reachable(root: Any) -> Iterator[Any]:
    """The objects that `root` leads to, through containers and the user's own code and objects."""
    pending, seen = [root], {id(root): root}
    while pending:
        value = pending.pop()
        yield value
        for each in _children(value):
            if type(each) not in _SCALARS and id(each) not in seen:
                seen[id(each)] = each
                pending.append(each)


def _children(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return [] if _SCALARS.issuperset(map(type, items)) else list(items)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType | types.BuiltinMethodType | classmethod | staticmethod):
        return [getattr(value, name, None) for name in ("__func__", "__self__")]
    if inspect.isfunction(value):
        named = [each.value for each in all_references(value)] if is_user_code(value) else []
        return [*named, value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)]
    if inspect.isclass(value):
        return [*value.__bases__, class_members(value)] if is_user_code(value) else []
    if not inspect.ismodule(value) and (is_user_code(type(value)) or isinstance(value, types.SimpleNamespace)):
        return [type(value), getattr(value, "__dict__", None)]
    return []


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    """Those of the code, and of the functions and classes that it defines."""
    inner = (_instructions(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return (*dis.get_instructions(code), *itertools.chain.from_iterable(inner))


def _names(code: types.CodeType) -> tuple[str, ...]:
    named = (each for each in _instructions(code) if isinstance(each.argval, str) and each.opname != "LOAD_CONST")
    return tuple(dict.fromkeys(each.argval for each in named))


def _loads(instruction: dis.Instruction, name: str) -> bool:
    return instruction.opname in _LOADS and instruction.argval == name


def _entries(value: Any, uses: list[tuple[dis.Instruction, ...]]) -> dict[Any, Any] | None:
    """The entries that these uses take of a dict or an object, or `None` if any does something else with it."""
    is_dict = type(value) is dict
    if is_dict:
        is_named = all([each.opname for each in use] == ["LOAD_CONST", "BINARY_SUBSCR"] for use in uses)
    else:
        is_settings = is_namespace(value) or dataclasses.is_dataclass(value)
        is_named = is_settings and all(use[0].opname in _ATTRIBUTES for use in uses)
    held, keys = value if is_dict else getattr(value, "__dict__", {}), [use[0].argval for use in uses]
    return {key: held[key] for key in keys} if keys and is_named and all(key in held for key in keys) else None


def _is_written(name: str, instructions: tuple[dis.Instruction, ...]) -> bool:
    """Whether a change, such as `cache[key] = ...` or `log.append(...)`, begins with the name."""
    placed = [(each, each.positions[::2]) for each in instructions if each.positions and each.opname != "LOAD_CONST"]
    starts = {start for each, start in placed if each.argval == name}
    return any(each.opname in _STORES or str(each.argval) in _MUTATORS for each, start in placed if start in starts)


def _import_user_module(name: str, package: str | None) -> list[types.ModuleType]:
    """What an `import` inside a function may give, absolute or relative, if it is the user's and not a library."""
    found = []
    for full_name in filter(None, [name, package and f"{package}.{name}".rstrip(".")]):
        try:
            spec = importlib.util.find_spec(full_name.partition(".")[0])
            if spec is not None and spec.has_location and not str(spec.origin).startswith(LIBRARY_FOLDERS):
                found.append(importlib.import_module(full_name))
        except (ImportError, ValueError):  # the function will meet that itself, if it gets there
            continue
    return found
