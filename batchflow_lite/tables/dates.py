"""The calendar features of a date."""

from __future__ import annotations

import datetime
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.errors import ItemError
from batchflow_lite.tables.values import NO_VALUE, is_missing


class _Feature(NamedTuple):
    #: NumPy's codes for the unit that it counts, and for the period within which it counts.
    unit: str
    period: str | None
    first: int


CALENDAR_FEATURES = {
    "year": _Feature("Y", None, 1970),
    "quarter": _Feature("3M", "Y", 1),
    "month": _Feature("M", "Y", 1),
    "day": _Feature("D", "M", 1),
    "day_of_year": _Feature("D", "Y", 1),
    "day_of_week": _Feature("D", "W", 0),
    "hour": _Feature("h", "D", 0),
    "minute": _Feature("m", "h", 0),
}
#: NumPy's weeks start on a Thursday.
_MONDAY_TO_THURSDAY = np.timedelta64(3, "D")


def calendar_feature(values: np.ndarray, name: str, feature: str, cyclical: bool) -> np.ndarray:
    """A feature as pandas numbers it, or its sine and cosine on a last axis. A missing date gives NaN."""
    dates, (unit, period, first) = as_dates(values, name), CALENDAR_FEATURES[feature]
    dates = dates + _MONDAY_TO_THURSDAY if period == "W" else dates

    def in_units(moments: np.ndarray) -> np.typing.NDArray[np.float64]:
        return np.where(np.isnat(moments), np.nan, moments.astype(f"M8[{unit}]").astype(np.int64))

    if period is None:
        return np.add(in_units(dates), first)
    start = dates.astype(f"M8[{period}]")
    count = in_units(dates) - in_units(start)
    if not cyclical:
        return np.add(count, first)
    angle = 2 * np.pi * count / (in_units(start + np.ones((), f"m8[{period}]")) - in_units(start))
    return np.stack([np.sin(angle), np.cos(angle)], -1)


def as_dates(values: np.ndarray, name: str) -> np.ndarray:
    """A column as NumPy's dates, with NaT for a missing one. Times with an offset become UTC, as in a table."""
    if values.dtype.kind == "M":
        return values
    dates = np.empty(values.shape, "M8[us]")
    for place, value in np.ndenumerate(values.astype(object)):
        try:
            dates[place] = _read_date(value)
        except (TypeError, ValueError):
            problem = f"has {value!r} in the column {name!r}, which is not a date such as '2024-12-31 18:00'."
            raise ItemError(f"{problem} Read the column with types={{{name!r}: 'date'}}.", place[0]) from None
    return dates


def _read_date(value: Any) -> np.datetime64:
    if is_missing(value) or (isinstance(value, str) and value.strip().lower() in NO_VALUE):
        return np.datetime64("NaT", "us")
    value = datetime.datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
    if not isinstance(value, datetime.date | np.datetime64):
        raise TypeError
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value, "us")
