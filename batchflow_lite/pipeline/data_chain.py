"""The methods that add steps for data. Users' own actions of the same names come first."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

from batchflow_lite.data.actions import is_action
from batchflow_lite.data.batch import Batch
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Expression
from batchflow_lite.pipeline.chain import Chain
from batchflow_lite.pipeline.combining import Join, Merge, Rebatch
from batchflow_lite.pipeline.plan import Step
from batchflow_lite.pipeline.steps import Action, is_any_action
from batchflow_lite.pipeline.table_steps import Dump, FittedStep, Names, Stack

Method = TypeVar("Method", bound=Callable[..., Any])
Columns = str | Sequence[str]


class _StepMaker:
    """Stands in for a pipeline, so that a method gives the step that it would add."""

    def _add(self, step: Step) -> Step:
        return step


def _unless_an_action(method: Method) -> Method:
    """These are names that users give their own actions too. An action of the dataset's batch class comes first."""

    @functools.wraps(method)
    def choose(self: DataChain, /, *args: Any, **kwargs: Any) -> Any:
        action, batch_class = Action(method.__name__, args, kwargs), self._batch_class()
        if batch_class is not None and is_action(batch_class, action.name):
            return self._add(action)
        try:
            step = method(_StepMaker(), *args, **kwargs)
        except (TypeError, ValueError):
            if batch_class is None and is_any_action(action.name):  # these are not the built-in step's arguments
                return self._add(action)
            raise
        return self._add(replace(step, as_action=action))

    return cast(Method, choose)


class DataChain(Chain):
    """`src` is a component or a list of them. Results replace them, unless `dst` names as many others."""

    @abstractmethod
    def _batch_class(self) -> type[Batch] | None:
        """That of the dataset, or `None` for a template."""

    @_unless_an_action
    def encode(
        self, src: Columns, method: Any = "onehot", *, min_count: Any = None, dst: Columns | None = None
    ) -> Self:
        """Turn categories into `'onehot'` rows or `'ordinal'` numbers. It must be fitted.

        Surrounding spaces, letter case and Unicode form do not matter. With `min_count`, rarer categories and
        unseen ones share a last place; without it, an unseen one is an error.
        """
        if not isinstance(method, Expression):
            check_names("method", [method], ["onehot", "ordinal"])
        return self._add(FittedStep("encode", _each_alone(src, dst), {"method": method, "min_count": min_count}))

    @_unless_an_action
    def standardize(self, src: Columns, *, dst: Columns | None = None) -> Self:
        """Subtract the mean and divide by the standard deviation. It must be fitted. Missing values stay so."""
        return self._add(FittedStep("standardize", _each_alone(src, dst), {}))

    @_unless_an_action
    def impute(self, src: Columns, strategy: Any = None, *, value: Any = None, dst: Columns | None = None) -> Self:
        """Fill missing values with the `'mean'`, the `'median'`, the `'most_frequent'` or a `value`. It must be fitted.

        By default numbers get their mean, and other columns their most frequent value.
        """
        if strategy is not None and not isinstance(strategy, Expression):
            check_names("strategy", [strategy], ["mean", "median", "most_frequent", "constant"])
            if (strategy == "constant") != (value is not None):
                raise TypeError("Give either a strategy, or the `value` to fill with.")
        return self._add(FittedStep("impute", _each_alone(src, dst), {"strategy": strategy, "value": value}))

    @_unless_an_action
    def transform(self, src: Any, transformer: Any, *, dst: Columns | None = None) -> Self:
        """Apply a copy of a scikit-learn transformer to the columns together. It must be fitted.

        One name as `dst` takes the whole resulting matrix.
        """
        src, transformer = (transformer, src) if hasattr(src, "transform") else (src, transformer)
        if not isinstance(transformer, Expression) and (
            isinstance(transformer, type) or not hasattr(transformer, "fit")
        ):
            raise TypeError(f"Expected a transformer such as MinMaxScaler(), found {transformer!r}.")
        link = _names(src), _names(src if dst is None else dst)
        return self._add(FittedStep("transform", (link,), {"transformer": transformer}))

    @_unless_an_action
    def stack(self, src: Columns, dst: str = "features") -> Self:
        """Put columns of numbers side by side, in one float32 matrix."""
        return self._add(Stack(_names(src), dst))

    @_unless_an_action
    def dump(self, dst: Any, fmt: str | None = None, components: Columns | None = None, **options: Any) -> Self:
        """Write components, by default all, as the columns of one table, which appears when the run ends.

        With `fmt='image'`, write a file for each image into the folder `dst`. See `ImagesBatch.dump`.
        """
        return self._add(Dump(dst, fmt, None if components is None else _names(components), options))

    @_unless_an_action
    def join(self, *pipelines: Any) -> Self:
        """Pass the next action, as its first arguments, these pipelines' batches of the same ids."""
        return self._add(Join(pipelines))

    @_unless_an_action
    def merge(self, *pipelines: Any, fn: Any = None, components: Any = None, batch_class: Any = None) -> Self:
        """Add to each batch the items of these pipelines' next batches. `fn` takes the list of batches instead."""
        return self._add(Merge(pipelines, fn, _given(components=components, batch_class=batch_class)))

    @_unless_an_action
    def rebatch(self, batch_size: Any, merge: Any = None, components: Any = None, batch_class: Any = None) -> Self:
        """Give the later steps batches of this size. `merge` takes the place of the batch class's `merge`."""
        return self._add(Rebatch(batch_size, merge, _given(components=components, batch_class=batch_class)))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _names(columns: Any) -> Names:
    names = (columns,) if isinstance(columns, str | Expression) else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"Expected the name of a column or a list of names, found {columns!r}.")
    return tuple(map(str, names))


def _each_alone(src: Columns, dst: Columns | None) -> tuple[tuple[Names, Names], ...]:
    sources, destinations = _names(src), _names(src if dst is None else dst)
    if len(sources) != len(destinations):
        raise ValueError(f"Expected a `dst` for each of {list(sources)}, found {dst!r}. To join columns, use `stack`.")
    return tuple(((source,), (destination,)) for source, destination in zip(sources, destinations, strict=True))
