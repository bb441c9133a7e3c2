"""Workers that are spawned processes."""

from __future__ import annotations

import functools
import mmap
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from loky.backend import get_context

from batchflow_lite.errors import WorkerError
from batchflow_lite.parallel.executor import Worker
from batchflow_lite.parallel.parcels import Host, Parcel, pack, read_reply, reply, unpack


class _Shipment:
    """A function whose large arrays lie in files, which all workers map."""

    def __init__(self, parcel: Parcel, copies_state: bool) -> None:
        self.copies_state = copies_state
        self.parcel = Parcel(parcel.content, [self._share(number, each) for number, each in enumerate(parcel.arrays)])

    @functools.cached_property
    def _folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="batchflow_lite-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def _share(self, number: int, array: np.ndarray) -> Callable[[], np.ndarray]:
        mapped = _mapped_file(array)
        if mapped is None:
            path, offset = self._folder / str(number), 0
            array.tofile(path)
        else:
            path, offset = Path(mapped.filename or ""), mapped.offset
        # Copy on write, so that an action may change an array argument as it could in the caller.
        return functools.partial(np.memmap, path, array.dtype, "c", offset, array.shape)


def _mapped_file(array: np.ndarray) -> np.memmap[Any, Any] | None:
    """The read-only mapping of a file that the array is the whole of, if there is one."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_file = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode == "r"
    is_whole = array.flags.c_contiguous and array.nbytes == whole.nbytes
    return whole if is_file and is_whole and whole.filename and Path(whole.filename).exists() else None


class RemoteWorker(Worker):
    """A process that starts with its first call, and again after it has died."""

    def __init__(self, time_limit: float | None) -> None:
        super().__init__(time_limit)
        self._process: Any = None
        self._loaded: weakref.ref[_Shipment] | None = None
        self._is_stopped = False
        self._lock = threading.Lock()

    @staticmethod
    def prepare(function: Callable[..., Any], copies_state: bool) -> _Shipment:
        return _Shipment(pack(function, shares_arrays=True, copies_state=copies_state), copies_state)

    def call(self, prepared: _Shipment, args: tuple[Any, ...]) -> Any:
        self._start()
        if self._loaded is None or self._loaded() is not prepared:
            self._ask("enter", pack((str(Path.cwd()), dict(os.environ), sys.path)), None)
            self._ask("load", prepared.parcel, None)
            self._loaded = weakref.ref(prepared)
        return self._ask("call", pack(args, copies_state=prepared.copies_state), self.time_limit)

    def stop(self) -> None:
        self._is_stopped = True
        self._kill()

    def _start(self) -> None:
        with self._lock:
            if self._is_stopped:
                raise WorkerError("The worker was stopped.")
            if self._process is None:
                # Unlike the standard library's spawn, loky's does not run the user's script again.
                context = get_context("loky")
                self._connection, theirs = context.Pipe()
                self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
                self._process.start()
                theirs.close()

    def _ask(self, method: str, parcel: Parcel, time_limit: float | None) -> Any:
        try:
            self._connection.send((method, parcel))
            content = self._connection.recv_bytes() if self._connection.poll(time_limit) else None
        except (EOFError, OSError):
            code = self._kill(grace=1)
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise WorkerError(f"A worker process {how}. It may have crashed or run out of memory.") from None
        if content is None:
            self._kill()
            raise TimeoutError(f"It was stopped at the time limit of {time_limit} seconds.")
        return read_reply(content)

    def _kill(self, grace: float = 0) -> int:
        with self._lock:
            process, self._process, self._loaded = self._process, None, None
        if process is None:
            return 0
        process.join(grace)
        if process.exitcode is None:
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            process.join()
        return int(process.exitcode or 0)


class _ProcessHost(Host):
    def enter(self, surroundings: Parcel) -> bytes:
        """Take the caller's folder, environment and import path, which may have changed since we started."""
        folder, environment, sys.path[:] = unpack(surroundings)
        os.environ.update(environment)
        return reply(lambda: os.chdir(folder))


def _serve(connection: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, who then ends us
    multiprocessing.current_process().daemon = False  # so that the work may have workers of its own
    requests: SimpleQueue[tuple[str, Parcel]] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(connection.recv())
        finally:  # the caller is gone, however busy we are
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    host = _ProcessHost()
    while True:
        method, parcel = requests.get()
        content = getattr(host, method)(Parcel(parcel.content, [np.asarray(each()) for each in parcel.arrays]))
        sys.stdout.flush()  # we end by being killed
        connection.send_bytes(content)
