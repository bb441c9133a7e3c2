"""Joining a Ray cluster, or starting one that stays on this machine."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from batchflow_lite.errors import import_extra

_LOCAL_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it holds on Linux too, where Ray otherwise listens on the machine's outer address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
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


@contextmanager
def staying_local() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback alone, and contact nothing else."""
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, _LOCAL_SETTINGS),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reporting off, this process asks the clouds' metadata servers where it is.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


def count_cpus() -> int:
    return max(1, int(connect().cluster_resources().get("CPU", 1)))
