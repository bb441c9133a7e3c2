"""The `data` of a section, through the library's own readers."""

from __future__ import annotations

import functools
import hashlib
import tempfile
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.data.sources import as_array
from batchflow_lite.data.table_sources import open_table
from batchflow_lite.errors import FileFormatError, TableError, UntrustedFileError, import_extra, unknown
from batchflow_lite.spec.nodes import Node
from batchflow_lite.storage.cifar import join_parts, read_cifar
from batchflow_lite.storage.idx import read_idx
from batchflow_lite.storage.pickles import read_plain_pickle
from batchflow_lite.tables.options import ReadOptions
from batchflow_lite.tables.values import are_missing
from batchflow_lite.text.padding import Side
from batchflow_lite.text.symbols import SymbolSource, read_symbols

MAX_SEQ_LEN = 100_000
_SIDES: dict[str, Side] = {"right": "post", "left": "pre"}
_PACKAGING = ("path", "url", "checksum", "sha256")
_CIFAR_PARTS = {**{str(number): f"data_batch_{number}" for number in range(1, 6)}, "test": "test_batch"}
#: Kur subtracts each file's own mean, so an item's result depends on the others. These are the training sets'.
_MNIST_MEAN, _CIFAR_MEAN = 0.1307, 0.4734


class Package(NamedTuple):
    """A file on disk. A `url` only names it: nothing is downloaded."""

    path: Path
    url: str | None
    checksum: str | None

    @classmethod
    def of(cls, node: Node, *more: str) -> Package:
        node = node.with_keys(*_PACKAGING, *more, short="path")
        if "source" in node.entries():
            return cls.of(node.get("source"))
        url = node.get("url").string(None)
        path = node.get("path").path() if url is None else node.get("path").path(None) or Path(tempfile.gettempdir())
        if url is not None and not path.is_file():
            path /= url.rpartition("/")[2]
        return cls(path, url, node.get("checksum").string(None) or node.get("sha256").string(None))

    def checked(self) -> Path:
        if not (self.path.is_file() or self.path.is_dir()):
            advice = f" Nothing is downloaded for you: fetch {self.url} and put it there." if self.url else ""
            raise FileNotFoundError(f"There is no file {self.path}.{advice}")
        if self.checksum is not None and self.path.is_file():
            with self.path.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != self.checksum.lower():
                raise FileFormatError(f"The SHA-256 checksum of {self.path} is {found}, not {self.checksum}.")
        return self.path


class Supplier(NamedTuple):
    node: Node
    files: Sequence[Package]
    #: From the files' paths to their sources by name. It may leave out those whose names are not given.
    read: Callable[..., Mapping[str, Any]]


def read_suppliers(data: Node) -> list[Supplier]:
    """The entries of a `data` list, checked but not opened."""
    entries = data.enabled_entries("data supplier", _SUPPLIERS, "name")
    suppliers = [Supplier(args, *_SUPPLIERS[kind](args)) for kind, args in entries]
    if not suppliers:
        raise data.expected("a list of suppliers, such as `- pickle: train.pkl`,")
    return suppliers


def load_sources(
    suppliers: Sequence[Supplier], needed: Collection[str], optional: Collection[str]
) -> dict[str, np.ndarray]:
    """The named arrays, with at least two axes. Those of one name from several suppliers are put end to end."""
    parts: dict[str, list[np.ndarray]] = {}
    offered: set[str] = set()
    for node, files, read in suppliers:
        with node.reporting(OSError, ValueError, TypeError):
            try:
                sources = read(*(each.checked() for each in files))
                for name in (name for name in (*needed, *optional) if hasattr(sources.get(name), "take_rows")):
                    sources[name].take_rows(np.arange(1))  # raises the column's error, if it has one
            except TableError as error:
                raise node.error(f"{error} (Here such an option is written as `options: {{name: value}}`.)") from error
            offered.update(map(str, sources))
            used = [name for name in (*needed, *optional) if name in sources]
            if not used and len(suppliers) > 1:
                raise ValueError(
                    f"{files[0].path} has none of the sources {', '.join(needed)}, only {list(sources)[:20]}."
                )
            for name in (name for name in used if name in needed or not _is_blank(sources[name])):
                parts.setdefault(name, []).append(_as_numbers(name, sources[name], files[0].path))
    node = suppliers[0].node
    for name in needed:
        if name not in parts:
            raise node.error(f"The data lacks a source for the layer {name!r}. {unknown('source', name, offered)}")
    with node.reporting(ValueError):
        arrays = {name: each[0] if len(each) == 1 else np.concatenate(each) for name, each in parts.items()}
    if len({len(each) for each in arrays.values()}) > 1:
        found = ", ".join(f"{name!r} has {len(each)}" for name, each in arrays.items())
        raise node.error(f"All sources must have the same number of items, but {found}.")
    return arrays


def _is_blank(values: Any) -> bool:
    """As the column of answers is in a table that is still to be answered."""
    return isinstance(values, np.ndarray) and bool(are_missing(values).all())


def _as_numbers(name: str, values: Any, path: Path) -> np.ndarray:
    array = as_array(name, np.array(values) if isinstance(values, str) else values)
    if not len(array):
        raise ValueError(f"{name!r} in {path} has no items.")
    if array.dtype.kind not in "fiub":
        first = array.take_rows(np.arange(1))[0] if hasattr(array, "take_rows") else array.flat[0]
        found = "items of different shapes" if np.ndim(first) else f"values such as {first!r}"
        raise ValueError(f"Expected numbers as {name!r} in {path}, found {found}.")
    array = array[:, None] if array.ndim == 1 else array
    if np.ma.is_masked(array) or not np.isfinite(array.sum(dtype=float)):
        row = np.flatnonzero(~np.isfinite(np.ma.filled(array.astype(float), np.nan)).reshape(len(array), -1).all(1))[0]
        raise ValueError(f"Item {row + 1} of {name!r} in {path} is missing or infinite.")
    return array


def _as_sources(content: Any, path: Path) -> Mapping[str, Any]:
    if not isinstance(content, dict):
        raise FileFormatError(f"Expected a dict of arrays in {path}, found {type(content).__name__}.")
    return content


def _read_pickle(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        return _as_sources(read_plain_pickle(file, path), path)


def _read_numpy_dict(path: Path) -> Mapping[str, Any]:
    try:
        if zipfile.is_zipfile(path):
            with np.load(path) as arrays:
                return dict(arrays)
        with path.open("rb") as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = header(file)
            if shape or not dtype.hasobject:
                raise ValueError("it holds one array")
            return _as_sources(read_plain_pickle(file, path).item(), path)
    except (EOFError, AttributeError, zipfile.BadZipFile, ValueError) as error:
        if type(error) in (FileFormatError, UntrustedFileError):
            raise
        raise FileFormatError(f"{path} is not a dict from numpy.save or numpy.savez: {error}.") from error


def _csv(args: Node) -> tuple[list[Package], Callable[..., Any]]:
    package = Package.of(args, "format", "header", "options")
    args = args.with_keys(*_PACKAGING, "format", "header", "options", short="path")
    form = args.get("format").with_keys("delimiter", "quote")
    if form.get("quote").string('"') != '"':
        raise form.get("quote").error('Only the quote character " is supported.')
    options = {"fmt": "csv", "delimiter": form.get("delimiter").string(None), **_table_options(args)}
    has_header = args.get("header").flag(True)

    def read(path: Path) -> Mapping[str, Any]:
        if has_header:
            return open_table(path, options | ({} if args.get("header").value is None else {"header": True})).columns
        readers = import_extra("batchflow_lite.tables.row_readers", "tables")
        checked = ReadOptions.from_keywords(options)
        _, cells = next(readers.csv_rows(path, readers.find_dialect(path, "csv", checked), checked), (0, ()))
        return open_table(path, options | {"header": [f"column_{number}" for number in range(len(cells))]}).columns

    return [package], read


def _jsonl(args: Node) -> tuple[list[Package], Callable[..., Any]]:
    args = args.with_keys("source", "options", short="source")
    options = {"fmt": "jsonl", **_table_options(args)}
    return [Package.of(args.get("source"))], lambda path: open_table(path, options).columns


def _text(args: Node) -> tuple[list[Package], Callable[..., Any]]:
    args = args.with_keys("path", "seq_len", "vocabs", "padding", "pad_with")
    vocabularies, sources = args.get("vocabs").entries(), []
    if not vocabularies:
        raise args.get("vocabs").expected("a list of symbols for each source")
    length = args.get("seq_len").integer(maximum=MAX_SEQ_LEN)
    for name, listed in vocabularies.items():
        symbols = [str(each.plain()) for each in listed.items()]
        if not symbols or len(set(symbols)) < len(symbols):
            raise listed.expected("a list of different symbols")
        vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
        side, filler = (args.get(key).with_keys(*vocabularies).get(name) for key in ("padding", "pad_with"))
        pad_with = -1 if filler.value is None else vocabulary.get(str(filler.plain()))
        if pad_with is None:
            raise filler.expected(f"a symbol of the vocabulary of {name!r}")
        sources.append(SymbolSource(name, vocabulary, length, _SIDES[side.choice(_SIDES, "right")], pad_with))
    return [Package.of(args.get("path"))], functools.partial(read_symbols, sources)


def _table_options(args: Node) -> dict[str, Any]:
    """Those of `Dataset.from_table`, which its errors name."""
    allowed = [name for name in ReadOptions.__annotations__ if name not in ("fmt", "cache")]
    return args.get("options").with_keys(*allowed).plain() or {}


def _mnist(args: Node) -> tuple[list[Package], Callable[..., Any]]:
    def read(images: Path, labels: Path) -> Mapping[str, Any]:
        return _pictures(read_idx(images)[..., None], read_idx(labels), _MNIST_MEAN)

    return [Package.of(args.with_keys("images", "labels").get(name)) for name in ("images", "labels")], read


def _cifar(args: Node) -> tuple[list[Package], Callable[..., Any]]:
    listed = args.get("parts").items() if isinstance(args.value, dict) else []
    names = [_CIFAR_PARTS[each.choice(_CIFAR_PARTS)] for each in listed] or list(_CIFAR_PARTS.values())

    def read(path: Path) -> Mapping[str, Any]:
        return _pictures(*join_parts(read_cifar(path, 10), names, path), _CIFAR_MEAN)

    return [Package.of(args, "parts")], read


def _pictures(images: np.ndarray, labels: np.ndarray, mean: float) -> dict[str, np.ndarray]:
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not np.isin(labels, range(10)).all():
        raise FileFormatError("Expected a file of labels from 0 to 9. Are the images and the labels swapped?")
    return {"images": images / np.float32(255) - np.float32(mean), "labels": np.eye(10, dtype=np.float32)[labels]}


_SUPPLIERS: dict[str, Callable[[Node], tuple[list[Package], Callable[..., Any]]]] = {
    "pickle": lambda args: ([Package.of(args, "source")], _read_pickle),
    "numpy_dict": lambda args: ([Package.of(args, "source")], _read_numpy_dict),
    "csv": _csv,
    "jsonl": _jsonl,
    "text": _text,
    "mnist": _mnist,
    "cifar": _cifar,
}
