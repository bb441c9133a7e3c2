"""Indices of files and folders."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.errors import check_names

#: HEIC cannot be read, but is listed so that such a photo is an error and not an omission.
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm",
    ".heic", ".heif",
)  # fmt: skip
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
}
#: Files and folders that operating systems and tools create.
_IGNORED_NAMES = frozenset(("Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"))


class _Distinct(list[str]):
    """Ids that need no check for duplicates."""


class FilesIndex(DatasetIndex):
    """The files that match a pattern, in sorted order: `FilesIndex(path='scans/*.png')`.

    An id is the file's name. Where two files have the same name, all ids are paths from the folder that they share.

    Args:
        index: With `paths`, ids of your own choosing.
        path: A glob, in which `**` is any depth; a file; a folder, for the files in it; or a list of these.
        dirs: Take folders, not files.
        no_ext: Leave the extension out of the ids.
        sort: For BatchFlow's programs. The order is always sorted, since a file system's own does not repeat.
        paths: The path of each id in `index`, as a dict or a sequence.
    """

    _paths: list[str]

    def build_index(  # type: ignore[override]
        self,
        index: Any = None,
        path: Any = None,
        dirs: bool = False,
        no_ext: bool = False,
        sort: bool = True,
        paths: Any = None,
    ) -> Any:
        """The same as the constructor, whose arguments it receives, but it returns the ids."""
        self.dirs = dirs
        if isinstance(index, FilesIndex) and paths is None:
            self.dirs, self._paths = index.dirs, index._paths
            return index
        if paths is not None:
            ids = DatasetIndex(index).indices
            found = [paths[each] for each in ids.tolist()] if isinstance(paths, Mapping) else paths
            self._paths = [os.path.abspath(each) for each in found]  # noqa: PTH100
            if len(self._paths) != len(ids):
                raise ValueError(f"Expected a path for each of the {len(ids)} ids, found {len(self._paths)}.")
            return ids
        if path is None and index is None:
            raise TypeError("Give FilesIndex a pattern, as in FilesIndex(path='scans/*.png').")
        path = index if path is None else path
        patterns = [path] if isinstance(path, str | os.PathLike) else list(path)
        found = [each for pattern in patterns for each in _match(pattern, dirs)]
        named = _name(list(dict.fromkeys(found)) if len(patterns) > 1 else found, no_ext)
        names = sorted(named)
        self._paths = list(map(named.__getitem__, names))
        return _Distinct(names)

    def _read_ids(self, built: Any) -> Any:
        is_checked = isinstance(built, _Distinct)
        return (np.array(built, f"U{max(map(len, built))}"), None) if is_checked else super()._read_ids(built)

    @classmethod
    def concat(cls, *indices: Any) -> DatasetIndex:
        """The same as `DatasetIndex.concat`, and it keeps the files' paths."""
        if all(index.root is indices[0].root for index in indices):
            return super().concat(*indices)
        paths = [path for index in indices for path in index.fullpaths]
        return FilesIndex(np.concatenate([index.indices for index in indices]), dirs=indices[0].dirs, paths=paths)

    @property
    def fullpaths(self) -> list[str]:
        """The path of each item, in order."""
        return [self._paths[position] for position in self.positions.tolist()]

    @property
    def paths(self) -> dict[Any, str]:
        """The path of each item, by its id."""
        return dict(zip(self.indices.tolist(), self.fullpaths, strict=True))

    def get_fullpath(self, key: Hashable) -> str:
        """Find an item's file.

        Args:
            key: Its id.

        Returns:
            The absolute path.
        """
        return self._paths[self.positions[self.get_pos(key)]]  # type: ignore[no-any-return]

    def _index_of_own(self, ids: np.ndarray) -> DatasetIndex:
        return FilesIndex(ids, dirs=self.dirs, paths=self.paths)


def _match(pattern: str | os.PathLike[str], dirs: bool) -> list[str]:
    """Absolute paths, so that a later change of directory does no harm."""
    given = Path(pattern).expanduser()
    if given.is_file() != dirs and given.exists():  # brackets in a real name are no pattern
        return [str(given.absolute())]
    folders, name = ([str(given)], "*") if given.is_dir() else (_folders(given.parent), given.name)
    if name == "**":
        folders, name = _folders(given), "*"
    matches = re.compile(fnmatch.translate(name), re.IGNORECASE if os.name == "nt" else 0).match
    found = [
        entry.path
        for folder in folders
        for entry in _entries(Path(folder).absolute(), hidden=name.startswith("."))
        if matches(entry.name) and entry.is_dir() == dirs
    ]
    if not found:
        raise FileNotFoundError(f"No {'folder' if dirs else 'file'} matches {os.fspath(pattern)!r}.")
    return found


def _folders(pattern: Path) -> list[str]:
    if pattern.is_dir():
        return [str(pattern)]
    found = glob.glob(f"{pattern}{os.sep}", recursive=True)  # noqa: PTH207
    return [each for each in found if _IGNORED_NAMES.isdisjoint(Path(each).parts)]


def _entries(folder: str | Path, hidden: bool = False) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [each for each in entries if each.name not in _IGNORED_NAMES and (hidden or each.name[0] != ".")]


def _name(paths: Sequence[str], no_ext: bool) -> dict[str, str]:
    """The paths by their ids."""
    stems = [os.path.splitext(path)[0] for path in paths] if no_ext else paths  # noqa: PTH122
    named = dict(zip([stem.rpartition(os.sep)[2] for stem in stems], paths, strict=True))
    if len(named) < len(paths):
        shared = len(os.path.commonpath({path.rpartition(os.sep)[0] or os.sep for path in paths}).rstrip(os.sep)) + 1
        ids = [stem[shared:].replace(os.sep, "/") for stem in stems]
        named = {}
        for each, path in zip(ids, paths, strict=True):
            if named.setdefault(each, path) != path:
                raise ValueError(f"With no_ext=True, {named[each]} and {path} have the same id. Narrow the pattern.")
    return named


def scan_class_folders(
    path: str | os.PathLike[str], classes: Sequence[str] | None, pattern: str | None
) -> tuple[FilesIndex, np.ndarray, list[str], dict[str, np.ndarray]]:
    """The index, the labels, the classes' names, and the positions of each part. See `Dataset.from_folders`."""
    root = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100  # `resolve` would follow a link named train
    parts = _parts_in(root)
    if classes is None:
        siblings = _parts_in(root.parent).values() if root.name.lower() in _PARTS else ()
        related = parts.values() or [root, *siblings]
        classes = _sorted({name for folder in related for name in _subfolders(folder)})
    numbers = {str(name): number for number, name in enumerate(classes)}
    paths: list[str] = []
    labels: list[int] = []
    positions = {}
    for part, folder in (parts or {"": root}).items():
        start = len(paths)
        for name in sorted(_subfolders(folder)):
            check_names("class folder", [name], numbers)
            found = sorted(_files_under(folder / name, pattern))
            paths += found
            labels += [numbers[name]] * len(found)
        if len(paths) == start:
            example = folder / "cat" / (pattern or "1.png")
            raise FileNotFoundError(f"{folder} has no class folders with files in them, such as {example}.")
        positions[part] = np.arange(start, len(paths))
    ids = [each[len(str(root)) :].lstrip(os.sep).replace(os.sep, "/") for each in paths]
    return FilesIndex(ids, paths=paths), np.array(labels), list(numbers), positions if parts else {}


def _sorted(names: set[str]) -> list[str]:
    """Folders called 0 to 10 get those numbers."""
    return sorted(names, key=lambda name: (int(name), name)) if all(map(str.isdecimal, names)) else sorted(names)


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(folder) if entry.is_dir()]


def _parts_in(folder: Path) -> dict[str, Path]:
    """The folders such as `train`. One among others does not count, since a train is also a class of things."""
    names = sorted(_subfolders(folder))
    parts = {_PARTS[name.lower()]: folder / name for name in names if name.lower() in _PARTS}
    return {} if len(parts) < 2 and len(names) > 1 else parts


def _files_under(folder: str | Path, pattern: str | None) -> Iterator[str]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry.path, pattern)
        elif fnmatch.fnmatch(entry.name, pattern) if pattern else entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.path
