"""Keeping work that runs ahead from seeing or changing shared state out of order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

#: In a worker, the function that returns when its work may touch shared state.
gate: ContextVar[Callable[[], None] | None] = ContextVar("gate", default=None)


def wait_in_order() -> None:
    """Call this before any use of state that batches share. Outside a worker it does nothing."""
    wait = gate.get()
    if wait is not None:
        wait()


@contextmanager
def gated(wait: Callable[[], None] | None) -> Iterator[None]:
    token = gate.set(wait)
    try:
        yield
    finally:
        gate.reset(token)


def refuse_shared_state() -> NoReturn:
    """The gate of a worker in another process, which has no way to the caller's state."""
    raise RuntimeError(
        "An action in a worker process tried to use a pipeline, a variable, a model, a lock or a sampler's own "
        "generator, and these stay in the calling process. Pass the action what it needs as an argument, "
        "such as V('name'), C('name') or R(sampler), or use target='threads'."
    )


class Unavailable:
    """Stands in a worker process for an object that stayed with the caller."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        refuse_shared_state()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_shared_state()


class ProcessLocal:
    """Marks objects of which a copy in a worker would be wrong, since its changes would be lost."""
