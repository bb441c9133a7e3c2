"""Marking the methods of a batch class that a pipeline may call."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from batchflow_lite.parallel.ordering import wait_in_order

Method = TypeVar("Method", bound=Callable[..., Any])


Names = str | Sequence[str]

_locks: dict[str, threading.RLock] = {}


class Traits(NamedTuple):
    """What `@action` was told."""

    pure: bool = False
    use_lock: bool | str = False
    no_eval: tuple[str, ...] = ()


@overload
def action(method: Method, /) -> Method: ...
@overload
def action(*, pure: bool = False, use_lock: bool | str = False, no_eval: Names = ()) -> Callable[[Method], Method]: ...
def action(
    method: Method | None = None, /, *, pure: bool = False, use_lock: bool | str = False, no_eval: Names = ()
) -> Any:
    """Make a batch method a pipeline step. It must return a batch, usually `self`.

    Args:
        method: The method.
        pure: Promises that it reads no Keras model, which keeps training fused when you hold that model.
        use_lock: Run it for one batch at a time, in order, also with prefetch. Actions may share a lock by name.
        no_eval: Keyword arguments whose expressions it receives unevaluated.

    Returns:
        The marked method or, if only keywords are given, a decorator.

    Examples:
        >>> class Numbers(Batch):
        ...     @action
        ...     def double(self):
        ...         self.x *= 2
        ...         return self
        >>> Dataset.from_arrays(x=[1, 2], batch_class=Numbers).p.double().collect(B.x)
        array([2, 4])
    """

    def mark(marked: Any) -> Any:
        if use_lock:
            name = use_lock if isinstance(use_lock, str) else marked.__qualname__
            marked = wrapping(marked, functools.partial(_call_locked, marked, name))
        marked.action_traits = Traits(pure, use_lock, (no_eval,) if isinstance(no_eval, str) else tuple(no_eval))
        return marked

    return mark if method is None else mark(method)


def wrapping(method: Callable[..., Any], call: functools.partial[Any]) -> Any:
    """A method that looks like `method`, and makes `call` in its place.

    It names no global. Saved with a notebook's class it goes by value, and dill would take all that a global leads to.
    """
    return functools.wraps(method)(lambda *args, **kwargs: call(*args, **kwargs))


def _call_locked(method: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    wait_in_order()  # first, since a later batch that held the lock while it waited would block an earlier one
    with _locks.setdefault(name, threading.RLock()):
        return method(*args, **kwargs)


def is_action(batch_class: type, name: str) -> bool:
    """Whether this class has the action. Overriding an action makes an action."""
    return any(hasattr(vars(base).get(name), "action_traits") for base in batch_class.__mro__)


def traits_of(batch_class: type, name: str) -> Traits:
    """How this class's own form of the action was declared."""
    return getattr(getattr(batch_class, name, None), "action_traits", Traits())


def actions_of(batch_class: type) -> list[str]:
    """The names of a class's actions."""
    return [name for name in dir(batch_class) if is_action(batch_class, name)]


def family(batch_class: type) -> list[type]:
    """A class and all that derive from it, parents first and then in order of definition."""
    members = [batch_class]
    for member in members:
        children: list[type] = member.__subclasses__()
        members += [child for child in children if child not in members]
    return members


def warn_if_redefined(batch_class: type) -> None:
    """Say so if a notebook has a newer class of this name, whose actions the user most likely means."""
    latest = getattr(sys.modules.get(batch_class.__module__), batch_class.__qualname__, batch_class)
    if latest is not batch_class and "IPython" in sys.modules:
        name = batch_class.__name__
        warnings.warn(
            f"{name} has been defined again. Create the dataset again, or it will keep using the old class.",
            stacklevel=5,
        )
