"""Keeping a table's missing values from reaching a model, where they could pass for a prediction."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.expressions import Reader
from batchflow_lite.tables.values import are_missing, missing_error


def refusing_missing(read_feeds: Reader, origins: set[str]) -> Reader:
    """`read_feeds`, with an error that names which of the `origins` a missing value came from."""
    suspects = sorted(origins)

    def read(batch: Batch) -> Any:
        feeds = read_feeds(batch)
        for name, values in _arrays(feeds):
            if values.dtype.kind == "f" and values.ndim and not math.isfinite(np.add.reduce(values, None)):
                bad = np.argwhere(~np.isfinite(values))
                if len(bad):  # or else only the sum overflowed
                    raise missing_error(
                        _culprit(batch, suspects, int(bad[0, 0])) or name, values[tuple(bad[0])], int(bad[0, 0])
                    )
        return feeds

    return read


def _arrays(feeds: Mapping[Any, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in feeds.items():
        if isinstance(value, np.ndarray):
            yield name, value
        elif isinstance(value, tuple | dict):
            yield from (
                (name, each) for _, each in _arrays(value if isinstance(value, dict) else dict(enumerate(value)))
            )


def _culprit(batch: Batch, suspects: list[str], row: int) -> str | None:
    """The first of the columns that has no finite value in this row."""
    present = {name: np.asarray(getattr(batch, name))[row : row + 1] for name in suspects if name in batch.components}
    for name, values in present.items():
        if are_missing(values).any() or (values.dtype.kind == "f" and np.isinf(values).any()):
            return name
    return None
