"""Learning a column's categories, and converting them to numbers and back."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchflow_lite.errors import ItemError, nearest
from batchflow_lite.tables.values import is_missing, missing_error, read_number

MAX_CATEGORIES = 1_000_000
MAX_ONE_HOT = 10_000
MAX_SPELLINGS_KEPT = 10_000
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d[\d:.]*")


def key_of(value: Any, is_numeric: bool) -> str | None:
    """What all the spellings of a category have in common, or `None` for a missing value."""
    if is_numeric and isinstance(value, str | bool | np.bool_):
        with suppress(ValueError):
            value = read_number(value)
    if is_missing(value):
        return None
    if isinstance(value, float | np.floating):  # in few enough digits for float32 and float64 to agree
        return str(int(value)) if float(value).is_integer() else f"{value:.7g}"
    text = str(value).strip()
    if _MOMENT.fullmatch(text):
        with suppress(ValueError):
            text = str(np.datetime_as_string(np.datetime64(text, "us"), "auto"))
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).strip()


class CategoryCounter:
    """Counts a column's categories over batches. Missing values are none of them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._spellings: Counter[Any] = Counter()

    def add(self, values: np.ndarray) -> None:
        values = _flat(values, self._name)
        self._spellings.update((values[~np.isnan(values)] if values.dtype.kind == "f" else values).tolist())
        if len(self._spellings) > MAX_CATEGORIES:
            raise ValueError(f"The column {self._name!r} has over {MAX_CATEGORIES:,} different values.")

    def counts(self) -> dict[Any, int]:
        """The count of each category under its most frequent spelling, in the categories' order."""
        found = {value: count for value, count in self._spellings.items() if not is_missing(value)}
        is_numeric = _are_numbers(found)
        groups: dict[Any, Counter[Any]] = defaultdict(Counter)
        for value, count in found.items():
            groups[key_of(value, is_numeric)][value.strip() if isinstance(value, str) else value] += count
        if not groups:
            raise ValueError(f"The column {self._name!r} has no values to learn from.")
        ordered = sorted(groups, key=float if is_numeric else None)
        return {groups[key].most_common(1)[0][0]: groups[key].total() for key in ordered}


@dataclass(frozen=True)
class Encoding:
    """A fitted `encode`. With a pool, it comes after the labels."""

    labels: list[Any]
    has_pool: bool
    one_hot: bool

    @classmethod
    def learn(cls, counter: CategoryCounter, name: str, method: str, min_count: int | None) -> Encoding:
        labels = [label for label, count in counter.counts().items() if count >= (min_count or 0)]
        if method == "onehot" and len(labels) > MAX_ONE_HOT:
            raise ValueError(
                f"The column {name!r} has {len(labels):,} categories, over the limit of {MAX_ONE_HOT:,} for one-hot. "
                "Group infrequent ones with min_count=, or use method='ordinal'."
            )
        return cls(labels, min_count is not None, method == "onehot")

    def forward(self, name: str) -> Callable[[np.ndarray], np.ndarray]:
        number_of, width = _Numbering(self, name).__getitem__, len(self.labels) + self.has_pool

        def encode(values: np.ndarray) -> np.ndarray:
            items = iter(_flat(values, name).tolist())
            try:
                codes = np.fromiter(map(number_of, items), np.int64, len(values))
            except ItemError as error:
                error.row = len(values) - 1 - len(list(items))
                raise
            if not self.one_hot:
                return codes
            rows = np.zeros((len(codes), width), np.float32)
            rows.ravel()[np.arange(0, rows.size, width) + codes] = 1
            return rows

        return encode

    def backward(self, name: str) -> Callable[[np.ndarray], np.ndarray]:
        """Labels from their numbers, or from a score for each. The pool's label is `None`."""
        is_numeric = _are_numbers(self.labels) and not self.has_pool
        labels = np.array([*self.labels, *[None] * self.has_pool], None if is_numeric else object)

        def decode(values: np.ndarray) -> np.ndarray:
            if values.shape[1:] == (len(labels),) and (len(labels) > 1 or self.one_hot):
                return np.asarray(labels[values.argmax(1)])
            codes = _flat(values, name)
            bad = ~np.isin(codes, np.arange(len(labels)))
            if bad.any():
                problem = (
                    f"has {codes[bad][0]} in {name!r}, which is not the number of one of its {len(labels)} categories."
                )
                raise ItemError(f"{problem} From a model with one output, fetch 'labels'.", int(bad.argmax()))
            return np.asarray(labels[codes.astype(np.intp)])

        return decode

    def statistics(self) -> dict[str, Any]:
        return {"categories": [*self.labels, *[None] * self.has_pool]}


class _Numbering(dict[Any, int]):
    """The number of each spelling that has been met, so that each is normalized once."""

    def __init__(self, encoding: Encoding, name: str) -> None:
        self._encoding = encoding
        self._name = name
        self._is_numeric = _are_numbers(encoding.labels)
        keys = [key_of(label, self._is_numeric) for label in encoding.labels]
        self._by_key: dict[Any, int] = {key: number for number, key in enumerate(keys)}

    def __missing__(self, value: Any) -> int:
        key = self._key_of(value)
        if key is None or not (key in self._by_key or self._encoding.has_pool):
            raise missing_error(self._name, value, 0) if key is None else self._unseen(value, key)
        number = self._by_key.get(key, len(self._encoding.labels))
        if len(self) < len(self._by_key) + MAX_SPELLINGS_KEPT:
            self[value] = number
        return number

    def _key_of(self, value: Any) -> str | None:
        """A number stands for the label that spells it, such as 1.1 for `'1.10'`."""
        key = key_of(value, self._is_numeric)
        if self._is_numeric or key is None or not isinstance(value, int | float):
            return key
        spellings = self._spellings.get(key, [key])
        if len(spellings) > 1 and not (isinstance(value, int) and key in spellings):
            problem = f"has {value} in the column {self._name!r}, which may be any of {spellings}. Give it as text."
            raise ItemError(problem, 0)
        return key if key in spellings else spellings[0]

    @functools.cached_property
    def _spellings(self) -> dict[str | None, list[str]]:
        found = defaultdict(list)
        for key in self._by_key:
            found[key_of(key, is_numeric=True)].append(key)
        return found

    def _unseen(self, value: Any, key: str) -> ItemError:
        labels = [self._encoding.labels[self._by_key[each]] for each in nearest(key, self._by_key, 3, cutoff=0)]
        return ItemError(
            f"has {value!r} in the column {self._name!r}, which `encode` has not seen. The nearest known values are "
            f"{', '.join(map(repr, labels))}. With min_count=, unseen values are grouped with the infrequent ones.",
            0,
        )


def _are_numbers(labels: Any) -> bool:
    return bool(labels) and all(isinstance(each, int | float) for each in labels)


def _flat(values: np.ndarray, name: str) -> np.ndarray:
    if values.size != len(values):
        raise ValueError(f"Expected one category for each item in {name!r}, found the shape {values.shape}.")
    if values.dtype.kind == "M":  # as strings, which is how a request would give them
        return np.where(np.isnat(values), "", np.datetime_as_string(values.astype("datetime64[us]"), "auto")).ravel()
    return values.ravel()
