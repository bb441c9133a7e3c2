"""Random streams that depend only on a seed and a position, so that no draw shifts another."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

#: Quoted, so that `numpy.random` is not imported.
Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | None"

_MANY = 2**17
_source: ContextVar[np.random.Generator | None] = ContextVar("source of fresh seeds", default=None)


class _Key:
    """Seeds a generator from a hash of its key, several times faster than `SeedSequence`."""

    def __init__(self, parts: tuple[int | str, ...]) -> None:
        self._parts = parts
        self._children = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        _bit_generator()  # a new process has not registered this class yet
        self.__dict__ = state

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        word = np.dtype(dtype)
        digest = hashlib.shake_128(repr(self._parts).encode()).digest(n_words * word.itemsize)
        return np.frombuffer(digest, word)

    def spawn(self, n_children: int) -> list[Any]:
        first, self._children = self._children, self._children + n_children
        return [_Key((*self._parts, child)) for child in range(first, self._children)]


@functools.cache
def _bit_generator() -> Any:
    """On first use, since importing `numpy.random` takes a fifth of this library's own import time."""
    np.random.bit_generator.ISpawnableSeedSequence.register(_Key)
    return np.random.PCG64


def stream(seed: int, *key: int | str) -> np.random.Generator:
    """The generator for one use of a seed, such as `stream(seed, "order", epoch)`."""
    return np.random.Generator(_bit_generator()(_Key((seed, *key))))


def permutation(random: np.random.Generator, count: int) -> np.ndarray:
    """The numbers below `count` in a random order. Many are sorted by random keys, since a shuffle misses the cache."""
    if count < _MANY:
        return random.permutation(count)
    keys, bits = random.bit_generator.random_raw(count), np.uint64(count.bit_length())
    keys <<= bits
    for start in range(0, count, _MANY):  # all at once, the numbers would cost as much in page faults as the sort
        keys[start : start + _MANY] |= np.arange(start, min(start + _MANY, count), dtype=np.uint64)
    keys.sort()
    keys &= (np.uint64(1) << bits) - np.uint64(1)
    return np.asarray(keys.view(np.int64))


def derive_seed(seed: int, *key: int | str) -> int:
    """A 31-bit seed for a library that takes a number."""
    return int(_Key((seed, *key)).generate_state(1)[0]) >> 1


def digest(*parts: str | np.ndarray) -> str:
    """A short name for some strings and arrays of numbers, which is the same in every process."""
    total = hashlib.sha256()
    for each in parts:
        total.update(
            each.encode() if isinstance(each, str) else np.ascontiguousarray(each).reshape(-1).view(np.uint8).data
        )
    return total.hexdigest()[:24]


def fresh_seed() -> int:
    """A seed from the operating system, except under `seeds_from`."""
    source = _source.get()
    return int.from_bytes(os.urandom(8)) >> 1 if source is None else as_seed(source)


@contextmanager
def seeds_from(seed: int) -> Iterator[None]:
    """In this block, whatever has no seed of its own derives one from this."""
    token = _source.set(stream(seed, "fresh"))
    try:
        yield
    finally:
        _source.reset(token)


def as_seed(value: object, option: str = "seed") -> int:
    """An integer as it is, or a seed drawn from a NumPy generator."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return int.from_bytes(value.bytes(8)) >> 1
    raise TypeError(f"Expected an integer or a NumPy generator as `{option}`, found {value!r}.")


def make_rng(seed: Any = None) -> Any:
    """A generator from a seed, as BatchFlow makes it. `False` gives `None`, and a generator is returned as it is."""
    if seed is False or isinstance(seed, np.random.Generator | np.random.RandomState):
        return seed or None
    if isinstance(seed, np.random.BitGenerator):
        return np.random.Generator(seed)
    return np.random.Generator(np.random.SFC64(fresh_seed() if seed is None or seed is True else seed))


def read_shuffle(shuffle: object) -> tuple[bool, int | None]:
    """Whether `shuffle` asks for a random order, and the seed that it names."""
    if shuffle is None or isinstance(shuffle, bool | np.bool_):
        return bool(shuffle), None
    return True, as_seed(shuffle, "shuffle")
