"""A YAML or JSON file with its includes, as nodes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.error import YAMLError

from batchflow_lite.errors import SpecError
from batchflow_lite.spec.nodes import Node, Word

MAX_BYTES = 2**18
MAX_FILES = 64
#: With aliases written out.
MAX_VALUES = 100_000
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_SYNONYMS = {"training": "train", "validation": "validate", "testing": "test", "evaluation": "evaluate"}


class Reader:
    """Reads the files of one job, within the limits for all of them together."""

    def __init__(self) -> None:
        self._files = self._values = 0

    def read(self, path: Path, within: tuple[Path, ...] = ()) -> Node:
        """A file, merged into those that it includes."""
        document = self.parse(path)
        own: dict[str, Node] = {}
        for key, each in document.entries().items():
            if own.setdefault(_SYNONYMS.get(key, key), each) is not each:
                raise each.error(f"The section {_SYNONYMS.get(key, key)!r} is given twice, under two names.")
        includes = document._replace(value=own).get("include")
        merged = document._replace(value={key: each for key, each in own.items() if key != "include"})
        for entry in includes.items():
            entry = entry.with_keys("source", "method", short="source")
            other, chain = path.parent / entry.get("source").path(), (*within, path.resolve())
            if other.resolve() in chain:
                raise entry.error(f"{other} includes itself.")
            with entry.reporting(OSError):
                included = self.read(other, chain)
            merged = _merge(included, merged, entry.get("method").choice(("blend", "merge", "concat"), "blend"))
        return merged

    def parse(self, path: Path) -> Node:
        self._files += 1
        if self._files > MAX_FILES:
            raise OSError(f"{path} cannot be read: a job may read at most {MAX_FILES} files.")
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise OSError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a model's file.")
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = MAX_DEPTH
        try:
            root = yaml.compose(path.read_bytes())
            return Node(None, str(path), 1) if root is None else self._convert(root, Node(None, str(path), 1), yaml, 0)
        except YAMLError as error:
            raise SpecError(_describe(error, path)) from error

    def _convert(self, raw: Any, place: Node, yaml: YAML, depth: int) -> Node:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"more than {MAX_VALUES:,} values" if depth <= MAX_DEPTH else f"a depth of over {MAX_DEPTH}"
            raise place.error(f"With its aliases written out, the file has {limit}.")
        kind = str(raw.tag).removeprefix(_TAG)
        if kind not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp"):
            raise place.error(f"The YAML tag {raw.tag} is not allowed.")
        if isinstance(raw, ScalarNode):
            with place.reporting(ValueError, KeyError):
                if kind in ("str", "timestamp"):
                    return place._replace(value=raw.value if raw.style else Word(raw.value))
                return place._replace(value=yaml.constructor.construct_object(raw))
        if not isinstance(raw, MappingNode):
            places = ((each, place._replace(line=each.start_mark.line + 1)) for each in raw.value)
            return place._replace(value=[self._convert(each, at, yaml, depth + 1) for each, at in places])

        entries: dict[str, Node] = {}
        for key, value in raw.value:
            at = Node(None, place.file, key.start_mark.line + 1, f"'{key.value}'")
            if not isinstance(key, ScalarNode):
                raise at.error('Expected a plain key. An expression needs quotes, as in "{{ size }}".')
            if key.value in entries:
                raise at.error(f"The key {at.key} is a duplicate of that on line {entries[key.value].line}.")
            entries[key.value] = self._convert(value, at, yaml, depth + 1)
        for base in entries.pop("<<", place).items():
            entries |= {key: each for key, each in base.entries().items() if key not in entries}
        return place._replace(value=entries)


def _describe(error: YAMLError, path: Path) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{path} is not text in UTF-8: {str(error).splitlines()[0]}."
    problem = str(getattr(error, "problem", "")).splitlines()[0]
    advice = " Indent with spaces, not tabs." if "\\t" in problem else ""
    return f"{path}, line {mark.line + 1}: This is not valid YAML: {problem}.{advice}"


def _merge(included: Node, own: Node, method: str) -> Node:
    theirs, ours = included.value, own.value
    if isinstance(theirs, dict) and isinstance(ours, dict):
        shared = {key: _merge(theirs[key], ours[key], method) for key in ours if key in theirs}
        return own._replace(value=theirs | ours | shared)
    if not (isinstance(theirs, list) and isinstance(ours, list)) or method == "merge":
        return own
    if method == "concat":
        return own._replace(value=theirs + ours)
    blended = [_merge(first, second, method) for first, second in zip(theirs, ours, strict=False)]
    return own._replace(value=blended + theirs[len(ours) :] + ours[len(theirs) :])
