"""The types of the arguments that datasets and batches take."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TypeAlias

from batchflow_lite.rows import Array

Ids: TypeAlias = Iterable[Hashable]
#: One component's name, or several.
Names: TypeAlias = str | Sequence[str] | None
Path: TypeAlias = str | PathLike[str]
Paths: TypeAlias = Path | Sequence[Path]
#: Rows to load: an array, a tuple or dict of arrays, a DataFrame, or a file.
Source: TypeAlias = "Array | Mapping[str, object] | tuple[object, ...] | Path | None"
#: A label for each item, or the name of a component that holds them.
Labels: TypeAlias = "str | Array | None"
