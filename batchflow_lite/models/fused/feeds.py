"""A step's feeds as flat arrays, and which of them are inputs, targets and weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.errors import ItemError, check_names
from batchflow_lite.models.base import HYPERPARAMETERS, SAMPLE_WEIGHTS, TARGETS

_NUMERIC = "fiub"
#: As in Keras, this turns on dropout for a prediction. Its value is its key in a layout, since it changes the program.
TRAINING = "training"


@dataclass(frozen=True)
class InputConfig:
    """One entry of the `inputs` config. What is left out is taken from the first batch."""

    shape: tuple[int | None, ...] | None = None
    dtype: Any = None
    classes: int | None = None
    transform: str | Callable[[Any], Any] | None = None
    #: `'targets'` makes this input the targets, whatever it is called.
    name: str | None = None


def read_input_configs(config: Config) -> dict[str, InputConfig]:
    """The `inputs` config, checked."""
    configs = {}
    for name, entry in (config.get("inputs") or {}).items():
        if not isinstance(entry, Mapping):
            raise TypeError(f"Expected a dict such as {{'shape': 13}} at 'inputs/{name}', found {entry!r}.")
        check_names(f"key of 'inputs/{name}'", entry, [each.name for each in fields(InputConfig)])
        options = dict(entry)
        if options.get("shape") is not None:
            options["shape"] = tuple(options["shape"]) if hasattr(options["shape"], "__len__") else (options["shape"],)
        parsed = configs[name] = InputConfig(**options)
        if parsed.classes is not None and not hasattr(parsed.classes, "__index__"):
            raise TypeError(f"Expected the number of classes at 'inputs/{name}/classes', found {parsed.classes!r}.")
        if isinstance(parsed.transform, str):
            check_names("transform", [parsed.transform], ["ohe"])
            if parsed.classes is None:
                raise ValueError(f"The transform 'ohe' needs 'inputs/{name}/classes'.")
    return configs


class FeedSpec(NamedTuple):
    """One array of a step's feeds."""

    name: str
    #: Its place in a feed that is a tuple or a dict.
    key: Any
    row_shape: tuple[int | None, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return repr(self.name) if self.key is None else f"{self.name}[{self.key!r}]"


#: Plain tuples with the fields of `FeedSpec`, which are much cheaper to make for each batch.
Layout = list[tuple[str, Any, tuple[int, ...], np.dtype]]


def flatten_feeds(feeds: Mapping[str, Any], skipped: Collection[str]) -> tuple[Layout, list[np.ndarray], int]:
    """The layout of the feeds, their arrays, and their number of rows."""
    layout: Layout = []
    arrays, rows = [], None
    for name, value in feeds.items():
        if name in skipped:
            continue
        parts: Any = ((None, value),)
        if type(value) is not np.ndarray:
            is_several = type(value) is tuple or (name in HYPERPARAMETERS and type(value) is list)
            parts = value.items() if isinstance(value, Mapping) else enumerate(value) if is_several else parts
            if name == TRAINING and isinstance(value, bool | np.bool_):
                layout.append((name, bool(value), (), np.dtype(bool)))
                arrays.append(np.array(value))
                continue
        for key, array in parts:
            if name in HYPERPARAMETERS:
                array = np.array(float(array))
            else:
                if type(array) is not np.ndarray or array.dtype.kind not in _NUMERIC or not array.ndim:
                    array = _convert(name, array)
                if rows is not None and len(array) != rows:
                    raise ValueError(
                        f"Feeds must have the same length, but {name!r} has {len(array)} rows, not {rows}."
                    )
                rows = len(array)
            layout.append((name, key, array.shape[1:], array.dtype))
            arrays.append(array)
    if not rows:
        raise ValueError(
            "The model was fed no rows. Give it `inputs=`, or raise SkipBatchException for an empty batch."
        )
    return layout, arrays, rows


def _convert(name: str, value: Any) -> np.ndarray:
    if value is None:
        raise ValueError(f"The feed {name!r} is None. Was its component loaded?")
    if np.ma.is_masked(value):
        raise ItemError(f"has a masked value in {name!r}.", int(np.ma.getmaskarray(value).nonzero()[0][0]))
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype.kind in "OT" else array
    except ValueError as error:
        raise ValueError(f"The items of {name!r} have different shapes. Pad or crop them in an action.") from error
    if array.dtype.kind not in _NUMERIC + "US" or not array.ndim:
        found = repr(value) if not array.ndim else f"values such as {array.flat[0]!r}"
        raise TypeError(f"Expected numbers or text with a row for each item as {name!r}, found {found}.")
    return array.astype(object) if array.dtype.kind in "US" else array


def target_names(configs: Mapping[str, InputConfig]) -> list[str]:
    """The names that mean the targets."""
    return [*(name for name, config in configs.items() if config.name == "targets"), *TARGETS]


def unneeded_for_prediction(configs: Mapping[str, InputConfig]) -> set[str]:
    """The feeds that only a loss reads."""
    return {*target_names(configs), *SAMPLE_WEIGHTS, *HYPERPARAMETERS}


class FeedMapping:
    """Where each feed goes. `inputs`, `targets` and `weights` are a feed's number, or a list or dict of them."""

    def __init__(
        self, feeds: Sequence[FeedSpec], configs: Mapping[str, InputConfig], chosen: Any, expected: Any
    ) -> None:
        """`chosen` is the `initial_block/inputs` config; `expected` is the network's symbolic input, if it has one."""
        self.feeds = feeds
        fed: dict[str, Any] = {}
        self.training: bool | None = None
        for number, feed in enumerate(feeds):
            if feed.name == TRAINING and isinstance(feed.key, bool):
                self.training = feed.key
            elif feed.key is None:
                fed[feed.name] = number
            elif isinstance(feed.key, int):
                fed.setdefault(feed.name, []).append(number)
            else:
                fed.setdefault(feed.name, {})[feed.key] = number
        self.targets = _take_one_of(fed, target_names(configs))
        self.weights = _take_one_of(fed, SAMPLE_WEIGHTS)
        self.learning_rate, self.loss_weights = (fed.pop(name, None) for name in HYPERPARAMETERS)
        self._roles = ["inputs", *target_names(configs), SAMPLE_WEIGHTS[0], *HYPERPARAMETERS, TRAINING]
        self.inputs = self._arrange(self._choose(fed, configs, chosen, expected), expected)

        self.configs = [configs.get(feed.name if feed.key is None else feed.key, InputConfig()) for feed in feeds]
        if isinstance(self.targets, int):
            self.configs[self.targets] = next(
                (configs[name] for name in target_names(configs) if name in configs), InputConfig()
            )
        declared = declared_inputs(configs, chosen)
        declared = _names_of(expected) if set(declared) & set(_names_of(expected)) else declared
        if not isinstance(fed.get("inputs", {}), dict) and len(declared) == len(numbers_in(self.inputs)):
            for number, name in zip(numbers_in(self.inputs), declared, strict=True):
                self.configs[number] = configs.get(name, InputConfig())
        for feed, config in zip(feeds, self.configs, strict=True):
            _check_shape(feed, config)

    def _choose(self, fed: dict[str, Any], configs: Mapping[str, InputConfig], chosen: Any, expected: Any) -> Any:
        if "inputs" in fed:
            check_names("feed", fed, self._roles)
            return fed["inputs"]
        if chosen is None and set(fed) & set(_names_of(expected)) and len(_names_of(expected)) > 1:
            return fed
        if declared := declared_inputs(configs, chosen):
            check_names("feed", fed, [*configs, *declared, *self._roles])
            if missing := [name for name in declared if name not in fed]:
                raise ValueError(f"The model needs the input {missing[0]!r}, which was not fed.")
            if isinstance(expected, dict) and set(declared) == set(expected):
                return {name: fed[name] for name in declared}
            return fed[declared[0]] if len(declared) == 1 else [fed[name] for name in declared]
        if not fed:
            raise ValueError("The model was fed no inputs. Give it `inputs=`.")
        if len(fed) == 1 and not isinstance(expected, list | tuple | dict):
            return next(iter(fed.values()))
        return fed

    def _arrange(self, inputs: Any, expected: Any) -> Any:
        """`inputs` in the structure that the network expects."""
        if expected is None:
            return inputs
        names, numbers = _names_of(expected), numbers_in(inputs)
        if isinstance(inputs, dict) and (len(names) > 1 or len(inputs) > 1):
            check_names("feed", list(inputs)[len(names) == 1 :], [*names, *self._roles])
            numbers = [inputs[name] for name in names if name in inputs]
        elif isinstance(expected, dict) and len(names) > 1 and len(numbers) > 1:
            raise ValueError(
                f"The model's inputs are a dict, which has no order. Feed them by name: {', '.join(names)}."
            )
        if len(numbers) != len(names):
            found = ", ".join(str(self.feeds[number]) for number in numbers_in(inputs))
            raise ValueError(f"The model takes {len(names)} inputs ({', '.join(names)}), but was fed {found}.")
        if isinstance(expected, dict):
            return dict(zip(names, numbers, strict=True))
        return type(expected)(numbers) if isinstance(expected, list | tuple) else numbers[0]


def _names_of(expected: Any) -> list[str]:
    """The names of a network's inputs."""
    if expected is None or isinstance(expected, dict):
        return sorted(expected or ())
    return [tensor.name for tensor in (expected if isinstance(expected, list | tuple) else [expected])]


def declared_inputs(configs: Mapping[str, InputConfig], chosen: Any) -> list[str]:
    """The names of the network's inputs, as far as the config gives them."""
    if chosen is not None:
        return [chosen] if isinstance(chosen, str) else list(chosen)
    return [name for name in configs if name not in unneeded_for_prediction(configs)]


def numbers_in(structure: Any) -> list[int]:
    """The feed numbers in one of a mapping's structures."""
    if structure is None or isinstance(structure, int):
        return [] if structure is None else [structure]
    return list(structure.values() if isinstance(structure, dict) else structure)


def fill(structure: Any, value_of: Callable[[int], Any]) -> Any:
    """One of a mapping's structures, with a value in place of each feed number."""
    if structure is None:
        return None
    if isinstance(structure, dict):
        return {key: value_of(number) for key, number in structure.items()}
    return value_of(structure) if isinstance(structure, int) else type(structure)(map(value_of, structure))


def _take_one_of(fed: dict[str, Any], names: Sequence[str]) -> Any:
    given = [name for name in dict.fromkeys(names) if name in fed]
    if len(given) > 1:
        raise ValueError(f"The feeds {given[0]!r} and {given[1]!r} mean the same: give one.")
    return fed.pop(given[0]) if given else None


def _check_shape(feed: FeedSpec, config: InputConfig) -> None:
    if config.shape is None or {config.shape, feed.row_shape} <= {(), (1,)}:
        return
    sizes = zip(config.shape, feed.row_shape, strict=False)
    if len(config.shape) != len(feed.row_shape) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(f"Expected items of shape {config.shape} as {feed}, found {feed.row_shape}.")
