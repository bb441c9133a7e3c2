"""What a pipeline will do, as a value that never changes."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from batchflow_lite.data.actions import is_action
from batchflow_lite.data.batch import Batch, RunContext, index_of, iteration_of, positions_in, run_of
from batchflow_lite.data.index import DatasetIndex
from batchflow_lite.data.sources import Column
from batchflow_lite.errors import ItemError, SkipBatchException, StopPipeline
from batchflow_lite.expressions import Binder, Effects
from batchflow_lite.expressions.binder import Scope
from batchflow_lite.pipeline.core.variables import Variables
from batchflow_lite.text.tokenization import Tokenization

_PACKAGE = str(Path(__file__).parents[2] / "_")[:-1]
MAX_IDS_SHOWN = 8


def _user_source_line() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith((_PACKAGE, "<string>")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def show_ids(ids: np.ndarray) -> str:
    return np.array2string(ids, separator=", ", threshold=MAX_IDS_SHOWN, formatter={"int": str}).replace("\n", "")


class PipelineState(Scope, Protocol):
    """What steps and declarations may use of a pipeline's `State`."""

    pipeline: Any
    plan: Plan
    variables: Variables
    models: Any
    logs: dict[str, float]

    @property
    def batch_class(self) -> type[Batch]: ...
    def binder(self) -> Binder: ...
    def evaluate_constant(self, value: Any, role: str) -> Any: ...
    def evaluate(self, value: Any, batch: Batch | None = None) -> Any: ...
    def placeholder_batch(self, *use: int | str) -> Batch: ...
    def first_batch(self) -> Batch: ...


@dataclass(frozen=True, eq=False, repr=False)
class PlanNode(ABC):
    """A step, a declaration or a callback. It remembers where the user wrote it, so that an error can point there."""

    origin: str = field(default_factory=_user_source_line, kw_only=True)

    @abstractmethod
    def __repr__(self) -> str:
        """The node as the user typed it."""

    def annotate_error(self, error: BaseException, batch: Batch | None = None) -> None:
        """Note this node, and the batch that it was given, on an error."""
        note = f"In the step {self!r}, written at {self.origin}"
        if batch is not None and len(batch):
            ids = index_of(batch).indices
            note += f", on batch {iteration_of(batch)} with ids {show_ids(ids)}"
            if isinstance(error, ItemError) and error.item is None and error.row < len(ids):
                error.item = ids.item(error.row)
                dataset = run_of(batch).dataset
                if dataset and dataset.table and (positions := positions_in(batch, dataset.index)) is not None:
                    error.origin = dataset.table.locate(positions[error.row])
        error.add_note(note)


class Declaration(PlanNode):
    """A variable or a model. It holds for the whole pipeline, wherever in the chain it is written."""

    name: Any

    @abstractmethod
    def declare(self, state: PipelineState) -> None: ...


@dataclass(frozen=True, eq=False, repr=False)
class Step(PlanNode):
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
    def bind(self, context: BindContext) -> BoundStep:
        """Evaluate everything that is the same for all batches of a run."""

    def walk(self) -> Iterator[Step]:
        """This step and any inside it."""
        yield self

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        """Whether it does nothing outside its batch but what its `Effects` show, and so may run out of order."""
        return False


class TrainingListener(Protocol):
    """Follows the training steps of one model."""

    def before_step(self, build: Callable[[], object]) -> None:
        """Called when a step's feeds are ready. `build` gives the model its weights, if it has none yet."""

    def after_steps(self, name: str, values: Iterable[Any], sizes: Iterable[int]) -> None:
        """Takes a fetch's value at some steps, and their numbers of items."""


@dataclass
class BindContext:
    """What steps are bound to."""

    state: PipelineState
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
    #: Whether each of those has a time axis, where its step knows.
    time_axes: dict[str, bool] = field(default_factory=dict)
    #: For each that `tokenize` has made, its tokenizer.
    tokenizers: dict[str, Tokenization] = field(default_factory=dict)
    #: Every column that the batches take rows from.
    columns: list[Column] = field(default_factory=list)
    #: The models that the steps use, by name, and those of them that they train.
    models: dict[str, Any] = field(default_factory=dict)
    trained: list[Any] = field(default_factory=list)
    #: Expressions for the batches that `join` has for the next action.
    joined: list[Any] = field(default_factory=list)
    #: The steps that come before the one being bound.
    earlier: list[BoundStep] = field(default_factory=list)
    #: Those that follow each model's training, by its name.
    listeners: dict[str, list[TrainingListener]] = field(default_factory=dict)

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
class BoundStep:
    """A step as a function of the batch."""

    step: Step
    run: Callable[[Batch], Batch]
    effects: Effects
    #: It is the library's own and shows nothing, so it may run later, on a copy of what it reads.
    can_wait: bool = False
    #: On several batches laid end to end, it gives the same as on each.
    rowwise: bool = False
    #: It does nothing for a batch.
    is_noop: bool = False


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
    intervals: tuple[Any, ...] = ()

    def __add__(self, other: Plan) -> Plan:
        return Plan(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))

    @property
    def callbacks(self) -> tuple[Any, ...]:
        """Each `CallbackSpec`, in the order in which they are called."""
        return *self.validations, *self.intervals

    def for_class(self, batch_class: type[Batch]) -> Plan:
        """The plan with this class's own actions in place of the built-in steps of the same names."""
        return replace(self, steps=tuple(each.for_class(batch_class) for each in self.steps))

    def walk(self) -> Iterator[Step]:
        """Every step that runs for each batch."""
        for step in self.steps:
            yield from step.walk()


def bind_all(steps: tuple[Step, ...], context: BindContext) -> list[BoundStep]:
    """Bind steps, and note the step on an error."""
    bound, start = context.earlier, len(context.earlier)
    for step in steps:
        try:
            bound.append(step.for_class(context.batch_class).bind(context))
            if context.joined and (not bound[-1].is_noop or step is steps[-1]):
                raise TypeError("`join` passes its batches to the next step, which must be an action.")
        except Exception as error:
            step.annotate_error(error)
            raise
    own, bound[start:] = bound[start:], []
    return own


def run_all(steps: list[BoundStep], batch: Batch) -> Batch:
    """Run steps in order, and note the step and the batch on an error."""
    for bound in steps:
        try:
            batch = bound.run(batch)
        except (SkipBatchException, StopPipeline):
            raise
        except Exception as error:
            if error is not run_of(batch).deferred_error:
                bound.step.annotate_error(error, batch)
            raise
    return batch
