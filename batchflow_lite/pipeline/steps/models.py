"""`train_model` and `predict_model`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.errors import nearest
from batchflow_lite.expressions import B, Binder, Effects, Expression, F, Reader, Resource, Writer
from batchflow_lite.expressions.names import is_rowwise
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.models.base import (
    TARGETS,
    AllowsNaN,
    BatchInfo,
    Buffer,
    FusableModel,
    Mode,
    fetch_names,
    group,
    name_feeds,
)
from batchflow_lite.pipeline.core import BindContext, BoundStep, Plan, Step
from batchflow_lite.pipeline.core.plan import PipelineState
from batchflow_lite.pipeline.steps.class_weights import takes_class_weight, with_class_weights
from batchflow_lite.pipeline.steps.input_checks import check_column_order, refuse_non_finite_inputs, with_finite_check
from batchflow_lite.pipeline.steps.listening import ReportingBuffer, announcing, report_result
from batchflow_lite.pipeline.steps.model_config import make_config_check
from batchflow_lite.pipeline.steps.padding import PadSequences

_KEYWORDS = ("fetches", "save_to", "feed_dict", "make_data", "class_weight")


@dataclass(eq=False, kw_only=True)
class BoundModelStep(BoundStep):
    """A model step in its three parts, so that a queue can put time between them."""

    model: FusableModel
    mode: Mode
    buffer: Buffer
    fetches: Any
    read_feeds: Callable[[Batch], Mapping[str, Any]]
    feeding: Effects
    store: Writer
    storing: Effects


@dataclass(frozen=True, eq=False, repr=False)
class ModelStep(Step):
    mode: Mode
    name: Any
    args: tuple[Any, ...]
    feeds: dict[str, Any]
    fetches: Any = None
    save_to: Any = None

    @property
    def uses_model(self) -> bool:
        return True

    @property
    def may_sample(self) -> bool:
        """Whether it may be fed `training=True`, under which each prediction advances the model's generators."""
        return not name_feeds((), self.feeds).keys().isdisjoint(("training", "feed_dict", "make_data"))

    def bind(self, context: BindContext) -> BoundStep:
        feeder, storer, state = context.binder(), context.binder(), context.state
        name, fetches = (
            feeder.evaluate_constant(self.name, "A model's name"),
            feeder.evaluate_constant(self.fetches, "`fetches`"),
        )
        model, store, mode = state.model(name), storer.writer(self.save_to), self.mode
        context.models[name] = model
        named, read_once = dict(self.feeds), state.models.read_once.get(name) if mode == "train" else None
        if mode == "train":
            named = {**(model.live_feeds if isinstance(model, FusableModel) else {}), **named}
            context.trained.append(model)
        listeners = context.listeners.get(name, []) if mode == "train" else []
        class_weight = named.pop("class_weight", None) if mode == "train" and not takes_class_weight(model) else None
        check_config = make_config_check(read_once, state) if read_once else None
        fed = feeder.effects_of((self.args, self.feeds)).names_read(Resource.BATCH) - {None}
        raw = (each for each in context.columns if each.name in fed and each.name not in context.lineage)
        check_column_order(model, mode, raw)
        use = Effects(writes={(Resource.MODEL, id(model))}, opaque=not can_fuse(model, mode))

        def feed_reader(feeds: Mapping[str, Any]) -> Reader:
            read = _feed_reader(feeder, feeds, check_config)
            if (weights := feeder.evaluate_constant(class_weight, "`class_weight`")) is None:
                return read
            targets = targets_of(self.args, name_feeds((), self.feeds))
            by_position = feeder.reader(targets) if use.opaque and len(self.args) > 1 else None
            return with_class_weights(read, weights, targets, by_position, context)

        if use.opaque:
            read_args, read_named = feeder.reader(self.args), feed_reader(named)
            method, asked = getattr(model, mode), {} if fetches is None else {"fetches": fetches}
            checks_inputs = mode == "predict" and not isinstance(model, FusableModel)
            checks_inputs &= not (isinstance(model, AllowsNaN) and model.allow_nan)

            def call(batch: Batch) -> Batch:
                args, feeds = read_args(batch), read_named(batch)
                if checks_inputs:
                    refuse_non_finite_inputs(args, feeds, len(batch))
                for listener in listeners:
                    listener.before_step(lambda: None)
                store(batch, result := method(*args, **feeds, **asked))
                if listeners:
                    report_result(listeners, fetches, result, len(batch))
                return batch

            return BoundStep(self, call, Effects.of([feeder.effects, storer.effects, use]))

        if fetches is None and (mode == "predict" or self.save_to is not None):
            fetches = "predictions" if mode == "predict" else "loss"
        named = {key: group(value, Expression) for key, value in name_feeds(self.args, named).items()}
        read_feeds = feed_reader(named)
        if context.lineage or (context.run.dataset is not None and context.run.dataset.table):
            read_feeds = with_finite_check(read_feeds, context.origins_of(fed))
        batches = _describe_batches(context)
        buffer: Buffer
        if listeners:
            buffer = ReportingBuffer(model, fetch_names(fetches), batches, listeners)
            read_feeds = announcing(read_feeds, buffer)
        else:
            buffer = model.open_buffer(mode, fetch_names(fetches), batches)

        def run(batch: Batch) -> Batch:
            results = model.run_step(buffer, read_feeds(batch), mode)
            if results.loss is not None:
                state.logs["loss"] = results.loss
            store(batch, results.of_step(0, fetches))
            return batch

        effects = Effects.of([feeder.effects, storer.effects, use])
        return BoundModelStep(
            self, run, effects, rowwise=is_rowwise(named), model=model, mode=mode, buffer=buffer, fetches=fetches,
            read_feeds=read_feeds, feeding=feeder.effects, store=store, storing=storer.effects,
        )  # fmt: skip

    def annotate_error(self, error: BaseException, batch: Batch | None = None) -> None:
        for name in self.feeds:  # any keyword is a feed, so a typo for one of ours fails as a feed
            if name not in _KEYWORDS and repr(name) in str(error) and (match := nearest(name, _KEYWORDS, cutoff=0.7)):
                error.add_note(
                    f"{name!r} is not an option, and would be passed to the model as an input. "
                    f"Did you mean {match[0]!r}?"
                )
        super().annotate_error(error, batch)

    def __repr__(self) -> str:
        options = {"fetches": self.fetches, "save_to": self.save_to}
        named = self.feeds | {name: value for name, value in options.items() if value is not None}
        return f"{self.mode}_model({describe_arguments((self.name, *self.args), named)})"


def _describe_batches(context: BindContext) -> BatchInfo:
    if padding := [each for each in context.earlier if isinstance(each.step, PadSequences)]:
        may_vary = not all(each.rowwise for each in padding)
    else:
        may_vary = any(getattr(getattr(each.values, "dtype", None), "hasobject", False) for each in context.columns)
    return BatchInfo(context.run.batch_sizes, (context.run.has_buckets or None) if may_vary else False, bool(padding))


def training_steps(plan: Plan) -> list[ModelStep]:
    """The `train_model` steps of a plan."""
    return [step for step in plan.walk() if isinstance(step, ModelStep) and step.mode == "train"]


def trained_models(state: PipelineState) -> dict[str, Any]:
    """The models that a pipeline trains, by name."""
    names = sorted({state.evaluate_constant(step.name, "A model's name") for step in training_steps(state.plan)})
    return {name: state.model(name) for name in names}


def targets_of(args: tuple[Any, ...], feeds: Mapping[str, Any]) -> Any:
    """An expression for the targets, if there are any."""
    return args[1] if len(args) > 1 else feed_named(feeds, TARGETS)


def feed_named(feeds: Mapping[str, Any], names: Sequence[str]) -> Any:
    """An expression for the feed with one of these names, if there is one."""
    if "make_data" in feeds and not feeds.keys() & names:
        return F(lambda made: feed_named(made, names))(F(feeds["make_data"])(B()))
    return next((feeds[name] for name in names if name in feeds), None)


def can_fuse(model: Any, mode: Mode) -> bool:
    """A subclass's own `train` or `predict` is users' code, and is called for each batch."""
    return isinstance(model, FusableModel) and getattr(type(model), mode) is getattr(FusableModel, mode)


def _feed_reader(binder: Binder, named: Mapping[str, Any], check: Callable[[Batch], None] | None) -> Reader:
    """A function from a batch to its feeds, with those from `feed_dict` and `make_data` among them."""
    named = dict(named)
    makers = [named.pop(key) for key in ("feed_dict", "make_data") if key in named]
    readers = [(binder.evaluate_constant(name, "A feed's name"), binder.reader(value)) for name, value in named.items()]
    if not makers and check is None:
        return lambda batch: {name: read(batch) for name, read in readers}
    read_more = binder.reader([each if isinstance(each, Expression | Mapping) else F(each)(B()) for each in makers])

    def read_all(batch: Batch) -> dict[str, Any]:
        if check is not None:
            check(batch)
        feeds = {name: read(batch) for name, read in readers}
        for more in read_more(batch):
            if not isinstance(more, Mapping):
                raise TypeError(
                    f"Expected a dict of feeds from `make_data` or `feed_dict`, found {type(more).__name__}."
                )
            more = {**more, **more.get("feed_dict", {})}
            feeds |= {name: group(value, np.ndarray) for name, value in more.items() if name != "feed_dict"}
        return feeds

    return read_all
