"""The methods that add to a plan."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from batchflow_lite.config import Config
from batchflow_lite.errors import check_names, nearest
from batchflow_lite.expressions import Expression, V
from batchflow_lite.expressions.tree import describe
from batchflow_lite.models.protocol import Mode
from batchflow_lite.pipeline.intervals import Every
from batchflow_lite.pipeline.model_files import LoadModel, SaveModel
from batchflow_lite.pipeline.model_steps import ModelStep
from batchflow_lite.pipeline.model_store import ImportModel, InitModel
from batchflow_lite.pipeline.plan import Declaration, Plan, Step
from batchflow_lite.pipeline.steps import Call, GatherMetrics, Update
from batchflow_lite.pipeline.validation import Validate
from batchflow_lite.pipeline.variables import InitVariable

_MODES = ("static", "dynamic")
_METRICS = {
    "class": "ClassificationMetrics",
    "classification": "ClassificationMetrics",
    "regression": "RegressionMetrics",
    "segmentation": "SegmentationMetrics",
    "mask": "SegmentationMetrics",
}


class Chain(ABC):
    """Each method adds to the plan, and nothing happens until the pipeline runs. Arguments may be expressions."""

    @abstractmethod
    def _extend(self, addition: Plan) -> Self: ...

    @abstractmethod
    def _add(self, step: Step) -> Self: ...

    def _declare(self, *declarations: Declaration) -> Self:
        return self._extend(Plan(declarations=declarations))

    def init_variable(self, name: Any, default: Any = None, init_on_each_run: Any = None, lock: bool = True) -> Self:
        """Declare a variable. Each pipeline gets its own copy of `default`.

        `init_on_each_run` is a function such as `list`, or a value, to start every run with.
        `lock` is accepted for BatchFlow's programs: stores always happen in order.
        """
        return self._declare(InitVariable(name, default, init_on_each_run))

    def init_variables(self, *variables: Any) -> Self:
        """Declare several variables: names, a list of them, or a dict from name to `init_variable`'s keywords."""
        named = variables[0] if len(variables) == 1 and isinstance(variables[0], list | tuple | Mapping) else variables
        declarations = []
        for name in named:
            options = named[name] or {} if isinstance(named, Mapping) else {}
            if not isinstance(options, Mapping):
                raise TypeError(f"Expected keywords such as {{'default': {describe(options)}}} for {name!r}.")
            check_names("variable option", options, ["default", "init_on_each_run", "lock"])
            declarations.append(InitVariable(name, options.get("default"), options.get("init_on_each_run")))
        return self._declare(*declarations)

    def update(self, target: Any, value: Any = None) -> Self:
        """Store a value in a place such as `V('total')`, `V('history', mode='a')` or `B('weights')`."""
        return self._add(Update(target, value))

    def update_variable(self, name: Any, value: Any = None, mode: str = "w") -> Self:
        """The same as `update(V(name, mode), value)`."""
        return self.update(V(name, mode), value)

    def call(self, function: Any, /, *args: Any, save_to: Any = None, **kwargs: Any) -> Self:
        """Call a function, and perhaps store its result. Pass `B()` to give it the batch."""
        if not callable(function):
            raise TypeError(f"Expected a function to call, found {describe(function)}.")
        return self._add(Call(function, args, kwargs, save_to))

    def print(self, *args: Any, **kwargs: Any) -> Self:
        """Print values."""
        return self._add(Call(print, args, kwargs, None))

    def add_namespace(self, *namespaces: Any) -> Self:
        """Let the functions of these modules or objects be steps, with `save_to=` for their results."""
        found = (importlib.import_module(each) if isinstance(each, str) else each for each in namespaces)
        return self._extend(Plan(namespaces=tuple(found)))

    def init_model(self, *args: Any, **kwargs: Any) -> Self:
        """Declare a model: `init_model(mode, model, name, config)` or `init_model(name, model, mode, config)`.

        Args:
            mode: `'dynamic'`, the default, for a model that each pipeline builds for itself, or `'static'`
                for one that all pipelines made from this one share.
            model: A `TFModel` subclass, a function that returns a Keras model, or any class with `train` and
                `predict`. A static model may also be an object, which is trained in place.
            name: What steps call it.
            config: The model's config.
        """
        starts_with_mode = bool(args) and isinstance(args[0], str) and (args[0] in _MODES or "name" in kwargs)
        order = ("mode", "model", "name", "config") if starts_with_mode else ("name", "model", "mode", "config")
        if len(args) > len(order):
            raise TypeError(f"Expected at most {len(order)} arguments, found {len(args)}.")
        named = {"model" if key in ("model_class", "source") else key: value for key, value in kwargs.items()}
        check_names("argument of init_model", named, order)
        given = dict(**dict(zip(order, args, strict=False)), **named)
        if "model" not in given or "name" not in given:
            raise TypeError("Give init_model a model and a name: init_model('dynamic', model, 'name').")
        mode = given.get("mode", "dynamic")
        if mode not in _MODES:
            misspelt = [each for each in (given["name"], mode) if isinstance(each, str) and nearest(each, _MODES)]
            check_names("model mode", misspelt or [mode], _MODES)
        config = given.get("config")
        config = config if isinstance(config, Expression) else Config(config)
        return self._declare(InitModel(mode, given["model"], given["name"], config))

    def import_model(self, name: Any, source: Any) -> Self:
        """Use the model of this name in another pipeline, or give a model that you hold a name. It is not copied."""
        return self._declare(ImportModel(name, source))

    def train_model(self, name: Any, /, *args: Any, fetches: Any = None, save_to: Any = None, **feeds: Any) -> Self:
        """Take one training step on each batch.

        Args:
            name: The model's name.
            args: The inputs and the targets, if they are not given by name.
            fetches: What to return: a name such as `'loss'`, or a list of names. Also called `outputs`.
            save_to: Where to store it: a place, or a list with one for each fetch.
            feeds: `inputs=` and `targets=`, the model's inputs by name, `sample_weight=`, a `feed_dict=` of
                these, or `make_data=`, a function from the batch to such a dict.
        """
        return self._use_model("train", name, args, feeds, fetches, save_to)

    def predict_model(self, name: Any, /, *args: Any, fetches: Any = None, save_to: Any = None, **feeds: Any) -> Self:
        """Predict for each batch. The arguments are those of `train_model`, and it fetches `'predictions'`."""
        return self._use_model("predict", name, args, feeds, fetches, save_to)

    def validate_model(
        self,
        name: Any,
        pipeline: Any,
        save_to: Any = None,
        *,
        metric: Any = "loss",
        maximize: bool | None = None,
        patience: Any = None,
        min_delta: Any = 0.0,
        restore_best: bool = True,
        every: Any = None,
        batch_size: Any = None,
    ) -> Self:
        """Score a model after each epoch on another pipeline's batches, fed as `train_model` feeds it.

        Args:
            name: The model's name.
            pipeline: The validation data with any steps that prepare it, such as `dataset.validation.p`.
            save_to: Where to store each score, such as `V('validation_loss', mode='a')`.
            metric: `'loss'`, the name of a metric, or a function of all the targets and predictions.
            maximize: Whether a higher score is better. Only a function needs it.
            patience: Stop when this many scores in a row are no better than the best.
            min_delta: How much better a score must be to count.
            restore_best: End the run with the weights that scored best.
            every: Score after this many steps, not after each epoch.
            batch_size: The size of validation batches; by default, that of training.
        """
        options = metric, maximize, patience, min_delta, restore_best, every, batch_size
        return self._extend(Plan(validations=(Validate(name, pipeline, save_to, *options),)))

    def every(self, function: Any, /, *args: Any, batches: Any = None, seconds: Any = None) -> Self:
        """Call a function between batches: after each epoch, or after so many `batches` or `seconds`.

        Unlike `call`, it leaves the steps fused. The function may raise `StopPipeline`.
        """
        if not callable(function):
            raise TypeError(f"Expected a function to call, found {describe(function)}.")
        return self._extend(Plan(intervals=(Every(function, args, batches, seconds),)))

    def save_model(self, name: Any, path: Any, fmt: str | None = None) -> Self:
        """Save a model when the run ends; or at each batch, if `path` changes or the batches are handed to you.

        By default the file holds all that is needed to train on. For serving, end `path` in `.keras`,
        or give `fmt='saved_model'`.
        """
        return self._add(SaveModel(name, path, fmt))

    def load_model(
        self,
        *args: Any,
        path: Any = None,
        name: Any = None,
        config: Any = None,
        custom_objects: Any = None,
        trust: bool = False,
    ) -> Self:
        """Declare a model that is read from a file: `load_model(name, path)`. Each pipeline reads its own.

        Args:
            args: The name and the path. BatchFlow's mode and class may stand among them, and are not needed.
            path: A file from `save_model`, or a `.keras` file.
            name: What steps call it.
            config: The config for a `.keras` file's model, such as its loss.
            custom_objects: The classes and functions that a `.keras` file names, by name.
            trust: Let a file with users' own layers or functions run their code.
        """
        given = [each for each in args if not isinstance(each, type) and not (isinstance(each, str) and each in _MODES)]
        given = [*([] if name is None else [name]), *given, *([] if path is None else [path])]
        if len(given) != 2:
            raise TypeError("Give load_model a name and a path: load_model('name', path).")
        return self._declare(LoadModel(given[0], given[1], config, custom_objects, trust))

    def gather_metrics(self, metrics_class: Any, /, *args: Any, save_to: Any, **kwargs: Any) -> Self:
        """Score each batch. With mode `'a'` or `'u'` in `save_to`, one object accumulates all the batches."""
        if isinstance(metrics_class, str):
            check_names("kind of metrics", [metrics_class], _METRICS)
            metrics_class = getattr(importlib.import_module("batchflow_lite.models.metrics"), _METRICS[metrics_class])
        return self._add(GatherMetrics(metrics_class, args, kwargs, save_to))

    def _use_model(
        self, mode: Mode, name: Any, args: tuple[Any, ...], feeds: dict[str, Any], fetches: Any, save_to: Any
    ) -> Self:
        if fetches is not None and "outputs" in feeds:
            raise TypeError("`fetches` and `outputs` mean the same: give one.")
        fetches = feeds.pop("outputs", fetches)
        return self._add(ModelStep(mode, name, args, feeds, fetches, save_to))
