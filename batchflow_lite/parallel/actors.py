"""Workers that are Ray actors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ray

from batchflow_lite.errors import WorkerError
from batchflow_lite.parallel import cluster
from batchflow_lite.parallel.pickling import Payload, WorkerHost, pack
from batchflow_lite.parallel.process_state import Environment
from batchflow_lite.parallel.remote import RemoteWorker, SharedFunction

#: Enough to keep actors off nodes with no CPUs. With a whole one, two open runs could wait for each other for ever.
_CPU_SHARE = 0.01


class _ActorHost(WorkerHost):
    def open(self, array: Any) -> Any:
        return ray.get(array)  # a read-only view of the node's object store


@functools.cache
def _actor_class() -> Any:
    return ray.remote(num_cpus=_CPU_SHARE, scheduling_strategy="SPREAD")(_ActorHost)


class ActorWorker(RemoteWorker):
    _handle: Any

    @staticmethod
    def max_workers() -> int:
        return cluster.count_cpus()

    @staticmethod
    def prepare(function: Callable[..., Any], copies_state: bool) -> SharedFunction:
        cluster.connect()
        content, arrays = pack(function, shares_arrays=True, copies_state=copies_state)
        return SharedFunction(Payload(content, [ray.put(each) for each in arrays]), copies_state)

    def _launch(self) -> Any:
        return _actor_class().remote()

    def _environment(self) -> Environment:
        return Environment.current(with_variables=False)  # they may hold secrets, and are another machine's

    def _exchange(self, handle: Any, method: str, payload: Payload, time_limit: float | None) -> bytes | None:
        try:
            content: bytes = ray.get(getattr(handle, method).remote(payload), timeout=time_limit)
        except ray.exceptions.GetTimeoutError:
            return None
        except ray.exceptions.RayError as error:
            raise WorkerError(f"A Ray worker died. {str(error).strip().splitlines()[-1]}") from error
        return content

    def _end(self, handle: Any) -> None:
        if ray.is_initialized():  # at exit it may have gone first
            ray.kill(handle)
