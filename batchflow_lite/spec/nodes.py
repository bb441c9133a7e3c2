"""Values that know their file and line, and check themselves as they are read."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from batchflow_lite.errors import SpecError, unknown

_FLAGS = dict.fromkeys(("yes", "true", "on"), True) | dict.fromkeys(("no", "false", "off"), False)
_REQUIRED: Any = object()
_LONGEST_SHOWN = 60

#: Parts of Kur that are not here, by the words that a file uses for them.
REFUSED = {
    **dict.fromkeys(("speech_recognition", "transcript"), "Kur's speech recognition"),
    "ctc": "Kur's CTC loss",
    "slack": "Kur's Slack hook",
    "kurhub": "KurHub",
    **dict.fromkeys(("plugin", "plugins"), "Kur's plugin system"),
}


class Word(str):
    """A string that was written without quotes. To an expression, `yes` and `no` in this form are true and false."""


class Node(NamedTuple):
    """A scalar, a list of nodes, or a dict of them. One that is absent or empty has the value `None`."""

    value: Any
    file: str
    line: int
    #: What messages call it.
    key: str = "the file"

    def error(self, message: str) -> SpecError:
        return SpecError(f"{self.file}, line {self.line}: {message}")

    def expected(self, what: str) -> SpecError:
        shown = "nothing" if self.value is None else repr(self.plain())
        shown = shown if len(shown) <= _LONGEST_SHOWN else f"{shown[: _LONGEST_SHOWN - 3]}..."
        return self.error(f"Expected {what} for {self.key}, found {shown}.")

    @contextmanager
    def reporting(self, *kinds: type[Exception]) -> Iterator[None]:
        """Give errors of these kinds this file and line."""
        try:
            yield
        except SpecError:
            raise
        except kinds as error:
            raise self.error(str(error).strip()) from error

    def holding(self, value: Any) -> Node:
        """A plain value as a node at this place."""
        if isinstance(value, Mapping):
            value = {str(key): self._replace(key=f"'{key}'").holding(each) for key, each in value.items()}
        elif isinstance(value, list | tuple):
            value = [self.holding(each) for each in value]
        return self._replace(value=value)

    def plain(self, reads_flags: bool = False) -> Any:
        if isinstance(self.value, dict):
            return {key: each.plain(reads_flags) for key, each in self.value.items()}
        if isinstance(self.value, Word):
            return _FLAGS.get(self.value.lower(), str(self.value)) if reads_flags else str(self.value)
        return [each.plain(reads_flags) for each in self.value] if isinstance(self.value, list) else self.value

    def get(self, key: str) -> Node:
        """The entry of a mapping."""
        found: Node | None = self.entries().get(key)
        return found or self._replace(value=None, key=f"'{key}'")

    def entries(self) -> dict[str, Node]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self.expected("keys with values")
        return self.value or {}

    def with_keys(self, *known: str, short: str | None = None) -> Node:
        """This mapping, which may have only these keys. Anything else stands for the value of `short`."""
        if short is not None and not isinstance(self.value, dict):
            return self._replace(value={short: self})
        for key, each in self.entries().items():
            each.check_name(f"key of {self.key}", key, known)
        return self

    def check_name(self, kind: str, name: str, known: Collection[str]) -> None:
        if name not in known:
            refusal = name in REFUSED and f"{REFUSED[name]} ({name}) is not supported."
            raise self.error(refusal or unknown(kind, name, known))

    def one_of(self, kind: str, known: Collection[str], beside: Collection[str]) -> tuple[str, Node]:
        """The name and the arguments of a list entry such as `flatten` or `dense: 10`."""
        if isinstance(self.value, str):
            self.check_name(kind, self.value, known)
            return str(self.value), self._replace(value=None, key=f"'{self.value}'")
        named = {key: each for key, each in self.entries().items() if key not in beside}
        for key, each in named.items():
            each.check_name(f"{kind} or key", key, [*known, *beside])
        if len(named) != 1:
            found = f"{' and '.join(named)}. Does a line lack its dash or its indent?" if named else "none."
            raise self.error(f"Expected one {kind} in this entry, found {found}")
        return next(iter(named.items()))

    def enabled_entries(self, kind: str, known: Collection[str], *beside: str) -> Iterator[tuple[str, Node]]:
        """`one_of` for each entry of a list, skipping those whose `when` is false."""
        for entry in self.items():
            named = entry.one_of(kind, known, ("when", *beside))
            if isinstance(entry.value, str) or "when" not in entry.value or entry.get("when").is_true():
                yield named

    def items(self) -> list[Node]:
        """The nodes of a list. Anything else is a list of one."""
        if self.value is None:
            return []
        return [each._replace(key=self.key) for each in self.value] if isinstance(self.value, list) else [self]

    def string(self, default: Any = _REQUIRED) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        if type(self.value) not in (str, Word, int, float) or self.value == "":
            raise self.expected("a name")
        return str(self.value)

    def path(self, default: Any = _REQUIRED) -> Any:
        text = self.string(default)
        return text and Path(os.path.expanduser(os.path.expandvars(text)))  # noqa: PTH111  # which never raises

    def choice(self, known: Collection[str], default: Any = _REQUIRED) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        name = self.string().strip().lower()
        self.check_name(f"value of {self.key}:", name, known)
        return name

    def flag(self, default: bool) -> bool:
        if self.value is not None and str(self.value).lower() not in _FLAGS:
            raise self.expected("yes or no")
        return default if self.value is None else _FLAGS[str(self.value).lower()]

    def is_true(self) -> bool:
        """As a condition."""
        if isinstance(self.value, str) and re.search(r"[<>=]|\b(and|or|not)\s", self.value):
            raise self.error('A condition must lie wholly inside the braces, as in "{{ depth > 3 }}".')
        return _FLAGS.get(str(self.value).lower(), bool(self.value))

    def number(self, default: Any = _REQUIRED, minimum: float = 0, below: float = math.inf) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        if not minimum <= (value := self._as_float()) < below:
            raise self.expected(f"a number of at least {minimum}{f' and below {below}' * (below < math.inf)}")
        return value

    def integer(self, default: Any = _REQUIRED, minimum: int = 1, maximum: int = 2**63) -> Any:
        if self.value is None and default is not _REQUIRED:
            return default
        value = self.value if type(self.value) is int else self._as_float()
        if not minimum <= value <= maximum or value % 1:
            bounds = f"from {minimum} to {maximum:,}" if maximum < 2**63 else f"of at least {minimum}"
            raise self.expected(f"a whole number {bounds}")
        return int(value)

    def _as_float(self) -> float:
        with suppress(ValueError, OverflowError):
            return float(self.value) if type(self.value) in (int, float, str, Word) else math.nan
        return math.nan
