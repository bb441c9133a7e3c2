"""The lettered expressions: `B`, `V`, `C`, `D`, `F`, `I`, `IF`, `M` and `W`."""

from __future__ import annotations

import copy as copying
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, ClassVar

from batchflow_lite.data.batch import Batch, iteration_of, run_of, set_component
from batchflow_lite.display.completion import offered
from batchflow_lite.errors import UnknownNameError, check_names, unknown
from batchflow_lite.expressions.binder import Bindable, Binder, PipelineLike, Reader, Resource, Scope, Writer
from batchflow_lite.expressions.modes import COMBINE, MERGE, read_mode
from batchflow_lite.expressions.tree import Call, Expression, Operation, describe, describe_arguments


@dataclass(frozen=True, eq=False, repr=False)
class Place(Expression):
    """Something with a name in a batch, pipeline or dataset."""

    _resource: ClassVar[Resource]

    _name: Any = None
    _mode: str = "w"
    #: Another pipeline to look in.
    _pipeline: Any = None

    def _locate(self, binder: Binder, noted_in: set[tuple[Resource, Any]]) -> tuple[Scope, Any]:
        name = binder.evaluate_constant(self._name, f"The name in {self!r}")
        noted_in.add((self._resource, name))
        if self._pipeline is None:
            return binder.scope, name
        binder.effects.opaque = True
        return binder.evaluate_constant(self._pipeline, f"The pipeline in {self!r}")._state, name

    def __repr__(self) -> str:
        name = "" if self._name is None else describe(self._name)
        return f"{self._resource}({name})" if self._mode == "w" else f"{self._resource}({name}, mode={self._mode!r})"


class Component(Place):
    _resource = Resource.BATCH

    def _reader(self, binder: Binder) -> Reader:
        _, name = self._locate(binder, binder.effects.reads)
        if name is None:
            binder.effects.ordered = True
            return lambda batch: batch
        self._note_properties(binder, name)
        return attrgetter(name) if "." not in name else lambda batch: getattr(batch, name)

    def _writer(self, binder: Binder) -> Writer:
        _, name = self._locate(binder, binder.effects.writes)
        if name is None:
            return super()._writer(binder)
        self._note_properties(binder, name)
        if self._mode == "w":
            return lambda batch, value: set_component(batch, name, value)
        binder.effects.reads.add((Resource.BATCH, name))
        combine = COMBINE[self._mode]
        return lambda batch, value: set_component(batch, name, combine(getattr(batch, name, None), value))

    @staticmethod
    def _note_properties(binder: Binder, name: str) -> None:
        if hasattr(binder.batch_class, name) and name not in ("size", "indices", "index", "iteration"):
            binder.effects.opaque = True


class Variable(Place):
    _resource = Resource.VARIABLE

    def _reader(self, binder: Binder) -> Reader:
        scope, name = self._locate(binder, binder.effects.reads)
        read = scope.variables.reader(name)
        return lambda batch: read()

    def _writer(self, binder: Binder) -> Writer:
        scope, name = self._locate(binder, binder.effects.writes)
        write = scope.variables.writer(name, self._mode)
        return lambda batch, value: write(value)


@dataclass(frozen=True, eq=False, repr=False)
class Option(Place):
    _resource = Resource.CONFIG

    #: Empty, or the one default.
    _default: tuple[Any, ...] = ()

    def _reader(self, binder: Binder) -> Reader:
        scope, name = self._locate(binder, binder.effects.reads)
        if name is None:
            return lambda batch: scope.config
        if not self._default:
            return lambda batch: scope.config[name]
        default = binder.reader(self._default[0])
        return lambda batch: scope.config[name] if name in scope.config else default(batch)

    def _writer(self, binder: Binder) -> Writer:
        scope, name = self._locate(binder, binder.effects.writes)
        combine = COMBINE[self._mode]
        # The copy keeps the change from other pipelines, whose configs share their leaves with this one.
        return lambda batch, value: scope.config.__setitem__(name, combine(copying.copy(scope.config.get(name)), value))


class DatasetAttribute(Place):
    _resource = Resource.DATASET

    def _reader(self, binder: Binder) -> Reader:
        scope, name = self._locate(binder, binder.effects.reads)

        def read(batch: Batch) -> Any:
            dataset = run_of(batch).dataset if scope.dataset is None else scope.dataset
            if name is not None and not hasattr(dataset, name):
                raise AttributeError(unknown("dataset attribute", name, dir(dataset)))
            return dataset if name is None else getattr(dataset, name)

        return read

    def _writer(self, binder: Binder) -> Writer:
        scope, name = self._locate(binder, binder.effects.writes)
        combine = COMBINE[self._mode]
        return lambda batch, value: setattr(scope.dataset, name, combine(getattr(scope.dataset, name, None), value))


class NamedModel(Place):
    _resource = Resource.MODEL

    def _reader(self, binder: Binder) -> Reader:
        scope, name = self._locate(binder, binder.effects.reads)
        binder.effects.opaque = True
        return lambda batch: scope.model(name)


@dataclass(frozen=True, eq=False, repr=False)
class Copy(Expression):
    _original: Expression

    def _reader(self, binder: Binder) -> Reader:
        read = binder.reader(self._original)
        return lambda batch: copying.deepcopy(read(batch))

    def __repr__(self) -> str:
        return f"copy({self._original!r})"


class Letter(Bindable):
    """Makes places: `V('loss')` and `V.loss` are the same, and a bare `B` is `B()`."""

    def __init__(self, make: Callable[..., Expression]) -> None:
        self._make = make
        self.__doc__, self.__signature__ = make.__doc__, inspect.signature(make)

    def __call__(self, *args: Any, **kwargs: Any) -> Expression:
        return self._make(*args, **kwargs)

    def __getattr__(self, name: str) -> Expression:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._make(name)

    def __dir__(self) -> list[str]:
        return offered(repr(self))

    def _reader(self, binder: Binder) -> Reader:
        return binder.reader(self._make())

    def __reduce__(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return self._make.__name__


Name = str | Expression | None
Owner = PipelineLike | Expression | None


@Letter
def B(name: Name = None, mode: str = "w", copy: bool = False) -> Expression:
    """A component or attribute of the batch, or with no name the batch itself.

    Args:
        name: Its name.
        mode: How a value is stored: `'w'` to replace, `'a'` to append, `'e'` to extend or `'u'` to update.
        copy: Read a deep copy.

    Returns:
        An expression that reads it, or stores in it.

    Examples:
        >>> Dataset.from_arrays(x=[1, 2]).p.collect(B("x") + B.x)
        array([2, 4])
    """
    place = Component(name, read_mode(mode))
    return Copy(place) if copy else place


@Letter
def V(name: Name, mode: str = "w", *, pipeline: Owner = None) -> Expression:
    """A pipeline variable.

    Args:
        name: Its name.
        mode: How a value is stored: `'w'` to replace, `'a'` to append, `'e'` to extend or `'u'` to update.
        pipeline: Another pipeline to look in.

    Returns:
        An expression that reads it, or stores in it.

    Examples:
        >>> counting = Dataset(5).p.init_variable("sizes", []).update(V("sizes", mode="a"), B.size)
        >>> counting.run(2, n_epochs=1).v("sizes")
        [2, 2, 1]
    """
    return Variable(name, read_mode(mode), pipeline)


@Letter
def C(name: Name = None, mode: str = "w", *, pipeline: Owner = None, **default: object) -> Expression:
    """A value of the pipeline's config, or with no name the whole config.

    Args:
        name: Its key, such as `'optimizer/rate'`.
        mode: How a value is stored: `'w'` to replace, `'a'` to append, `'e'` to extend or `'u'` to update.
        pipeline: Another pipeline to look in.
        **default: `default=`, the value to use if the key is missing.

    Returns:
        An expression that reads it, or stores in it.

    Examples:
        >>> Dataset.from_arrays(x=[1, 2]).pipeline({"scale": 10}).collect(B.x * C("scale"))
        array([10, 20])
    """
    check_names("argument", default, ["default"])
    return Option(name, read_mode(mode), pipeline, tuple(default.values()))


@Letter
def D(name: Name = None, mode: str = "w") -> Expression:
    """An attribute of the dataset, or with no name the dataset itself.

    Args:
        name: Its name.
        mode: How a value is stored: `'w'` to replace, `'a'` to append, `'e'` to extend or `'u'` to update.

    Returns:
        An expression that reads it, or stores in it.

    Examples:
        >>> Dataset.from_arrays(x=[1, 2]).p.collect(B.x / D("size"))
        array([0.5, 1. ])
    """
    return DatasetAttribute(name, read_mode(mode))


@Letter
def M(name: Name, *, pipeline: Owner = None) -> Expression:
    """A model of the pipeline.

    Args:
        name: Its name.
        pipeline: Another pipeline to look in.

    Returns:
        An expression that gives the model.
    """
    return NamedModel(name, "w", pipeline)


@dataclass(frozen=True, eq=False, repr=False)
class F(Expression):
    """A call: `F(f)` gives `f()`, and `F(f)(B(), 1)` gives `f(batch, 1)`.

    Args:
        function: What to call for each batch.

    Examples:
        >>> Dataset.from_arrays(x=[3, 1, 2]).p.collect(F(np.sort)(B.x))
        array([1, 2, 3])
    """

    _function: Callable[..., object]

    def __post_init__(self) -> None:
        if not callable(self._function):
            raise TypeError(f"Expected a function in F(...), found {self._function!r}.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Expression:
        return Call(self._function, args, kwargs)

    def _reader(self, binder: Binder) -> Reader:
        return binder.reader(self())

    def __repr__(self) -> str:
        return f"F({describe(self._function)})"


@dataclass(frozen=True, eq=False, repr=False)
class W(Expression):
    """Passes an expression to an action unevaluated, for the action to `get` or `set`.

    Args:
        wrapped: The expression.
    """

    _wrapped: object

    def _reader(self, binder: Binder) -> Reader:
        return lambda batch: self._wrapped

    def _writer(self, binder: Binder) -> Writer:
        return binder.writer(self._wrapped)

    def __repr__(self) -> str:
        return f"W({describe(self._wrapped)})"


@dataclass(frozen=True, eq=False, repr=False)
class IF(Expression):
    """One of two values. Only the one chosen is evaluated.

    Args:
        condition: An expression that is true or false.
        true: The value if it is true.
        false: The value if it is false.
    """

    condition: object
    true: object
    false: object

    def _reader(self, binder: Binder) -> Reader:
        condition, true, false = map(binder.reader, (self.condition, self.true, self.false))
        return lambda batch: true(batch) if condition(batch) else false(batch)

    def _writer(self, binder: Binder) -> Writer:
        condition, true, false = binder.reader(self.condition), binder.writer(self.true), binder.writer(self.false)
        return lambda batch, value: true(batch, value) if condition(batch) else false(batch, value)

    def __repr__(self) -> str:
        return f"IF({describe_arguments((self.condition, self.true, self.false), {})})"


@dataclass(frozen=True, eq=False, repr=False)
class Iteration(Expression):
    _kind: str

    def _reader(self, binder: Binder) -> Reader:
        binder.effects.reads.add((Resource.ITERATION, self._kind))
        if self._kind == "current":
            return iteration_of
        if self._kind == "ratio":
            return lambda batch: iteration_of(batch) / self._total(batch)
        return self._total

    def _total(self, batch: Batch) -> int:
        if (total := run_of(batch).total) is None:
            raise ValueError(f"{self!r} needs the length of the run: give `n_epochs` or `n_iters`.")
        return total

    def __repr__(self) -> str:
        return f"I({self._kind!r})"


@Letter
def I(kind: str = "current") -> Expression:  # noqa: E743
    """The progress of the run.

    Args:
        kind: `'current'` for the batch's number, from 1; `'total'` for the number of batches; or their `'ratio'`.

    Returns:
        An expression.
    """
    kinds = {"current": "current", "total": "total", "maximum": "total", "ratio": "ratio"}
    for word, meaning in kinds.items():
        if kind and word.startswith(kind):
            return Iteration(meaning)
    raise UnknownNameError(unknown("kind of iteration count", kind, kinds))


def merging(target: Any) -> Any:
    """`target`, with the modes that accumulate made to merge."""
    return replace(target, _mode=MERGE) if isinstance(target, Place) and target._mode in ("a", "u") else target


def is_rowwise(value: Any) -> bool:
    """Whether each row of the value depends on that row of one component alone, as in `B.pixels / 255`."""
    if isinstance(value, tuple | dict):
        return all(map(is_rowwise, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Operation) and value._name != "matmul":
        varying = [each for each in value._operands if not isinstance(each, int | float)]
        return len(varying) == 1 and is_rowwise(varying[0])
    return isinstance(value, Component) and isinstance(value._name, str) and not hasattr(Batch, value._name)
