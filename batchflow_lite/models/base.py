"""Every method that a pipeline may call on a model."""

from __future__ import annotations

import copy
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from batchflow_lite.fingerprint import parts_of
from batchflow_lite.parallel.ordering import ProcessLocal, wait_in_order

Mode = Literal["train", "predict"]
#: What a user's own method takes. Unlike `object`, it lets type checkers accept any signature for that method.
Argument: TypeAlias = Any

TARGETS = ("targets", "labels")
SAMPLE_WEIGHTS = ("sample_weight", "sample_weights")
#: Feeds with one value for the whole step, and not a row for each item.
HYPERPARAMETERS = ("learning_rate", "loss_weights")


@runtime_checkable
class Model(Protocol):
    """Any object with these two methods. They receive a step's arguments, and the pipeline stores their result.

    A model may also have the methods of `Seedable`, `HasState`, `HasWeights`, `HasFingerprint`, `AllowsNaN`,
    `HasFeatureNames`, `HasClasses` and `HasLearningRate`.
    """

    def train(self, *args: Argument, **feeds: Argument) -> Any:
        """Learn from one batch.

        Args:
            *args: The step's positional arguments.
            **feeds: Its keyword arguments.

        Returns:
            What the step stores in its `save_to`.
        """

    def predict(self, *args: Argument, **feeds: Argument) -> Any:
        """Predict for one batch.

        Args:
            *args: The step's positional arguments.
            **feeds: Its keyword arguments.

        Returns:
            What the step stores in its `save_to`.
        """


@runtime_checkable
class Seedable(Protocol):
    def reseed(self, seed: int) -> None:
        """Take random state from this seed, unless the model is built already."""


@runtime_checkable
class HasState(Protocol):
    """For checkpoints. Without these, the model's attributes are stored."""

    def get_state(self) -> Any:
        """A copy of all that training changes."""

    def set_state(self, state: Any) -> None: ...


@runtime_checkable
class HasWeights(Protocol):
    """For restoring the best weights. Without these, the whole state is kept."""

    def get_weights(self) -> Any:
        """A copy of all that predictions depend on."""

    def set_weights(self, weights: Any) -> None: ...


@runtime_checkable
class HasFingerprint(Protocol):
    def fingerprint(self) -> Mapping[str, Any]:
        """What must be the same for a checkpoint to be this model's, as plain values by name."""


@runtime_checkable
class AllowsNaN(Protocol):
    @property
    def allow_nan(self) -> bool:
        """Whether the model can predict from missing values. If not, they are an error."""


@runtime_checkable
class HasFeatureNames(Protocol):
    #: The columns of each DataFrame that it was trained on as one component, in their order.
    feature_names: list[tuple[str, ...]]


@runtime_checkable
class HasClasses(Protocol):
    #: The label of each column of its probabilities. Without it, the labels are the columns' numbers.
    classes_: np.ndarray


class HasLearningRate(Protocol):
    """For the decay `'plateau'`, which the pipeline carries out and the model ignores."""

    #: The rate of the next training step. It can be set.
    learning_rate: float


def is_plateau(decay: Any) -> bool:
    """Whether a `decay` config names reduce-on-plateau."""
    name = decay.get("name") if isinstance(decay, Mapping) else decay[0] if isinstance(decay, tuple | list) else decay
    return isinstance(name, str) and name.lower() == "plateau"


class BatchInfo(NamedTuple):
    """What a pipeline knows of its batches before it makes them."""

    #: The numbers of items that batches have, largest first.
    sizes: tuple[int, ...] = ()
    #: Whether the length of sequences changes from batch to batch. `None` if it may.
    is_ragged: bool | None = False
    #: Whether `pad_sequences` has padded them.
    is_padded: bool = False


class StepResults(NamedTuple):
    """What came of the steps in a buffer."""

    #: How many steps ran. After a failure, the model is as these steps left it.
    done: int
    #: For each fetch, its value at each of those steps.
    fetched: Sequence[Sequence[Any]]
    #: The last training loss.
    loss: float | None = None
    #: Why the next step failed.
    error: Exception | None = None

    def of_step(self, step: int, fetches: Any) -> Any:
        """One step's result in the form in which it was asked for: a value, a list or `None`."""
        if isinstance(fetches, str):
            return self.fetched[0][step]
        return None if fetches is None else [values[step] for values in self.fetched]


class Buffer(Protocol):
    """Copies of the inputs of steps that have yet to run."""

    @property
    def capacity(self) -> int:
        """How many steps like the last one fit."""

    def put(self, feeds: Mapping[str, Any], sizes: Sequence[int] | None = None) -> bool:
        """Add a step, or several of these `sizes` laid end to end. `False` means flush first, and try again."""

    def flush(self, can_rewind: bool = False) -> StepResults:
        """Run the steps, and empty the buffer."""

    def rewind(self, steps: int) -> None:
        """Leave the model as only the first `steps` of the last `flush(can_rewind=True)` left it."""


#: The models whose steps wait in some pipeline's queue.
_with_pending_steps: weakref.WeakKeyDictionary[FusableModel, tuple[Callable[[], None], Mode]] = (
    weakref.WeakKeyDictionary()
)


class FusableModel(ProcessLocal, ABC):
    """A model that can run many steps in one call.

    It has the fetches `'loss'` and `'predictions'`. To be validated by a metric it also has `'labels'`, `'proba'`,
    `'predictions/scored'`, `'loss/targets'`, `'loss/mask'` and `'loss/multilabel'`.
    """

    #: Whether users hold something through which they can read the model without a call to `flush_pending`.
    exposed: bool = False
    #: Expressions that each training step is fed besides its own, such as a learning rate.
    live_feeds: Mapping[str, Any] = MappingProxyType({})
    #: The ids of its variables, once it is built. Two models that have one in common see each other's steps.
    variable_ids: frozenset[int] = frozenset()
    #: Whether a prediction changes the next one.
    is_stateful: bool = False
    feature_names: list[tuple[str, ...]] = []  # noqa: RUF012  # it is replaced, never changed

    @abstractmethod
    def open_buffer(self, mode: Mode, fetches: Sequence[str], batches: BatchInfo) -> Buffer:
        """An empty buffer for steps of this kind."""

    @abstractmethod
    def get_state(self) -> dict[str, Any]:
        """A copy of all that training changes. It is empty until the model is built."""

    @abstractmethod
    def set_state(self, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def get_weights(self) -> list[Any]: ...

    @abstractmethod
    def set_weights(self, weights: Sequence[Any]) -> None: ...

    @abstractmethod
    def fingerprint(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What must be the same for `state` to be this model's. A model that is not built yet is built for it."""

    @abstractmethod
    def describe_compilation(self, mode: Mode) -> str:
        """How its steps are compiled, for `explain`."""

    def count_weights(self) -> int | None:
        """How many numbers the model has, or `None` if that is not known yet."""
        return None

    def trained_variables(self) -> list[Any]:
        """The framework's variables that the optimizer changes."""
        return []

    def owned_objects(self) -> list[Any]:
        """The framework's objects that training changes."""
        return []

    def compiled_metrics(self) -> Callable[..., dict[str, float]] | None:
        """A function from targets, predictions and weights to the scores of the model's own metrics, if it has any."""
        return None

    def finish_training(self) -> None:
        """Called when a run that trained the model has ended."""

    def final_weights(self) -> AbstractContextManager[None]:
        """In this block the model has the weights that `finish_training` would give it."""
        return nullcontext()

    def export(self, path: Path, fmt: str) -> None:
        """Write the model for serving."""
        raise TypeError(f"Only a Keras model can be saved as {fmt!r}, and this is a {type(self).__name__}.")

    def train(self, *inputs: object, fetches: str | Sequence[str] | None = None, **feeds: object) -> Any:
        """Take one training step.

        Args:
            *inputs: The inputs and the targets, if they are not given by name.
            fetches: What to return: a name such as `'loss'`, or a list of names.
            **feeds: Arrays by name, as for `train_model`.

        Returns:
            The value of the fetch, or a list for a list of them.
        """
        return self._call("train", inputs, feeds, fetches)

    def predict(self, *inputs: object, fetches: str | Sequence[str] = "predictions", **feeds: object) -> Any:
        """Predict for one batch.

        Args:
            *inputs: The inputs and, to fetch the loss, the targets, if they are not given by name.
            fetches: What to return: a name such as `'proba'`, or a list of names.
            **feeds: Arrays by name, as for `predict_model`.

        Returns:
            The value of the fetch, or a list for a list of them.
        """
        return self._call("predict", inputs, feeds, fetches)

    def run_step(self, buffer: Buffer, feeds: Mapping[str, Any], mode: Mode) -> StepResults:
        """Run one step at once."""
        self.flush_pending(mode)
        buffer.put(feeds)
        self.flush_shared(mode)  # again, since the first step builds the model
        results = buffer.flush()
        if results.error is not None:
            raise results.error
        return results

    def set_pending(self, flush: Callable[[], None] | None, mode: Mode) -> None:
        """Note the function that runs the steps that a pipeline holds of this model, or that it holds none."""
        if flush is None:
            _with_pending_steps.pop(self, None)
        else:
            _with_pending_steps[self] = flush, mode

    def flush_pending(self, mode: Mode = "train") -> None:
        """Run any steps that wait. Every method that reads or changes the model starts with this."""
        wait_in_order()
        if _with_pending_steps:
            if self in _with_pending_steps:
                _with_pending_steps[self][0]()
            self.flush_shared(mode)

    def flush_shared(self, mode: Mode) -> None:
        """Run the steps that wait of any other model that has some of these variables."""
        for other, (flush, other_mode) in list(_with_pending_steps.items()) if _with_pending_steps else ():
            if other is not self and "train" in (mode, other_mode) and self.shares_variables(other):
                flush()

    def shares_variables(self, other: FusableModel) -> bool:
        return not self.variable_ids.isdisjoint(other.variable_ids)

    def _call(self, mode: Mode, inputs: tuple[Any, ...], feeds: dict[str, Any], fetches: Any) -> Any:
        self.flush_pending(mode)
        fetches = feeds.pop("outputs", fetches)
        named = {name: group(value, np.ndarray) for name, value in name_feeds(inputs, feeds).items()}
        buffer = self.open_buffer(mode, fetch_names(fetches), BatchInfo())
        return self.run_step(buffer, named, mode).of_step(0, fetches)


@parts_of.register(FusableModel)
def _(model: FusableModel) -> Any:
    state = model.get_state()
    return (model.fingerprint(state), state) if state else dict(vars(model).get("config", {}))


def get_state(model: Model) -> Any:
    """All that training changes in any model."""
    return model.get_state() if isinstance(model, HasState) else dict(vars(model))


def set_state(model: Model, state: Any) -> None:
    if isinstance(model, HasState):
        model.set_state(state)
    else:
        model.__dict__ = copy.deepcopy(state)


def get_weights(model: Model) -> Any:
    """A copy of all that any model's predictions depend on."""
    return model.get_weights() if isinstance(model, HasWeights) else copy.deepcopy(get_state(model))


def set_weights(model: Model, weights: Any) -> None:
    if isinstance(model, HasWeights):
        model.set_weights(weights)
    else:
        set_state(model, weights)


def get_fingerprint(model: Model, state: Any) -> dict[str, Any]:
    """What must be the same for `state` to be this model's."""
    if isinstance(model, FusableModel):
        return model.fingerprint(state)
    return dict(model.fingerprint()) if isinstance(model, HasFingerprint) else {"class": type(model).__name__}


@contextmanager
def final_weights(model: Model) -> Iterator[None]:
    with model.final_weights() if isinstance(model, FusableModel) else nullcontext():
        yield


def name_feeds(positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Feeds by name alone. The first two by position are `inputs` and `targets`, and a `feed_dict` is unpacked."""
    if len(positional) > 2:
        raise TypeError(f"Expected at most inputs and targets by position, found {len(positional)} arguments.")
    named = dict(named)
    if isinstance(named.get("feed_dict"), Mapping):
        named = {**named.pop("feed_dict"), **named}
    return dict(**dict(zip(("inputs", "targets"), positional, strict=False)), **named)


def group(value: Any, kind: type) -> Any:
    """A list of whole arrays as a tuple, which is how a buffer tells several feeds from the rows of one."""
    return (
        tuple(value) if isinstance(value, list) and value and all(isinstance(each, kind) for each in value) else value
    )


def fetch_names(fetches: Any) -> tuple[str, ...]:
    """`fetches` as a tuple of names."""
    return (fetches,) if isinstance(fetches, str) else tuple(fetches or ())
