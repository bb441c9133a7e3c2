"""The steps that do not involve a model."""

from __future__ import annotations

import copy
import inspect
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchflow_lite.data.actions import actions_of, family, is_action, traits_of
from batchflow_lite.data.batch import Batch, attach, load_columns, positions_in, random_of
from batchflow_lite.data.batch_factory import take_place_of
from batchflow_lite.data.per_item import PerItem
from batchflow_lite.errors import unknown
from batchflow_lite.expressions import Effects, Resource, W
from batchflow_lite.expressions.binder import has_expression
from batchflow_lite.expressions.names import merging
from batchflow_lite.expressions.tree import describe, describe_arguments
from batchflow_lite.pipeline.core import BindContext, BoundStep, Step, bind_all, run_all


@dataclass(frozen=True, eq=False, repr=False)
class Action(Step):
    """An action of the batch class, or else a function of one of the pipeline's namespaces."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def bind(self, context: BindContext) -> BoundStep:
        name, batch_class = self.name, context.batch_class
        if not is_action(batch_class, name):
            function = find_function(name, context.state.plan.namespaces)
            if function is not None:
                kwargs = dict(self.kwargs)
                return CallStep(function, self.args, kwargs, kwargs.pop("save_to", None)).bind_as(self, context)
            if not is_any_action(name):  # another class's action may suit a batch that an earlier step returns
                own = (each for each in dir(type(context.state.pipeline)) if not each.startswith("_"))
                raise AttributeError(unknown_action(name, batch_class, tuple(own)))
        source = self.data_source(batch_class)
        if context.has_own_data and source is not None and context.binder().is_fixed(source):
            return BoundStep(self, lambda batch: batch, Effects(), is_noop=True)
        if name == "load" and batch_class.load is Batch.load and (load := self._bind_load(context)):
            return load

        binder, traits = context.binder(), traits_of(batch_class, name)
        kwargs = {key: W(value) if key in traits.no_eval else value for key, value in self.kwargs.items()}
        call = binder.caller((*context.joined, *self.args), kwargs)
        if context.joined:
            binder.effects.reads.add((Resource.OTHER_PIPELINE, None))
            context.joined.clear()
        binder.effects.edits_batch = True
        binder.effects.opaque |= not traits.pure
        methods: dict[type, Callable[..., Any]] = {}

        def run(batch: Batch) -> Batch:
            kind = type(batch)
            if kind not in methods:
                if not is_action(kind, name):
                    raise AttributeError(unknown_action(name, kind))
                methods[kind] = getattr(kind, name)
            result = call(methods[kind], batch, batch)
            if not isinstance(result, Batch):
                raise TypeError(f"The action {name!r} returned {describe(result)}, not a batch. Add `return self`.")
            return result if result is batch else take_place_of(result, batch)

        return BoundStep(self, run, binder.effects)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        if _has_generator(*self.args, *self.kwargs.values()):
            return False
        if is_action(batch_class, self.name):
            return not traits_of(batch_class, self.name).use_lock
        return "save_to" in self.kwargs or is_any_action(self.name)

    def data_source(self, batch_class: type[Batch]) -> Any:
        """What a `load` step takes rows from, or else `None`. To a subclass's own `load`, text may mean anything."""
        source = (self.args[0] if self.args else self.kwargs.get("src")) if self.name == "load" else None
        return None if isinstance(source, str | os.PathLike) and batch_class.load is not Batch.load else source

    def _bind_load(self, context: BindContext) -> BoundStep | None:
        """`load` with its source read and checked before the first batch, if the source is the same for all."""
        if context.index is None or not context.binder().is_fixed((self.args, self.kwargs)):
            return None
        args, kwargs = context.state.evaluate_constant((self.args, self.kwargs), "The source")
        columns = load_columns(context.run, context.batch_class, context.index, *args, **kwargs)
        context.columns += columns.values()
        index = context.index

        def run(batch: Batch) -> Batch:
            return batch.load(*args, **kwargs) if positions_in(batch, index) is None else attach(batch, columns)

        return BoundStep(self, run, Effects(writes={(Resource.BATCH, name) for name in columns}), rowwise=True)

    def __repr__(self) -> str:
        return f"{self.name}({describe_arguments(self.args, self.kwargs)})"


def _has_generator(*arguments: Any) -> bool:
    """Whether one is a random generator or its method, whose draws depend on their order."""
    owners = (each.__self__ if inspect.isroutine(each) and hasattr(each, "__self__") else each for each in arguments)
    return any(isinstance(each, np.random.Generator | np.random.RandomState | random.Random) for each in owners)


def find_function(name: str, namespaces: tuple[Any, ...]) -> Any:
    """The function of this name in the first namespace that has one."""
    return next((getattr(space, name) for space in namespaces if hasattr(space, name)), None)


def is_any_action(name: str) -> bool:
    """Whether any batch class has this action."""
    return any(is_action(each, name) for each in family(Batch))


def unknown_action(name: str, batch_class: type, also: tuple[str, ...] = ()) -> str:
    """The message for a step that this batch class cannot take."""
    if callable(getattr(batch_class, name, None)):
        return f"{batch_class.__name__}.{name} is not an action. Put @action above it."
    return unknown(f"action of {batch_class.__name__}", name, [*actions_of(batch_class), *also])


@dataclass(frozen=True, eq=False, repr=False)
class CallStep(Step):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    save_to: Any

    def bind(self, context: BindContext) -> BoundStep:
        return self.bind_as(self, context)

    def bind_as(self, step: Step, context: BindContext, is_builtin: bool = False) -> BoundStep:
        binder = context.binder()
        function, call = binder.reader(self.function), binder.caller(self.args, self.kwargs)
        store = binder.writer(self.save_to)
        binder.effects.opaque |= not is_builtin and self.function is not print

        def run(batch: Batch) -> Batch:
            store(batch, call(function(batch), batch))
            return batch

        return BoundStep(step, run, binder.effects, can_wait=is_builtin)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        # A call whose result is dropped is made for what else it does.
        return self.save_to is not None and not _has_generator(self.function, *self.args, *self.kwargs.values())

    def __repr__(self) -> str:
        if self.function is print:
            return f"print({describe_arguments(self.args, self.kwargs)})"
        return f"call({self._describe()})"

    def _describe(self) -> str:
        stored = {} if self.save_to is None else {"save_to": self.save_to}
        return describe_arguments((self.function, *self.args), self.kwargs | stored)


class GatherMetrics(CallStep):
    def bind(self, context: BindContext) -> BoundStep:
        kind = context.binder().evaluate_constant(self.function, "The metrics class")
        is_builtin = kind.__module__.startswith("batchflow_lite.")
        return CallStep(kind, self.args, self.kwargs, merging(self.save_to)).bind_as(self, context, is_builtin)

    def __repr__(self) -> str:
        return f"gather_metrics({self._describe()})"


@dataclass(frozen=True, eq=False, repr=False)
class Update(Step):
    target: Any
    value: Any

    def bind(self, context: BindContext) -> BoundStep:
        binder = context.binder()
        read, store = binder.reader(self.value), binder.writer(self.target)
        # A literal such as [] belongs to the plan, so a variable must not grow that very list.
        is_literal = isinstance(self.value, list | dict | set) and not has_expression(self.value)

        def run(batch: Batch) -> Batch:
            value = copy.copy(self.value) if is_literal else read(batch)
            store(batch, value[:] if type(value) is PerItem else value)
            return batch

        return BoundStep(self, run, binder.effects, can_wait=True)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def __repr__(self) -> str:
        return f"update({describe(self.target)}, {describe(self.value)})"


@dataclass(frozen=True, eq=False, repr=False)
class Group(Step):
    """Steps that run `times` over, or with some `probability`."""

    steps: tuple[Step, ...]
    times: Any = 1
    probability: Any = None

    def bind(self, context: BindContext) -> BoundStep:
        binder, inner = context.binder(), bind_all(self.steps, context)
        times, probability = binder.reader(self.times), binder.reader(self.probability)
        binder.effects.ordered |= self.probability is not None

        def run(batch: Batch) -> Batch:
            if self.probability is None or random_of(batch).random() < check_probability(probability(batch)):
                for _ in range(check_times(times(batch))):
                    batch = run_all(inner, batch)
            return batch

        return BoundStep(self, run, Effects.of([binder.effects, *(each.effects for each in inner)]))

    def for_class(self, batch_class: type[Batch]) -> Step:
        steps = tuple(each.for_class(batch_class) for each in self.steps)
        return self if steps == self.steps else replace(self, steps=steps)

    def annotate_error(self, error: BaseException, batch: Batch | None = None) -> None:
        if not getattr(error, "__notes__", None):  # else a step inside has, and more exactly
            super().annotate_error(error, batch)

    def can_prefetch(self, batch_class: type[Batch]) -> bool:
        return True

    def walk(self) -> Iterator[Step]:
        yield self
        for step in self.steps:
            yield from step.walk()

    def __repr__(self) -> str:
        how = f"* {describe(self.times)}" if self.probability is None else f"@ {describe(self.probability)}"
        return f"({'.'.join(map(repr, self.steps))}) {how}"


def check_times(times: Any) -> int:
    """The right side of `pipeline * times`."""
    if not hasattr(times, "__index__"):
        raise TypeError(f"Expected a whole number of repeats, found {times!r}.")
    if times < 0:
        raise ValueError(f"Expected zero or more repeats, found {times!r}.")
    return int(times)


def check_probability(probability: Any) -> float:
    """The right side of `pipeline @ probability`."""
    if not 0 <= probability <= 1:
        raise ValueError(f"Expected a probability from 0 to 1, found {probability!r}.")
    return float(probability)
