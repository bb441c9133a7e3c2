"""Every patch of Ray, and every use of its private API. They keep a local cluster off the network."""

from __future__ import annotations

import importlib
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from batchflow_lite.patching import replaced

_LOCAL_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name it holds on Linux too, where Ray otherwise listens on the machine's outer address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def staying_local() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback alone, and contact nothing else."""
    with ExitStack() as changes:
        changes.enter_context(_patched("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage reporting off, this process asks the clouds' metadata servers where it is.
        changes.enter_context(_patched("ray._private.node", "Node.start_api_server", lambda *args, **kwargs: None))
        previous = {name: os.environ[name] for name in _LOCAL_SETTINGS if name in os.environ}
        os.environ.update(_LOCAL_SETTINGS)
        try:
            yield
        finally:
            for name in _LOCAL_SETTINGS:
                del os.environ[name]
            os.environ.update(previous)


@contextmanager
def training(is_local: bool) -> Iterator[None]:
    """The block in which Ray Train's `fit` is called."""
    with ExitStack() as changes:
        if is_local:  # its cleaner asks the dashboard whether we are alive, and a local cluster has none
            trainer = "ray.train.v2.api.data_parallel_trainer"
            changes.enter_context(_patched(trainer, "PlacementGroupCleanerCallback", object))
        if threading.current_thread() is threading.main_thread():  # it leaves a handler that exits with status 0
            changes.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT) or signal.SIG_DFL)
        yield


def _patched(module: str, path: str, value: Any) -> AbstractContextManager[None]:
    try:
        owner: Any = importlib.import_module(module)
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent)
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"This version of Ray has no {module}.{path}, so a local cluster could not be kept off the network. "
            "Install the version that the `ray` extra asks for, or start a cluster yourself with ray.init."
        ) from error
    return replaced(owner, name, value)
