"""Recording the files that a run or a trial reads, so that a later one can tell whether they have changed."""

from __future__ import annotations

import functools
import glob
import importlib.util
import os
import re
import sys
import time
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from batchflow_lite.fingerprint import Fingerprint, file_digest
from batchflow_lite.references import LIBRARY_FOLDERS
from batchflow_lite.rng import digest

_SYSTEM = (*LIBRARY_FOLDERS, "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_EVENTS = ("open", "os.listdir", "os.scandir", "glob.glob")
_WRITING = os.O_WRONLY | os.O_RDWR
#: The functions of OpenCV, h5py, TensorFlow, Arrow and other libraries in C that open a file without telling Python.
_C_READERS = frozenset(
    "imread imreadmulti VideoCapture File read_file TFRecordDataset read_table read_parquet read_feather ParquetFile "  # noqa: SIM905
    "memory_map open_dataset ReadImage soundfile SoundFile safe_open connect".split()
)
#: With this many paths in one folder, as a column has, a fingerprint may not have kept them all.
_MANY_PATHS = 100
_ENDING = re.compile(r"[\w.-]*\.[A-Za-z]\w{0,7}")

_recorders: list[FileRecorder] = []


class FileRecorder:
    """The files, folders and glob patterns that this process uses while it is `recording`.

    Args:
        strings: Libraries in C open files without telling Python, so a file that any of these names counts too.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._started = time.time_ns()
        #: By absolute path, whether it was opened for writing.
        self._paths: dict[str, bool] = {}
        for path in filter(os.path.isfile, strings):
            if Path(path).stat().st_size:
                self.add(path)

    def add(self, path: str, is_written: bool = False) -> None:
        path = os.path.abspath(path)  # noqa: PTH100
        self._paths[path] = is_written or self._paths.get(path, False)

    @contextmanager
    def recording(self) -> Iterator[None]:
        _install_hook()
        _recorders.append(self)
        try:
            yield
        finally:
            _recorders.remove(self)

    def read_and_written(self) -> tuple[list[str], list[str]]:
        """The paths so far. They are relative where possible, so that a project can be moved with its results."""
        read: list[str] = []
        written: list[str] = []
        here = f"{Path.cwd()}{os.sep}"
        for path, is_written in list(self._paths.items()):
            name = f"{path}{os.sep}".removeprefix(here).removesuffix(os.sep) or "."
            if os.path.exists(path):  # noqa: PTH110  # it never raises
                (written if is_written or Path(path).stat().st_mtime_ns > self._started else read).append(name)
            elif glob.has_magic(path) and not is_written:
                read.append(name)
        return read, written


def paths_in(fingerprints: Collection[Fingerprint], in_workers: bool = False) -> set[str]:
    """The strings of this code that may be paths.

    If it reads where Python cannot see, it may compute the paths, so add the files of each folder that it names.
    """
    strings = {string for each in fingerprints for string in each.strings}
    code = (part for each in fingerprints for part in each.objects if isinstance(part, types.CodeType))
    if not in_workers and all(_C_READERS.isdisjoint(each.co_names) for each in code):
        return strings
    folders = {each.resolve() for each in filter(os.path.isdir, _folders_in(strings))}
    folders -= {Path.cwd(), *Path.cwd().parents}
    own = (each for each in folders if not f"{each}{os.sep}".startswith(_SYSTEM))
    files = [file for folder in own for file in folder.rglob("*") if "__pycache__" not in file.parts]
    # The working folder holds the whole project, so only files that end as a computed name does count there.
    endings = tuple(filter(_ENDING.fullmatch, (re.split(r"}|%\d*[ds]", each)[-1] for each in strings)))
    files += [file for file in Path.cwd().iterdir() if file.name.endswith(endings)]
    return strings | set(map(str, files))


def _folders_in(strings: Iterable[str]) -> Iterator[Path]:
    """The folders that these may stand for. One whole path of a file says nothing of its neighbours."""
    paths = list(map(Path, strings))
    counts = Counter(path.parent for path in paths)
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112  # it never raises
            yield path
        elif not path.suffix or set(path.name) & set("{%") or counts[path.parent] >= _MANY_PATHS:
            yield path.parent


def path_digest(path: str) -> str | None:
    """A file counts by its content, a folder by the names in it, and a pattern by the files that match it."""
    if Path(path).is_dir():
        return digest("\0".join(sorted(each.name for each in Path(path).iterdir())))
    if glob.has_magic(path) and not Path(path).exists():
        return digest(repr([(each, file_digest(each)) for each in sorted(glob.glob(path, recursive=True))]))  # noqa: PTH207
    return file_digest(path)


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if not _recorders or event not in _EVENTS or not isinstance(args[0], str | Path):
        return
    path = os.path.abspath(args[0])  # noqa: PTH100
    if event.startswith("os."):
        caller = sys._getframe(1).f_code.co_filename
        if "importlib" in caller or caller == glob.__file__ or path in map(os.path.abspath, sys.path):
            return  # imports list folders too, and a glob counts by its pattern
    if "__pycache__" in path:
        with suppress(ValueError):
            path, args = importlib.util.source_from_cache(path), (path, "r", 0)
    if not f"{path}{os.sep}".startswith(_SYSTEM):
        for recorder in _recorders:
            recorder.add(path, event == "open" and bool(args[2] & _WRITING))
