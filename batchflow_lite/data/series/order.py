"""Which rows of a dataset follow one another in time."""

from __future__ import annotations

import datetime
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.splits import number_labels
from batchflow_lite.data.types import Labels
from batchflow_lite.tables.values import are_missing

if TYPE_CHECKING:
    from batchflow_lite.data.dataset import Dataset

#: Times that are floats may differ from the usual interval by this share of it.
_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class Series:
    """A dataset's rows, one group after another. The other fields count rows in this order."""

    #: Each row's position in the dataset's root index.
    rows: np.ndarray
    #: The first row of each group.
    group_starts: np.ndarray
    #: The first row of each run of rows with no break between them.
    run_starts: np.ndarray
    #: The rank of each row's time among the distinct times of all groups, if times were given.
    ranks: np.ndarray | None

    @classmethod
    def of(cls, dataset: Dataset, groups: Labels, time: Labels, breaks: bool) -> Series:
        """Check the order of the rows. With `breaks`, an irregular time starts a new run."""
        if time is None:
            _refuse_known_disorder(dataset, breaks)
        order: np.ndarray | slice = slice(None)
        is_first = np.zeros(len(dataset), bool)
        is_first[:1] = True
        if groups is not None:
            labels = _one_per_row(dataset, groups, "groups")
            if (missing := are_missing(labels)).any():
                raise ValueError(f"{_locate(dataset, dataset.index.positions[missing.argmax()])} has no group.")
            numbers = number_labels(labels)
            order = np.argsort(numbers, kind="stable")
            is_first[1:] = np.diff(numbers[order]) != 0
        rows, group_starts = dataset.index.positions[order], np.flatnonzero(is_first)
        if time is None:
            return cls(rows, group_starts, group_starts, None)
        times = _as_times(_one_per_row(dataset, time, "time")[order])
        is_break = _find_breaks(times, is_first)
        if is_break.any() and not breaks:
            row = int(is_break.argmax())
            raise ValueError(
                f"{_locate(dataset, rows[row])} {_describe_break(times, row)}. Sort the rows by time, name the "
                "`groups` if there are several series, or pass breaks=True to start a new series at each such row."
            )
        return cls(rows, group_starts, np.flatnonzero(is_first | is_break), np.unique(times, return_inverse=True)[1])

    def window_starts(self, span: int, stride: int) -> np.ndarray:
        """The first row of every window of `span` rows that lies within one run."""
        lengths = np.diff(self.run_starts, append=len(self.rows))
        counts = np.maximum((lengths - span) // stride + 1, 0)
        starts = np.repeat(self.run_starts - (counts.cumsum() - counts) * stride, counts)
        starts += np.arange(0, len(starts) * stride, stride)
        return starts

    def group_of(self, rows: np.ndarray) -> np.ndarray:
        """The group numbers of these rows."""
        return np.searchsorted(self.group_starts, rows, "right") - 1

    def fill_forward(self, values: np.ndarray) -> np.ndarray:
        """The values, with each missing one replaced by the last one before it in its run."""
        is_kept = ~are_missing(values)
        is_kept[self.run_starts] = True
        rows = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
        return np.take_along_axis(values, np.maximum.accumulate(rows * is_kept), 0)


def _refuse_known_disorder(dataset: Dataset, breaks: bool) -> None:
    if breaks:
        raise TypeError("Breaks are found from the times of the rows, so breaks=True needs `time`.")
    if (np.diff(dataset.index.positions) < 0).any():
        raise ValueError(
            "These rows are not in the order of their source, as happens after a shuffled split. "
            "Make the windows first and split those, or give `time` if this is the order of time."
        )
    if dataset.table and dataset.table.has_dropped_rows:
        raise ValueError(
            "from_table(dropna=...) has left out rows, so a window could skip some steps. "
            "Pass `dropna` or `ffill` to `windows` instead, or give `time` with breaks=True."
        )


def _one_per_row(dataset: Dataset, labels: Labels, option: str) -> np.ndarray:
    values = dataset._labels(labels, option)
    if values.ndim != 1:
        raise ValueError(f"Expected one value for each row as `{option}`, found the shape {values.shape}.")
    return values


def _as_times(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "Mmiuf":
        return values
    is_missing = are_missing(values)
    for value in values[~is_missing].tolist():
        if not isinstance(value, datetime.date):
            raise TypeError(
                f"Expected dates or numbers as `time`, found {value!r}. "
                "Read the column as dates, with from_table(date_format=...) or astype('datetime64[s]')."
            )
    with warnings.catch_warnings(action="ignore"):  # that times with a zone become UTC
        return np.where(is_missing, np.array(None), values).astype("datetime64[us]")


def _find_breaks(times: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """Whether each row has no time, or does not follow the last row of its group by the usual interval."""
    is_missing = are_missing(times)
    counted = _as_months(times, ~is_missing) if times.dtype.kind == "M" else times
    intervals = np.diff(counted if times.dtype.kind == "f" else counted.astype(np.int64))
    is_forward = (intervals > 0) & ~(is_first[1:] | is_missing[1:] | is_missing[:-1])
    usual = np.quantile(intervals[is_forward], 0.5, method="lower") if is_forward.any() else 0
    is_regular = is_forward & (np.abs(intervals - usual) <= _tolerance(usual, counted.dtype))
    return np.asarray(is_missing | ~(is_first | np.append(True, is_regular)))


def _tolerance(usual: float, dtype: np.dtype[Any]) -> float:
    """How far an interval may be from the usual one. Floats are rounded, and summer time adds or takes an hour."""
    if dtype.kind == "f":
        return _TOLERANCE * usual
    if dtype.kind != "M" or np.datetime_data(dtype)[0] in ("Y", "M", "W", "D"):
        return 0
    hour = int(np.datetime64(1, "h").astype(dtype).astype(np.int64))
    return hour if usual >= 23 * hour else 0


def _as_months(times: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Months differ in length, so dates that all lie equally far from a month's start or end count as months."""
    if np.datetime_data(times.dtype)[0] in ("Y", "M"):
        return times
    months = times.astype("datetime64[M]")
    offsets = ((times - edge)[is_known] for edge in (months, months + np.timedelta64(1, "M")))
    return months if any((each == each[:1]).all() for each in offsets) else times


def _describe_break(times: np.ndarray, row: int) -> str:
    now, before = times[row], times[row - 1]
    if now != now:
        return "has no time"
    if now == before:
        return f"repeats the time {now}"
    if now < before:
        return f"is out of order: its time {now} comes after {before}"
    return f"has the time {now} after {before}, which is not the usual interval, so rows may be missing"


def _locate(dataset: Dataset, position: int) -> str:
    item = dataset.index.root.indices.item(position)
    return f"{dataset.table.locate(position)} (id {item!r})" if dataset.table else f"The row with id {item!r}"
