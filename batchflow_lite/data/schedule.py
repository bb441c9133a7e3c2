"""Which items make each batch."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchflow_lite.rng import as_seed, digest, fresh_seed, read_shuffle, stream

#: In the order in which BatchFlow takes them by position.
SCHEDULE_OPTIONS = (
    "batch_size",
    "shuffle",
    "n_iters",
    "n_epochs",
    "drop_last",
    "seed",
    "replace",
    "bucket_by",
    "weights",
)
#: Items are sorted by length within so many batches. More would pad less, and vary less from epoch to epoch.
_POOL_BATCHES = 50


@dataclass(frozen=True, eq=False)
class Schedule:
    """How a run walks through a dataset."""

    batch_size: int
    shuffle: bool
    seed: int | None
    n_epochs: int | None
    n_iters: int | None
    drop_last: bool
    replace: bool
    #: For each item, the length by which it is put in a batch, and the weight by which it is drawn.
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None

    @property
    def digests(self) -> dict[str, str]:
        """Those of the lengths and the weights that it has, by the names of their options."""
        arrays = {"bucket_by": self.lengths, "weights": self.weights}
        return {name: digest(each.astype("<f8"))[:12] for name, each in arrays.items() if each is not None}

    @classmethod
    def from_options(cls, options: Mapping[str, Any], default_epochs: int | None) -> Schedule:
        """Check users' options. `default_epochs` holds when they name no length."""
        batch_size = read_count(options, "batch_size", least=1)
        if batch_size is None:
            raise TypeError("Give a `batch_size`.")
        shuffle, seed = read_shuffle(options.get("shuffle"))
        if options.get("seed") is not None:
            named, seed = seed, as_seed(options["seed"])
            if named not in (None, seed):
                raise ValueError(
                    f"Got two different seeds, shuffle={named} and seed={seed}. Give shuffle=True with `seed`."
                )
        n_iters = read_count(options, "n_iters", least=0)
        has_length = "n_epochs" in options or n_iters is not None
        n_epochs = read_count(options, "n_epochs", least=0) if has_length else default_epochs
        drop_last, replace = bool(options.get("drop_last")), bool(options.get("replace"))
        return cls(batch_size, shuffle, seed, n_epochs, n_iters, drop_last, replace)


def read_count(options: Mapping[str, Any], name: str, least: int) -> int | None:
    """An option that is a whole number, or `None`."""
    value = options.get(name)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"Expected a whole number as `{name}`, found {value!r}.")
    if value < least:
        raise ValueError(f"Expected `{name}` of at least {least}, found {value}.")
    return int(value)


@dataclass
class Cursor:
    """A position in the data. Epochs and batches count on from run to run, so no run replays another."""

    seed: int
    first_epoch: int = 0
    first_batch: int = 0
    epoch: int = 0
    batch: int = 0
    offset: int = 0

    @classmethod
    def start(cls) -> Cursor:
        """The position before any run."""
        return cls(fresh_seed())

    def next_run(self) -> Cursor:
        """The start of the first epoch that is still untouched."""
        epoch = self.epoch + (self.offset > 0)
        return Cursor(self.seed, epoch, self.batch, epoch, self.batch)


class BatchIterator:
    """Moves a cursor through `positions` as a schedule says. A batch never spans two epochs."""

    def __init__(self, positions: np.ndarray, schedule: Schedule, cursor: Cursor) -> None:
        items, size = len(positions), schedule.batch_size
        if items == 0:
            raise ValueError("The dataset has no items.")
        if schedule.drop_last and size > items and not schedule.replace:
            raise ValueError(f"With drop_last=True, {items} items are too few for a batch of {size}.")
        if schedule.seed is not None:
            cursor.seed = schedule.seed
        self.schedule = schedule
        self.cursor = cursor
        self._positions = positions
        self._order = positions
        self._order_epoch = -1

        short = 0 if schedule.replace or schedule.drop_last else items % size
        self.epoch_batches = items // size if schedule.drop_last and not schedule.replace else -(-items // size)
        #: The sizes that batches have, largest first.
        self.batch_sizes = tuple(each for each in (size if items >= size or schedule.replace else 0, short) if each)
        by_epochs = None if schedule.n_epochs is None else schedule.n_epochs * self.epoch_batches
        #: The number of batches in the run, or `None` if it is endless.
        self.total = min((each for each in (by_epochs, schedule.n_iters) if each is not None), default=None)
        self._end_epoch = math.inf if schedule.n_epochs is None else cursor.first_epoch + schedule.n_epochs
        self._end_batch = math.inf if schedule.n_iters is None else cursor.first_batch + schedule.n_iters
        self._epoch_rows = self.epoch_batches * size if schedule.replace else items
        #: The fewest rows that make a batch.
        self._min_size = size if schedule.drop_last or schedule.replace else 1
        self._advance(0, 0)  # a walk with smaller batches may have left too few rows for these

    @property
    def done(self) -> int:
        """How many batches this run has given."""
        return self.cursor.batch - self.cursor.first_batch

    def previous_multiple(self, every: int | None) -> int:
        """How many batches were done at the last multiple of `every`; with `None`, at the last end of an epoch."""
        return self.done - (-(-self.cursor.offset // self.schedule.batch_size) if every is None else self.done % every)

    def next_multiple(self, every: int | None) -> int:
        """How many batches will be done at the next multiple of `every`; with `None`, at the next end of an epoch."""
        if every is not None:
            return self.done + every - self.done % every
        return self.done + (self._epoch_rows - self.cursor.offset - self._min_size) // self.schedule.batch_size + 1

    def take_one(self) -> np.ndarray | None:
        """The positions of the next batch, or `None` at the end."""
        cursor = self.cursor
        if cursor.epoch >= self._end_epoch or cursor.batch >= self._end_batch:
            return None
        order = self._order if cursor.epoch == self._order_epoch else self._arrange()
        positions = order[cursor.offset : cursor.offset + self.schedule.batch_size]
        self._advance(1, len(positions))
        return positions

    def take_many(self, most: int) -> tuple[np.ndarray, list[int]]:
        """The positions of up to `most` batches, end to end, and the size of each."""
        cursor, size = self.cursor, self.schedule.batch_size
        end = min(self._end_batch, cursor.batch + most)
        pieces, sizes = [self._positions[:0]], []
        while cursor.epoch < self._end_epoch and cursor.batch < end:
            order = self._order if cursor.epoch == self._order_epoch else self._arrange()
            piece = order[cursor.offset : cursor.offset + int(end - cursor.batch) * size]
            full, short = divmod(len(piece), size)
            if short < self._min_size:
                piece, short = piece[: full * size], 0
            pieces.append(piece)
            sizes += [size] * full + [short] * (short > 0)
            self._advance(full + (short > 0), len(piece))
        return np.concatenate(pieces), sizes

    def fork(self) -> BatchIterator:
        """A walk from here that moves on its own."""
        twin = copy.copy(self)
        twin.cursor = copy.copy(self.cursor)
        return twin

    @property
    def is_between_epochs(self) -> bool:
        """Whether the last batch ended an epoch, or the run."""
        return not self.cursor.offset or self.cursor.batch >= self._end_batch

    def seek(self, done: int) -> None:
        """Go to where the run stands after `done` batches."""
        cursor = self.cursor
        epochs, batches = divmod(done, self.epoch_batches)
        cursor.epoch, cursor.batch = cursor.first_epoch + epochs, cursor.first_batch + done
        cursor.offset = batches * self.schedule.batch_size

    def _advance(self, batches: int, rows: int) -> None:
        cursor = self.cursor
        cursor.batch += batches
        cursor.offset += rows
        if self._epoch_rows - cursor.offset < self._min_size:
            cursor.epoch += 1
            cursor.offset = 0

    def _arrange(self) -> np.ndarray:
        schedule, self._order_epoch = self.schedule, self.cursor.epoch
        is_random = schedule.replace or schedule.shuffle
        random = stream(self.cursor.seed, "order", self.cursor.epoch) if is_random else None
        if schedule.lengths is None:
            self._order = self._draw(self._positions, random)
        else:
            items = self._draw(np.arange(len(self._positions)), random)
            self._order = self._positions[_bucket(items, schedule.lengths, schedule.batch_size, random)]
        return self._order

    def _draw(self, items: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
        if random is None:
            return items
        if not self.schedule.replace:
            return random.permutation(items)
        weights = self.schedule.weights
        return random.choice(items, self._epoch_rows, p=None if weights is None else weights / weights.sum())


def _bucket(items: np.ndarray, lengths: np.ndarray, batch_size: int, random: np.random.Generator | None) -> np.ndarray:
    """The items in an order whose batches have like lengths. Those of a short last batch stay as they were drawn."""
    whole, rest = np.split(items, [len(items) - len(items) % batch_size])
    pool = len(items) if random is None else batch_size * _POOL_BATCHES
    batches = whole[np.lexsort((lengths[whole], np.arange(len(whole)) // pool))].reshape(-1, batch_size)
    return np.append(batches if random is None else random.permutation(batches), rest)
