"""What all metrics share: merging, and evaluation by name."""

from __future__ import annotations

import copy
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from batchflow_lite.errors import ItemError, check_names

Method = TypeVar("Method", bound=Callable[..., Any])
Weights = Sequence[float] | np.ndarray | None


def metric(*aliases: str) -> Callable[[Method], Method]:
    """Give a metric's method other names for `evaluate`."""

    def mark(method: Method) -> Method:
        method.aliases = aliases  # type: ignore[attr-defined]
        return method

    return mark


class Metrics(ABC):
    """Scores of predictions against targets. Each public method of a subclass is a metric."""

    _names: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls) -> None:
        methods = {name: each for name, each in vars(cls).items() if inspect.isfunction(each)}
        public = [name for name in methods if not name.startswith(("_", "plot")) and not hasattr(Metrics, name)]
        own = {alias: name for name in public for alias in (name, *getattr(methods[name], "aliases", ()))}
        cls._names = cls._names | own

    @abstractmethod
    def update(self, other: Self) -> None:
        """Merge in other metrics, so that these cover the items of both.

        Args:
            other: Metrics of the same class.
        """

    def append(self, other: Self) -> None:
        """The same as `update`."""
        self.update(other)

    def __add__(self, other: Self) -> Self:
        total = copy.deepcopy(self)
        total.update(other)
        return total

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def evaluate(self, metrics: str | Sequence[str], agg: str = "mean", **options: object) -> Any:
        """Compute metrics by name.

        Args:
            metrics: A name such as `'accuracy'`, or a list of names.
            agg: `'mean'`, for BatchFlow's programs. A metric is always over all the items together.
            **options: Keywords such as `multiclass`. Each metric gets those that it takes.

        Returns:
            One metric's value, or a dict for a list of names.
        """
        names = [metrics] if isinstance(metrics, str) else metrics
        check_names("metric", [name for name in names if self._find(name) is None], self._names)
        check_names("aggregation", [agg], ["mean"])
        takes = {name: inspect.signature(getattr(self, name)).parameters for name in set(self._names.values())}
        check_names("metric option", options, set().union(*takes.values()))
        values = {}
        for name in names:
            method, given = self._find(name), options | _options_in(name)
            assert method is not None
            values[name] = getattr(self, method)(**{key: each for key, each in given.items() if key in takes[method]})
        return values[metrics] if isinstance(metrics, str) else values

    @classmethod
    def _find(cls, name: str) -> str | None:
        """The name of the method that computes a metric, if the class has one."""
        return cls._names.get("top_k_accuracy" if _options_in(name) else name)

    def _check_mergeable(self, other: Any) -> None:
        if not isinstance(other, type(self)):
            raise TypeError(f"Cannot merge {type(other).__name__} into {type(self).__name__}.")


def _options_in(name: str) -> dict[str, object]:
    """A name such as `'top_5_accuracy'` gives its own `k`."""
    found = re.fullmatch(r"top_(\d+)_accuracy", str(name))
    return {} if found is None else {"k": int(found[1])}


def refuse_items(bad: np.ndarray, values: np.ndarray, problem: str) -> None:
    """Raise `ItemError` for the first item with a `bad` value. `problem` has `{}` where the value goes."""
    if bad.any():
        where = np.unravel_index(bad.argmax(), bad.shape)
        raise ItemError(problem.format(values[where]), int(where[0]))


def as_items(values: Any, role: str) -> np.ndarray:
    """An array with a row for each item."""
    array = np.asarray(values)
    if array.ndim == 0:
        raise ValueError(f"Expected an array with a row for each item as `{role}`, found {values!r}.")
    return array


def read_weights(given: Any, items: int) -> np.ndarray:
    weights = np.array(given, float).ravel()
    if len(weights) != items:
        raise ValueError(f"Expected a weight for each of the {items} items, found {len(weights)}.")
    refuse_items(~(np.isfinite(weights) & (weights >= 0)), weights, "has the weight {}, which is not zero or more.")
    return weights


def match_shapes(targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """`targets` in the shape of `predictions`. They may differ only by axes of length one."""
    if targets.shape == predictions.shape:
        return targets
    long_axes = [[len(each), *(size for size in each.shape[1:] if size != 1)] for each in (targets, predictions)]
    if long_axes[0] != long_axes[1]:
        raise ValueError(f"Targets of shape {targets.shape} do not match predictions of shape {predictions.shape}.")
    return targets.reshape(predictions.shape)
