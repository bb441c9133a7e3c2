"""The configs that a sweep tries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.rng import stream
from batchflow_lite.samplers import Sampler

MAX_TRIALS = 1_000_000


class Domain:
    """Every combination of some options: `Domain(units=[8, 16], rate=[0.01, 0.1])` is four configs.

    A list, tuple, range or array gives the values of a key, and anything else is its one value. A `Sampler` needs
    `draw`. Keys such as `'optimizer/rate'` go in a dict. `a + b` has the configs of both, and `a * b` every pair.

    Args:
        options: The values of each key.
        **more: The same, as keywords.

    Examples:
        >>> from batchflow_lite.research import Domain
        >>> len(Domain(units=[8, 16], rate=[0.01, 0.1]))
        4
    """

    def __init__(self, options: Mapping[str, Any] | None = None, /, **more: object) -> None:
        given = Config(options, **more).flatten()
        self._options = {key: _values_of(key, each) for key, each in given.items()}
        #: For a domain that was made from others, its configs with flat keys.
        self._configs: list[dict[str, Any]] | None = None

    def draw(self, count: int, seed: int = 0) -> Domain:
        """Make a random search: each config has a draw from every sampler and a choice from every list.

        Args:
            count: The number of configs. A larger count gives the same first configs, so a sweep can be extended.
            seed: The seed of the draws.

        Returns:
            A new domain.
        """
        _check_count(count)
        if self._configs is not None:
            order = stream(seed, "configs").permutation(len(self._configs))
            return _listed(self._configs[number] for number in order[:count])
        return _listed(
            {key: _draw(values, stream(seed, key, number)) for key, values in self._options.items()}
            for number in range(count)
        )

    def repeat(self, times: int) -> Domain:
        """Repeat each config. The copies differ in the key `repeat`, and so in their seeds.

        Args:
            times: The number of copies.

        Returns:
            A new domain.
        """
        return self * Domain(repeat=range(times))

    def __add__(self, other: Domain) -> Domain:
        return _listed([*self._flat(), *other._flat()]) if isinstance(other, Domain) else NotImplemented

    def __mul__(self, other: Domain) -> Domain:
        if not isinstance(other, Domain):
            return NotImplemented
        ours, theirs = self._flat(), other._flat()
        if shared := set().union(*ours) & set().union(*theirs):
            raise ValueError(f"Both sides of a product have the key {min(shared)!r}.")
        _check_count(len(ours) * len(theirs))
        return _listed(first | second for first, second in itertools.product(ours, theirs))

    def __iter__(self) -> Iterator[Config]:
        return map(Config, self._flat())

    def __len__(self) -> int:
        return len(self._flat())

    def __repr__(self) -> str:
        keys = self._options if self._configs is None else dict.fromkeys(key for each in self._configs for key in each)
        return f"<Domain over {', '.join(keys) or 'nothing'}>"

    def _flat(self) -> list[dict[str, Any]]:
        if self._configs is not None:
            return self._configs
        for key, values in self._options.items():
            if isinstance(values, Sampler):
                raise ValueError(f"{key!r} is a sampler. Say how many configs to draw, as in Domain(...).draw(20).")
        _check_count(math.prod(map(len, self._options.values())))
        return [dict(zip(self._options, each, strict=True)) for each in itertools.product(*self._options.values())]


def _listed(configs: Iterable[dict[str, Any]]) -> Domain:
    domain = Domain()
    domain._configs = list(configs)
    return domain


def _values_of(key: str, given: Any) -> Any:
    if isinstance(given, Sampler):
        return given
    if isinstance(given, set | frozenset | Iterator):
        raise TypeError(f"Give the values of {key!r} as a list, so that they have an order.")
    if not isinstance(given, list | tuple | range | np.ndarray):
        given = [given]
    _check_count(len(given))
    if not len(given):
        raise ValueError(f"{key!r} has no values.")
    return [each.item() if isinstance(each, np.generic) else each for each in given]


def _draw(values: Any, random: np.random.Generator) -> Any:
    if not isinstance(values, Sampler):
        return values[random.integers(len(values))]
    (point,) = values.draw(1, random).tolist()
    return point[0] if len(point) == 1 else point


def _check_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise ValueError(
            f"That is {count:,} configs, and the limit is {MAX_TRIALS:,}. Use `draw` to take some of them."
        )
