"""Distributions that combine: mixtures, products, arithmetic and truncation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from batchflow_lite.errors import check_names, import_extra
from batchflow_lite.parallel.ordering import wait_in_order
from batchflow_lite.rng import Seed, as_seed, make_rng
from batchflow_lite.rows import Array

Bound = float | Sequence[float] | np.ndarray | None
Transform = Callable[[np.ndarray], np.ndarray]
Histogram = tuple[np.ndarray, Sequence[np.ndarray]]

_ALIASES = {
    "n": "normal", "u": "uniform", "g": "gamma", "b": "beta", "e": "exponential", "c": "choice",
    "mvn": "multivariate_normal", "mn": "multinomial", "randint": "integers",
}  # fmt: skip
_SCIPY_NAMES = {"normal": "norm", "exponential": "expon", "integers": "randint"}
MAX_REJECTED = 10**7

_shared: ContextVar[np.random.Generator | None] = ContextVar("shared_generator", default=None)


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Sampler, Any], Sampler]:
    def combine(self: Sampler, other: Any) -> Sampler:
        parts = self, other if isinstance(other, Sampler) else ConstantSampler(other)
        return _Combined(function, parts[::-1] if reflected else parts)

    return combine


class Sampler:
    """A distribution of points. A subclass writes `sample`, and draws from `self.random`.

    `a | b` is a mixture, `0.3 & a` gives `a` a weight in one, `a & b` joins the coordinates of both,
    and arithmetic applies to the points.

    Args:
        seed: The seed of its own generator.

    Examples:
        >>> (ConstantSampler(1) & NumpySampler("normal", seed=0)).sample(3).shape
        (3, 2)
    """

    #: Its share in a mixture, relative to the others.
    weight = 1.0
    seed: int | None = None
    _own: np.random.Generator | None = None

    __array_ufunc__ = None  # so that `array * sampler` comes to us

    def __init__(self, seed: Seed = None) -> None:
        self.seed = None if seed is None else as_seed(seed)

    def sample(self, size: int) -> np.ndarray:
        """Draw points.

        Args:
            size: The number of points.

        Returns:
            An array with a row for each point and a column for each coordinate.
        """
        raise NotImplementedError(f"{type(self).__name__} must define sample(size).")

    def draw(self, size: int, random: np.random.Generator) -> np.ndarray:
        """Draw points with another generator than the sampler's own.

        Args:
            size: The number of points.
            random: The generator, such as a batch's.

        Returns:
            An array with a row for each point and a column for each coordinate.
        """
        token = _shared.set(random)
        try:
            return self.sample(size)
        finally:
            _shared.reset(token)

    @property
    def random(self) -> np.random.Generator:
        """The generator to draw from."""
        if (shared := _shared.get()) is not None:
            return shared
        wait_in_order()  # all batches share this one
        if self._own is None:
            self._own = make_rng(self.seed)
        return self._own

    def apply(self, transform: Transform) -> Sampler:
        """Transform the points.

        Args:
            transform: A function of the array of points.

        Returns:
            A new sampler.
        """
        return _Combined(transform, (self,))

    def truncate(
        self, high: Bound = None, low: Bound = None, expr: Transform | None = None, prob: float = 0.5
    ) -> Sampler:
        """Keep the points with `low <= expr(points) <= high`, or with no bounds those for which `expr` is true.

        Args:
            high: The upper bound, or one for each coordinate.
            low: The lower bound, or one for each coordinate.
            expr: A function of the array of points. By default the points themselves are compared.
            prob: An estimate of the fraction of points that pass.

        Returns:
            A new sampler.
        """
        if high is None and low is None and expr is None:
            raise TypeError("Give `truncate` a `high`, a `low` or an `expr`.")
        if high is not None and low is not None and np.any(np.greater(low, high)):
            raise ValueError(f"`low` is {low}, above the `high` of {high}. The first argument is `high`.")
        return _Truncated(self, high, low, expr, prob)

    def __or__(self, other: Sampler) -> Sampler:
        return _Mixture(self, other) if isinstance(other, Sampler) else NotImplemented

    def __and__(self, other: Sampler | float) -> Sampler:
        if isinstance(other, Sampler):
            return _Combined(_side_by_side, (self, other))
        if not other >= 0:
            raise ValueError(f"Expected a weight of zero or more, found {other}.")
        weighted = _Combined(np.asarray, (self,))
        weighted.weight = self.weight * other
        return weighted

    __rand__ = __and__
    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)


class ConstantSampler(Sampler):
    """Always the same point.

    Args:
        constant: A number, a string or a point.
    """

    def __init__(self, constant: Array) -> None:
        self.constant = np.array(constant).reshape(1, -1)

    def sample(self, size: int) -> np.ndarray:
        return self.constant.repeat(size, 0)


class NumpySampler(Sampler):
    """A distribution of NumPy.

    Args:
        name: A method of `numpy.random.Generator`, such as `'normal'`.
        seed: The seed of its own generator.
        dim: The number of independent coordinates.
        **parameters: The distribution's parameters.
    """

    def __init__(self, name: str, seed: Seed = None, *, dim: int = 1, **parameters: object) -> None:
        super().__init__(seed)
        self.name, self.dim = read_distribution(_ALIASES.get(name, name)), dim
        self.parameters: dict[str, Any] = parameters

    def sample(self, size: int) -> np.ndarray:
        lengths = [len(each) for each in self.parameters.values() if np.ndim(each) == 1]
        is_per_coordinate = lengths and self.name not in ("choice", "dirichlet", "multinomial", "multivariate_normal")
        shape = size, max(lengths) if is_per_coordinate else self.dim
        return _as_points(getattr(self.random, self.name)(**self.parameters, size=shape), size)


class ScipySampler(Sampler):
    """A distribution of SciPy.

    Args:
        name: A distribution of `scipy.stats`, such as `'norm'`.
        seed: The seed of its own generator.
        dim: The number of independent coordinates.
        **parameters: The distribution's parameters.
    """

    def __init__(self, name: str, seed: Seed = None, *, dim: int = 1, **parameters: object) -> None:
        super().__init__(seed)
        stats, name = import_extra("scipy.stats", "sklearn"), _ALIASES.get(name, name)
        self.name, self.dim = _SCIPY_NAMES.get(name, name), dim
        check_names("distribution", [self.name], [key for key, each in vars(stats).items() if hasattr(each, "rvs")])
        self._distribution = getattr(stats, self.name)(**parameters)

    def sample(self, size: int) -> np.ndarray:
        return _as_points(self._distribution.rvs(size=(size, self.dim), random_state=self.random), size)


class HistoSampler(Sampler):
    """A histogram. Points are uniform within a bin.

    Args:
        histo: The result of `np.histogramdd`.
        edges: In place of `histo`, the edges of an empty histogram's bins.
        seed: The seed of its own generator.
    """

    def __init__(self, histo: Histogram | None = None, edges: Array | None = None, seed: Seed = None) -> None:
        super().__init__(seed)
        if (histo is None) == (edges is None):
            raise TypeError("Give HistoSampler either `histo` or `edges`.")
        axes: Any = edges if histo is None else histo[1]
        self.edges = [np.asarray(each, float) for each in ([axes] if np.ndim(axes[0]) == 0 else axes)]
        self.bins = np.zeros([len(each) - 1 for each in self.edges]) if histo is None else np.array(histo[0], float)

    def update(self, points: Array) -> None:
        """Add points to the histogram.

        Args:
            points: A row for each point.
        """
        self.bins += np.histogramdd(np.reshape(points, (-1, len(self.edges))), self.edges)[0]

    def sample(self, size: int) -> np.ndarray:
        if not self.bins.sum() > 0:
            raise ValueError("The histogram is empty. Count some points with `update`.")
        chosen = self.random.choice(self.bins.size, size, p=self.bins.ravel() / self.bins.sum())
        places = zip(self.edges, np.unravel_index(chosen, self.bins.shape), strict=True)
        return np.column_stack([self.random.uniform(edges[at], edges[at + 1]) for edges, at in places])


class _Combined(Sampler):
    def __init__(self, function: Callable[..., np.ndarray], parts: tuple[Sampler, ...]) -> None:
        self._function, self._parts = function, parts
        self.seed = next((part.seed for part in parts if part.seed is not None), None)

    def sample(self, size: int) -> np.ndarray:
        return _as_points(self._function(*(part.sample(size) for part in self._parts)), size)


class _Mixture(Sampler):
    def __init__(self, first: Sampler, second: Sampler) -> None:
        self._first, self._second, self.weight = first, second, first.weight + second.weight
        seed = second.seed if first.seed is None else first.seed
        self.seed = None if seed is None else seed + 2**32  # the same stream would tie the choice to the points

    def sample(self, size: int) -> np.ndarray:
        count = self.random.binomial(size, self._first.weight / self.weight)
        parts = self._first.sample(count), self._second.sample(size - count)
        if parts[0].shape[1] != parts[1].shape[1]:
            raise ValueError(f"Cannot mix points of {parts[0].shape[1]} and {parts[1].shape[1]} coordinates.")
        return self.random.permutation(np.concatenate(_of_one_kind(*parts)))


class _Truncated(Sampler):
    def __init__(self, base: Sampler, high: Any, low: Any, expr: Any, prob: float) -> None:
        self._base, self._high, self._low, self._expr, self._prob, self.seed = base, high, low, expr, prob, base.seed

    def sample(self, size: int) -> np.ndarray:
        kept, found, drawn = [self._base.sample(0)], 0, 0
        while found < size:
            if not found and drawn > MAX_REJECTED:
                raise ValueError(f"None of {drawn:,} points passed the truncation. Are `low` and `high` right?")
            share = (found + self._prob) / (drawn + 1)
            points = self._base.sample(min(int((size - found) / share * 1.1) + 1, max(size, MAX_REJECTED // 10)))
            kept.append(points[self._passes(points)])
            found, drawn = found + len(kept[-1]), drawn + len(points)
        return np.concatenate(kept)[:size]

    def _passes(self, points: np.ndarray) -> np.ndarray:
        values = _as_points(points if self._expr is None else self._expr(points), len(points))
        if self._low is None and self._high is None:
            return np.asarray(values.all(1))
        low, high = (-np.inf if self._low is None else self._low), (np.inf if self._high is None else self._high)
        return np.asarray(((values >= low) & (values <= high)).all(1))


def read_distribution(name: str) -> str:
    """The name of a method of NumPy's generator."""
    name = "integers" if name == "randint" else name
    check_names("distribution", [name], [each for each in vars(np.random.Generator) if not each.startswith("_")])
    return name


def _as_points(values: Any, size: int) -> np.ndarray:
    points = np.asarray(values)
    return points.reshape(size, points.size // size if size else int(np.prod(points.shape[1:])))


def _of_one_kind(*parts: np.ndarray) -> list[np.ndarray]:
    """NumPy would convert numbers that are mixed with strings to strings."""
    is_mixed = len({part.dtype.kind in "US" for part in parts}) > 1
    return [part.astype(object) if is_mixed else part for part in parts]


def _side_by_side(*parts: np.ndarray) -> np.ndarray:
    return np.hstack(_of_one_kind(*parts))
