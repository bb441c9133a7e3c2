"""A dataset: an index, a batch class, and perhaps the data."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from batchflow_lite.data.batch import Batch, declared_for, refuse_reserved
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.sources import Column, as_array, check_paired, read_source
from batchflow_lite.data.splits import Splittable
from batchflow_lite.data.table_sources import open_table
from batchflow_lite.display.completion import offer
from batchflow_lite.errors import check_names
from batchflow_lite.rows import Named

if TYPE_CHECKING:
    from batchflow_lite.pipeline import Pipeline
    from batchflow_lite.tables.reading import SourceTable


class Dataset(Splittable):
    """Items to be split into batches.

    Args:
        index: A size, a sequence of unique ids, or a `DatasetIndex`.
        batch_class: The class of its batches.
        preloaded: Data for every batch, in any form that `Batch.load` takes. It is never changed.
        attributes: Anything else to keep on the dataset and its parts, for `D('name')`.
    """

    def __init__(self, index: Any, batch_class: type[Batch] = Batch, preloaded: Any = None, **attributes: Any) -> None:
        if not (isinstance(batch_class, type) and issubclass(batch_class, Batch)):
            raise TypeError(f"Expected a subclass of Batch as `batch_class`, found {batch_class!r}.")
        for name, value in attributes.items():
            if isinstance(value, type) and issubclass(value, Batch) and batch_class is Batch:
                raise TypeError(f"Found a batch class as {name!r}. Did you mean 'batch_class'?")
        self.index = index if isinstance(index, DatasetIndex) else DatasetIndex(index)
        self.batch_class = batch_class
        self.preloaded = preloaded
        self.columns: dict[str, Column] = {}
        if preloaded is not None:
            self.columns = read_source(preloaded, None, declared_for(batch_class, preloaded), self.index)
            offer("B", self.columns)
        #: Where the rows came from, for a dataset that was read from a table.
        self.table: SourceTable | None = None
        self._own_pipeline: Pipeline | None = None
        self._forget_parts()
        self.__dict__.update(attributes)

    @classmethod
    def from_arrays(cls, /, *, batch_class: type[Batch] = Batch, **arrays: Any) -> Self:
        """A dataset with a component for each named array. Its ids are the row numbers."""
        if not arrays:
            raise TypeError("Name at least one array: Dataset.from_arrays(features=x, labels=y).")
        return cls._of_columns(arrays, batch_class)

    @classmethod
    def from_table(cls, source: Any, /, *, batch_class: type[Batch] = Batch, **options: Any) -> Self:
        """A dataset with a component for each column of a table. Its ids are the rows' numbers, from 0.

        What has one reading needs no option. What could be read in two ways is refused, with the option that
        settles it. If the fault is in the values of one column, the error comes when that column is read.

        Args:
            source: A CSV, TSV, Parquet, JSON Lines or xlsx file, a glob or a list of them, a folder of Parquet
                files, or a pandas, Polars or Arrow table.
            batch_class: The class of its batches.
            options: `columns`, `types`, `missing`, `dropna`, `decimal`, `thousands`, `strip`, `date_format`,
                `delimiter`, `encoding`, `sheet`, `header`, `skip`, `skip_rows`, `skip_footer`, `fmt` and `cache`.
        """
        table = open_table(source, options)
        dataset = cls._of_columns(table.columns, batch_class)
        dataset.table = table
        return dataset

    @classmethod
    def _of_columns(cls, arrays: dict[str, Any], batch_class: type[Batch]) -> Self:
        refuse_reserved(arrays)
        name, first = next(iter(arrays.items()))
        arrays[name] = first if hasattr(first, "iloc") else as_array(name, first)
        return cls(len(arrays[name]), batch_class).with_columns(arrays)

    @classmethod
    def from_folders(
        cls, path: Any, /, *, classes: Sequence[str] | None = None, pattern: str | None = None, batch_class: Any = None
    ) -> Self:
        """A dataset of the files in a folder for each class, with `labels` and, on the dataset, their `classes`.

        If `path` holds folders such as `train` and `test`, they become its parts. Classes are numbered over all
        such folders, also when `path` is one of them, so a class that one lacks changes no label.

        Args:
            path: The folder.
            classes: The names of the classes, in the order of their numbers. By default they are sorted.
            pattern: Which files of a class folder to take, such as `'*.wav'`. By default, the images at any depth.
            batch_class: The class of its batches. For images it is `ImagesBatch`.
        """
        from batchflow_lite.data.files import scan_class_folders

        if batch_class is None and pattern is None:
            from batchflow_lite.images.batch import ImagesBatch

            batch_class = ImagesBatch
        index, labels, names, parts = scan_class_folders(path, classes, pattern)
        dataset = cls(index, batch_class or Batch, classes=names).with_columns({"labels": labels})
        vars(dataset).update({name: dataset._subset_at(positions) for name, positions in parts.items()})
        return dataset

    @classmethod
    def from_dataset(cls, dataset: Self, index: Any, batch_class: type[Batch] | None = None) -> Self:
        """The part of a dataset with these ids, perhaps with another batch class."""
        subset = dataset.create_subset(index)
        subset.batch_class = batch_class or dataset.batch_class
        return subset

    def with_columns(self, arrays: Mapping[str, Any]) -> Self:
        """A copy, not split, with these components too. Each has a row for every item of the whole dataset."""
        extended = self._with_index(self.index)
        extended.preloaded = arrays if self.preloaded is None else self.preloaded
        extended.columns = self.columns | read_source(arrays, list(arrays), (), self.index)
        offer("B", arrays)
        check_paired(list(extended.columns.values()), self.index.root)
        return extended

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_own_pipeline": None}

    def copy(self) -> Self:
        """A dataset of the same items, data and parts, with its own position in them."""
        return copy.copy(self)

    @property
    def data(self) -> Any:
        """The preloaded components of these items, as a tuple that also has them by name."""
        return Named({name: column.take(self.index.positions) for name, column in self.columns.items()})

    def __getattr__(self, name: str) -> Any:
        """A preloaded component of these items."""
        if name in vars(self).get("columns", ()):
            return self.columns[name].take(self.index.positions)
        return super().__getattr__(name)

    @property
    def indices(self) -> np.ndarray:
        """The ids of the items."""
        return self.index.indices

    @property
    def size(self) -> int:
        """The number of items."""
        return len(self.index)

    @property
    def p(self) -> Pipeline:
        """A new, empty pipeline on this dataset."""
        return self.pipeline()

    def pipeline(self, config: Any = None) -> Pipeline:
        """A new, empty pipeline on this dataset, with a config."""
        from batchflow_lite.pipeline import Pipeline

        return Pipeline(self, config)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        components = ", ".join(dict.fromkeys((*self.batch_class.components, *self.columns))) or "no components"
        unreadable = ", ".join(name for name, column in self.columns.items() if column.error)
        return (
            f"<{type(self).__name__} of {len(self)} items: {components}{unreadable and f'; unreadable: {unreadable}'}>"
        )

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self.columns})

    def _repr_html_(self) -> str:
        from batchflow_lite.data.views import show_dataset

        return show_dataset(self)

    def create_subset(self, ids: Any) -> Self:
        """The dataset of these ids. It shares this one's data."""
        return self._with_index(self.index.create_subset(ids))

    def create_batch(self, ids: Any, pos: bool = False) -> Batch:
        """The batch of these ids, or with `pos=True` of the items at these positions."""
        return self.batch_class(self.index.create_batch(ids, pos), dataset=self)

    def gen_batch(self, *args: Any, **options: Any) -> Iterator[Batch]:
        """Yield batches. See `Pipeline.gen_batch`."""
        return self._iterating().gen_batch(*args, **options)

    def next_batch(self, *args: Any, **options: Any) -> Batch:
        """The next batch. See `Pipeline.next_batch`."""
        return self._iterating().next_batch(*args, **options)

    def reset(self, what: str = "iter") -> None:
        """Start `gen_batch` and `next_batch` from the beginning."""
        self._iterating().reset(what)

    def _iterating(self) -> Pipeline:
        if self._own_pipeline is None:
            self._own_pipeline = self.p
        return self._own_pipeline

    def _subset_at(self, positions: np.ndarray) -> Self:
        return self._with_index(self.index._subset_at(positions))

    def _with_index(self, index: DatasetIndex) -> Self:
        subset = copy.copy(self)
        subset.index = index
        subset._forget_parts()
        return subset

    def _labels(self, labels: Any, option: str) -> np.ndarray:
        if isinstance(labels, str):
            check_names("component", [labels], self.columns)
            return self.columns[labels].take(self.index.positions)
        return self.index._labels(labels, option, self.columns.values())
