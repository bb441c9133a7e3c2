"""Mapping a function over items, on executors that are kept for the next time."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from batchflow_lite.parallel.executor import Executor, count_cores

#: More pieces than workers, so that one slow item does not leave the others idle.
_PIECES_PER_WORKER = 4

# A caller has its executor to itself. In a shared one, a task waiting for shared state could block earlier ones.
_idle: defaultdict[tuple[str, int], list[Executor]] = defaultdict(list)


def map_items(function: Callable[[Any], Any], items: Sequence[Any], target: str, workers: int | None) -> list[Any]:
    """`[function(item) for item in items]`, in threads or processes."""
    workers = workers or count_cores()
    idle = _idle[target, workers]
    try:
        executor = idle.pop()
    except IndexError:
        executor = Executor(target, workers)

    def map_piece(piece: Sequence[Any]) -> list[Any]:
        return [function(item) for item in piece]

    length = max(1, len(items) // (workers * _PIECES_PER_WORKER))
    tasks = [executor.submit(map_piece, items[start : start + length]) for start in range(0, len(items), length)]
    try:
        results = list(itertools.chain.from_iterable(task.result() for task in tasks))
    except BaseException:
        for task in tasks:
            task.drop()
        executor.close()
        raise
    executor.forget()
    idle.append(executor)
    return results
