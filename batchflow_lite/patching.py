"""Replacing an attribute of another library's for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute of a module, a class or an object another value in this block."""
    base: Any = type if isinstance(owner, type) else object  # past Keras's tracking of attributes
    previous = [vars(owner)[name]] if name in vars(owner) else []
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if previous:
            base.__setattr__(owner, name, previous[0])
        else:
            base.__delattr__(owner, name)
