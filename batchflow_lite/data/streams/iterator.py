"""A run's walk through a stream, whose epochs end wherever its iterator does."""

from __future__ import annotations

import copy
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from batchflow_lite.data.schedule import BatchIterator, Cursor, Schedule
from batchflow_lite.data.streams.source import Rows, Stream, join, regroup

#: The options of a run that pick items by their position.
_INDEXED_OPTIONS = ("shuffle", "replace", "weights", "bucket_by", "checkpoint")


def needs_index(what: str) -> TypeError:
    """The error for something that a stream cannot do."""
    return TypeError(
        f"{what} needs an index of the items, and a stream has none. "
        "Dataset.from_arrays and Dataset.from_table have one, and can also read from disk a batch at a time."
    )


class StreamIterator(BatchIterator):
    """Gives `Rows` in place of positions. It reads one batch ahead, to know the last of an epoch when it gives it.

    Args:
        stream: The batches.
        options: Users' options. Without a `batch_size`, the batches stay as the stream has them.
        default_epochs: The length of the run where the options give none.
        cursor: Where the run starts.
    """

    def __init__(self, stream: Stream, options: Mapping[str, Any], default_epochs: int | None, cursor: Cursor) -> None:
        for name in _INDEXED_OPTIONS:
            if options.get(name) is not None and options[name] is not False:
                raise needs_index(f"`{name}`")
        if cursor.offset:
            raise needs_index("Changing the options of `next_batch` within an epoch")
        keeps_sizes = options.get("batch_size") is None
        schedule = Schedule.from_options({**options, "batch_size": 1} if keeps_sizes else options, default_epochs)
        if keeps_sizes and schedule.drop_last:
            raise TypeError(
                "On a stream, `drop_last` needs a `batch_size`, to tell whether the last batch is incomplete."
            )
        if schedule.seed is not None:
            cursor.seed = schedule.seed
        self.cursor = cursor
        self._end_epoch = math.inf if schedule.n_epochs is None else cursor.first_epoch + schedule.n_epochs
        self._end_batch = math.inf if schedule.n_iters is None else cursor.first_batch + schedule.n_iters
        self._source = _read(stream, schedule, keeps_sizes)
        #: What has been read and not yet taken. `None` stands between epochs.
        self._ahead: deque[Rows | Exception | None] = deque()
        if isinstance(first := self._peek(0), Exception):
            raise first
        self.schedule = replace(schedule, batch_size=first.size) if keeps_sizes and first else schedule
        self.batch_sizes = (self.schedule.batch_size,)
        #: `None` where the source does not say.
        self.epoch_batches: Any = stream.count_batches() if keeps_sizes else None
        if schedule.n_epochs is None:
            self.total = schedule.n_iters
        elif self.epoch_batches is None:
            self.total = None
        else:
            self.total = int(min(schedule.n_epochs * self.epoch_batches, self._end_batch - cursor.first_batch))
        self._epoch_start, self._epoch_end = 0, np.array(math.inf)
        self._last: list[Rows] = []

    def previous_multiple(self, every: int | None) -> int:
        return self._epoch_start if every is None else super().previous_multiple(every)

    def next_multiple(self, every: int | None) -> Any:
        """The end of an epoch is not known yet. It is an array of one number, infinite until the epoch has ended."""
        return self._epoch_end if every is None else super().next_multiple(every)

    def take_one(self) -> Any:
        return taken[0] if (taken := self._take(1)) else None

    def take_many(self, most: int) -> tuple[Any, list[int]]:
        taken = self._take(most)
        return join(taken) if taken else None, [rows.size for rows in taken]

    def fork(self) -> Any:
        return _Lookahead(self)

    def seek(self, done: int) -> None:
        """Give the last batches back. A run seeks further only when it has failed, and then reads no more."""
        cursor, count = self.cursor, self.done - done
        if 0 < count <= len(self._last):
            if not cursor.offset:
                self._ahead.appendleft(None)
                cursor.epoch -= 1
                self._epoch_start, self._epoch_end = self._last_epoch
                self._epoch_end[...] = math.inf
            self._ahead.extendleft(reversed(self._last[-count:]))
            cursor.offset, self._last = self._last[-count].start, self._last[:-count]
        cursor.batch -= count

    def _take(self, most: int) -> list[Rows]:
        """Batches of one epoch. There are several only if all suit the program that the one before them ran in."""
        cursor, taken = self.cursor, list[Rows]()
        if cursor.epoch >= self._end_epoch or cursor.batch >= self._end_batch:
            return taken
        rows, usual = self._peek(0), self.schedule.batch_size
        if isinstance(rows, Exception):
            raise rows
        assert rows is not None
        layout = rows.layout
        is_usual = self._last and self._last[-1].size == rows.size == usual and self._last[-1].layout == layout
        for _ in range(int(min(most, self._end_batch - cursor.batch)) if is_usual else 1):
            taken.append(rows)
            self._ahead.popleft()
            rows = self._peek(0)
            if not isinstance(rows, Rows) or rows.size != usual or rows.layout != layout:
                break
        cursor.batch += len(taken)
        cursor.offset, self._last = taken[-1].start + taken[-1].size, taken
        if rows is None:
            self._ahead.popleft()
            cursor.epoch, cursor.offset = cursor.epoch + 1, 0
            self._epoch_end[...] = self.done
            self._last_epoch: tuple[int, np.ndarray] = self._epoch_start, self._epoch_end
            self._epoch_start, self._epoch_end = self.done, np.array(math.inf)
        return taken

    def _peek(self, place: int) -> Rows | Exception | None:
        while len(self._ahead) <= place:
            self._ahead.append(next(self._source, None))
        return self._ahead[place]


class _Lookahead:
    """Gives prefetch the batches that an iterator will give, up to the end of the run or an error."""

    def __init__(self, iterator: StreamIterator) -> None:
        self._iterator, self.cursor = iterator, copy.copy(iterator.cursor)

    def take_one(self) -> Rows | None:
        iterator, cursor = self._iterator, self.cursor
        if cursor.epoch >= iterator._end_epoch or cursor.batch >= iterator._end_batch:
            return None
        place = cursor.batch - iterator.cursor.batch + cursor.epoch - iterator.cursor.epoch
        if not isinstance(rows := iterator._peek(place), Rows):
            return None
        cursor.batch += 1
        cursor.epoch += iterator._peek(place + 1) is None
        return rows


def _read(stream: Stream, schedule: Schedule, keeps_sizes: bool) -> Iterator[Rows | Exception | None]:
    """The batches of each epoch, and then `None`. An error is given in its turn, so that the batches before it run."""
    try:
        for _ in itertools.islice(itertools.count(), schedule.n_epochs):
            is_empty = True
            for rows in stream if keeps_sizes else regroup(stream, schedule.batch_size):
                if rows.size == schedule.batch_size or not schedule.drop_last:
                    is_empty = False
                    yield rows
            if is_empty:
                raise ValueError(
                    f"With drop_last=True, the stream has too few items for a batch of {schedule.batch_size}."
                )
            yield None
    except Exception as error:
        yield from itertools.repeat(error)
