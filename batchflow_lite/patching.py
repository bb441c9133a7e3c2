"""Changes to other libraries that no one package owns."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


@functools.cache
def keep_freed_memory() -> None:
    """Until a block this large has been freed, glibc hands each freed batch back to the system.

    It then faults the pages in again for the next, which makes batches of images three times slower.
    """
    np.empty(30 * 2**20, np.uint8)  # it is never touched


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
