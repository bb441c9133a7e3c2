"""`Executor`: calls of a function, spread over workers of any kind."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from batchflow_lite.errors import check_names, import_extra
from batchflow_lite.parallel.ordering import gate, gated

_TARGETS = {"threads": "threads", "processes": "processes", "mpc": "processes", "ray": "ray"}


def read_target(target: Any) -> str:
    """`'threads'`, `'processes'` or `'ray'`."""
    check_names("target", [target], _TARGETS)
    return _TARGETS[target]


def count_cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Worker:
    """Takes one call at a time. This base takes it in the thread that asks; subclasses pass it on."""

    def __init__(self, time_limit: float | None) -> None:
        self.time_limit = time_limit

    @staticmethod
    def max_workers() -> int:
        """How many such workers can be busy at once."""
        return sys.maxsize

    @staticmethod
    def prepare(function: Callable[..., Any], copies_state: bool) -> Any:
        """What `call` is given for this function. It is made once for all workers."""
        return function

    def call(self, prepared: Any, args: tuple[Any, ...]) -> Any:
        return prepared(*args)

    def stop(self) -> None:
        """End for good, from any thread."""


class _Cancelled(BaseException):
    """Ends a call whose result is no longer wanted. Users' `except Exception` lets it through."""


class Task(Future[Any]):
    """One call. It touches shared state only while the caller waits for its result."""

    def __init__(self, prepared: Any, args: tuple[Any, ...]) -> None:
        super().__init__()
        self._call: Any = prepared, args
        self._callers_gate = gate.get()
        self._is_awaited = threading.Event()
        self._is_dropped = self._has_used_shared_state = False

    def result(self, timeout: float | None = None) -> Any:
        self._is_awaited.set()
        return super().result(timeout)

    def drop(self) -> None:
        """Give up the result. On return, the call will touch no more shared state."""
        self._is_dropped = True
        self._is_awaited.set()
        if not self.cancel() and self._has_used_shared_state:
            wait([self])

    def run_on(self, worker: Worker) -> None:
        call, self._call = self._call, None
        if self.set_running_or_notify_cancel():
            try:
                with gated(self._wait_in_order):
                    self.set_result(worker.call(*call))
            except BaseException as error:
                self.set_exception(error)

    def _wait_in_order(self) -> None:
        self._is_awaited.wait()
        if self._callers_gate is not None:
            self._callers_gate()
        self._has_used_shared_state = True
        if self._is_dropped:
            raise _Cancelled


class Executor:
    """Runs calls in the order submitted, on workers that end with `close`, or when nothing refers to it.

    Args:
        target: `'threads'`, `'processes'` or `'ray'`.
        workers: How many calls run at once.
        time_limit: The seconds after which a call is killed with its process, and raises `TimeoutError`.
        copies_state: Let pipelines and models be copied to other processes.
    """

    def __init__(self, target: str, workers: int, time_limit: float | None = None, copies_state: bool = False) -> None:
        self._kind = _worker_class(read_target(target))
        self._copies_state = copies_state
        self._prepared: tuple[Any, Any] = None, None
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        pool = [self._kind(time_limit) for _ in range(workers)]
        #: Ends the workers. Tasks that are still out must be dropped first.
        self.close = weakref.finalize(self, _stop_workers, pool, self._tasks)
        for worker in pool:
            # Not ThreadPoolExecutor, which joins its threads at exit: one may be blocked on shared state.
            threading.Thread(target=_work, args=(worker, self._tasks), name="batchflow_lite", daemon=True).start()

    def submit(self, function: Callable[..., Any], *args: Any) -> Task:
        """Start a call. While the function stays the same object, each worker is sent it only once."""
        if function is not self._prepared[0]:
            self._prepared = function, self._kind.prepare(function, self._copies_state)
        task = Task(self._prepared[1], args)
        self._tasks.put(task)
        return task

    def forget(self) -> None:
        """Let go of the last function, and so of the data that it refers to."""
        self._prepared = None, None


def max_workers(target: str) -> int:
    """How many workers of this kind can be busy at once."""
    return _worker_class(read_target(target)).max_workers()


def _worker_class(target: str) -> type[Worker]:
    if target == "threads":
        return Worker
    if target == "ray":
        import_extra("ray", "ray")
        from batchflow_lite.parallel.actors import ActorWorker

        return ActorWorker
    from batchflow_lite.parallel.processes import ProcessWorker

    return ProcessWorker


def _work(worker: Worker, tasks: SimpleQueue[Task | None]) -> None:
    while (task := tasks.get()) is not None:
        task.run_on(worker)
        del task  # an idle thread must keep no pipeline alive


def _stop_workers(pool: list[Worker], tasks: SimpleQueue[Task | None]) -> None:
    for worker in pool:
        tasks.put(None)
        worker.stop()
