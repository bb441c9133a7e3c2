"""Recording the files that a trial reads, so that a later run can tell whether they have changed."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from batchflow_lite.fingerprint import data_files, file_digest
from batchflow_lite.references import LIBRARY_FOLDERS
from batchflow_lite.rng import digest

_SYSTEM = (*LIBRARY_FOLDERS, "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_FILE_NAME = re.compile(r"[\w./-]{1,200}\.[A-Za-z]\w{0,7}")
_WRITING = os.O_WRONLY | os.O_RDWR

#: For each trial under way, the paths so far, each with whether it was opened for writing.
_recordings: list[dict[str, bool]] = []


class OpenedFiles(TypedDict):
    """Digests by path. A folder that was listed counts by the names in it."""

    read: dict[str, str | None]
    written: dict[str, str | None]


@contextmanager
def recording_files(strings: Sequence[str]) -> Iterator[OpenedFiles]:
    """Fill in the files that this block has used, once it ends.

    Libraries in C open files without telling Python, so a file that any of these `strings` names counts too.
    """
    _install_hook()
    opened, started = OpenedFiles(read={}, written={}), time.time_ns()
    paths = {os.path.abspath(each): False for each in data_files(strings)}  # noqa: PTH100
    _recordings.append(paths)
    try:
        yield opened
    finally:
        _recordings[:] = [each for each in _recordings if each is not paths]
    for name, was_written in paths.items():
        if (path := Path(name)).exists():
            # Relative where possible, so that a project can be moved with its results.
            key = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
            opened["written" if was_written or path.stat().st_mtime_ns > started else "read"][key] = _digest(path)
    # The trial may have asked whether one exists.
    opened["read"] |= {each: None for each in filter(_FILE_NAME.fullmatch, strings) if not os.path.exists(each)}  # noqa: PTH110
    for folder in {Path(each).parent for each in opened["written"]}:
        opened["written"][str(folder)] = _digest(folder)


def changed_files(trials: Sequence[OpenedFiles]) -> list[str]:
    """The files that are neither as a trial read them, nor as another trial left them."""
    written = {pair for each in trials for pair in each["written"].items()}
    read = {pair for each in trials for pair in each["read"].items()}
    now = {path: _digest(Path(path)) for path in {path for path, _ in read}}
    return sorted({path for path, then in read if now[path] != then and (path, now[path]) not in written})


def _digest(path: Path) -> str | None:
    return digest("\0".join(sorted(each.name for each in path.iterdir()))) if path.is_dir() else file_digest(path)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if not _recordings or event not in ("open", "os.listdir", "os.scandir") or not isinstance(args[0], str | Path):
        return
    path = os.path.abspath(args[0])  # noqa: PTH100
    if event != "open" and (
        path in map(os.path.abspath, sys.path) or "importlib" in sys._getframe(1).f_code.co_filename
    ):
        return  # imports list folders too
    if "__pycache__" in path:
        with suppress(ValueError):
            path, args = importlib.util.source_from_cache(path), (path, "r", 0)
    if not f"{path}{os.sep}".startswith(_SYSTEM):
        for paths in _recordings:
            paths[path] = paths.get(path, False) or (event == "open" and bool(args[2] & _WRITING))
