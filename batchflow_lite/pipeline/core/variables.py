"""A pipeline's variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from batchflow_lite.errors import UnknownNameError, nearest, unknown
from batchflow_lite.expressions.modes import COMBINE
from batchflow_lite.parallel.ordering import wait_in_order


class Access(Enum):
    """A way of using a variable."""

    #: The value is handed to a step, which could edit it in place if it is the user's code.
    READ = auto()
    #: The value is replaced or, if it is a list, made longer.
    STORE = auto()
    #: The value is edited in place.
    EDIT = auto()
    #: The variable is reset or deleted.
    OTHER = auto()


class Variables:
    """Named values, each made when it is first used."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        #: For a history that has no value for each batch, the steps at which its values were stored.
        self.stored_at: dict[str, list[int]] = {}
        #: Set while model steps wait. It is told of each use of a variable beforehand.
        self.watcher: Callable[[str, Access], None] | None = None
        self._initial: dict[str, Callable[[], Any]] = {}
        self._per_run: list[str] = []

    def __contains__(self, name: str) -> bool:
        wait_in_order()
        return name in self._initial

    @property
    def names(self) -> list[str]:
        return list(self._initial)

    def declare(self, name: str, initial: Callable[[], Any], per_run: bool = False) -> None:
        """Add a variable, unless it exists."""
        if name not in self:
            self._initial[name] = initial
            self._per_run += [name] * per_run

    def reset(self, per_run_only: bool = False) -> None:
        wait_in_order()
        for name in self._per_run if per_run_only else self._initial:
            if self.watcher is not None:
                self.watcher(name, Access.OTHER)
            self.values.pop(name, None)

    def delete(self, name: str) -> None:
        self.get(name, Access.OTHER)
        del self.values[name], self._initial[name]

    def get(self, name: str, access: Access = Access.READ) -> Any:
        wait_in_order()
        if name not in self.values:
            self._check(name)
            self.values[name] = self._initial[name]()
        if self.watcher is not None:
            self.watcher(name, access)
        return self.values[name]

    def reader(self, name: str) -> Callable[[], Any]:
        self._check(name)
        return lambda: self.get(name)

    def writer(self, name: str, mode: str) -> Callable[[Any], None]:
        self._check(name)
        combine, values, replaces = COMBINE[mode], self.values, mode == "w"

        def write(value: Any) -> None:
            current = self.get(name, Access.STORE)
            if mode == "a" and type(current) is list:
                current.append(value)
                return
            if self.watcher is not None and not (replaces or current is None or type(current) is list):
                self.watcher(name, Access.EDIT)
            values[name] = combine(current, value)

        return write

    def _check(self, name: str) -> None:
        if name not in self:
            advice = "" if nearest(name, self._initial) else f" Declare it with init_variable({name!r})."
            raise UnknownNameError(unknown("variable", name, self._initial) + advice)


class VariableView:
    """Reads a pipeline's variables as attributes or keys."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def __getitem__(self, name: str) -> Any:
        return self._variables.get(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._variables:
            raise AttributeError(unknown("variable", name, () if name.startswith("_") else dir(self)))
        return self[name]

    def __dir__(self) -> list[str]:
        return [name for name in self._variables.names if isinstance(name, str)]

    _ipython_key_completions_ = __dir__

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables.names)

    def __repr__(self) -> str:
        return f"<variables: {', '.join(dir(self)) or 'none'}>"
