"""Keeping TensorFlow's start-up remarks out of the user's output, and its real warnings in."""

from __future__ import annotations

import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

#: Its notices, and its reports that a machine with no GPU has none. C++ writes them, past `sys.stderr`.
_NOISE = re.compile(
    rb"^(?:WARNING: All log messages before absl::InitializeLog.*"
    rb"|I\d{4} .*(?:\n(?:To enable the following instructions|Skipping registering GPU).*)*"
    rb"|[\d\- :.]+: I .*(?:\nTo enable the following instructions.*)*"
    rb"|.*failed call to cuInit: .*(?:\(303\)|CUDA_ERROR_NO_DEVICE).*"
    rb"(?:\n=== Source Location Trace.*\n.*cuda_status\.cc.*\n?)?"
    rb"|.*(?:Unable to register cu\w+ factory|computation placer already registered|oneDNN supports DT_BOOL).*)\n",
    re.MULTILINE,
)
_redirecting = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back what is written to the process's standard error, and pass on all but the noise."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0" or not _can_redirect():  # with "0" the user asked for everything
        yield
        return
    with _redirecting, tempfile.TemporaryFile() as held:
        logger = logging.getLogger("tensorflow")
        logger.addFilter(_is_warning)
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            logger.removeFilter(_is_warning)
            held.seek(0)
            os.write(2, _NOISE.sub(b"", held.read()))


def _can_redirect() -> bool:
    """A Windows console loses its handle, and a program with no console has no standard error."""
    return os.name != "nt" and sys.stderr is not None and sys.__stderr__ is not None


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
