"""Holding Ctrl-C back until the state is whole."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferring_interrupts() -> Iterator[list[int]]:
    """Raise a Ctrl-C when the block ends, and list it meanwhile. A second one is raised at once."""
    caught: list[int] = []
    if threading.current_thread() is not threading.main_thread():  # signals reach the main thread alone
        yield caught
        return

    def hold(number: int, frame: Any) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)

    previous = signal.signal(signal.SIGINT, hold)
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, previous or signal.SIG_DFL)
    if caught:
        signal.raise_signal(signal.SIGINT)
