"""Values as a JSON tree, with their arrays beside it and users' own objects set apart."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.config import Config

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "config": Config, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}
#: A longer list of like numbers or arrays, such as a loss history, is stored as one array.
_SHORT_LIST = 8


@dataclass(frozen=True)
class StoredType:
    """A class that is stored as its fields."""

    matches: Callable[[Any], bool]
    get_fields: Callable[[Any], Mapping[str, Any]]
    from_fields: Callable[..., Any]
    #: Whether an object can run no code that its file chose. One that can is stored as users' own are.
    is_harmless: Callable[[Any], bool] = lambda value: True


@dataclass(frozen=True)
class Registry:
    """What a file may name without being trusted."""

    kinds: Mapping[str, StoredType] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    #: What a value is, if it must not be stored, even inside users' objects.
    describe_data: Callable[[Any], str | None] = lambda value: None


class Encoder:
    """Makes a tree, and gathers the `arrays` and the `foreign` objects that it refers to by number."""

    def __init__(self, registry: Registry) -> None:
        self.arrays: list[np.ndarray] = []
        self.foreign: list[Any] = []
        self._registry = registry
        self._constants = {id(value): name for name, value in registry.constants.items()}
        self._objects: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return self._encode_list(value)
        if kind in _TAGS:
            return {
                "is": _TAGS[kind],
                "items": self.encode([*value.items()] if kind in _MAPPINGS.values() else [*value]),
            }
        if kind is float:
            return {"is": "float", "text": repr(value)}
        if kind is bytes:
            return {"is": "bytes", "array": self._keep(np.frombuffer(value, np.uint8))}
        if kind is slice:
            return {"is": "slice", "items": self.encode([value.start, value.stop, value.step])}
        if isinstance(value, Path):
            return {"is": "path", "text": str(value)}
        if kind in (np.ndarray, np.memmap) and value.dtype.kind in "OT":
            return {"is": "objects", "shape": list(value.shape), "items": self.encode(value.ravel().tolist())}
        if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return {"is": "scalar" if isinstance(value, np.generic) else "array", "array": self._keep(value)}
        if id(value) in self._constants:
            return {"is": "constant", "name": self._constants[id(value)]}
        return self._encode_object(value)

    def _encode_list(self, items: list[Any]) -> Any:
        kinds = set(map(type, items))
        kind = kinds.pop() if len(kinds) == 1 and len(items) > _SHORT_LIST else object
        if kind is float or issubclass(kind, np.floating | np.bool_) or kind in (np.int32, np.int64):
            return {"is": "floats" if kind is float else "scalars", "array": self._keep(np.array(items, kind))}
        forms = {(each.ndim, each.shape[1:], each.dtype) for each in items} if kind is np.ndarray else ()
        if len(forms) == 1 and items[0].ndim and items[0].dtype.kind in "fiub":
            lengths = self._keep(np.array([len(each) for each in items]))
            return {"is": "arrays", "array": self._keep(np.concatenate(items)), "lengths": lengths}
        return [self.encode(each) for each in items]

    def _encode_object(self, value: Any) -> Any:
        if id(value) in self._objects:
            return {"is": "same", "as": self._objects[id(value)][0]}
        for tag, kind in self._registry.kinds.items():
            if kind.matches(value) and kind.is_harmless(value):
                fields = {name: self.encode(each) for name, each in kind.get_fields(value).items()}
                self._objects[id(value)] = len(self._objects), value  # held, so that its id is not reused
                return {"is": "object", "kind": tag, "fields": fields}
        self.foreign.append(value)
        return {"is": "foreign", "number": len(self.foreign) - 1}

    def _keep(self, array: Any) -> int:
        self.arrays.append(np.asarray(array))
        return len(self.arrays) - 1


class Decoder:
    """The reverse of `Encoder`. It makes only what the vocabulary allows."""

    def __init__(self, registry: Registry, read_array: Callable[[int], np.ndarray], foreign: Sequence[Any]) -> None:
        self._registry = registry
        self._read_array = read_array
        self._foreign = foreign
        self._objects: list[Any] = []

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(each) for each in node]
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return self._decode_array(node, self._read_array(node["array"]))
        match node["is"]:
            case tag if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self.decode(node["items"]))
            case tag if tag in _MAPPINGS:
                return _MAPPINGS[tag](dict(self.decode(node["items"])))
            case "float":
                return float(node["text"])
            case "slice":
                return slice(*self.decode(node["items"]))
            case "path":
                return Path(node["text"])
            case "objects":
                return np.fromiter(self.decode(node["items"]), object).reshape(node["shape"])
            case "constant":
                return self._registry.constants[node["name"]]
            case "foreign":
                return self._foreign[node["number"]]
            case "same":
                return self._objects[node["as"]]
            case "object":
                return self._decode_object(node)
        raise ValueError(f"it has a value of the unknown kind {node['is']!r}")

    def _decode_array(self, node: dict[str, Any], array: np.ndarray) -> Any:
        forms: dict[str, Callable[[], Any]] = {
            "array": lambda: array,
            "scalar": lambda: array[()],
            "bytes": array.tobytes,
            "floats": array.tolist,
            "scalars": lambda: list(array),
            "arrays": lambda: np.split(array, np.cumsum(self._read_array(node["lengths"]))[:-1]),
        }
        return forms[node["is"]]()

    def _decode_object(self, node: dict[str, Any]) -> Any:
        kind = self._registry.kinds[node["kind"]]
        value = kind.from_fields(**{name: self.decode(each) for name, each in node["fields"].items()})
        if not kind.is_harmless(value):
            raise ValueError(f"it has a {node['kind']} that could run code, which no saved file holds in that form")
        self._objects.append(value)
        return value
