"""A batch: some items of a dataset, with their components."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from batchflow_lite.data.actions import action
from batchflow_lite.data.index import DatasetIndex, Items
from batchflow_lite.data.sources import Column, count_rows, read_source
from batchflow_lite.data.table_sources import table_source
from batchflow_lite.data.types import Ids, Names, Source
from batchflow_lite.display.completion import offer
from batchflow_lite.errors import check_names, unknown
from batchflow_lite.parallel.ordering import Unavailable
from batchflow_lite.rng import fresh_seed, stream
from batchflow_lite.rows import Named, join_rows
from batchflow_lite.tables.options import FORMATS, is_table_path

if TYPE_CHECKING:
    from batchflow_lite.data.dataset import Dataset

Value = TypeVar("Value")
AnyBatch = TypeVar("AnyBatch", bound="Batch")

MAX_SOURCES_KEPT = 8
_reading = threading.RLock()

#: While a parallel action works on one item, the function that gives that item's generator.
item_random: ContextVar[Callable[[], np.random.Generator] | None] = ContextVar("item_random", default=None)


@dataclass(eq=False)
class RunContext:
    """What the batches of one run share."""

    seed: int
    pipeline: Any = None
    dataset: Any = None
    first_batch: int = 0
    total: int | None = None
    batch_sizes: tuple[int, ...] = ()
    has_buckets: bool = False
    #: The error of a step that ran late. It names its own batch, not the current one when it was raised.
    deferred_error: Exception | None = None
    _sources: dict[Any, tuple[Any, dict[str, Column]]] = field(default_factory=dict)

    def read(self, source: Any, how: Any, read: Callable[[], dict[str, Column]]) -> dict[str, Column]:
        """`read()`, remembered so that an action that loads does not read its source for each batch."""
        parts = dict(source) if isinstance(source, Mapping) else dict(enumerate(_as_tuple(source)))
        identity = [(name, part if isinstance(part, str | os.PathLike) else id(part)) for name, part in parts.items()]
        key = tuple(identity), how
        with _reading:
            if key not in self._sources:
                if len(self._sources) == MAX_SOURCES_KEPT:
                    del self._sources[next(iter(self._sources))]
                self._sources[key] = parts, read()  # `parts` keeps the ids in use
            return self._sources[key][1]


class _Derived(Generic[Value]):
    """A property that is overridden by a component of the same name, such as a column called `size`."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, batch: Batch | None, owner: type) -> Value:
        return self if batch is None else self._compute(batch)  # type: ignore[return-value]


class Batch:
    """Some items of a dataset. Subclasses name their `components` and define `@action` methods.

    A component is an attribute that holds a row for each item. It is the batch's own copy, taken from the
    dataset when first read, so actions may change it in place.

    Args:
        index: The items: an index, a size or their ids.
        dataset: The dataset that its components come from.
        pipeline: The `Pipeline` that is running it.
        preloaded: Its data, in any form that `load` takes.

    Examples:
        >>> batch = Batch(2, preloaded={"x": np.array([10, 20])})
        >>> batch.x
        array([10, 20])
    """

    components: tuple[str, ...] = ()
    #: The `src`, `dst`, `target` and other options that `apply_parallel` has unless it is given them.
    apply_defaults: ClassVar[Mapping[str, Any]] = {}

    #: How few arrays may be given for the first components, leaving the others empty. By default, all are needed.
    _fewest_components: ClassVar[int | None] = None

    # Public names belong to users' components, so the library's own state is underscored.
    _whole: DatasetIndex
    _positions: np.ndarray
    _columns: Mapping[str, Column]
    _run: RunContext
    _number: int
    _index: DatasetIndex | None = None
    _random: np.random.Generator | None = None

    def __init_subclass__(cls) -> None:
        if not isinstance(cls.components, property):
            cls.components = as_names(cls.components)
            offer("B", cls.components)
        for name, member in list(vars(cls).items()):
            if hasattr(member, "for_one_item"):  # BatchFlow's way to call an `@apply_parallel` method from another
                setattr(cls, f"_{name}_", member.for_one_item)

    def __init__(
        self, index: Items, dataset: Dataset | None = None, pipeline: object = None, preloaded: Source = None
    ) -> None:
        self._index = self._whole = index if isinstance(index, DatasetIndex) else DatasetIndex(index)
        self._positions = self._whole.positions
        self._run = RunContext(fresh_seed(), pipeline, dataset)
        self._number = 0
        self._columns = {} if dataset is None or preloaded is not None else dataset.columns
        declare(self, tuple(self._columns))
        take_shadowed(self)
        if preloaded is not None:
            Batch.load(self, src=preloaded)

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if "_columns" not in state:  # not initialised yet, as while unpickling
            raise AttributeError(name)
        column = state["_columns"].get(name)
        if column is not None:
            value = state[name] = column.take(state["_positions"])
            return value
        if "_data" in state and name in self.components:
            return state["_data"][name if isinstance(state["_data"], Mapping) else self.components.index(name)]
        if hasattr(type(self), name):  # a property raised AttributeError: show that, not a wrong hint
            return object.__getattribute__(self, name)
        if name in self.components:
            return None
        known = [*self.components, *(each for each in state if not each.startswith(("_", "components")))]
        raise AttributeError(unknown(f"component of {type(self).__name__}", name, known))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, item: Any) -> Item:
        """The item with this id (or these ids), whose attributes read and write its rows."""
        return Item(self, index_of(self).get_pos(item))

    def __setitem__(self, item: Any, values: Sequence[Any]) -> None:
        row = index_of(self).get_pos(item)
        for name, value in zip(self.components, values, strict=True):
            getattr(self, name)[row] = value

    def __iter__(self) -> Iterator[Item]:
        return (Item(self, row) for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} items: {', '.join(self.components) or 'no components'}>"

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *self.components})

    def _repr_html_(self) -> str:
        from batchflow_lite.data.views import show_batch

        return show_batch(self)

    @classmethod
    def _for_display(cls, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        """The first rows of each component, as cells of a notebook's table."""
        return rows

    def __getstate__(self) -> dict[str, Any]:
        """A pickled batch carries its own rows, and not its dataset or pipeline."""
        index = index_of(self).detached()
        own = {name: getattr(self, name) for name, column in self._columns.items() if not column.error}
        unreadable = {name: column for name, column in self._columns.items() if column.error}
        absent = None if self._run.pipeline is None else Unavailable()
        run = RunContext(self._run.seed, absent, first_batch=self._run.first_batch, total=self._run.total)
        place = {"_whole": index, "_index": index, "_positions": index.positions}
        return self.__dict__ | own | place | {"_columns": unreadable, "_run": run}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        shared = ("_whole", "_columns", "_run", "_index")
        twin.__dict__.update({key: copy.deepcopy(each, memo) for key, each in vars(self).items() if key not in shared})
        return twin

    @_Derived
    def index(self) -> DatasetIndex:
        """The index of this batch's items."""
        return index_of(self)

    @_Derived
    def indices(self) -> np.ndarray:
        """The ids of this batch's items."""
        return index_of(self).indices

    @_Derived
    def size(self) -> int:
        """The number of items."""
        return len(self._positions)

    @_Derived
    def iteration(self) -> int:
        """The batch's number in its run, from 1."""
        return iteration_of(self)

    @_Derived
    def random(self) -> np.random.Generator:
        """A generator fixed by the run's seed and the batch's number. In a parallel action, each item has its own."""
        return random_of(self)

    @_Derived
    def pipeline(self) -> Any:
        """The pipeline that is running this batch."""
        return self._run.pipeline

    @_Derived
    def dataset(self) -> Any:
        """The dataset that this batch came from."""
        return self._run.dataset

    @_Derived
    def data(self) -> Any:
        """The components, as a tuple that also has them by name; or what a `load` of your own put in `_data`."""
        if "_data" in self.__dict__:
            return self._data
        return Named({name: getattr(self, name) for name in self.components})

    @_Derived
    def items(self) -> list[Item]:
        """The items, in order."""
        return list(self)

    @_Derived
    def array_of_nones(self) -> np.ndarray:
        """An array of objects with a place for each item."""
        return np.full(len(self), None)

    @classmethod
    def from_data(cls, index: DatasetIndex | Ids | None = None, data: Source = None) -> Self:
        """Make a batch from data.

        Args:
            index: The ids of the items. By default they are the row numbers.
            data: The data, in any form that `load` takes.

        Returns:
            A new batch.
        """
        return cls(count_rows(data) if index is None else index, preloaded=data)

    @classmethod
    def merge(
        cls,
        batches: Sequence[Batch],
        batch_size: int | None = None,
        components: Names = None,
        batch_class: BatchClass = None,
    ) -> tuple[Batch, Batch | None]:
        """Join the items of several batches.

        Args:
            batches: The batches, in order.
            batch_size: How many items the first result takes. By default, all.
            components: The components to keep. By default, all.
            batch_class: The class of the results. By default, this one.

        Returns:
            A batch of the first `batch_size` items, and a batch of the others or `None`.
        """
        from batchflow_lite.data.merging import merge

        return merge(batch_class or cls, batches, batch_size, as_names(components))

    @classmethod
    def merge_component(cls, component: str, data: Sequence[Any]) -> Any:
        """Join one component of several batches. Override it for a component that is not a row for each item.

        Args:
            component: Its name.
            data: Its value in each batch.

        Returns:
            Its value in the merged batch.
        """
        return join_rows(data)

    def as_dataset(self) -> Dataset:
        """Make a dataset of this batch's items.

        Returns:
            A dataset with the components as they are now.
        """
        from batchflow_lite.data.dataset import Dataset

        ids = index_of(self).indices
        rows = {name: dict(zip(ids.tolist(), values, strict=True)) for name, values in filled(self)}
        return Dataset(ids, type(self)).with_columns(rows)

    def deepcopy(self) -> Self:
        """Copy the batch.

        Returns:
            A batch with copies of the components.
        """
        return copy.deepcopy(self)

    def run_once(self, *args: object, **kwargs: object) -> list[Any]:
        """An `init` for `inbatch_parallel` that makes one call for the whole batch.

        Args:
            *args: Ignored.
            **kwargs: Ignored.

        Returns:
            The arguments of that call, which are none.
        """
        return [[]]

    def get_errors(self, results: Iterable[Any]) -> list[Exception] | None:
        """Find the items that failed.

        Args:
            results: What a `post` function receives.

        Returns:
            The errors among them, or `None`.
        """
        from batchflow_lite.data.items import errors_among

        return errors_among(results) or None

    def get(self, item: Hashable | Ids = None, component: str | None = None) -> Any:
        """Look up an item, a component, or both.

        Args:
            item: An id, or several.
            component: A component's name.

        Returns:
            The item, the component, or that item's row of that component.
        """
        holder = self if item is None else self[item]
        return holder if component is None else getattr(holder, component)

    def get_pos(self, *args: Hashable | Ids) -> Any:
        """Find an item in this batch.

        Args:
            *args: Its id, or BatchFlow's `data, component, id`.

        Returns:
            Its row.
        """
        return index_of(self).get_pos(args[-1])

    @action(pure=True)
    def add_components(self, components: str | Sequence[str], init: object = None) -> Self:
        """Add components to this batch.

        Args:
            components: A name, or several.
            init: The value, or a value for each name. It is copied.

        Returns:
            This batch.
        """
        names = as_names(components)
        values: Any = [init] * len(names) if init is None or isinstance(components, str) else init
        if len(values) != len(names):
            raise ValueError(f"Expected a value for each of {names}, found {len(values)} values.")
        for name, value in zip(names, values, strict=True):
            if name in self.components or name in self.__dict__ or hasattr(type(self), name):
                raise ValueError(f"The batch already has a component or an attribute called {name!r}.")
            set_component(self, name, copy.deepcopy(value))
        return self

    @action(pure=True)
    def load(
        self, src: Source = None, fmt: str | None = None, dst: Names = None, components: Names = None, **options: object
    ) -> Self:
        """Fill components with this batch's rows of a source.

        Args:
            src: An array, a tuple or dict of arrays, a DataFrame, a `.npy` file or a table's file.
            fmt: The file's format, if its extension does not show it.
            dst: The components to fill. By default they are those of the batch class.
            components: The same as `dst`.
            **options: For a table, the options of `Dataset.from_table`, and `index_col` to match its rows to ids.

        Returns:
            This batch.
        """
        return attach(self, load_columns(self._run, type(self), self._whole, src, fmt, dst, components, **options))

    @action
    def apply_parallel(self, func: Callable[..., Any], *args: object, **options: object) -> Self:
        """Apply a function to each item of a component.

        Args:
            func: It takes an item's value, and returns the new one.
            *args: More arguments for `func`.
            **options: Those of the `apply_parallel` decorator, such as `src`, and keywords for `func`.

        Returns:
            This batch.
        """
        from batchflow_lite.data.items import apply_to_items

        return apply_to_items(self, func, args, options)

    @action(pure=True)
    def do_nothing(self, *args: object, **kwargs: object) -> Self:
        """An empty step.

        Args:
            *args: Ignored.
            **kwargs: Ignored.

        Returns:
            This batch.
        """
        return self


BatchClass = type[Batch] | None


class Item:
    """One item of a batch. Its attributes read and write its rows of the batch's components."""

    _batch: Batch
    _row: Any

    def __init__(self, batch: Batch, row: Any) -> None:
        self.__dict__.update(_batch=batch, _row=row)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        values = getattr(self._batch, name)
        return None if values is None else values[self._row]

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self._batch, name)[self._row] = value

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._batch.components)

    def __repr__(self) -> str:
        return f"Item({', '.join(f'{name}={getattr(self, name)!r}' for name in self._batch.components)})"


def load_columns(
    run: RunContext,
    batch_class: type[Batch],
    index: DatasetIndex,
    src: Any = None,
    fmt: str | None = None,
    dst: Any = None,
    components: Any = None,
    **options: Any,
) -> dict[str, Column]:
    """The columns that `Batch.load` takes rows from."""
    if src is None:
        raise TypeError("Give `load` a source: load(src=...).")
    if dst is not None and components is not None:
        raise TypeError("`dst` and `components` mean the same thing. Pass only one of them.")
    check_names("format", [] if fmt is None else [fmt], ["npy", *FORMATS])
    dst, declared = components if dst is None else dst, declared_for(batch_class, src)
    is_table = fmt in FORMATS or (fmt is None and is_table_path(src))
    check_names("argument of load", () if is_table else options, ["src", "fmt", "dst", "components"])

    def read() -> dict[str, Column]:
        if not is_table:
            return read_source(src, dst, declared, index)
        names = as_names(dst) or declared
        columns = table_source(src, names, index, options | {"fmt": fmt})
        return read_source(columns, names or list(columns), (), index)

    return run.read(src, (repr((dst, fmt, options)), declared, index.root), read)


def declared_for(batch_class: type[Batch], source: Any) -> tuple[str, ...]:
    """The components that a source fills if it names none."""
    if batch_class._fewest_components is None or not isinstance(source, tuple | np.ndarray):
        return batch_class.components
    return batch_class.components[: max(len(_as_tuple(source)), batch_class._fewest_components)]


def attach(batch: AnyBatch, columns: Mapping[str, Column]) -> AnyBatch:
    """Fill components with the batch's rows of these columns."""
    for name, column in columns.items():
        set_component(batch, name, column.take(batch._positions))
    return batch


def filled(batch: Batch) -> list[tuple[str, Any]]:
    """The names and values of the components that have been loaded."""
    return [(name, values) for name in batch.components if (values := getattr(batch, name)) is not None]


def set_component(batch: Batch, name: str, value: Any) -> None:
    """Set an attribute, and list it among the components."""
    setattr(batch, name, value)
    if name not in batch.components:
        declare(batch, (name,))


def declare(batch: Batch, names: tuple[str, ...]) -> None:
    """List these names among the components."""
    refuse_reserved(names)
    batch.components = tuple(dict.fromkeys((*batch.components, *names)))


def refuse_reserved(names: Iterable[str]) -> None:
    if reserved := Batch.__annotations__.keys() & names:
        raise ValueError(f"A component cannot be called {reserved.pop()!r}: that name is reserved by Batch.")


def take_shadowed(batch: Batch) -> None:
    """Load now the columns that class attributes hide from `__getattr__`."""
    attach(batch, {name: column for name, column in batch._columns.items() if hasattr(type(batch), name)})


def run_of(batch: Batch) -> RunContext:
    return batch._run


def number_of(batch: Batch) -> int:
    """The batch's number over all of its pipeline's runs, from 0."""
    return batch._number


def positions_in(batch: Batch, index: DatasetIndex) -> np.ndarray | None:
    """The positions of the batch's items in the root of an index, or `None` if they are not from there."""
    return batch._positions if batch._whole.root is index.root else None


def index_of(batch: Batch) -> DatasetIndex:
    """`batch.index`, whatever its components are called."""
    if batch._index is None:
        batch._index = batch._whole.at_root_positions(batch._positions)
    return batch._index


def random_of(batch: Batch) -> np.random.Generator:
    """`batch.random`, whatever its components are called."""
    if (of_item := item_random.get()) is not None:
        return of_item()
    if batch._random is None:
        batch._random = stream(batch._run.seed, "batch", batch._number)
    return batch._random


def iteration_of(batch: Batch) -> int:
    """`batch.iteration`, whatever its components are called."""
    return batch._number - batch._run.first_batch + 1


def as_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _as_tuple(source: Any) -> tuple[Any, ...]:
    return source if isinstance(source, tuple) else (source,)
