"""The expression base class, and the nodes that attributes, indexing, calls and arithmetic make."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from batchflow_lite.data.batch import Batch, run_of
from batchflow_lite.expressions.binder import Bindable, Binder, PipelineLike, Reader, Writer
from batchflow_lite.parallel.ordering import Unavailable

#: Array methods that change nothing, so that calling them cannot be told from calling them later.
_READING_METHODS = frozenset(
    "all any argmax argmin argsort astype clip copy cumsum dot flatten item max mean min "  # noqa: SIM905
    "prod ravel reshape round squeeze std sum swapaxes tolist transpose var".split()
)

READING_ATTRIBUTES = _READING_METHODS | {"T", "dtype", "ndim", "shape", "size"}

_BINARY = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_UNARY = {"neg": "-", "pos": "+", "invert": "~", "abs": "abs"}
_SYMBOLS = _BINARY | _COMPARISONS | _UNARY


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: Operation(name, operands[::-1] if reflected else operands)


class Expression(Bindable):
    """A value that is evaluated for each batch. Attributes, indexing, calls and arithmetic make new ones.

    Fields are underscored, so that any public name can be an attribute of the value.
    """

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __neg__, __pos__, __invert__, __abs__ = map(_operator, _UNARY)
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__

    def __getattr__(self, name: builtins.str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return Attribute(self, name)

    def __getitem__(self, key: Any) -> Expression:
        return Subscript(self, key)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Expression:
        return Call(self, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: builtins.str, *inputs: Any, **kwargs: Any) -> Any:
        return Call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no value until the pipeline runs. To branch on it, use F(function)({self!r}).")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no items until the pipeline runs. Index it, as in {self!r}[0].")

    def str(self) -> Expression:
        """Convert the value to a string.

        Returns:
            An expression.
        """
        return Call(str, (self,), {})

    def format(self, template: builtins.str) -> Expression:
        """Format the value, as in `V('loss').format('Loss: {:.3f}')`.

        Args:
            template: A template for `str.format`.

        Returns:
            An expression that gives a string.
        """
        return Call(template.format, (self,), {})

    def get(self, *, batch: Batch | None = None, pipeline: PipelineLike | None = None) -> Any:
        """Evaluate the expression now, as an action does with one that it received through `W`.

        Args:
            batch: The batch that `B` refers to.
            pipeline: The pipeline that `V`, `C` and `M` refer to. By default, the batch's.

        Returns:
            Its value.
        """
        return eval_expr(self, batch=batch, pipeline=pipeline)

    def set(self, value: object, *, batch: Batch | None = None, pipeline: PipelineLike | None = None) -> None:
        """Store a value in this place now.

        Args:
            value: What to store.
            batch: The batch that `B` refers to.
            pipeline: The pipeline that `V`, `C` and `M` refer to. By default, the batch's.
        """
        binder, batch = _bind_now(batch, pipeline)
        binder.writer(self)(batch, value)


def eval_expr(value: Any, *, batch: Batch | None = None, pipeline: Any = None) -> Any:
    """`value`, with any expressions in it evaluated now."""
    binder, batch = _bind_now(batch, pipeline)
    return binder.reader(value)(batch)


def _bind_now(batch: Batch | None, pipeline: Any) -> tuple[Binder, Batch]:
    batch = Batch(0, pipeline=pipeline) if batch is None else batch
    pipeline = run_of(batch).pipeline if pipeline is None else pipeline
    scope: Any = _Outside() if pipeline is None else pipeline if isinstance(pipeline, Unavailable) else pipeline._state
    return Binder(scope, type(batch)), batch


class _Outside:
    """The scope of a batch that no pipeline runs."""

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError("This expression needs a pipeline: pass `pipeline=`, or a batch that one is running.")


@dataclass(frozen=True, eq=False, repr=False)
class Attribute(Expression):
    _owner: Expression
    _name: str

    def _reader(self, binder: Binder) -> Reader:
        owner, name = binder.reader(self._owner), self._name
        return lambda batch: getattr(owner(batch), name)

    def _writer(self, binder: Binder) -> Writer:
        owner, name = binder.reader(self._owner), self._name
        binder.effects.opaque = True  # the owner may be shared with anything
        return lambda batch, value: setattr(owner(batch), name, value)

    def __repr__(self) -> str:
        return f"{self._owner!r}.{self._name}"


@dataclass(frozen=True, eq=False, repr=False)
class Subscript(Expression):
    _owner: Expression
    _key: Any

    def _reader(self, binder: Binder) -> Reader:
        owner, key = binder.reader(self._owner), _key_reader(binder, self._key)
        return lambda batch: owner(batch)[key(batch)]

    def _writer(self, binder: Binder) -> Writer:
        owner, key = binder.reader(self._owner), _key_reader(binder, self._key)
        binder.effects.opaque = True
        return lambda batch, value: operator.setitem(owner(batch), key(batch), value)

    def __repr__(self) -> str:
        return f"{self._owner!r}[{describe(self._key)}]"


def _key_reader(binder: Binder, key: Any) -> Reader:
    if isinstance(key, slice):
        ends = binder.reader((key.start, key.stop, key.step))
        return lambda batch: slice(*ends(batch))
    if isinstance(key, tuple):
        parts = [_key_reader(binder, part) for part in key]
        return lambda batch: tuple([part(batch) for part in parts])
    return binder.reader(key)


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expression):
    _function: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    def _reader(self, binder: Binder) -> Reader:
        function, call = binder.reader(self._function), binder.caller(self._args, self._kwargs)
        is_reading_method = isinstance(self._function, Attribute) and self._function._name in _READING_METHODS
        if "out" in self._kwargs or not (is_reading_method or isinstance(self._function, np.ufunc)):
            binder.effects.opaque = True
        return lambda batch: call(function(batch), batch)

    def __repr__(self) -> str:
        return f"{describe(self._function)}({describe_arguments(self._args, self._kwargs)})"


@dataclass(frozen=True, eq=False, repr=False)
class Operation(Expression):
    _name: str
    _operands: tuple[Any, ...]

    def _reader(self, binder: Binder) -> Reader:
        apply = {name: getattr(operator, f"__{name}__") for name in _SYMBOLS}[self._name]
        first, *others = map(binder.reader, self._operands)
        if not others:
            return lambda batch: apply(first(batch))
        (second,) = others
        return lambda batch: apply(first(batch), second(batch))

    def __repr__(self) -> str:
        symbol, operands = _SYMBOLS[self._name], [describe(each) for each in self._operands]
        return f"{symbol}({operands[0]})" if len(operands) == 1 else f"({operands[0]} {symbol} {operands[1]})"


def describe(value: Any, width: int = 60) -> str:
    """A short form of an argument, which never prints its data."""
    if isinstance(value, Bindable):
        return repr(value)
    if isinstance(value, Mapping):
        return "{" + _join([f"{describe(key)}: {describe(each)}" for key, each in list(value.items())[:7]]) + "}"
    if isinstance(value, list | tuple):
        inner = _join([describe(each) for each in value[:7]])
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    if hasattr(value, "__name__"):
        return str(value.__name__)
    if isinstance(getattr(value, "shape", None), tuple) and value.shape:
        return f"<{type(value).__name__} {value.shape}>"
    text = repr(value)
    return text if len(text) <= width and "\n" not in text else f"<{type(value).__name__}>"


def describe_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """Arguments as they would be typed."""
    return ", ".join([*map(describe, args), *(f"{name}={describe(value)}" for name, value in kwargs.items())])


def _join(parts: list[str]) -> str:
    return ", ".join(parts if len(parts) < 7 else [*parts[:6], "..."])
