"""Joining a Ray cluster, or starting one that stays on this machine."""

from __future__ import annotations

import ipaddress
import logging
import os
import socket
import stat
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchflow_lite.errors import import_extra
from batchflow_lite.parallel.ray_internals import staying_local

_starting = threading.Lock()


def connect() -> Any:
    """The `ray` module, connected: as it is already, or to the cluster in `RAY_ADDRESS`, or to a new local one."""
    ray = import_extra("ray", "ray")
    with _starting:
        if ray.is_initialized():
            return ray
        if os.environ.get("RAY_ADDRESS", "local") != "local":
            ray.init()
        else:
            with staying_local():
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    return ray


def is_local() -> bool:
    """Whether this node, and so the whole cluster, is on loopback."""
    return ipaddress.ip_address(connect().util.get_node_ip_address()).is_loopback


@contextmanager
def tying_to_loopback(port: int) -> Iterator[None]:
    """Confine a server that this block starts on all addresses, as TensorFlow does with no option to say otherwise."""
    if sys.platform != "linux":
        warnings.warn(f"TensorFlow listens on port {port} of all this machine's addresses.", stacklevel=1)
        yield
        return
    is_over = threading.Event()

    def watch() -> None:
        while not _tie(port) and not is_over.wait(0.001):
            pass

    with ThreadPoolExecutor(1) as thread:  # since the block goes on waiting for the other machines
        watching = thread.submit(watch)
        try:
            yield
        finally:
            is_over.set()
        watching.result()
    _tie(port)


def _tie(port: int) -> bool:
    found = False
    for link in Path("/proc/self/fd").iterdir():
        try:
            if not stat.S_ISSOCK(link.stat().st_mode):
                continue
            server = socket.socket(fileno=os.dup(int(link.name)))
        except OSError:  # closed meanwhile
            continue
        with server:
            is_internet = server.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and server.getsockname()[:2] in (("::", port), ("0.0.0.0", port)):
                found = True
                if not server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                    server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return found


def count_cpus() -> int:
    return max(1, int(connect().cluster_resources().get("CPU", 1)))
