"""Exceptions, and the wording that error messages share."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Iterable
from types import ModuleType
from typing import Any

MAX_NAMES_LISTED = 20


class SkipBatchException(Exception):
    """Raise in an action to drop the current batch. The run goes on with the next one."""


class StopPipeline(Exception):
    """Raise in an action to end the run normally."""


class WorkerError(RuntimeError):
    """A worker process died."""


class DivergenceError(FloatingPointError):
    """A training step gave a loss or weights that are not finite, and was undone."""


class FileFormatError(ValueError):
    """A file is truncated, damaged, of another kind, or newer than this library."""


class NewerFormatError(FileFormatError):
    """A file is whole, but a later version of this library wrote it."""


class TableError(ValueError):
    """A table cannot be read, or could be read wrongly. The message says where, and which option fixes it."""


class SpecError(ValueError):
    """A model's YAML or JSON file is wrong. The message gives the file and the line."""


class HookError(RuntimeError):
    """A hook that the user wrote in Python failed. Its own error is the cause."""


class UntrustedFileError(ValueError):
    """A file holds Python code, and the user has not said that they trust it."""


class UnknownNameError(KeyError, ValueError):
    """A variable, model, fetch, id or config key that does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


class ItemError(ValueError):
    """One item of a batch is bad. The finder knows its row; a pipeline fills in its id."""

    def __init__(self, problem: str, row: int) -> None:
        super().__init__(problem, row)
        self.problem = problem
        self.row = row
        self.item: Any = None
        #: Its file and row, if it came from a table.
        self.origin: str | None = None

    def __str__(self) -> str:
        place = f"Row {self.row} of the batch" if self.item is None else f"The item with id {self.item!r}"
        return f"{place} {self.problem}" if self.origin is None else f"{self.origin} (id {self.item!r}) {self.problem}"


class ItemDivergenceError(ItemError, DivergenceError):
    """One item made a training step diverge."""


def nearest(name: object, known: Iterable[object], count: int = 1, cutoff: float = 0.6) -> list[str]:
    """The known names that look most like `name`."""
    import difflib

    return difflib.get_close_matches(str(name), [str(each) for each in known], count, cutoff)


def unknown(kind: str, name: object, known: Iterable[object]) -> str:
    """A message for a name that does not exist, with the nearest one that does."""
    names = sorted({str(each) for each in known})
    message = f"Unknown {kind} {name!r}."
    if match := nearest(name, names):
        return f"{message} Did you mean {match[0]!r}?"
    if 0 < len(names) <= MAX_NAMES_LISTED:
        return f"{message} Expected one of: {', '.join(names)}."
    return message


def check_names(kind: str, given: Iterable[object], known: Collection[Any]) -> None:
    """Raise `UnknownNameError` for the first of `given` that is not in `known`."""
    for name in given:
        if name not in known:
            raise UnknownNameError(unknown(kind, name, known))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        command = f'pip install "batchflow_lite[{extra}]"'
        raise ModuleNotFoundError(f"This needs {error.name}. Install it with: {command}", name=error.name) from error
