"""A dataset whose items are windows, and its splits in time."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Self, cast

import numpy as np

from batchflow_lite.data.batch import as_names, refuse_reserved
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.schedule import read_count
from batchflow_lite.data.series.columns import WindowedColumn, WindowedTable
from batchflow_lite.data.series.order import Series
from batchflow_lite.data.sources import Column
from batchflow_lite.data.splits import Shares, check_folds, number_labels, read_shares
from batchflow_lite.data.types import Labels, Names
from batchflow_lite.errors import check_names
from batchflow_lite.rng import Seed, read_shuffle
from batchflow_lite.tables.values import are_missing

_ROUNDING = 1e-6


class WindowIndex(DatasetIndex):
    """The ids of windows. It does not know which of them share rows, so it cannot be split."""

    def _arrange(self, shuffle: Any, stratify: Any, groups: Any) -> NoReturn:
        raise TypeError(
            "Windows overlap, so splitting their index would put the same rows in the training and the test data. "
            "Call `split` or `cv_split` on the dataset of windows, which splits by time."
        )


class WindowDataset(Dataset):
    """What `Dataset.windows` returns. Its parts follow one another in time, and share no row."""

    _series: Series
    #: The first row of each window of the whole dataset, and the rows from there to its last target.
    _starts: np.ndarray
    _span: int

    def split(
        self, shares: Shares = 0.8, shuffle: Seed = False, *, stratify: Labels = None, groups: Labels = None
    ) -> Self:
        """Give the earliest rows to `train`, the next to `validation` and the last to `test`.

        A window that would have rows of two parts is in neither.

        Args:
            shares: The shares of the time that train, test and validation get.
            shuffle: Whether to shuffle the `groups`. Windows themselves cannot be shuffled.
            stratify: With `groups`, a class for each series.
            groups: Put each series whole in one part, instead of splitting it in time.

        Returns:
            This dataset, with its parts set.
        """
        if groups is not None:
            return super().split(shares, shuffle, stratify=stratify, groups=groups)
        _refuse_shuffling(shuffle, stratify)
        train, test, validation = read_shares(shares)
        named = {"train": train, "validation": validation, "test": test}
        named = {name: share for name, share in named.items() if share}
        first, last = self._periods(list(itertools.accumulate(named.values()))[:-1])
        parts = {name: self._part((first == n) & (last == n), f"`{name}`") for n, name in enumerate(named)}
        self._forget_parts()
        vars(self).update(parts)
        return self

    def cv_split(
        self,
        method: str = "kfold",
        n_splits: int = 5,
        shuffle: Seed = False,
        *,
        stratify: Labels = None,
        groups: Labels = None,
    ) -> Self:
        """Make folds that walk forward: each tests on one period, and trains on all the time before it.

        Args:
            method: `'kfold'`.
            n_splits: The number of folds. The time is cut into one period more than that.
            shuffle: Whether to shuffle the `groups`. Windows themselves cannot be shuffled.
            stratify: With `groups`, a class for each series.
            groups: Put each series whole in one fold, instead of walking forward.

        Returns:
            This dataset, with its folds set.
        """
        if groups is not None:
            return super().cv_split(method, n_splits, shuffle, stratify=stratify, groups=groups)
        _refuse_shuffling(shuffle, stratify)
        check_folds(method, n_splits, len(self))
        first, last = self._periods([number / (n_splits + 1) for number in range(1, n_splits + 1)])
        folds = [self._with_index(self.index) for _ in range(n_splits)]
        for number, fold in enumerate(folds):
            fold.train = self._part(last <= number, f"`train` of fold {number}")
            fold.test = self._part((first == number + 1) & (last == first), f"`test` of fold {number}")
        self._forget_parts()
        self._folds = folds
        return self

    def _periods(self, cuts: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
        """The periods of each window's first and last rows, when time is cut at these shares of it.

        Groups with known times are all cut at the same moments. Otherwise each is cut at shares of its own rows.
        """
        series, first = self._series, self._starts[self.index.positions]
        last = first + (self._span - 1)
        if series.ranks is None and len(series.group_starts) > 1:
            group = series.group_of(first)
            begin, end = np.full(len(series.group_starts), len(series.rows)), np.zeros_like(series.group_starts)
            np.minimum.at(begin, group, first)
            np.maximum.at(end, group, last)
            begin, end = begin[group], end[group]
        else:
            first, last = (first, last) if series.ranks is None else (series.ranks[first], series.ranks[last])
            begin, end = first.min(), last.max()
        periods = np.zeros((2, len(first)), np.min_scalar_type(len(cuts)))
        for cut in cuts:
            edge = begin + np.floor(cut * (end + 1 - begin) + _ROUNDING)
            periods += [first >= edge, last >= edge]
        return periods[0], periods[1]

    def _part(self, is_member: np.ndarray, name: str) -> Self:
        if not is_member.any():
            raise ValueError(
                f"No window of {self._span} rows fits in the period of {name}. Give it a larger share of the time, "
                "use shorter windows, or put whole series in each part with `groups`."
            )
        return self._subset_at(np.flatnonzero(is_member))

    def _labels(self, labels: Any, option: str) -> np.ndarray:
        """A label for each window, which all windows of a series must share, since they share rows."""
        positions = self.index.positions
        column = self.columns[labels].values if isinstance(labels, str) and labels in self.columns else None
        if isinstance(column, WindowedColumn):
            values = WindowedColumn(column.source, column.rows, column.starts, column.steps[:1]).take_rows(positions)
            values = values[:, 0]
        else:
            values = super()._labels(labels, option)
        series, numbers = self._series.group_of(self._starts[positions]), number_labels(values)
        of_series = np.empty(len(self._series.group_starts), np.intp)
        of_series[series] = numbers
        if (of_series[series] != numbers).any():
            raise ValueError(
                f"`{option}` must be constant within a series, because its windows overlap. "
                "Pass the same `groups` to `windows`."
            )
        return values


def make_windows(
    dataset: Dataset,
    series: Series,
    sizes: Mapping[str, int | None],
    targets: Mapping[str, str] | str | None,
    ffill: Names | bool,
    dropna: Names | bool,
) -> WindowDataset:
    """See `Dataset.windows`. The `sizes` are its `length`, `horizon`, `stride` and `gap`."""
    if isinstance(dataset, WindowDataset):  # whose split would not know which rows they share
        raise TypeError("These items are windows already. Call `windows` on the dataset of rows.")
    length, horizon, stride = (read_count(sizes, name, least=1) for name in ("length", "horizon", "stride"))
    gap = read_count(sizes, "gap", least=0) or 0
    if length is None:
        raise TypeError("Give the `length` of a window.")
    targets = _read_targets(targets, dataset.columns)
    if not targets and (horizon or gap):
        raise TypeError(
            "`horizon` and `gap` only apply to targets. Specify the targets too, as in targets={'name': 'column'}."
        )
    span = length + gap + (horizon or 1) if targets else length
    if span > (longest := np.diff(series.run_starts, append=len(series.rows)).max(initial=0)):
        raise ValueError(f"A window needs {span} rows, but the longest continuous series has {longest}.")
    starts = series.window_starts(span, stride or 1)
    if short := len(series.group_starts) - np.count_nonzero(np.diff(series.group_of(starts), prepend=-1)):
        warnings.warn(f"{short} of the groups have too few rows for a window of {span}, and are unused.", stacklevel=3)

    is_whole = np.array_equal(series.rows, dataset.index.root.positions)
    is_whole &= all(len(each.values) == len(series.rows) for each in dataset.columns.values())
    rows = None if is_whole else series.rows
    readable = [name for name, each in dataset.columns.items() if not each.error]
    parts = {name: (column, rows, range(length)) for name, column in dataset.columns.items()}
    for name in _chosen(ffill, readable, dataset.columns):
        filled = series.fill_forward(dataset.columns[name].take(series.rows))
        parts[name] = Column(name, filled, DatasetIndex(len(filled))), None, range(length)
    parts |= {name: (dataset.columns[each], rows, range(length + gap, span)) for name, each in targets.items()}
    for name in _chosen(dropna, [*readable, *targets], parts):
        column, own_rows, steps = parts[name]
        values = column.take(np.arange(len(series.rows)) if own_rows is None else own_rows)
        missing_before = np.append(0, are_missing(values).reshape(len(values), -1).any(1).cumsum())
        starts = starts[missing_before[starts + steps.start] == missing_before[starts + steps.stop]]
        if not len(starts):
            raise ValueError(f"No windows are left after dropping those with a missing value in {name!r}.")

    columns = {
        name: WindowedColumn(column, own_rows, starts, steps) for name, (column, own_rows, steps) in parts.items()
    }
    windows = WindowDataset(WindowIndex(len(starts)), dataset.batch_class).with_columns(columns)
    vars(windows).update(dataset._attributes(), _series=series, _starts=starts, _span=span)
    windows.time_steps = {name: len(column.steps) for name, column in columns.items()}
    if dataset.table:
        first_rows = WindowedColumn(next(iter(dataset.columns.values())), rows, starts, range(1))
        windows.table = cast("Any", WindowedTable(dataset.table, columns, first_rows))
    return windows


def _read_targets(targets: Mapping[str, str] | str | None, columns: Collection[str]) -> Mapping[str, str]:
    targets = {"targets": targets} if isinstance(targets, str) else {} if targets is None else targets
    if not isinstance(targets, Mapping) or not all(isinstance(each, str) for each in targets.values()):
        raise TypeError(f"Expected a column, or a dict from new names to columns, as `targets`, found {targets!r}.")
    if not columns:
        raise ValueError("Windows are made of preloaded components, and this dataset has none.")
    check_names("column", targets.values(), columns)
    refuse_reserved(targets)
    if taken := [name for name in targets if name in columns]:
        raise ValueError(f"{taken[0]!r} is a column, so its targets need another name, such as 'next_{taken[0]}'.")
    return targets


def _chosen(names: Names | bool, every: Sequence[str], known: Collection[str]) -> Sequence[str]:
    chosen = (every if names else ()) if isinstance(names, bool) else as_names(names)
    check_names("component", chosen, known)
    return chosen


def _refuse_shuffling(shuffle: Seed, stratify: Labels) -> None:
    if read_shuffle(shuffle)[0] or stratify is not None:
        raise ValueError(
            "Windows overlap, so a shuffled or stratified split would train on the rows that it tests on. "
            "Leave out `shuffle` and `stratify` to split in time, and shuffle in `run`."
        )
