"""Turning arguments into closures, once for each run, and noting what they read and write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch

Reader = Callable[[Batch], Any]
Writer = Callable[[Batch, Any], None]

_CONTAINERS = (list, tuple, dict, Config)


class VariableStore(Protocol):
    """A pipeline's variables, as expressions use them."""

    def reader(self, name: str) -> Callable[[], Any]: ...
    def writer(self, name: str, mode: str) -> Callable[[Any], None]: ...


class Scope(Protocol):
    """What names refer to: one pipeline's state."""

    @property
    def variables(self) -> VariableStore: ...
    @property
    def config(self) -> Config: ...
    @property
    def dataset(self) -> Any: ...
    def model(self, name: str) -> Any: ...


class Resource(StrEnum):
    """What a step can read or write. The values are the letters of the expressions."""

    BATCH = "B"
    VARIABLE = "V"
    CONFIG = "C"
    DATASET = "D"
    MODEL = "M"
    ITERATION = "I"
    OTHER_PIPELINE = "other pipeline"


#: Unless a step stores in them, these are the same for all batches.
SETTINGS = (Resource.CONFIG, Resource.DATASET)


@dataclass
class Effects:
    """What some steps touch. Each is a resource and a name in it, or `None` for the whole of it."""

    reads: set[tuple[Resource, Any]] = field(default_factory=set)
    writes: set[tuple[Resource, Any]] = field(default_factory=set)
    #: Users' code runs, and may touch anything.
    opaque: bool = False
    #: Users' code runs, and may change the batch but reads no model.
    edits_batch: bool = False
    #: The result depends on when it is evaluated, as a random draw does.
    ordered: bool = False

    @classmethod
    def of(cls, parts: Iterable[Effects]) -> Effects:
        """The effects of all these together."""
        total = cls()
        for part in parts:
            total.reads |= part.reads
            total.writes |= part.writes
            total.opaque |= part.opaque
            total.edits_batch |= part.edits_batch
            total.ordered |= part.ordered
        return total

    @property
    def touches(self) -> set[tuple[Resource, Any]]:
        return self.reads | self.writes

    def names_read(self, resource: Resource) -> set[Any]:
        return {name for kind, name in self.reads if kind is resource}

    def names_written(self, resource: Resource) -> set[Any]:
        return {name for kind, name in self.writes if kind is resource}

    @property
    def runs_user_code(self) -> bool:
        return self.opaque or self.edits_batch


class Bindable(ABC):
    """An argument that is evaluated for each batch."""

    @abstractmethod
    def _reader(self, binder: Binder) -> Reader: ...

    def _writer(self, binder: Binder) -> Writer:
        raise TypeError(f"Cannot store a value in {self!r}. Expected a place such as V('name') or B('name').")


class PipelineLike(Protocol):
    """A `Pipeline`, which this layer cannot import."""

    _state: Any


class Binder:
    """Binds one step's arguments to a scope, and collects their effects."""

    def __init__(self, scope: Scope, batch_class: type[Batch]) -> None:
        self.scope = scope
        self.batch_class = batch_class
        self.effects = Effects()
        #: Whether the expression being bound is inside `P`.
        self.draws_per_item = False

    def reader(self, value: Any) -> Reader:
        """A function that gives `value` for a batch, with the expressions in it evaluated."""
        if isinstance(value, Bindable):
            return value._reader(self)
        if not has_expression(value):
            return lambda batch: value
        kind = type(value)
        if isinstance(value, Mapping):
            pairs = [(self.reader(key), self.reader(each)) for key, each in value.items()]
            return lambda batch: kind({key(batch): each(batch) for key, each in pairs})
        items = [self.reader(each) for each in value]
        return lambda batch: kind([each(batch) for each in items])

    def caller(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        """A function `(function, batch, *first)` that calls `function` with `first` and then these arguments."""
        if not has_expression((args, kwargs)):
            return lambda function, batch, *first: function(*first, *args, **kwargs)
        read_args, read_kwargs = self.reader(args), self.reader(kwargs)
        return lambda function, batch, *first: function(*first, *read_args(batch), **read_kwargs(batch))

    def writer(self, target: Any) -> Writer:
        """A function that stores a value in `target`: a place, `None`, or a list of them for several values."""
        if isinstance(target, Bindable):
            return target._writer(self)
        if target is None:
            return lambda batch, value: None
        if not isinstance(target, list | tuple):
            hint = f"V({target!r}) or B({target!r})" if isinstance(target, str) else "V('name') or B('name')"
            raise TypeError(f"Cannot store a value in {target!r}. Expected a place such as {hint}.")
        writers = [self.writer(each) for each in target]

        def write_each(batch: Batch, values: Any) -> None:
            several = isinstance(values, list | tuple)
            if len(writers) == 1 and not (several and len(values) == 1):
                values = [values]
            elif not several or len(values) != len(writers):
                found = len(values) if several else 1
                raise ValueError(f"Expected {len(writers)} values to store in {target!r}, found {found}.")
            for write, value in zip(writers, values, strict=True):
                write(batch, value)

        return write_each

    def effects_of(self, value: Any) -> Effects:
        """What evaluating `value` would touch. This binder's own effects stay as they are."""
        probe = Binder(self.scope, self.batch_class)
        probe.reader(value)
        return probe.effects

    def is_fixed(self, value: Any) -> bool:
        """Whether `value` is the same for all batches of a run: it comes from the config and the dataset alone."""
        effects = self.effects_of(value)
        return not (effects.opaque or effects.ordered) and all(kind in SETTINGS for kind, _ in effects.reads)

    def evaluate_constant(self, value: Any, role: str) -> Any:
        """The value of something that is evaluated once for each run, such as a name."""
        if not has_expression(value):
            return value
        probe = Binder(self.scope, self.batch_class)
        read = probe.reader(value)
        if probe.effects.ordered or any(kind not in SETTINGS for kind, _ in probe.effects.reads):
            raise TypeError(
                f"{role} must stay constant during a run, so it can come from C or D but not from {value!r}."
            )
        return read(Batch(0))


def has_expression(value: Any) -> bool:
    """Whether `value` is an expression, or a list, tuple or dict with one inside."""
    if isinstance(value, Bindable):
        return True
    if type(value) not in _CONTAINERS:
        return False
    return any(map(has_expression, value.items() if isinstance(value, Mapping) else value))
