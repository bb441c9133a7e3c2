"""The files that each trial of a sweep used, and which of them have changed since."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from batchflow_lite.opened_files import FileRecorder, path_digest

_FILE_NAME = re.compile(r"[\w./-]{1,200}\.[A-Za-z]\w{0,7}")


class OpenedFiles(TypedDict):
    """Digests by path."""

    read: dict[str, str | None]
    written: dict[str, str | None]


@contextmanager
def recording_files(strings: Sequence[str]) -> Iterator[OpenedFiles]:
    """Fill in the files that this block has used, or that any of these `strings` names, once it ends."""
    opened, recorder = OpenedFiles(read={}, written={}), FileRecorder(strings)
    with recorder.recording():
        yield opened
    read, written = recorder.read_and_written()
    # The trial may have asked whether one exists.
    absent = [each for each in filter(_FILE_NAME.fullmatch, strings) if not os.path.exists(each)]  # noqa: PTH110
    folders = {str(Path(each).parent) for each in written}
    opened["read"] = {each: path_digest(each) for each in (*read, *absent)}
    opened["written"] = {each: path_digest(each) for each in (*written, *folders)}


def changed_files(trials: Sequence[OpenedFiles]) -> list[str]:
    """The files that are neither as a trial read them, nor as another trial left them."""
    written = {pair for each in trials for pair in each["written"].items()}
    read = {pair for each in trials for pair in each["read"].items()}
    now = {path: path_digest(path) for path in {path for path, _ in read}}
    return sorted({path for path, then in read if now[path] != then and (path, now[path]) not in written})
