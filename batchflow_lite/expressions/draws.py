"""Random and per-item expressions: `R`, `P` and `PP`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch, number_of, random_of
from batchflow_lite.data.per_item import PerItem
from batchflow_lite.expressions.binder import Binder, Reader, Writer, has_expression
from batchflow_lite.expressions.tree import Expression, describe, describe_arguments
from batchflow_lite.rng import Seed, as_seed, stream
from batchflow_lite.rows import Array
from batchflow_lite.samplers import Sampler, read_distribution


@dataclass(frozen=True, eq=False, repr=False)
class Draw(Expression):
    _distribution: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]
    _seed: int | None

    def _reader(self, binder: Binder) -> Reader:
        for_each_item, seed, distribution = binder.draws_per_item, self._seed, self._distribution
        if isinstance(distribution, Sampler):
            draw = _sample
            first: tuple[Any, ...] = (distribution,)
        else:
            draw, first = getattr(np.random.Generator, read_distribution(distribution)), ()
        binder.draws_per_item = False  # a random parameter is drawn once for the batch
        call = binder.caller((*first, *self._args), self._kwargs)
        binder.draws_per_item, binder.effects.ordered = for_each_item, True

        def read(batch: Batch) -> Any:
            random = random_of(batch) if seed is None else stream(seed, "draw", number_of(batch))
            if not for_each_item:
                return call(draw, batch, random)
            return call(_draw_for_items, batch, draw, len(batch), random)

        return read

    def __repr__(self) -> str:
        return f"R({describe_arguments((self._distribution, *self._args), self._kwargs)})"


def _sample(random: np.random.Generator, sampler: Sampler, size: Any = None) -> Any:
    shape = _as_shape(size)
    points = sampler.draw(int(np.prod(shape)), random)
    return points.reshape(shape if points.shape[1] == 1 else (*shape, -1))[()]


def _draw_for_items(draw: Any, items: int, /, *args: Any, size: Any = None, **kwargs: Any) -> Any:
    if size is None and draw.__name__ in _BROADCASTING:
        size = np.broadcast_shapes(*map(np.shape, (*args[1:], *kwargs.values())))
    return draw(*args, size=(items, *_as_shape(size)), **kwargs)


#: In these a parameter with several values, as in `R('uniform', [0, 0], [4, 8])`, makes a draw of several.
_BROADCASTING = frozenset(("uniform", "normal", "integers", "beta", "gamma", "laplace", "lognormal", "triangular"))


def _as_shape(size: Any) -> tuple[int, ...]:
    return () if size is None else tuple(np.atleast_1d(size).astype(int).tolist())


def R(
    distribution: str | Sampler | Array | Expression, *args: object, seed: Seed = None, **kwargs: object
) -> Expression:
    """A random value, drawn for each batch.

    Args:
        distribution: The name of a NumPy distribution, a `Sampler`, or a list to choose from.
        *args: The distribution's parameters.
        seed: A seed of its own. By default it follows the run's seed.
        **kwargs: More parameters, and `size`.

    Returns:
        An expression.

    Examples:
        >>> Dataset(4).p.collect(R("normal", 0, 1, size=(B.size, 2))).shape
        (4, 2)
    """
    if isinstance(distribution, Sampler):
        seed = distribution.seed if seed is None else seed
    elif isinstance(distribution, str):
        distribution = read_distribution(distribution)
    else:
        distribution, args = "choice", (distribution, *args)
    return Draw(distribution, args, kwargs, None if seed is None else as_seed(seed))


@dataclass(frozen=True, eq=False, repr=False)
class P(Expression):
    """A value for each item: the rows of an array or a list, or with `R` inside, a draw for each.

    Args:
        values: An array, a list or an expression, with a row for each item.
    """

    _values: object

    def _reader(self, binder: Binder) -> Reader:
        values = R(self._values) if isinstance(self._values, Sampler) else self._values
        is_literal = not has_expression(values)
        if isinstance(values, tuple) and not is_literal:  # the parts of one value, such as (R(...), R(...))
            return binder.reader(PP(values))
        binder.draws_per_item = True
        read = binder.reader(values)
        binder.draws_per_item, binder.effects.ordered = False, True

        def for_each_item(batch: Batch) -> PerItem:
            rows = read(batch)
            count = len(rows) if hasattr(rows, "__len__") and not isinstance(rows, str) else None
            if count is None or count < len(batch) or (count > len(batch) and not is_literal):
                found = describe(rows) if count is None else count
                raise ValueError(f"Expected a value for each of the {len(batch)} items in {self!r}, found {found}.")
            return PerItem(rows[: len(batch)])

        return for_each_item

    def _writer(self, binder: Binder) -> Writer:
        return binder.writer(self._values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self._values)})"


class PP(P):
    """A value for each item, from evaluating the expression again for each."""

    def _reader(self, binder: Binder) -> Reader:
        read = binder.reader(self._values)
        binder.effects.ordered = True
        return lambda batch: PerItem([read(batch) for _ in range(len(batch))])
