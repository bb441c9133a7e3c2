"""Checks on the paths that an untrusted file writes to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from batchflow_lite.spec.nodes import Node


class Outputs:
    """Checks the paths that a job writes, before any work is done.

    Args:
        file: The job's file.
        read: The paths of its data.
        trust: Whether it may write anywhere.
    """

    def __init__(self, file: Path, read: Iterable[Path], trust: bool) -> None:
        self._roots = Path.cwd().resolve(), file.parent.resolve()
        self._read = {each.resolve() for each in (file, *read)}
        self._trust = trust

    def check(self, node: Node, path: Path, is_ours: Callable[[Path], bool]) -> Path:
        """`is_ours` says whether a file that is there already is of the kind that would replace it."""
        with node.reporting(OSError, ValueError):
            target = path.resolve()
            inside = [target.relative_to(root).parts for root in self._roots if target.is_relative_to(root)]
            if not self._trust and (".." in path.parts[path.parts.count("..") :] or all(map(_is_hidden, inside))):
                raise node.error(
                    f"{path} is hidden, or outside the working folder and this file's. To write there, give --trust."
                )
            if target in self._read or (target.exists() and not is_ours(path)):
                raise node.error(
                    f"{path} holds other data, which would be overwritten. Choose another path, or delete it."
                )
            folder = next(each for each in target.parents if each.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise node.error(f"{path} cannot be written, since {folder} is not a folder that you can write in.")
        return path


def _is_hidden(parts: tuple[str, ...]) -> bool:
    return any(part.startswith(".") for part in parts)
