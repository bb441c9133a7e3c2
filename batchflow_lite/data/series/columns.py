"""Components whose items are windows of another dataset's rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.sources import Column

if TYPE_CHECKING:
    from batchflow_lite.tables.options import ColumnFormat
    from batchflow_lite.tables.reading import SourceTable


class WindowedColumn:
    """Gathers windows when they are asked for, so that it takes no memory beside its source.

    Args:
        source: The column of rows.
        rows: The positions of the series' rows in `source`, or `None` if they are all of it, in order.
        starts: Each window's first row of the series.
        steps: The rows that this component has of a window, counted from its start.
    """

    def __init__(self, source: Column, rows: np.ndarray | None, starts: np.ndarray, steps: range) -> None:
        self.source, self.rows, self.starts, self.steps = source, rows, starts, steps
        self.error, self.dtype = source.error, source.values.dtype
        self.shape = (len(starts), len(steps), *source.values.shape[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowedColumn, (self.source, self.rows, self.starts, self.steps)  # a pickled view would be a copy

    def take_rows(self, windows: np.ndarray) -> np.ndarray:
        if self._view is not None:
            return np.ascontiguousarray(self._view[self.starts[windows]])
        positions = self.positions_of(windows)
        values = self.source.take(positions.ravel())
        return values.reshape(*positions.shape, *values.shape[1:])

    def positions_of(self, windows: np.ndarray) -> np.ndarray:
        """The positions in `source` of each window's rows."""
        places = self.starts[windows, None] + np.arange(self.steps.start, self.steps.stop)
        return np.asarray(places if self.rows is None else self.rows[places])

    @functools.cached_property
    def _view(self) -> np.ndarray | None:
        """All windows of a plain array, from which each is copied as one block."""
        values = self.source.values
        is_plain = type(values) in (np.ndarray, np.memmap) and not values.dtype.hasobject
        if not is_plain or self.rows is not None or self.source.rows is not None:
            return None
        view = np.lib.stride_tricks.sliding_window_view(values[self.steps.start :], len(self.steps), axis=0)
        return np.moveaxis(view, -1, 1)


class WindowedTable:
    """What a `SourceTable` knows of how its rows were read, for windows of them."""

    #: Windows have no rows of their own for `dropna` to leave out.
    has_dropped_rows = False

    def __init__(self, table: SourceTable, columns: Mapping[str, WindowedColumn], first_rows: WindowedColumn) -> None:
        self._table, self._first_rows = table, first_rows
        self.name, self.notes, self.errors = table.name, table.notes, table.errors
        sources = {name: column.source.name for name, column in columns.items()}
        self.formats = {name: table.formats[source] for name, source in sources.items() if source in table.formats}

    def locate(self, position: int) -> str:
        return f"The window from {self._table.locate(self._first_rows.positions_of(np.array([position]))[0, 0])}"

    def spelling_for(self, name: str, values: Any, form: ColumnFormat) -> Any:
        if not isinstance(values, WindowedColumn):
            return None
        spelling = self._table.spelling_for(values.source.name, values.source.values, form)
        return None if spelling is None else SimpleNamespace(take=lambda at: spelling[values.positions_of(at)])
