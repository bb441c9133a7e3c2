"""`L`: one thing done to each object of a list."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchflow_lite.data.batch import Batch
from batchflow_lite.expressions.binder import Binder, Reader, Writer
from batchflow_lite.expressions.names import B, Letter
from batchflow_lite.expressions.tree import Expression, describe, describe_arguments


@dataclass(frozen=True, eq=False, repr=False)
class Each(Expression):
    _objects: Any
    #: What follows, in order: `('.', name)`, `('[]', key)` or `('()', (args, kwargs))`.
    _links: tuple[tuple[str, Any], ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._then(".", name)

    def __getitem__(self, key: Any) -> Expression:
        return self._then("[]", key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Expression:
        return self._then("()", (args, kwargs))

    def _then(self, kind: str, operand: Any) -> Expression:
        return Each(self._objects, (*self._links, (kind, operand)))

    def _reader(self, binder: Binder) -> Reader:
        objects, links = binder.reader(self._objects), binder.reader(self._links)
        binder.effects.opaque |= bool(self._links)

        def read(batch: Batch) -> list[Any]:
            values = list(objects(batch))
            for kind, operand in links(batch):
                values = [_FOLLOW[kind](each, operand) for each in values]
            return values

        return read

    def _writer(self, binder: Binder) -> Writer:
        if not self._links:
            return binder.writer(self._objects)
        kind, operand = self._links[-1]
        if kind == "()":
            return super()._writer(binder)
        owners, key = binder.reader(Each(self._objects, self._links[:-1])), binder.reader(operand)
        binder.effects.opaque = True

        def write(batch: Batch, values: Any) -> None:
            for owner, value in zip(owners(batch), values, strict=True):
                setattr(owner, operand, value) if kind == "." else owner.__setitem__(key(batch), value)

        return write

    def __repr__(self) -> str:
        return f"L({describe(self._objects)}){''.join(_SHOW[kind](operand) for kind, operand in self._links)}"


_FOLLOW: dict[str, Any] = {
    ".": getattr,
    "[]": lambda owner, key: owner[key],
    "()": lambda function, arguments: function(*arguments[0], **arguments[1]),
}
_SHOW: dict[str, Any] = {
    ".": lambda name: f".{name}",
    "[]": lambda key: f"[{describe(key)}]",
    "()": lambda arguments: f"({describe_arguments(*arguments)})",
}


@Letter
def L(objects: str | Iterable[object] | Expression) -> Expression:
    """Each object of a component or a list: `L('scans').shape[0]` is `[scan.shape[0] for scan in batch.scans]`.

    Args:
        objects: A component's name, or the objects.

    Returns:
        An expression whose attributes, indexing and calls apply to each object.
    """
    return Each(B(objects) if isinstance(objects, str) else objects)
