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
from typing import Any, cast

import numpy as np
from loky.backend import get_context

from batchflow_lite.errors import WorkerError
from batchflow_lite.parallel.executor import count_cores
from batchflow_lite.parallel.pickling import Payload, WorkerHost, pack
from batchflow_lite.parallel.process_state import Environment
from batchflow_lite.parallel.remote import RemoteWorker, SharedFunction


class ProcessWorker(RemoteWorker):
    @staticmethod
    def max_workers() -> int:
        return count_cores()

    @staticmethod
    def prepare(function: Callable[..., Any], copies_state: bool) -> SharedFunction:
        """The large arrays lie in files, which all workers map."""
        content, arrays = pack(function, shares_arrays=True, copies_state=copies_state)
        shared = SharedFunction(Payload(content, []), copies_state)
        if arrays:
            folder = tempfile.mkdtemp(prefix="batchflow_lite-")
            weakref.finalize(shared, shutil.rmtree, folder, ignore_errors=True)
            shared.payload = Payload(content, [_share(each, Path(folder, str(n))) for n, each in enumerate(arrays)])
        return shared

    def _launch(self) -> tuple[Any, Any]:
        context = get_context("loky")  # unlike the standard library's spawn, it does not run the user's script again
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def _environment(self) -> Environment:
        return Environment.current(with_variables=True)

    def _exchange(self, handle: Any, method: str, payload: Payload, time_limit: float | None) -> bytes | None:
        process, connection = handle
        try:
            connection.send((method, payload))
            return connection.recv_bytes() if connection.poll(time_limit) else None
        except (EOFError, OSError):
            process.join(1)
            code = process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise WorkerError(f"A worker process {how}. It may have crashed or run out of memory.") from None

    def _end(self, handle: Any) -> None:
        process, _ = handle
        if process.exitcode is None:
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            process.join()


def _share(array: np.ndarray, spare: Path) -> Callable[[], np.ndarray]:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode == "r"
    is_whole = array.flags.c_contiguous and array.nbytes == whole.nbytes
    if is_mapped and is_whole and whole.filename and Path(whole.filename).exists():
        path, offset = whole.filename, whole.offset
    else:
        path, offset = spare, 0
        array.tofile(path)
    # Copy on write, so that an action may change an array argument as it could in the caller.
    how = {"dtype": array.dtype, "mode": "c", "offset": offset, "shape": array.shape}
    return functools.partial(cast("Any", np.memmap), path, **how)


class _ProcessHost(WorkerHost):
    def open(self, array: Any) -> Any:
        return np.asarray(array())


def _serve(connection: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, who then ends us
    multiprocessing.current_process().daemon = False  # so that the work may have workers of its own
    requests: SimpleQueue[tuple[str, Payload]] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(connection.recv())
        finally:  # the caller is gone, however busy we are
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    host = _ProcessHost()
    while True:
        method, payload = requests.get()
        content = getattr(host, method)(payload)
        sys.stdout.flush()  # we end by being killed
        connection.send_bytes(content)
