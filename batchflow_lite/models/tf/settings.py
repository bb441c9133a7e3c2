"""The keys of a `TFModel` config, and finding those that nothing reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.errors import UnknownNameError, check_names, nearest, unknown

BLOCKS = ("initial_block", "body", "head")
#: The keys that `TFModel` reads itself.
KEYS = (
    "inputs", "loss", "loss_weights", "optimizer", "decay", "predictions", "output",
    "clip_norm", "clip_value", "microbatch", "frozen", "mixed_precision", "device",
)  # fmt: skip


@dataclass(frozen=True)
class InputSpec:
    """One entry of the `inputs` config. What is left out is taken from the first batch."""

    shape: tuple[int | None, ...] | None = None
    dtype: Any = None
    classes: int | None = None
    transform: str | Callable[[Any], Any] | None = None
    #: `'targets'` makes this input the targets, whatever it is called.
    name: str | None = None


def read_input_specs(config: Config) -> dict[str, InputSpec]:
    """The `inputs` config, checked."""
    specs = {}
    for name, entry in (config.get("inputs") or {}).items():
        if not isinstance(entry, Mapping):
            raise TypeError(f"Expected a dict such as {{'shape': 13}} at 'inputs/{name}', found {entry!r}.")
        check_names(f"key of 'inputs/{name}'", entry, [each.name for each in fields(InputSpec)])
        options = dict(entry)
        if options.get("shape") is not None:
            options["shape"] = tuple(options["shape"]) if hasattr(options["shape"], "__len__") else (options["shape"],)
        spec = specs[name] = InputSpec(**options)
        if spec.classes is not None and not hasattr(spec.classes, "__index__"):
            raise TypeError(f"Expected the number of classes at 'inputs/{name}/classes', found {spec.classes!r}.")
        if isinstance(spec.transform, str):
            check_names("transform", [spec.transform], ["ohe"])
            if spec.classes is None:
                raise ValueError(f"The transform 'ohe' needs 'inputs/{name}/classes'.")
    return specs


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

    def refuse_unread(self, also_read: tuple[str, ...] = ()) -> None:
        """Raise for a key that neither users' code nor `TFModel` has read: it is most likely misspelt."""
        read = {*KEYS, *also_read, *(str(key).split("/")[0] for key in self._asked)}
        for key in self._tree:
            if str(key) not in read:
                hint = unknown("model config key", key, read) if nearest(key, read) else ""
                raise UnknownNameError(hint or f"Nothing reads the model config key {key!r}. Remove it.")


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
