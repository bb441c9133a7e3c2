"""The names that tab completion offers after `B.` and `V.`, which belong to no one pipeline."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable

MAX_NAMES = 500
_recent: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=MAX_NAMES))


def offer(letter: str, names: Iterable[object]) -> None:
    known = set(_recent[letter])
    _recent[letter].extend(name for name in names if isinstance(name, str) and name not in known)


def offered(letter: str) -> list[str]:
    return list(_recent[letter])
