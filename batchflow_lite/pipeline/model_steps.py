"""`train_model` and `predict_model`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.expressions import B, Binder, Effects, Expression, F, Reader, Writer
from batchflow_lite.expressions.names import is_rowwise
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.models.protocol import FusableModel, Mode, Window, fetch_names, group, name_feeds, result_of
from batchflow_lite.pipeline.missing import refusing_missing
from batchflow_lite.pipeline.plan import Bound, Setting, Step

#: Stands for the weights of all Keras models that users hold, any two of which may share a layer.
HELD_WEIGHTS = ("M", None)


@dataclass(eq=False, kw_only=True)
class BoundModelStep(Bound):
    """A model step in its three parts, so that a queue can put time between them."""

    model: FusableModel
    mode: Mode
    window: Window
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

    def bind(self, setting: Setting) -> Bound:
        feeder, storer = setting.binder(), setting.binder()
        name, fetches = feeder.fixed(self.name, "A model's name"), feeder.fixed(self.fetches, "`fetches`")
        model, store = setting.state.model(name), storer.writer(self.save_to)
        setting.models[name] = model
        named = dict(self.feeds)
        if self.mode == "train":
            named = {**getattr(model, "live_feeds", {}), **named}
            setting.trained.append(model)
        use = Effects(writes={("M", id(model))})
        if isinstance(model, FusableModel) and model.exposed:
            (use.writes if self.mode == "train" else use.reads).add(HELD_WEIGHTS)

        if not _is_fusable(model, self.mode):
            read_args, read_named = feeder.reader(self.args), _feed_reader(feeder, named)
            method, asked = getattr(model, self.mode), {} if fetches is None else {"fetches": fetches}
            use.opaque = True

            def call(batch: Batch) -> Batch:
                store(batch, method(*read_args(batch), **read_named(batch), **asked))
                return batch

            return Bound(self, call, Effects.of([feeder.effects, storer.effects, use]))

        if fetches is None and (self.mode == "predict" or self.save_to is not None):
            fetches = "predictions" if self.mode == "predict" else "loss"
        if isinstance(named.get("feed_dict"), Mapping):
            named = {**named.pop("feed_dict"), **named}
        named = {key: group(value, Expression) for key, value in name_feeds(self.args, named).items()}
        read_feeds = _feed_reader(feeder, named)
        if setting.lineage or getattr(setting.run.dataset, "table", None) is not None:
            fed = [each for kind, each in feeder.effects.reads if kind == "B" and each is not None]
            read_feeds = refusing_missing(read_feeds, setting.origins_of(fed))
        window = model.open_window(self.mode, fetch_names(fetches), setting.run.batch_sizes)
        readings = setting.state.readings

        def run(batch: Batch) -> Batch:
            feeds = read_feeds(batch)
            model.settle()
            window.put(feeds)
            outcome = window.flush()
            if outcome.error is not None:
                raise outcome.error
            if outcome.loss is not None:
                readings["loss"] = outcome.loss
            store(batch, result_of(outcome, 0, fetches))
            return batch

        effects = Effects.of([feeder.effects, storer.effects, use])
        return BoundModelStep(
            self, run, effects, rowwise=is_rowwise(named), model=model, mode=self.mode, window=window, fetches=fetches,
            read_feeds=read_feeds, feeding=feeder.effects, store=store, storing=storer.effects,
        )  # fmt: skip

    def __repr__(self) -> str:
        options = {"fetches": self.fetches, "save_to": self.save_to}
        named = self.feeds | {name: value for name, value in options.items() if value is not None}
        return f"{self.mode}_model({describe_arguments((self.name, *self.args), named)})"


def _is_fusable(model: Any, mode: Mode) -> bool:
    """A subclass's own `train` or `predict` is users' code, and is called for each batch."""
    return isinstance(model, FusableModel) and getattr(type(model), mode) is getattr(FusableModel, mode)


def _feed_reader(binder: Binder, named: Mapping[str, Any]) -> Reader:
    """A function from a batch to its feeds, with those from `feed_dict` and `make_data` among them."""
    named = dict(named)
    makers = [named.pop(key) for key in ("feed_dict", "make_data") if key in named]
    readers = [(binder.fixed(name, "A feed's name"), binder.reader(value)) for name, value in named.items()]
    if not makers:
        return lambda batch: {name: read(batch) for name, read in readers}
    read_more = binder.reader([each if isinstance(each, Expression | Mapping) else F(each)(B()) for each in makers])

    def read_all(batch: Batch) -> dict[str, Any]:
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
