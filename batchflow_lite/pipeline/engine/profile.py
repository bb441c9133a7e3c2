"""Where a run's time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

WAITING, BETWEEN, OTHER = "waiting for workers", "between batches", "making batches and other overhead"
_WIDEST = 70


class Row(NamedTuple):
    step: str
    seconds: float
    #: Its share of the run's time. Steps in workers overlap, so the shares can sum to more than 1.
    share: float
    in_workers: bool


class Profile:
    """The seconds in each step of a run. It prints as a table, and `pandas.DataFrame(profile.rows)` takes it."""

    def __init__(self) -> None:
        self._seconds: dict[Any, float] = {}
        self._in_workers: Counter[Any] = Counter()
        self._inner = 0.0

    def timed(self, step: Any, function: Function) -> Function:
        """`function`, with its time counted for `step`, less that of any timed function inside it."""
        self._seconds.setdefault(step, 0.0)

        def measure(*args: Any) -> Any:
            outer, self._inner, start = self._inner, 0.0, perf_counter()
            try:
                return function(*args)
            finally:
                spent = perf_counter() - start
                self._seconds[step] += spent - self._inner
                self._inner = outer + spent

        return cast(Function, measure)

    def add_from_worker(self, steps: Sequence[Any], seconds: Sequence[float]) -> None:
        for step, spent in zip(steps, seconds, strict=True):
            self._in_workers[step] += spent  # type: ignore[assignment]

    @property
    def total(self) -> float:
        """The run's seconds, without those that it spent paused between yielded batches."""
        return sum(self._seconds.values())

    @property
    def rows(self) -> list[Row]:
        """The steps, in order."""
        return [
            Row(step if isinstance(step, str) else repr(step), seconds, seconds / (self.total or 1), in_workers)
            for in_workers, times in ((True, self._in_workers), (False, self._seconds))
            for step, seconds in times.items()
        ]

    def __repr__(self) -> str:
        lines = [f"{'seconds':>9} {'share':>6}  step"]
        for step, seconds, share, in_workers in self.rows:
            name = step if len(step) <= _WIDEST else f"{step[: _WIDEST - 3]}..."
            lines.append(f"{seconds:9.3f} {share:6.0%}  {name}{' (in workers)' * in_workers}")
        return "\n".join([*lines, f"{self.total:9.3f} {1:6.0%}  in all"])
