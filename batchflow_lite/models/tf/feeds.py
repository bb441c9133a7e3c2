"""A step's feeds as flat arrays, and which of them are inputs, targets and weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.errors import ItemError, check_names
from batchflow_lite.models.tf.settings import InputSpec

RATE = "learning_rate"
_WEIGHTS = ("sample_weight", "sample_weights")
_NUMERIC = "fiub"


class Slot(NamedTuple):
    """One array of a step's feeds."""

    name: str
    #: Its place in a feed that is a tuple or a dict.
    key: Any
    row_shape: tuple[int | None, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return repr(self.name) if self.key is None else f"{self.name}[{self.key!r}]"


#: Plain tuples with the fields of `Slot`, which are much cheaper to make for each batch.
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
            parts = value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) is tuple else parts
        for key, array in parts:
            if type(array) is not np.ndarray or array.dtype.kind not in _NUMERIC or not array.ndim or name == RATE:
                array = _convert(name, array)
            if name != RATE:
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
    if name == RATE:
        return np.array(float(value))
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


def target_names(specs: Mapping[str, InputSpec]) -> list[str]:
    """The names that mean the targets."""
    return [*(name for name, spec in specs.items() if spec.name == "targets"), "targets", "labels"]


def unneeded_for_prediction(specs: Mapping[str, InputSpec]) -> set[str]:
    """The feeds that only a loss reads."""
    return {*target_names(specs), *_WEIGHTS}


class Wiring:
    """Where each slot goes. `inputs`, `targets` and `weights` are a slot's number, or a list or dict of them."""

    def __init__(self, slots: Sequence[Slot], specs: Mapping[str, InputSpec], chosen: Any, expected: Any) -> None:
        """`chosen` is the `initial_block/inputs` config; `expected` is the network's symbolic input, if it has one."""
        self.slots = slots
        fed: dict[str, Any] = {}
        for number, slot in enumerate(slots):
            if slot.key is None:
                fed[slot.name] = number
            elif isinstance(slot.key, int):
                fed.setdefault(slot.name, []).append(number)
            else:
                fed.setdefault(slot.name, {})[slot.key] = number
        self.targets = _take_one_of(fed, target_names(specs))
        self.weights = _take_one_of(fed, _WEIGHTS)
        self.rate = fed.pop(RATE, None)
        self._roles = ["inputs", *target_names(specs), _WEIGHTS[0], RATE]
        self.inputs = self._arrange(self._choose(fed, specs, chosen, expected), expected)

        self.specs = [specs.get(slot.name if slot.key is None else slot.key, InputSpec()) for slot in slots]
        if isinstance(self.targets, int):
            self.specs[self.targets] = next((specs[name] for name in target_names(specs) if name in specs), InputSpec())
        declared = declared_inputs(specs, chosen)
        declared = _names_of(expected) if set(declared) & set(_names_of(expected)) else declared
        if not isinstance(fed.get("inputs", {}), dict) and len(declared) == len(numbers_in(self.inputs)):
            for number, name in zip(numbers_in(self.inputs), declared, strict=True):
                self.specs[number] = specs.get(name, InputSpec())
        for slot, spec in zip(slots, self.specs, strict=True):
            _check_shape(slot, spec)

    def _choose(self, fed: dict[str, Any], specs: Mapping[str, InputSpec], chosen: Any, expected: Any) -> Any:
        if "inputs" in fed:
            check_names("feed", fed, self._roles)
            return fed["inputs"]
        if chosen is None and set(fed) & set(_names_of(expected)) and len(_names_of(expected)) > 1:
            return fed
        if declared := declared_inputs(specs, chosen):
            check_names("feed", fed, [*specs, *declared, *self._roles])
            if missing := [name for name in declared if name not in fed]:
                raise ValueError(f"The model needs the input {missing[0]!r}, which was not fed.")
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
        if len(numbers) != len(names):
            found = ", ".join(str(self.slots[number]) for number in numbers_in(inputs))
            raise ValueError(f"The model takes {len(names)} inputs ({', '.join(names)}), but was fed {found}.")
        if isinstance(expected, dict):
            return dict(zip(names, numbers, strict=True))
        return type(expected)(numbers) if isinstance(expected, list | tuple) else numbers[0]


def _names_of(expected: Any) -> list[str]:
    """The names of a network's inputs, in the order in which Keras takes a list of them."""
    if expected is None or isinstance(expected, dict):
        return sorted(expected or ())
    return [tensor.name for tensor in (expected if isinstance(expected, list | tuple) else [expected])]


def declared_inputs(specs: Mapping[str, InputSpec], chosen: Any) -> list[str]:
    """The names of the network's inputs, as far as the config gives them."""
    if chosen is not None:
        return [chosen] if isinstance(chosen, str) else list(chosen)
    return [name for name in specs if name not in unneeded_for_prediction(specs)]


def numbers_in(structure: Any) -> list[int]:
    """The slot numbers in one of a wiring's structures."""
    if structure is None or isinstance(structure, int):
        return [] if structure is None else [structure]
    return list(structure.values() if isinstance(structure, dict) else structure)


def fill(structure: Any, value_of: Callable[[int], Any]) -> Any:
    """One of a wiring's structures, with a value in place of each slot number."""
    if isinstance(structure, dict):
        return {key: value_of(number) for key, number in structure.items()}
    return value_of(structure) if isinstance(structure, int) else type(structure)(map(value_of, structure))


def _take_one_of(fed: dict[str, Any], names: Sequence[str]) -> Any:
    given = [name for name in dict.fromkeys(names) if name in fed]
    if len(given) > 1:
        raise ValueError(f"The feeds {given[0]!r} and {given[1]!r} mean the same: give one.")
    return fed.pop(given[0]) if given else None


def _check_shape(slot: Slot, spec: InputSpec) -> None:
    if spec.shape is None or {spec.shape, slot.row_shape} <= {(), (1,)}:
        return
    sizes = zip(spec.shape, slot.row_shape, strict=False)
    if len(spec.shape) != len(slot.row_shape) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(f"Expected items of shape {spec.shape} as {slot}, found {slot.row_shape}.")


class RangeCheck(NamedTuple):
    """A limit on a slot's values. XLA drops such checks, so they are made in NumPy."""

    slot: int
    highest: int
    whole: bool
    #: A value outside the limit that stands for no label.
    ignored: int | None = None
    noun: str = "label"

    def first_failure(self, values: np.ndarray) -> tuple[int, str] | None:
        """The first row with a value outside the limit, and what is wrong with it."""
        values = values if self.ignored is None else np.where(values == self.ignored, 0, values)
        fractional = values != np.floor(values) if self.whole and values.dtype.kind == "f" else np.False_
        if values.min() >= 0 and values.max() <= self.highest and not fractional.any():
            return None
        bad = ~((values >= 0) & (values <= self.highest)) | fractional
        where = np.unravel_index(bad.argmax(), bad.shape)
        expected = f"{'a whole number' if self.whole else 'a value'} from 0 to {self.highest}"
        return int(where[0]), f"has the {self.noun} {values[where]!s}, but the model expects {expected}."
