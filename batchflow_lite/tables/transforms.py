"""What `standardize`, `impute`, `encode` and `transform` learn, batch by batch, and do."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from batchflow_lite.errors import ItemError, import_extra
from batchflow_lite.rows import Array, as_objects
from batchflow_lite.tables.categories import CategoryCounter, Encoding
from batchflow_lite.tables.values import are_missing, as_numbers, flatten_sequences, is_ragged, missing_error

Function = Callable[[np.ndarray], np.ndarray]

#: By the bytes of a float, how many of its smallest steps count as rounding.
_ROUNDING_STEPS = {4: 4, 8: 256}


class Fitted(Protocol):
    """What a step has learnt about one column. `name` is for messages."""

    def forward(self, name: str) -> Function: ...
    def backward(self, name: str) -> Function: ...
    def statistics(self) -> dict[str, Any]: ...


class Learner(Protocol):
    def add(self, values: np.ndarray) -> None: ...
    def result(self) -> Fitted: ...


class _Moments:
    """The count, mean and squared deviation of the values that are not missing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.count: Any = 0
        self.mean: Any = 0.0
        self.deviation: Any = 0.0
        self._low: Any = np.nan
        self._high: Any = np.nan
        #: The relative error that a few operations leave in the column's type. Whole numbers have none.
        self._rounding = 0.0

    def add(self, values: np.ndarray) -> None:
        numbers = as_numbers(values, self._name)
        if not len(numbers):
            return
        if numbers.dtype.kind == "f":
            self._rounding = max(self._rounding, _ROUNDING_STEPS.get(numbers.itemsize, 0) * np.finfo(numbers.dtype).eps)
        numbers = numbers.astype(float)
        if (infinite := np.isinf(numbers)).any():
            raise missing_error(self._name, numbers[infinite][0], int(infinite.nonzero()[0][0]))
        count = (~np.isnan(numbers)).sum(0)
        mean = np.nansum(numbers, 0) / np.maximum(count, 1)
        share, shift = count / np.maximum(self.count + count, 1), mean - self.mean
        self.deviation = self.deviation + np.nansum((numbers - mean) ** 2, 0) + shift**2 * self.count * share
        self.mean, self.count = self.mean + shift * share, self.count + count
        self._low = np.fmin(self._low, np.fmin.reduce(numbers))
        self._high = np.fmax(self._high, np.fmax.reduce(numbers))

    def mean_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        if not np.all(self.count):
            raise ValueError(f"The column {self._name!r} has no values to learn from.")
        is_constant = self._high - self._low <= self._rounding * np.abs(self.mean)
        mean = np.where(self._low == self._high, self._low, self.mean)
        return mean, np.where(is_constant, 1, np.sqrt(self.deviation / self.count))


@dataclass(frozen=True)
class Scaling:
    """A fitted `standardize`."""

    mean: np.ndarray
    spread: np.ndarray

    def forward(self, name: str) -> Function:
        mean, spread, shape = self.mean, self.spread, self.mean.shape

        def standardize(values: np.ndarray) -> np.ndarray:
            numbers = values if values.dtype.kind in "fiub" else as_numbers(values, name)
            scaled = (numbers if numbers.shape[1:] == shape else _in_shape(numbers, shape, name)) - mean
            scaled /= spread
            return scaled  # type: ignore[no-any-return]

        return standardize

    def backward(self, name: str) -> Function:
        return lambda values: _in_shape(values, self.mean.shape, name) * self.spread + self.mean

    def statistics(self) -> dict[str, Any]:
        return {"mean": np.asarray(self.mean)[()], "scale": np.asarray(self.spread)[()]}


class ScalingLearner(_Moments):
    def result(self) -> Scaling:
        return Scaling(*self.mean_and_spread())


@dataclass(frozen=True)
class Filling:
    """A fitted `impute`."""

    value: Any

    def forward(self, name: str) -> Function:
        is_number = np.asarray(self.value).dtype.kind in "fiu"

        def impute(values: np.ndarray) -> np.ndarray:
            values = as_numbers(values, name) if is_number else values
            missing = are_missing(values)
            if not missing.any():
                return values.copy()  # like every transform's result, it may get another name
            if values.dtype.kind == "M":
                return np.where(missing, np.datetime64(self.value), values)
            return np.where(missing, self.value, values if is_number else values.astype(object))

        return impute

    def backward(self, name: str) -> Function:
        return lambda values: values

    def statistics(self) -> dict[str, Any]:
        return {"fill_value": self.value[()] if isinstance(self.value, np.ndarray) else self.value}


class FillingLearner:
    def __init__(self, name: str, strategy: str | None, value: Any) -> None:
        self._name = name
        self._strategy = strategy if value is None else "constant"
        self._value = value
        self._moments, self._counter = _Moments(name), CategoryCounter(name)
        self._kept: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        if self._strategy is None:
            self._strategy = "mean" if values.dtype.kind in "fiu" else "most_frequent"
        if self._strategy == "most_frequent":
            self._counter.add(values)
        elif self._strategy != "constant":
            self._moments.add(values)
            self._kept += [as_numbers(values, self._name).copy()] if self._strategy == "median" else []

    def result(self) -> Filling:
        if self._strategy == "constant":
            return Filling(self._value)
        if self._strategy == "most_frequent":
            counts = self._counter.counts()
            return Filling(max(counts, key=counts.__getitem__))
        mean, _ = self._moments.mean_and_spread()
        return Filling(np.nanmedian(np.concatenate(self._kept), 0) if self._kept else mean)


class EncodingLearner(CategoryCounter):
    def __init__(self, name: str, method: str, min_count: int | None) -> None:
        super().__init__(name)
        self._options = method, min_count

    def result(self) -> Encoding:
        return Encoding.learn(self, self._name, *self._options)


@dataclass(frozen=True)
class Transformation:
    """A fitted scikit-learn transformer."""

    transformer: Any
    #: The shape of a row as the column had it.
    row_shape: tuple[int, ...]
    takes_numbers: bool

    def forward(self, name: str) -> Function:
        def transform(values: np.ndarray) -> np.ndarray:
            values = as_numbers(values, name) if self.takes_numbers else values
            return _dense(self.transformer.transform(_as_input(self.transformer, values)))

        return transform

    def backward(self, name: str) -> Function:
        if not hasattr(self.transformer, "inverse_transform"):
            raise TypeError(
                f"{type(self.transformer).__name__} has no inverse_transform, so {name!r} cannot be restored."
            )
        return lambda values: _in_shape(
            _dense(self.transformer.inverse_transform(_as_input(self.transformer, values))), self.row_shape, name
        )

    def statistics(self) -> dict[str, Any]:
        return {"transformer": self.transformer}


class TransformationLearner:
    """Streams through `partial_fit` where there is one, and otherwise gathers the column for `fit`."""

    def __init__(self, name: str, transformer: Any) -> None:
        is_estimator = hasattr(transformer, "get_params")
        clone = import_extra("sklearn.base", "sklearn").clone if is_estimator else copy.deepcopy
        self._transformer = clone(transformer)
        self._kept: list[np.ndarray] = []
        self._row_shape: tuple[int, ...] = ()

    def add(self, values: np.ndarray) -> None:
        self._row_shape = values.shape[1:]
        self._kept.append(_as_input(self._transformer, values.copy()))
        if hasattr(self._transformer, "partial_fit") and len(self._kept) > 2:  # a short last batch is never alone
            self._transformer.partial_fit(self._kept.pop(0))

    def result(self) -> Transformation:
        getattr(self._transformer, "partial_fit", self._transformer.fit)(np.concatenate(self._kept))
        return Transformation(self._transformer, self._row_shape, self._kept[0].dtype.kind in "fiub")


@dataclass(frozen=True)
class PerTimeStep:
    """What was learnt from a column with a time axis. It treats every time step of every item as a row."""

    fitted: Fitted
    #: How many steps the column had, or `None` if they varied.
    steps: int | None

    def forward(self, name: str) -> Function:
        return functools.partial(per_time_step, self.fitted.forward(name), name)

    def backward(self, name: str) -> Function:
        restore = functools.partial(per_time_step, self.fitted.backward(name), name)
        has_scores = self.steps == 1 and isinstance(self.fitted, Encoding)

        def lacks_time_axis(values: np.ndarray) -> bool:
            """As a forecast of one step may: a number for each item, or a score for each category."""
            return not is_ragged(values) if values.ndim == 1 else has_scores and values.ndim == 2

        return lambda values: restore(values[:, None] if lacks_time_axis(values) else values)

    def statistics(self) -> dict[str, Any]:
        return self.fitted.statistics()


def per_time_step(function: Callable[[np.ndarray], Any], name: str, values: np.ndarray) -> Any:
    """Call a function of rows on values of shape (items, steps, ...), or on sequences of different lengths."""
    if is_ragged(values):
        rows, lengths = flatten_sequences(values, name)
        result = _on_rows(function, rows, lengths)
        return None if result is None else as_objects(np.split(result, np.cumsum(lengths[:-1])))
    if values.ndim < 2:
        raise ValueError(
            f"Expected the shape (items, steps) for {name!r}, as when it was fitted, found {values.shape}. "
            "Give a single window as values[None]."
        )
    items, steps, *row_shape = values.shape
    result = _on_rows(function, values.reshape(items * steps, *row_shape), [steps] * items)
    return None if result is None else result.reshape(items, steps, *result.shape[1:])


def _on_rows(function: Callable[[np.ndarray], Any], rows: np.ndarray, lengths: Array) -> Any:
    try:
        return function(rows)
    except ItemError as error:
        error.row = int(np.searchsorted(np.cumsum(lengths), error.row, "right"))
        raise


def row_shape_after(fitted: Fitted, before: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a row that a step gives. `before` is that of its source, and stands for what it does not record."""
    if isinstance(fitted, PerTimeStep):
        return row_shape_after(fitted.fitted, before)
    if isinstance(fitted, Encoding):
        return (len(fitted.labels) + fitted.has_pool,) if fitted.one_hot else ()
    return np.shape(fitted.mean) if isinstance(fitted, Scaling) else before


LEARNERS: Mapping[str, Callable[..., Learner]] = {
    "encode": EncodingLearner,
    "standardize": ScalingLearner,
    "impute": FillingLearner,
    "transform": TransformationLearner,
}


def _as_input(transformer: Any, values: np.ndarray) -> np.ndarray:
    """A matrix, but for transformers such as text vectorizers that take a flat column."""
    tags = transformer.__sklearn_tags__().input_tags if hasattr(transformer, "__sklearn_tags__") else None
    if values.dtype == object:  # scikit-learn knows a missing value only as NaN
        values = np.where(are_missing(values), np.nan, values)
    return values if tags is not None and not tags.two_d_array else values.reshape(len(values), -1)


def _dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if hasattr(values, "toarray") else values)


def _in_shape(values: np.ndarray, row_shape: tuple[int, ...], name: str) -> np.ndarray:
    if [size for size in values.shape[1:] if size != 1] != [size for size in row_shape if size != 1]:
        raise ValueError(
            f"Expected rows of shape {row_shape} in {name!r}, as when it was fitted, found {values.shape[1:]}."
        )
    return values.reshape(len(values), *row_shape)
