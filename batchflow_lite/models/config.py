"""Reading a model's config, in the forms that every framework's model takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.errors import UnknownNameError, check_names, nearest, unknown


class WatchedConfig(Config):
    """A config that notes which of its top-level keys users' code asks for."""

    def __init__(self, config: Any = None, /, **entries: Any) -> None:
        self._asked: set[Any] = set()
        super().__init__(config, **entries)
        self._asked.clear()

    def __contains__(self, key: Any) -> bool:  # every lookup passes through here
        self._asked.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[Any]:
        self._asked.update(self._tree)
        return super().__iter__()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            self._asked.add(name)
        return super().__getattr__(name)

    def refuse_unread(self, known: Iterable[str]) -> None:
        """Raise for a key that users' code has not read, and the model does not know: it is most likely misspelt."""
        read = {*known, *(str(key).split("/")[0] for key in self._asked)}
        for key in self._tree:
            if str(key) not in read:
                hint = unknown("model config key", key, read) if nearest(key, read) else ""
                raise UnknownNameError(hint or f"Nothing reads the model config key {key!r}. Remove it.")


def make_network(function: Callable[..., Any], config: Config) -> Any:
    """Call a user's function, with the config if it takes an argument."""
    takes_config = any(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (each.default is each.empty or each.name == "config")
        for each in inspect.signature(function).parameters.values()
    )
    return function(config) if takes_config else function()


def name_and_options(value: Any, key: str) -> tuple[Any, dict[str, Any]]:
    """The forms `'Adam'`, `('Adam', {...})` and `{'name': 'Adam', ...}` as one."""
    if isinstance(value, Mapping):
        options = value.to_dict() if isinstance(value, Config) else dict(value)
        return options.pop("name", None), options
    if isinstance(value, tuple | list):
        if len(value) != 2 or not isinstance(value[1], Mapping):
            raise TypeError(f"Expected a name and a dict of options as {key!r}, found {value!r}.")
        return value[0], dict(value[1])
    return value, {}


def look_up(kind: str, name: str, known: Mapping[str, Any]) -> Any:
    """`known[name]`, whatever the letter case and underscores of `name`."""
    plain = {each.lower().replace("_", ""): value for each, value in known.items()}
    try:
        return plain[name.lower().replace("_", "")]
    except KeyError:
        raise UnknownNameError(unknown(kind, name, known)) from None


def subclasses_in(module: Any, base: type) -> dict[str, Any]:
    """The classes of a module that derive from `base`, by name."""
    members = inspect.getmembers(module, inspect.isclass)
    return {name: each for name, each in members if issubclass(each, base) and each is not base}


def names_one_loss(value: Any) -> bool:
    """Whether a `loss` config is one loss, perhaps with options, and not a loss for each output."""
    if isinstance(value, Mapping):
        return "name" in value
    if isinstance(value, list | tuple):
        return len(value) == 2 and isinstance(value[1], Mapping) and "name" not in value[1]
    return True


def for_each_output(
    given: Any, outputs: Mapping[Any, Any], noun: str, shared: bool = False, has_order: bool = True
) -> dict[Any, Any]:
    """A value for each output, from a dict by name, a list in order, or one value."""
    if given is None or isinstance(given, Mapping):
        check_names("model output", given or (), outputs)
        return dict(given or {})
    if not isinstance(given, list | tuple):
        given = [given] * (len(outputs) if shared else 1)
    elif not has_order and len(given) > 1:
        raise ValueError(
            f"The model's outputs are a dict, which has no order. Give the {noun} by name: {list(outputs)}."
        )
    if len(given) != len(outputs):
        raise ValueError(f"Expected {len(outputs)} {noun}, for the outputs {list(outputs)}, found {len(given)}.")
    return dict(zip(outputs, given, strict=True))


def read_operations(predictions: Any, output: Any, built_in: Mapping[str, Any]) -> dict[str, Any]:
    """The `predictions` and `output` configs by the names of their fetches, as functions of an output and a tensor."""

    def find(operation: Any) -> Any:
        if callable(operation):
            return lambda output, tensor: operation(tensor)
        check_names("output", [operation], built_in)
        return built_in[operation]

    operations = {**built_in, "predictions": find((lambda tensor: tensor) if predictions is None else predictions)}
    for prefix, listed in output.items() if isinstance(output, Mapping) else [("ops", output)]:
        for each in listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]:
            name = each if isinstance(each, str) else getattr(each, "__name__", "<lambda>")
            if prefix != "ops":  # {'odds': f} is fetched as 'odds'; {'raw': [f, g]} as 'raw_f' and 'raw_g'
                name = f"{prefix}_{name}" if isinstance(listed, list | tuple) else prefix
            operations[name] = find(each)
    return operations
