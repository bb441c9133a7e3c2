"""Writing a file or a folder so that readers see the old one or the new one, never a part."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: Starts the names of unfinished writes.
DRAFT_PREFIX = ".writing-"


@contextmanager
def atomic_write(path: str | os.PathLike[str], durable: bool = True) -> Iterator[Path]:
    """A path to write a file or folder at, which takes the place of `path` if the block succeeds.

    Without `durable` it is much faster, and outlasts the death of the process but perhaps not a power cut.
    """
    target = Path(path).expanduser().resolve()  # through a link, so that the link survives
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=target.parent) as folder:
            draft = Path(folder, "new", target.name)
            draft.parent.mkdir()
            yield draft
            if durable and draft.is_file():
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            if draft.is_dir() and target.is_dir():  # a folder cannot be replaced in one move
                target.rename(Path(folder, "old"))
            draft.replace(target)
    except OSError as error:
        kept = " The earlier file is unchanged." if target.is_file() else ""
        raise OSError(error.errno, f"Could not save {path}: {error.strerror or error}.{kept}") from error


@contextmanager
def lock_directory(folder: Path) -> Iterator[None]:
    """Lock a folder against other runs, in any process. The lock ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise RuntimeError(f"Another run is writing to {folder}. Give each run a folder of its own.") from None
    with lock:
        for draft in folder.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(draft)
        yield
