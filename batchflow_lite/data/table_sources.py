"""Tables as sources. Their readers are imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.sources import Column
from batchflow_lite.errors import check_names, import_extra
from batchflow_lite.tables.options import ReadOptions

if TYPE_CHECKING:
    from batchflow_lite.tables.reading import SourceTable


def open_table(source: Any, options: Mapping[str, Any]) -> SourceTable:
    """Read a file, a glob, or a pandas, Polars or Arrow table."""
    checked = ReadOptions.from_keywords(options)
    import_extra("pyarrow", "tables")
    from batchflow_lite.tables.reading import read_table

    return read_table(source, checked)


def table_source(path: Any, names: Sequence[str], index: DatasetIndex, options: Mapping[str, Any]) -> dict[str, Any]:
    """A table's columns for `load`: by row, or with `index_col` by the ids in that column."""
    options = dict(options)
    key = options.pop("index_col", None)
    if names and key is None:
        options.setdefault("columns", list(names))
    columns = open_table(path, options).columns
    if key is None:
        return columns
    key = list(columns)[key] if isinstance(key, int) else key
    check_names("column", [key], columns)
    whole = {name: Column(name, values, DatasetIndex(len(values))) for name, values in columns.items()}
    rows = DatasetIndex(whole[key].take(np.arange(len(columns[key])))).get_pos(index.root.indices)
    return {
        name: dict(zip(index.root.indices.tolist(), column.take(rows), strict=True))
        for name, column in whole.items()
        if name != key and (name in names or not names)
    }
