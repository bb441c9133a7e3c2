"""What a pipeline needs from a model, and what more it needs to fuse the model's steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from batchflow_lite.parallel.turns import Stays, await_turn

Mode = Literal["train", "predict"]


@runtime_checkable
class Model(Protocol):
    """Any object with these two methods. They receive a step's arguments, and the pipeline stores their result."""

    def train(self, *args: Any, **feeds: Any) -> Any:
        """Learn from one batch."""

    def predict(self, *args: Any, **feeds: Any) -> Any:
        """Predict for one batch."""


class Outcome(NamedTuple):
    """What came of the steps in a window."""

    #: How many steps ran. After a failure, the model is as these steps left it.
    done: int
    #: For each fetch, its value at each of those steps.
    fetched: Sequence[Sequence[Any]]
    #: The last training loss.
    loss: float | None = None
    #: Why the next step failed.
    error: Exception | None = None


class Window(Protocol):
    """Copies of the inputs of steps that have yet to run."""

    @property
    def capacity(self) -> int:
        """How many steps like the last one fit."""

    def put(self, feeds: Mapping[str, Any], sizes: Sequence[int] | None = None) -> bool:
        """Add a step, or several of these `sizes` laid end to end. `False` means flush first, and try again."""

    def flush(self) -> Outcome:
        """Run the steps, and empty the window."""


class FusableModel(Stays, ABC):
    """A model that can run many steps in one call."""

    #: While a pipeline holds steps of this model, the function that runs them.
    waiting: Callable[[], None] | None = None
    #: Whether users hold something through which they can read the model without a call to `settle`.
    exposed: bool = False

    #: Expressions that each training step is fed besides its own, such as a learning rate.
    live_feeds: Mapping[str, Any] = MappingProxyType({})

    def settle(self) -> None:
        """Run any steps that wait. Every method that reads or changes the model starts with this."""
        await_turn()
        if self.waiting is not None:
            self.waiting()

    @abstractmethod
    def open_window(self, mode: Mode, fetches: Sequence[str], batch_sizes: tuple[int, ...] = ()) -> Window:
        """An empty window for batches that are expected in these sizes."""

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Take random state from this seed, unless the model is built already."""

    @abstractmethod
    def finish_training(self) -> None:
        """Called when a run that trained the model has ended."""

    @abstractmethod
    def describe_compilation(self, mode: Mode) -> str:
        """How its steps are compiled, for `explain`."""

    def train(self, *inputs: Any, fetches: Any = None, **feeds: Any) -> Any:
        """Take one training step, and return the `fetches`: a name or a list of names."""
        return self._run_one("train", inputs, feeds, fetches)

    def predict(self, *inputs: Any, fetches: Any = "predictions", **feeds: Any) -> Any:
        """Return the `fetches` for one batch: a name or a list of names."""
        return self._run_one("predict", inputs, feeds, fetches)

    def _run_one(self, mode: Mode, inputs: tuple[Any, ...], feeds: dict[str, Any], fetches: Any) -> Any:
        self.settle()
        fetches = feeds.pop("outputs", fetches)
        window = self.open_window(mode, fetch_names(fetches))
        named = name_feeds(inputs, {**feeds.pop("feed_dict", {}), **feeds})
        window.put({name: group(value, np.ndarray) for name, value in named.items()})
        outcome = window.flush()
        if outcome.error is not None:
            raise outcome.error
        return result_of(outcome, 0, fetches)


def name_feeds(positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Feeds by name alone: the first two by position are `inputs` and `targets`."""
    if len(positional) > 2:
        raise TypeError(f"Expected at most inputs and targets by position, found {len(positional)} arguments.")
    return dict(**dict(zip(("inputs", "targets"), positional, strict=False)), **named)


def group(value: Any, kind: type) -> Any:
    """A list of whole arrays as a tuple, which is how a window tells several feeds from the rows of one."""
    return (
        tuple(value) if isinstance(value, list) and value and all(isinstance(each, kind) for each in value) else value
    )


def fetch_names(fetches: Any) -> tuple[str, ...]:
    """`fetches` as a tuple of names."""
    return (fetches,) if isinstance(fetches, str) else tuple(fetches or ())


def result_of(outcome: Outcome, step: int, fetches: Any) -> Any:
    """One step's result in the form in which it was asked for: a value, a list or `None`."""
    if isinstance(fetches, str):
        return outcome.fetched[0][step]
    return None if fetches is None else [values[step] for values in outcome.fetched]
