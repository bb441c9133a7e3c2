"""The keys of a `TFModel` config, and finding those that nothing reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.config import Config
from batchflow_lite.errors import UnknownNameError, nearest, unknown
from batchflow_lite.models.fused.feeds import InputConfig

BLOCKS = ("initial_block", "body", "head")
#: The keys that `TFModel` reads itself.
KEYS = (
    "inputs", "loss", "loss_weights", "optimizer", "decay", "predictions", "output",
    "clip_norm", "clip_value", "microbatch", "frozen", "mixed_precision", "device", "jit_compile",
)  # fmt: skip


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


def apply_input_config(tensor: Any, config: InputConfig) -> Any:
    """A fed tensor after the `dtype` and `transform` of its config."""
    if config.dtype is not None:
        tensor = keras.ops.cast(tensor, tf.as_dtype(config.dtype).name)
    if config.transform == "ohe":
        labels = tensor[..., 0] if len(tensor.shape) > 1 and tensor.shape[-1] == 1 else tensor
        return keras.ops.one_hot(keras.ops.cast(labels, "int32"), config.classes)
    return config.transform(tensor) if callable(config.transform) else tensor
