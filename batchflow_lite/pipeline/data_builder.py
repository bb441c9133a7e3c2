"""The methods that add steps for data. Users' own actions of the same names come first."""

from __future__ import annotations

import inspect
import os
from abc import abstractmethod
from pathlib import PurePath
from typing import Any, Self

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Expression
from batchflow_lite.pipeline.builder import Builder
from batchflow_lite.pipeline.compat import transform_arguments, translated
from batchflow_lite.pipeline.core import BasePipeline, Plan
from batchflow_lite.pipeline.engine import fitting
from batchflow_lite.pipeline.steps.columns import CalendarFeatures, FittedStep
from batchflow_lite.pipeline.steps.combining import Join, Merge, Rebatch
from batchflow_lite.pipeline.steps.dump import Dump
from batchflow_lite.pipeline.steps.padding import PadSequences
from batchflow_lite.pipeline.steps.stacking import Stack
from batchflow_lite.pipeline.types import Count, Data, Function, Name, Names, Path, Value
from batchflow_lite.tables.dates import CALENDAR_FEATURES
from batchflow_lite.text.padding import Side
from batchflow_lite.text.tokenization import Tokenization

Source = Value[BasePipeline | Dataset]


class DataBuilder(Builder):
    """Steps for columns, files and several pipelines."""

    _plan: Plan

    @abstractmethod
    def _batch_class(self) -> type[Batch] | None:
        """That of the dataset, or `None` for a template."""

    def encode(
        self, src: Names, method: Value[str] = "onehot", *, min_count: Count = None, dst: Names | None = None
    ) -> Self:
        """Turn categories into numbers. Surrounding spaces, letter case and Unicode form do not matter.

        Args:
            src: A component, or a list of them.
            method: `'onehot'` for a row of zeros with a one, or `'ordinal'` for a number.
            min_count: Rarer categories and unseen ones share a last place. Without it, an unseen one is an error.
            dst: As many other components for the results. By default they replace their sources.

        Returns:
            A new pipeline with the step. It must be fitted, with `fit`.

        Examples:
            >>> data = Dataset.from_arrays(colour=["red", "blue", "red"])
            >>> data.p.encode("colour", method="ordinal").fit().collect(B.colour)
            array([1, 0, 1])
        """
        if not isinstance(method, Expression):
            check_names("method", [method], ["onehot", "ordinal"])
        return self._add(FittedStep("encode", _each_alone(src, dst), {"method": method, "min_count": min_count}))

    def standardize(self, src: Names, *, dst: Names | None = None) -> Self:
        """Subtract the mean and divide by the standard deviation. Missing values stay missing.

        Args:
            src: A component, or a list of them.
            dst: As many other components for the results. By default they replace their sources.

        Returns:
            A new pipeline with the step. It must be fitted, with `fit`.

        Examples:
            >>> scale = Pipeline().standardize("x").fit(Dataset.from_arrays(x=[1.0, 3.0]))
            >>> scale(x=5.0).x.tolist()
            [3.0]
        """
        return self._add(FittedStep("standardize", _each_alone(src, dst), {}))

    def impute(self, src: Names, strategy: Name | None = None, *, value: Data = None, dst: Names | None = None) -> Self:
        """Fill missing values.

        Args:
            src: A component, or a list of them.
            strategy: `'mean'`, `'median'` or `'most_frequent'`. By default numbers get their mean, and other columns
                their most frequent value.
            value: A constant to fill with, in place of a strategy.
            dst: As many other components for the results. By default they replace their sources.

        Returns:
            A new pipeline with the step. It must be fitted, with `fit`.
        """
        if strategy is not None and not isinstance(strategy, Expression):
            check_names("strategy", [strategy], ["mean", "median", "most_frequent", "constant"])
            if (strategy == "constant") != (value is not None):
                raise TypeError("Give either a strategy, or the `value` to fill with.")
        return self._add(FittedStep("impute", _each_alone(src, dst), {"strategy": strategy, "value": value}))

    @translated(transform_arguments)
    def transform(self, src: Names, transformer: object, *, dst: Names | None = None) -> Self:
        """Apply a scikit-learn transformer to some columns together.

        Args:
            src: A component, or a list of them.
            transformer: The transformer. A copy of it is fitted.
            dst: A component for each resulting column, or one for the whole matrix. By default, `src`.

        Returns:
            A new pipeline with the step. It must be fitted, with `fit`.
        """
        if not isinstance(transformer, Expression) and (
            isinstance(transformer, type) or not hasattr(transformer, "fit")
        ):
            raise TypeError(f"Expected a transformer such as MinMaxScaler(), found {transformer!r}.")
        link = _names(src), _names(src if dst is None else dst)
        return self._add(FittedStep("transform", (link,), {"transformer": transformer}))

    def stack(self, src: Names, dst: str = "features") -> Self:
        """Put columns of numbers side by side, in one float32 matrix.

        Windows give the shape (items, steps, columns), in which a column with no time axis is repeated at each step.

        Args:
            src: A component, or a list of them.
            dst: The component for the matrix.

        Returns:
            A new pipeline with the step.
        """
        return self._add(Stack(_names(src), dst))

    def calendar_features(
        self, src: Names, features: Names = ("month", "day_of_week", "hour"), *, cyclical: bool = False
    ) -> Self:
        """Make numbers of a date. The `'hour'` of `date` goes in the component `date_hour`, and so on.

        Args:
            src: A component of dates, or a list of them.
            features: Any of `'year'`, `'quarter'`, `'month'`, `'day'`, `'day_of_year'`, `'day_of_week'`, `'hour'` and
                `'minute'`. They are numbered as in pandas, so January is 1 and Monday is 0.
            cyclical: Give each feature but the year as a sine and a cosine, so that December lies next to January.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> Pipeline().calendar_features("date", "day_of_week")(date="2024-12-31").date_day_of_week
            array([1.])
        """
        check_names("calendar feature", _names(features), CALENDAR_FEATURES)
        return self._add(CalendarFeatures(_names(src), _names(features), cyclical))

    def tokenize(
        self,
        src: Names,
        method: Value[str] = "word",
        *,
        vocabulary_size: Value[int] = 20_000,
        min_count: Value[int] = 1,
        lowercase: Value[bool] = True,
        pretrained: str | os.PathLike[str] | None = None,
        dst: Names | None = None,
    ) -> Self:
        """Turn each text into an array of token ids. In a vocabulary that is learnt, 0 is padding and 1 is unknown.

        Args:
            src: A component, or a list of them. Each gets a vocabulary of its own.
            method: `'word'`, `'character'` or `'subword'`.
            vocabulary_size: The most tokens to keep, with the two reserved ones. Every id is below it.
            min_count: Leave out the tokens that occur less often.
            lowercase: Ignore letter case.
            pretrained: A tokenizer to use as it is, in place of the options above: a `tokenizer.json`, its folder,
                or the name of a model on the Hugging Face Hub.
            dst: As many other components for the results. By default they replace their sources.

        Returns:
            A new pipeline with the step. Unless it is pretrained, it must be fitted, with `fit`.

        Examples:
            >>> words = Pipeline().tokenize("text", dst="ids").fit(Dataset.from_arrays(text=["to be or not to be"]))
            >>> words(text="To be happy").ids[0].tolist()
            [3, 2, 1]
        """
        links = _each_alone(src, dst)
        options = {"method": method, "vocabulary_size": vocabulary_size, "min_count": min_count, "lowercase": lowercase}
        if pretrained is None:
            return self._add(FittedStep("tokenize", links, options))
        defaults = inspect.signature(DataBuilder.tokenize).parameters
        for name, value in options.items():
            if isinstance(value, Expression) or value != defaults[name].default:
                raise TypeError(f"A pretrained tokenizer is used as it is, so it takes no `{name}`.")
        fitted = (Tokenization.from_pretrained(pretrained),) * len(links)
        # Its folder may be private, and the step's options are saved.
        return self._add(FittedStep("tokenize", links, {"pretrained": PurePath(pretrained).name}, fitted))

    def pad_sequences(
        self,
        src: Names,
        maxlen: Count = None,
        *,
        minlen: Value[int] = 8,
        padding: Value[Side] = "post",
        truncating: Value[Side] = "post",
        value: Value[float] | None = None,
        mask: Names | None = None,
        dst: Names | None = None,
    ) -> Self:
        """Pad a batch's sequences to one length: `minlen`, doubled until the longest of them fits.

        Args:
            src: A component with a sequence of numbers or of vectors for each item, or a list of them.
            maxlen: The greatest length. Longer sequences are cut.
            minlen: The least length. If it equals `maxlen`, every batch has that length.
            padding: `'post'` to pad at the end, or `'pre'` at the start.
            truncating: `'post'` to cut off the end, or `'pre'` the start.
            value: What to pad with. By default it is 0, or the padding token of a pretrained tokenizer.
            mask: As many components for the masks, which are false where there is padding.
            dst: As many other components for the results. By default they replace their sources.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> Pipeline().pad_sequences("ids", maxlen=3)(ids=[[5], [6, 7, 8, 9]]).ids.tolist()
            [[5, 0, 0], [6, 7, 8]]
        """
        sources = _names(src)
        destinations, masks = (
            _one_for_each(sources, dst or sources, "dst"),
            _one_for_each(sources, mask, "mask") if mask else (),
        )
        options = {"maxlen": maxlen, "minlen": minlen, "padding": padding, "truncating": truncating, "value": value}
        return self._add(PadSequences(sources, destinations, masks, options))

    def get_statistics(self, name: str) -> dict[str, Any]:
        """Read what the fitted steps have learnt about a column.

        Args:
            name: The `src` or the `dst` of a fitted step.

        Returns:
            A dict with the `mean` and `scale` of `standardize`, the `categories` of `encode`, the `fill_value` of
            `impute`, the `transformer` of `transform`, and the `vocabulary` of `tokenize`.

        Examples:
            >>> Pipeline().encode("colour").fit(Dataset.from_arrays(colour=["red", "blue"])).get_statistics("colour")
            {'categories': ['blue', 'red']}
        """
        return fitting.statistics(self._plan, name)

    def dump(self, dst: Path, fmt: str | None = None, components: Names | None = None, **options: Data) -> Self:
        """Write components as the columns of one table, which appears when the run ends.

        Args:
            dst: The file, or for images the folder.
            fmt: The format, if the file's extension does not tell. `'image'` writes a file for each image.
            components: The components to write. By default, all.
            **options: For images, the options of `ImagesBatch.dump`.

        Returns:
            A new pipeline with the step.
        """
        return self._add(Dump(dst, fmt, None if components is None else _names(components), options))

    def join(self, *pipelines: Source) -> Self:
        """Pass the next action, as its first arguments, other pipelines' batches of the same ids.

        Args:
            *pipelines: Pipelines with datasets, or datasets.

        Returns:
            A new pipeline with the step.
        """
        return self._add(Join(pipelines))

    def merge(
        self,
        *pipelines: Source,
        fn: Function | None = None,
        components: Names | None = None,
        batch_class: type[Batch] | None = None,
    ) -> Self:
        """Add to each batch the items of other pipelines' next batches.

        Args:
            *pipelines: Pipelines with datasets, or datasets.
            fn: A function from the list of batches to one batch, in place of the batch class's `merge`.
            components: The components to keep. By default, all.
            batch_class: The class of the new batches. By default, that of the old ones.

        Returns:
            A new pipeline with the step.
        """
        return self._add(Merge(pipelines, fn, _given(components=components, batch_class=batch_class)))

    def rebatch(
        self,
        batch_size: Value[int],
        merge: Function | None = None,
        components: Names | None = None,
        batch_class: type[Batch] | None = None,
    ) -> Self:
        """Give the later steps batches of another size.

        Args:
            batch_size: The new size.
            merge: A function to use in place of the batch class's `merge`.
            components: The components to keep. By default, all.
            batch_class: The class of the new batches. By default, that of the old ones.

        Returns:
            A new pipeline with the step.
        """
        return self._add(Rebatch(batch_size, merge, _given(components=components, batch_class=batch_class)))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _names(columns: Any) -> tuple[str, ...]:
    names = (columns,) if isinstance(columns, str | Expression) else tuple(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"Expected the name of a column or a list of names, found {columns!r}.")
    return tuple(map(str, names))


def _one_for_each(sources: tuple[str, ...], given: Names, option: str) -> tuple[str, ...]:
    if len(names := _names(given)) != len(sources):
        advice = "To join columns, use `stack`."
        raise ValueError(f"Expected a `{option}` for each of {list(sources)}, found {given!r}. {advice}")
    return names


def _each_alone(src: Names, dst: Names | None) -> tuple[Any, ...]:
    sources = _names(src)
    destinations = _one_for_each(sources, sources if dst is None else dst, "dst")
    return tuple(((source,), (destination,)) for source, destination in zip(sources, destinations, strict=True))
