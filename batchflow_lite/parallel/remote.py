"""What workers in other processes share: starting, loading a function once, time limits and deaths."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from batchflow_lite.errors import WorkerError
from batchflow_lite.parallel.executor import Worker
from batchflow_lite.parallel.pickling import Payload, pack, read_reply
from batchflow_lite.parallel.process_state import Environment


@dataclass(eq=False)
class SharedFunction:
    """A function, with something in place of each large array by which a worker can open it."""

    payload: Payload
    copies_state: bool


class RemoteWorker(Worker, ABC):
    """It starts with its first call, and again after it has died."""

    def __init__(self, time_limit: float | None) -> None:
        super().__init__(time_limit)
        self._handle: Any = None
        self._loaded: weakref.ref[SharedFunction] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    @abstractmethod
    def _launch(self) -> Any:
        """Start a process with a `WorkerHost` in it, and give a handle on it."""

    @abstractmethod
    def _environment(self) -> Environment:
        """What a worker takes over from the caller."""

    @abstractmethod
    def _exchange(self, handle: Any, method: str, payload: Payload, time_limit: float | None) -> bytes | None:
        """The reply of one of the host's methods, or `None` at the time limit. A death raises `WorkerError`."""

    @abstractmethod
    def _end(self, handle: Any) -> None: ...

    def call(self, prepared: SharedFunction, args: tuple[Any, ...]) -> Any:
        with self._lock:
            if self._is_stopped:
                raise RuntimeError("The worker was stopped.")
            handle = self._handle = self._handle or self._launch()
        if self._loaded is None or self._loaded() is not prepared:
            self._ask(handle, "enter", pack(self._environment()), None)
            self._ask(handle, "load", prepared.payload, None)
            self._loaded = weakref.ref(prepared)
        return self._ask(handle, "call", pack(args, copies_state=prepared.copies_state), self.time_limit)

    def stop(self) -> None:
        self._is_stopped = True
        self._discard()

    def _ask(self, handle: Any, method: str, payload: Payload, time_limit: float | None) -> Any:
        try:
            content = self._exchange(handle, method, payload, time_limit)
            if content is None:
                raise TimeoutError(f"It was stopped at the time limit of {time_limit} seconds.")
        except (WorkerError, TimeoutError):
            self._discard()
            raise
        return read_reply(content)

    def _discard(self) -> None:
        with self._lock:
            handle, self._handle, self._loaded = self._handle, None, None
        if handle is not None:
            self._end(handle)
