"""What a new process lacks of the caller's state: its folder, its modules' variables, and libraries' settings."""

from __future__ import annotations

import enum
import importlib
import inspect
import os
import sys
import time
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.fingerprint import fingerprint, is_stateless
from batchflow_lite.references import all_references, class_members, is_user_code, is_user_module

#: Each has a getter and a setter in `keras.config`.
_KERAS_DEFAULTS = {
    "floatx": "float32",
    "epsilon": 1e-7,
    "image_data_format": "channels_last",
    "dtype_policy": "float32",
}
_IMPORTED_AT = time.time()


class Environment(NamedTuple):
    folder: str
    import_path: list[str]
    variables: dict[str, str] | None

    @classmethod
    def current(cls, with_variables: bool) -> Environment:
        return cls(str(Path.cwd()), list(sys.path), dict(os.environ) if with_variables else None)

    def apply(self) -> None:
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        if self.variables is not None:
            os.environ.clear()
            os.environ.update(self.variables)
        if Path(self.folder).is_dir():  # another machine may lack it
            os.chdir(self.folder)


class LibrarySettings(NamedTuple):
    numpy_errors: Any
    keras: dict[str, Any]

    def apply(self) -> None:
        np.seterr(**self.numpy_errors)
        if self.keras != _keras_settings():  # which are the defaults unless Keras is imported
            for name, value in self.keras.items():
                getattr(importlib.import_module("keras").config, f"set_{name}")(value)


def library_settings() -> LibrarySettings:
    """The global settings of NumPy and Keras that change results."""
    return LibrarySettings(np.geterr(), _keras_settings())


def _keras_settings() -> dict[str, Any]:
    config = getattr(sys.modules.get("keras"), "config", None)
    values = _KERAS_DEFAULTS if config is None else {name: getattr(config, name)() for name in _KERAS_DEFAULTS}
    return {name: getattr(each, "name", each) for name, each in values.items()}


class UserState:
    """The variables of the user's modules and classes that some code uses. A worker would import them again."""

    def __init__(self) -> None:
        self._seen: dict[Any, Any] = {}
        self._variables: list[tuple[Any, str, Any]] = []

    def __iter__(self) -> Iterator[tuple[Any, str, Any]]:
        """Each owner, name and value, also those that are added meanwhile."""
        return iter(self._variables)

    def add(self, code: Any) -> None:
        """Include what a function or a class uses."""
        if id(code) in self._seen or not is_user_code(code):
            return
        self._seen[id(code)] = code
        if inspect.isclass(code):
            self._add_class(code)
            return
        _refuse_if_edited(code)
        for each in all_references(code):
            module = sys.modules.get((each.namespace or {}).get("__name__", ""))
            if _is_imported(module) and vars(module) is each.namespace and each.is_read and is_user_module(module):
                self._add_variable(module, each.name, each.value)
            if inspect.isfunction(function := inspect.unwrap(each.value) if inspect.isroutine(each.value) else None):
                self.add(function)

    def _add_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self.add(base)
        for name, member in class_members(kind).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if inspect.isfunction(function):
                self.add(function)
            is_replaced = inspect.isfunction(member) and "<lambda>" in member.__qualname__
            is_data = not hasattr(type(member), "__get__") and not isinstance(kind, enum.EnumMeta)
            if (is_data or is_replaced) and _is_imported(sys.modules.get(kind.__module__)):
                self._add_variable(kind, name, member)

    def _add_variable(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._seen and not name.startswith("__") and not is_stateless(value):
            self._seen[id(owner), name] = owner
            self._variables.append((owner, name, value))


def _is_imported(module: Any) -> bool:
    """Code from a script or a notebook is pickled with its globals, and any other is pickled by name."""
    return module is not None and module.__name__ != "__main__"


def _refuse_if_edited(function: types.FunctionType) -> None:
    """A worker would run the file as it is now, and the caller runs it as it was when it was imported."""
    module, code = sys.modules.get(function.__module__), function.__code__
    path = Path(code.co_filename)
    is_its_file = _is_imported(module) and getattr(module, "__file__", None) == code.co_filename
    if not is_its_file or not path.is_file() or path.stat().st_mtime < _IMPORTED_AT:
        return
    with warnings.catch_warnings(action="ignore"):
        codes = [compile(path.read_bytes(), path, "exec", dont_inherit=True)]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
    if fingerprint(code) not in {fingerprint(each) for each in codes if each.co_qualname == code.co_qualname}:
        raise RuntimeError(
            f"{function.__qualname__} has been edited in {path} since it was imported, so a worker process would run "
            "other code than this one. Reload the module, or restart Python."
        )
