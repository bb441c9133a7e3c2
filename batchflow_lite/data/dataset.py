"""A dataset: an index, a batch class, and perhaps the data."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from batchflow_lite.data.batch import Batch, BatchClass, RunContext, as_names, declared_for, refuse_reserved
from batchflow_lite.data.batch_factory import BatchFactory, indexed_batch_factory
from batchflow_lite.data.index import DatasetIndex, Items
from batchflow_lite.data.lazy import LazyArray
from batchflow_lite.data.sources import Column, as_array, check_paired, read_source
from batchflow_lite.data.splits import Splittable
from batchflow_lite.data.table_sources import open_table
from batchflow_lite.data.types import Ids, Labels, Names, Path, Paths, Source
from batchflow_lite.display.completion import offer
from batchflow_lite.errors import check_names
from batchflow_lite.rows import Array, Named

if TYPE_CHECKING:
    from batchflow_lite.data.series.dataset import WindowDataset
    from batchflow_lite.pipeline import Pipeline
    from batchflow_lite.tables.reading import SourceTable

_OWN_ATTRIBUTES = ("index", "batch_class", "preloaded", "columns", "table", "train", "test", "validation")


class Dataset(Splittable):
    """Items to be split into batches.

    Args:
        index: A size, a sequence of unique ids, or a `DatasetIndex`.
        batch_class: The class of its batches.
        preloaded: Data for every batch, in any form that `Batch.load` takes. It is never changed.
        **attributes: Anything else to keep on the dataset and its parts, for `D('name')`.

    Examples:
        >>> Dataset(3, preloaded={"x": np.array([10, 20, 30])}).next_batch(2).x
        array([10, 20])
    """

    #: For a dataset of windows, the components whose second axis is time, each with its number of steps.
    time_steps: Mapping[str, int] = {}

    def __init__(
        self, index: Items, batch_class: type[Batch] = Batch, preloaded: Source = None, **attributes: object
    ) -> None:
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
    def from_arrays(cls, /, *, batch_class: type[Batch] = Batch, **arrays: Array) -> Self:
        """Make a dataset with a component for each named array.

        Args:
            batch_class: The class of its batches.
            **arrays: The components, each with a row for each item. HDF5 and Zarr arrays and sparse matrices are read
                a batch at a time.

        Returns:
            A dataset whose ids are the row numbers.

        Examples:
            >>> Dataset.from_arrays(features=np.zeros((4, 2)), labels=[0, 1, 0, 1])
            <Dataset of 4 items: features, labels>
        """
        if not arrays:
            raise TypeError("Pass at least one array by name, as in Dataset.from_arrays(features=x, labels=y).")
        return cls._of_columns(arrays, batch_class)

    @classmethod
    def from_table(cls, source: Source | Paths, /, *, batch_class: type[Batch] = Batch, **options: object) -> Self:
        """Make a dataset with a component for each column of a table.

        Types and formats are inferred. An ambiguous value raises an error that names the option to give. If the
        fault is in the values of one column, the error comes when that column is read.

        Args:
            source: A CSV, TSV, Parquet, JSON Lines or xlsx file, a glob or a list of them, a folder of Parquet files,
                or a pandas, Polars, Arrow or Hugging Face table. Text files may be compressed.
            batch_class: The class of its batches.
            **options: `columns`, `types`, `missing`, `dropna`, `decimal`, `thousands`, `strip`, `date_format`,
                `delimiter`, `encoding`, `sheet`, `header`, `skip`, `skip_rows`, `skip_footer`, `fmt` and `cache`.

        Returns:
            A dataset whose ids are the row numbers, from 0.

        Examples:
            >>> Dataset.from_table({"city": ["Oslo", "Lima"], "price": [3.5, 2.0]}).price
            array([3.5, 2. ])
        """
        table = open_table(source, options)
        dataset = cls._of_columns(table.columns, batch_class)
        dataset.table = table
        return dataset

    @staticmethod
    def from_batches(
        source: Callable[[], Iterable[object]] | Iterable[object],
        /,
        components: Names = None,
        *,
        batch_class: type[Batch] = Batch,
    ) -> Dataset:
        """Make a dataset of a stream of batches. It has no index, so it cannot be split, shuffled or resumed.

        Args:
            source: A function that returns an iterator of batches, a `tf.data.Dataset` or a PyTorch `DataLoader`.
                Each pass over it is an epoch. A batch is a dict of arrays, a tuple of arrays or a DataFrame.
            components: The names of a tuple's arrays, or the keys to keep of a dict. By default, those of the
                batch class.
            batch_class: The class of its batches.

        Returns:
            A dataset whose runs keep the stream's own batches, unless they are given a `batch_size`.

        Examples:
            >>> Dataset.from_batches(lambda: ({"x": [n, n + 1]} for n in (0, 10))).p.collect(B.x)
            array([ 0,  1, 10, 11])
        """
        from batchflow_lite.data.streams.dataset import StreamDataset
        from batchflow_lite.data.streams.source import Stream

        return StreamDataset(Stream(source, as_names(components) or batch_class.components), batch_class)

    @classmethod
    def _of_columns(cls, arrays: dict[str, Any], batch_class: type[Batch]) -> Self:
        refuse_reserved(arrays)
        name, first = next(iter(arrays.items()))
        arrays[name] = first if hasattr(first, "iloc") else as_array(name, first)
        return cls(len(arrays[name]), batch_class).with_columns(arrays)

    @classmethod
    def from_folders(
        cls,
        path: Path,
        /,
        *,
        classes: Sequence[str] | None = None,
        pattern: str | None = None,
        batch_class: BatchClass = None,
    ) -> Self:
        """A dataset of the files in a folder for each class, with `labels` and, on the dataset, their `classes`.

        If `path` holds folders such as `train` and `test`, they become its parts. Classes are numbered over all
        such folders, also when `path` is one of them, so a class that one lacks changes no label.

        Args:
            path: The folder.
            classes: The names of the classes, in the order of their numbers. By default they are sorted.
            pattern: Which files of a class folder to take, such as `'*.wav'`. By default, the images at any depth.
            batch_class: The class of its batches. For images it is `ImagesBatch`.

        Returns:
            A dataset whose ids are the files' paths from `path`.

        Examples:
            >>> from pathlib import Path
            >>> for name in ("cat", "dog"):
            ...     Path("sounds", name).mkdir(parents=True)
            ...     Path("sounds", name, "1.wav").touch()
            >>> Dataset.from_folders("sounds", pattern="*.wav").classes
            ['cat', 'dog']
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
    def from_dataset(cls, dataset: Self, index: DatasetIndex | Ids, batch_class: BatchClass = None) -> Self:
        """Take some items of a dataset.

        Args:
            dataset: The dataset.
            index: The ids of the items.
            batch_class: The class of its batches. By default, that of `dataset`.

        Returns:
            A dataset that shares the other's data.
        """
        subset = dataset.create_subset(index)
        subset.batch_class = batch_class or dataset.batch_class
        return subset

    def with_columns(self, arrays: Mapping[str, Any]) -> Self:
        """Add components.

        Args:
            arrays: The components by name, each with a row for every item of the whole dataset.

        Returns:
            A copy of this dataset, not split, with these components too.
        """
        extended = self._with_index(self.index)
        extended.preloaded = arrays if self.preloaded is None else self.preloaded
        extended.columns = self.columns | read_source(arrays, list(arrays), (), self.index)
        offer("B", arrays)
        check_paired(list(extended.columns.values()), self.index.root)
        return extended

    def windows(
        self,
        length: int,
        *,
        horizon: int | None = None,
        targets: Mapping[str, str] | str | None = None,
        stride: int = 1,
        gap: int = 0,
        groups: Labels = None,
        time: Labels = None,
        breaks: bool = False,
        ffill: Names | bool = False,
        dropna: Names | bool = False,
    ) -> WindowDataset:
        """Make a dataset whose items are windows of consecutive rows. They are gathered when a batch is made.

        Args:
            length: The number of rows in a window. Each component gets the shape `(items, length, ...)`.
            horizon: How many rows the targets have, which is one by default.
            targets: A dict from new names to the columns whose rows after the window they hold. A single column's
                name makes the component `targets`.
            stride: The number of rows from the start of one window to the start of the next.
            gap: The number of rows between a window and its targets.
            groups: The column that tells several series apart, or a label for each row. No window crosses a group.
            time: The column of dates or numbers that orders the rows, or a time for each row. Rows that are out of
                order, repeated or missing then raise an error.
            breaks: Start a new series at such a row, instead of raising an error.
            ffill: The columns whose missing values take the previous value of their series, or `True` for all.
                Targets are never filled.
            dropna: Leave out the windows that have a missing value in these components, or in any with `True`.

        Returns:
            A dataset whose `split` and `cv_split` go in time. Its ids number the windows from 0.

        Examples:
            >>> days = Dataset.from_arrays(sales=[3, 4, 5, 6]).windows(2, targets={"tomorrow": "sales"})
            >>> days.sales.tolist(), days.tomorrow.tolist()
            ([[3, 4], [4, 5]], [[5], [6]])
        """
        from batchflow_lite.data.series.dataset import make_windows
        from batchflow_lite.data.series.order import Series

        sizes = {"length": length, "horizon": horizon, "stride": stride, "gap": gap}
        return make_windows(self, Series.of(self, groups, time, breaks), sizes, targets, ffill, dropna)

    def __getstate__(self) -> dict[str, Any]:
        state = self.__dict__ | {"_own_pipeline": None}
        if any(isinstance(column.values, LazyArray) for column in self.columns.values()):
            # An open file cannot be pickled, and its reader can.
            state["preloaded"] = {name: column.values for name, column in self.columns.items()}
        return state

    def copy(self) -> Self:
        """Copy the dataset, without copying its data.

        Returns:
            A dataset of the same items, data and parts, with its own position in them.
        """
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

    def pipeline(self, config: Mapping[str, object] | None = None) -> Pipeline:
        """Start a pipeline on this dataset.

        Args:
            config: The values that `C` reads.

        Returns:
            A new, empty pipeline.
        """
        from batchflow_lite.pipeline import Pipeline

        return Pipeline(self, config)

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        components = ", ".join(dict.fromkeys((*self.batch_class.components, *self.columns))) or "no components"
        unreadable = ", ".join(name for name, column in self.columns.items() if column.error)
        components += f"; unreadable: {unreadable}" if unreadable else ""
        return f"<{type(self).__name__} of {len(self)} items: {components}>"

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self.columns})

    def _repr_html_(self) -> str:
        from batchflow_lite.data.views import show_dataset

        return show_dataset(self)

    def create_subset(self, ids: DatasetIndex | Ids) -> Self:
        """Take some of the items.

        Args:
            ids: The ids of the items, in the order wanted.

        Returns:
            A dataset that shares this one's data.
        """
        return self._with_index(self.index.create_subset(ids))

    def create_batch(self, ids: DatasetIndex | Ids | Hashable, pos: bool = False) -> Batch:
        """Make one batch.

        Args:
            ids: The ids of the items, in the order wanted.
            pos: Whether `ids` are positions in this dataset.

        Returns:
            The batch of these items.
        """
        return self.batch_class(self.index.create_batch(ids, pos), dataset=self)

    def gen_batch(self, *args: Any, **options: Any) -> Iterator[Batch]:
        """The same as `Pipeline.gen_batch`, for a pipeline with no steps."""
        return self._iterating().gen_batch(*args, **options)

    def next_batch(self, *args: Any, **options: Any) -> Batch:
        """The same as `Pipeline.next_batch`, for a pipeline with no steps."""
        return self._iterating().next_batch(*args, **options)

    def reset(self, what: str = "iter") -> None:
        """Start `gen_batch` and `next_batch` from the beginning.

        Args:
            what: `'iter'`, as for `Pipeline.reset`.
        """
        self._iterating().reset(what)

    def _iterating(self) -> Pipeline:
        if self._own_pipeline is None:
            self._own_pipeline = self.p
        return self._own_pipeline

    def _attributes(self) -> dict[str, Any]:
        """Those that users have set."""
        return {name: each for name, each in vars(self).items() if name[0] != "_" and name not in _OWN_ATTRIBUTES}

    def _for_workers(self) -> Self:
        """What a process that prefetches needs of this dataset."""
        return self

    def _first_items(self, count: int) -> Any:
        """What the batch factory takes to make a batch of them."""
        return self.index.positions[:count]

    def _batch_factory(self, batch_class: type[Batch], run: RunContext) -> BatchFactory:
        return indexed_batch_factory(self, batch_class, run)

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
