"""Marking the methods of a batch class that a pipeline may call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, overload

Method = TypeVar("Method", bound=Callable[..., Any])


@overload
def action(method: Method, /) -> Method: ...
@overload
def action(*, pure: bool = False) -> Callable[[Method], Method]: ...
def action(method: Any = None, /, *, pure: bool = False) -> Any:
    """Make a batch method a pipeline step. It must return a batch, usually `self`.

    `pure=True` promises that it reads no Keras model, which keeps training fused when you hold that model.
    """

    def mark(marked: Method) -> Method:
        marked.is_pure_action = pure  # type: ignore[attr-defined]
        return marked

    return mark if method is None else mark(method)


def is_action(batch_class: type, name: str) -> bool:
    """Whether this class has the action. Overriding an action makes an action."""
    return any(hasattr(vars(base).get(name), "is_pure_action") for base in batch_class.__mro__)


def is_pure(batch_class: type, name: str) -> bool:
    """Whether the action was declared `pure=True`."""
    return getattr(getattr(batch_class, name, None), "is_pure_action", False)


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
