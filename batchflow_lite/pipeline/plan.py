"""What a pipeline will do, as a value that never changes."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from batchflow_lite.data.actions import is_action
from batchflow_lite.data.batch import Batch, RunContext, index_of, iteration_of
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.sources import Column
from batchflow_lite.errors import ItemError
from batchflow_lite.expressions import Binder, Effects
from batchflow_lite.pipeline.callback import Callback

if TYPE_CHECKING:
    from batchflow_lite.pipeline.state import State

_PACKAGE = str(Path(__file__).parent.parent / "_")[:-1]
_MOST_IDS_SHOWN = 8


def _users_line() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith((_PACKAGE, "<string>")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def show_ids(ids: np.ndarray) -> str:
    return np.array2string(ids, separator=", ", threshold=_MOST_IDS_SHOWN, formatter={"int": str}).replace("\n", "")


@dataclass(frozen=True, eq=False, repr=False)
class Written(ABC):
    """A link of a chain. It remembers where the user wrote it, so that an error can point there."""

    origin: str = field(default_factory=_users_line, kw_only=True)

    @abstractmethod
    def __repr__(self) -> str:
        """The link as the user typed it."""

    def blame(self, error: BaseException, batch: Batch | None = None) -> None:
        """Note this link, and the batch that it was given, on an error."""
        note = f"In the step {self!r}, written at {self.origin}"
        if batch is not None and len(batch):
            ids = index_of(batch).indices
            note += f", on batch {iteration_of(batch)} with ids {show_ids(ids)}"
            if isinstance(error, ItemError) and error.item is None and error.row < len(ids):
                error.item = ids.item(error.row)
                table = getattr(batch._run.dataset, "table", None)
                if table is not None and batch._whole.root is batch._run.dataset.index.root:
                    error.origin = table.locate(batch._positions[error.row])
        error.add_note(note)


class Declaration(Written):
    """A variable or a model. It holds for the whole pipeline, wherever in the chain it is written."""

    name: Any

    @abstractmethod
    def declare(self, state: State) -> None: ...


class CallbackSpec(Written):
    """Something to do between batches."""

    @abstractmethod
    def create(self, state: State) -> Callback: ...


@dataclass(frozen=True, eq=False, repr=False)
class Step(Written):
    """Something to do for each batch."""

    #: What the user wrote, as a call of an action. It stands in for a built-in step if the batch class has that action.
    as_action: Any = field(default=None, kw_only=True, compare=False)

    def for_class(self, batch_class: type[Batch]) -> Step:
        """The step that batches of this class take."""
        is_own = self.as_action is not None and is_action(batch_class, self.as_action.name)
        return self.as_action if is_own else self

    @property
    def uses_model(self) -> bool:
        return False

    @abstractmethod
    def bind(self, setting: Setting) -> Bound:
        """Work out everything that is the same for all batches of a run."""

    def walk(self) -> Iterator[Step]:
        """This step and any inside it."""
        yield self

    def suits_workers(self, batch_class: type[Batch]) -> bool:
        """Whether it does nothing outside its batch but what its `Effects` show, and so may run out of order."""
        return False


@dataclass
class Setting:
    """What steps are bound to."""

    state: State
    batch_class: type[Batch]
    run: RunContext
    #: The index of the batches, where it is known beforehand.
    index: DatasetIndex | None = None
    #: The batch comes with its data, which `load` must not replace.
    has_own_data: bool = False
    #: Steps that wait for the end of the run, or `None` if it may have no end.
    at_end: list[Step] | None = None
    #: Holds the files that steps write, until the run ends. `None` if it cannot write them whole.
    files: ExitStack | None = None
    #: For each component that a step for columns has made so far, the columns that it came from.
    lineage: dict[str, set[str]] = field(default_factory=dict)
    #: Every column that the batches take rows from.
    columns: list[Column] = field(default_factory=list)
    #: The models that the steps use, by name, and those of them that they train.
    models: dict[str, Any] = field(default_factory=dict)
    trained: list[Any] = field(default_factory=list)
    #: Expressions for the batches that `join` has for the next action.
    joined: list[Any] = field(default_factory=list)

    @property
    def has_stale_models(self) -> bool:
        """Whether a model was reset or loaded since the steps were bound."""
        return any(self.state.model(name) is not model for name, model in self.models.items())

    def origins_of(self, names: Iterable[str]) -> set[str]:
        """The columns that these components came from."""
        return {origin for name in names for origin in self.lineage.get(name, (name,))}

    def binder(self) -> Binder:
        return Binder(self.state, self.batch_class)


@dataclass(eq=False)
class Bound:
    """A step as a function of the batch."""

    step: Step
    run: Callable[[Batch], Batch]
    effects: Effects
    #: It is the library's own and shows nothing, so it may run later, on a copy of what it reads.
    can_wait: bool = False
    #: On several batches laid end to end, it gives the same as on each.
    rowwise: bool = False
    #: It does nothing for a batch.
    is_idle: bool = False


@dataclass(frozen=True)
class Plan:
    """A pipeline without its data, config and state."""

    declarations: tuple[Declaration, ...] = ()
    before: tuple[Step, ...] = ()
    steps: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    namespaces: tuple[Any, ...] = ()
    validations: tuple[Any, ...] = ()
    #: The batch class that a saved pipeline was written for.
    batch_classes: tuple[type[Batch], ...] = ()
    intervals: tuple[CallbackSpec, ...] = ()

    def __add__(self, other: Plan) -> Plan:
        return Plan(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))

    @property
    def callbacks(self) -> tuple[CallbackSpec, ...]:
        return *self.validations, *self.intervals

    def for_class(self, batch_class: type[Batch]) -> Plan:
        """The plan with this class's own actions in place of the built-in steps of the same names."""
        return replace(self, steps=tuple(each.for_class(batch_class) for each in self.steps))

    def walk(self) -> Iterator[Step]:
        """Every step that runs for each batch."""
        for step in self.steps:
            yield from step.walk()
