"""A nested dictionary addressed by `'a/b'` keys."""

from __future__ import annotations

from collections.abc import Hashable, ItemsView, Iterable, Iterator, KeysView, Mapping, MutableMapping, ValuesView
from typing import Any

from batchflow_lite.errors import UnknownNameError, unknown

_REQUIRED: Any = object()


#: A mapping, or pairs of a key and a value.
Entries = Mapping[Any, Any] | Iterable[tuple[Any, Any]] | None


class Config(MutableMapping[Any, Any]):
    """A nested dictionary in which `config['a/b']` is `config['a']['b']`, and `config.a.b` too.

    Nested dictionaries are copied in, so a config never changes what it was made from.
    `update` and `+` merge branch by branch; assignment replaces a branch.

    Args:
        config: A mapping or a list of pairs.
        **entries: More entries.

    Examples:
        >>> Config({"optimizer/rate": 0.1}) + {"optimizer": {"name": "adam"}}
        Config({'optimizer': {'rate': 0.1, 'name': 'adam'}})
    """

    def __init__(self, config: Entries = None, /, **entries: object) -> None:
        self._tree: dict[Any, Any] = {}
        self.update(config, **entries)

    def __getitem__(self, key: Any) -> Any:
        branch, leaf = self._find(key)
        return branch._tree[leaf]

    def __setitem__(self, key: Hashable, value: object) -> None:
        """Set a value, making any branches on the way to it.

        Args:
            key: A key such as `'a/b'`.
            value: The value. A dict is copied in as a branch.
        """
        *path, leaf = _split(key)
        branch = self
        for name in path:
            if not isinstance(branch._tree.get(name), Config):
                branch._tree[name] = Config()
            branch = branch._tree[name]
        branch._tree[leaf] = Config(value) if isinstance(value, dict | Config) else value

    def __delitem__(self, key: Any) -> None:
        branch, leaf = self._find(key)
        del branch._tree[leaf]

    def __contains__(self, key: Any) -> bool:
        branch: Any = self
        for name in _split(key):
            if not isinstance(branch, Config) or name not in branch._tree:
                return False
            branch = branch._tree[name]
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tree)

    def __len__(self) -> int:
        return len(self._tree)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._tree:
            raise AttributeError(unknown("config key", name, self._tree))
        return self[name]

    def __add__(self, other: Mapping[Any, Any]) -> Config:
        if not isinstance(other, Mapping):
            return NotImplemented
        merged = Config(self)
        merged.update(other)
        return merged

    def __radd__(self, other: Mapping[Any, Any]) -> Config:
        return Config(other) + self if isinstance(other, Mapping) else NotImplemented

    def __repr__(self) -> str:
        return f"Config({self.to_dict()!r})"

    def get(self, key: Hashable | list[Hashable], default: object = None) -> Any:
        """Look up a value.

        Args:
            key: A key such as `'a/b'`, or a list of keys.
            default: The value for a missing key.

        Returns:
            The value, or a tuple of values for a list of keys.
        """
        if isinstance(key, list):
            return tuple(self.get(each, default) for each in key)
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Hashable | list[Hashable], default: object = _REQUIRED) -> Any:
        """Remove a value.

        Args:
            key: A key such as `'a/b'`, or a list of keys.
            default: The value for a missing key. Without one, a missing key is an error.

        Returns:
            The value, or a tuple of values for a list of keys.
        """
        if isinstance(key, list):
            return tuple(self.pop(each, default) for each in key)
        if default is not _REQUIRED and key not in self:
            return default
        value = self[key]
        del self[key]
        return value

    put = __setitem__

    def keys(self, flatten: bool = False) -> KeysView[Any]:
        """List the keys.

        Args:
            flatten: Go down to the leaves, with their full `'a/b'` keys.

        Returns:
            A view of the keys.
        """
        return KeysView(self.flatten() if flatten else self)

    def items(self, flatten: bool = False) -> ItemsView[Any, Any]:
        """List the keys with their values.

        Args:
            flatten: Go down to the leaves, with their full `'a/b'` keys.

        Returns:
            A view of the pairs.
        """
        return ItemsView(self.flatten() if flatten else self)

    def values(self, flatten: bool = False) -> ValuesView[Any]:
        """List the values.

        Args:
            flatten: Go down to the leaves, with their full `'a/b'` keys.

        Returns:
            A view of the values.
        """
        return ValuesView(self.flatten() if flatten else self)

    def update(self, other: Entries = None, /, **entries: object) -> None:  # type: ignore[override]
        """Merge in entries, keeping the keys of a branch that they do not name.

        Args:
            other: A mapping or a list of pairs.
            **entries: More entries.
        """
        pairs = other.items() if isinstance(other, Mapping) else other or ()
        for key, value in (*pairs, *entries.items()):
            if isinstance(value, dict | Config) and isinstance(self.get(key), Config):
                self[key].update(value)
            else:
                self[key] = value

    def copy(self) -> Config:
        """Copy the config.

        Returns:
            A config with its own branches and the same leaves.
        """
        return Config(self)

    def flatten(self) -> dict[Any, Any]:
        """Remove the nesting.

        Returns:
            The leaves, by their full `'a/b'` keys.
        """
        flat: dict[Any, Any] = {}
        for key, value in self._tree.items():
            if isinstance(value, Config) and value:
                flat.update({f"{key}/{path}": leaf for path, leaf in value.flatten().items()})
            else:
                flat[key] = value
        return flat

    def to_dict(self) -> dict[Any, Any]:
        """Convert to plain dictionaries.

        Returns:
            The same tree.
        """
        return {key: value.to_dict() if isinstance(value, Config) else value for key, value in self._tree.items()}

    def _find(self, key: Any) -> tuple[Config, Any]:
        if key not in self:
            raise UnknownNameError(unknown("config key", key, [*self._tree, *self.flatten()]))
        *path, leaf = _split(key)
        branch = self
        for name in path:
            branch = branch._tree[name]
        return branch, leaf


def _split(key: Any) -> list[Any]:
    if isinstance(key, str):
        return [name for name in key.split("/") if name] or [key]
    return [key]
