"""The methods that add to a plan."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from batchflow_lite.config import Config
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Expression, V
from batchflow_lite.expressions.tree import describe
from batchflow_lite.pipeline import compat
from batchflow_lite.pipeline.callbacks.periodic import Every
from batchflow_lite.pipeline.callbacks.validation import Validate
from batchflow_lite.pipeline.core import BasePipeline, Plan, Step
from batchflow_lite.pipeline.serialization.model_files import LoadModel, SaveModel
from batchflow_lite.pipeline.steps.actions import CallStep, GatherMetrics, Update
from batchflow_lite.pipeline.steps.declarations import ImportModel, InitModel, InitVariable
from batchflow_lite.pipeline.steps.models import ModelStep
from batchflow_lite.pipeline.types import (
    Count,
    Data,
    Fetches,
    Function,
    Metrics,
    ModelFormat,
    Name,
    Names,
    Path,
    Place,
    Settings,
    Value,
)


class Builder(ABC):
    """Each method adds to the plan, and nothing happens until the pipeline runs. Arguments may be expressions."""

    @abstractmethod
    def _extend(self, addition: Plan) -> Self: ...

    @abstractmethod
    def _add(self, step: Step) -> Self: ...

    def init_variable(self, name: Name, default: Data = None, init_on_each_run: Data = None, lock: bool = True) -> Self:
        """Declare a variable.

        Args:
            name: What `V` and `get_variable` call it.
            default: Its first value. Each pipeline gets its own copy.
            init_on_each_run: A function such as `list`, or a value, to start every run with.
            lock: Ignored, since stores always happen in order. It is there for BatchFlow's programs.

        Returns:
            A new pipeline with the variable.
        """
        return self._extend(Plan((InitVariable(name, default, init_on_each_run),)))

    def init_variables(self, *variables: Names | Mapping[str, Mapping[str, Data] | None]) -> Self:
        """Declare several variables.

        Args:
            *variables: Their names, a list of names, or a dict from each name to the keywords of `init_variable`.

        Returns:
            A new pipeline with the variables.
        """
        named: Any = (
            variables[0] if len(variables) == 1 and isinstance(variables[0], list | tuple | Mapping) else variables
        )
        declarations = []
        for name in named:
            options = named[name] or {} if isinstance(named, Mapping) else {}
            if not isinstance(options, Mapping):
                raise TypeError(f"Expected keywords such as {{'default': {describe(options)}}} for {name!r}.")
            check_names("variable option", options, ["default", "init_on_each_run", "lock"])
            declarations.append(InitVariable(name, options.get("default"), options.get("init_on_each_run")))
        return self._extend(Plan(tuple(declarations)))

    def update(self, target: Place, value: Data = None) -> Self:
        """Store a value for each batch.

        Args:
            target: A place such as `V('total')`, `V('history', mode='a')` or `B('weights')`.
            value: What to store.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> Dataset.from_arrays(x=[1, 2]).p.update(B.y, B.x * 10).collect(B.y)
            array([10, 20])
        """
        return self._add(Update(target, value))

    def update_variable(self, name: Name, value: Data = None, mode: str = "w") -> Self:
        """Store a value in a variable for each batch. It is the same as `update(V(name, mode), value)`.

        Args:
            name: The variable's name.
            value: What to store.
            mode: `'w'` to replace the value, `'a'` to append, `'e'` to extend or `'u'` to update.

        Returns:
            A new pipeline with the step.
        """
        return self.update(V(name, mode), value)

    def call(self, function: Value[Function], /, *args: Data, save_to: Place = None, **kwargs: Data) -> Self:
        """Call a function for each batch.

        Args:
            function: The function.
            *args: Its arguments. Pass `B()` to give it the batch.
            save_to: Where to store its result.
            **kwargs: Its keyword arguments.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> Dataset.from_arrays(x=[4.0, 9.0]).p.call(np.sqrt, B.x, save_to=B.root).collect(B.root)
            array([2., 3.])
        """
        return self._add(CallStep(_check_callable(function), args, kwargs, save_to))

    def print(self, *args: Data, **kwargs: Data) -> Self:
        """Print values for each batch.

        Args:
            *args: The values.
            **kwargs: The keywords of Python's `print`.

        Returns:
            A new pipeline with the step.
        """
        return self._add(CallStep(print, args, kwargs, None))

    def add_namespace(self, *namespaces: object) -> Self:
        """Let the functions of modules or objects be steps, with `save_to=` for their results.

        Args:
            *namespaces: Modules, their names, or any objects with functions.

        Returns:
            A new pipeline that has those functions as methods.
        """
        found = (importlib.import_module(each) if isinstance(each, str) else each for each in namespaces)
        return self._extend(Plan(namespaces=tuple(found)))

    @compat.translated(compat.init_model_arguments)
    def init_model(self, name: Name, model: object, mode: str = "dynamic", config: Settings = None) -> Self:
        """Declare a model. It is made when it is first used.

        Args:
            name: What steps call it.
            model: A function that returns a Keras model, a `TFModel` subclass, a scikit-learn estimator, or any
                class with `train` and `predict`. A static model may also be an object, which is trained in place.
            mode: `'dynamic'` for a model that each pipeline builds for itself, or `'static'` for one that all
                pipelines made from this one share.
            config: The model's `loss`, `optimizer` and other settings.

        Returns:
            A new pipeline with the model.

        Examples:
            >>> def network():
            ...     return keras.Sequential([keras.layers.Dense(1)])
            >>> template = Pipeline().init_model("net", network, config={"loss": "mse", "optimizer": "Adam"})
        """
        given = config if isinstance(config, Expression) else Config(config)
        return self._extend(Plan((InitModel(mode, model, name, given),)))

    def import_model(self, name: Name, source: object) -> Self:
        """Use a model that exists already. It is not copied.

        Args:
            name: What steps call it, and its name in the other pipeline.
            source: A pipeline that has run, or a model that you hold.

        Returns:
            A new pipeline with the model.
        """
        return self._extend(Plan((ImportModel(name, source),)))

    @compat.translated(compat.load_model_arguments)
    def load_model(
        self, name: Name, path: Path, *, config: Settings = None, custom_objects: Settings = None, trust: bool = False
    ) -> Self:
        """Declare a model that is read from a file. Each pipeline reads its own.

        Args:
            name: What steps call it.
            path: A file from `save_model`, or a `.keras` file.
            config: The config for a `.keras` file's model, such as its loss.
            custom_objects: The classes and functions that a `.keras` file names, by name.
            trust: Let a file with your own layers or functions run their code.

        Returns:
            A new pipeline with the model.
        """
        return self._extend(Plan((LoadModel(name, path, config, custom_objects, trust),)))

    @compat.translated(compat.model_step_arguments)
    def train_model(
        self, name: Name, /, *args: Data, fetches: Fetches = None, save_to: Place = None, **feeds: Data
    ) -> Self:
        """Take one training step on each batch.

        Args:
            name: The model's name.
            *args: The inputs and the targets, if they are not given by name.
            fetches: What to compute: a name such as `'loss'`, which is the default, or a list of names.
            save_to: Where to store it: a place, or a list with one for each fetch.
            **feeds: `inputs=` and `targets=`, the model's inputs by name, `sample_weight=`, `learning_rate=`, a
                `feed_dict=` of these, or `make_data=`, a function from the batch to such a dict.
                `class_weight=` is a dict from classes to their weights in the loss, or `'balanced'`.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> data = Dataset.from_arrays(x=np.ones((8, 3)), y=np.ones(8))
            >>> train = (
            ...     data.p.init_variable("loss")
            ...     .init_model("net", lambda: keras.Sequential([keras.layers.Dense(1)]), config={"loss": "mse"})
            ...     .train_model("net", inputs=B.x, targets=B.y, save_to=V("loss", mode="a"))
            ...     .run(batch_size=4, n_epochs=3)
            ... )
            >>> len(train.v("loss"))
            6
        """
        return self._add(ModelStep("train", name, args, feeds, fetches, save_to))

    @compat.translated(compat.model_step_arguments)
    def predict_model(
        self, name: Name, /, *args: Data, fetches: Fetches = None, save_to: Place = None, **feeds: Data
    ) -> Self:
        """Predict for each batch.

        Args:
            name: The model's name.
            *args: The inputs and, to fetch the loss, the targets, if they are not given by name.
            fetches: What to compute: `'predictions'`, which is the default, `'proba'`, `'labels'`, another name,
                or a list of names.
            save_to: Where to store it: a place, or a list with one for each fetch or output.
            **feeds: The same as for `train_model`.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> template = Pipeline().init_model("net", lambda: keras.Sequential([keras.layers.Dense(2)]))
            >>> template.predict_model("net", inputs=B.x, save_to=B.logits)(x=np.ones((5, 3))).logits.shape
            (5, 2)
        """
        return self._add(ModelStep("predict", name, args, feeds, fetches, save_to))

    def validate_model(
        self,
        name: Name,
        pipeline: Value[BasePipeline | Dataset],
        save_to: Place = None,
        *,
        metric: Value[Metrics] = "loss",
        maximize: bool | None = None,
        patience: Count = None,
        min_delta: Value[float] = 0.0,
        restore_best: bool = True,
        every: Count = None,
        batch_size: Count = None,
    ) -> Self:
        """Score a model after each epoch on another pipeline's batches, fed as `train_model` feeds it.

        Args:
            name: The model's name.
            pipeline: The validation data with any steps that prepare it, such as `dataset.validation.p`.
            save_to: Where to store each score, such as `V('validation_loss', mode='a')`.
            metric: `'loss'`, the name of a metric, a Keras metric, or a function of all the targets and predictions.
                With a list or dict of them, each score is a dict, and the first metric decides which is best.
            maximize: Whether a higher score is better. Only a function, or a Keras or compiled metric, needs it.
            patience: Stop when this many scores in a row are no better than the best.
            min_delta: How much better a score must be to count.
            restore_best: End the run with the weights that scored best.
            every: Score after this many steps, not after each epoch.
            batch_size: The size of validation batches. By default it is that of training.

        Returns:
            A new pipeline that validates.

        Examples:
            >>> data = Dataset.from_arrays(x=np.ones((20, 3)), y=np.ones(20)).split(0.8)
            >>> train = (
            ...     data.train.p.init_variable("score")
            ...     .init_model("net", lambda: keras.Sequential([keras.layers.Dense(1)]), config={"loss": "mse"})
            ...     .train_model("net", inputs=B.x, targets=B.y)
            ...     .validate_model("net", data.test.p, save_to=V("score", mode="a"), metric="mae", patience=5)
            ... )
            >>> len(train.run(batch_size=4, n_epochs=3).v("score"))
            3
        """
        options = metric, maximize, patience, min_delta, restore_best, every, batch_size
        return self._extend(Plan(validations=(Validate(name, pipeline, save_to, *options),)))

    def every(
        self, function: Function, /, *args: Data, batches: Count = None, seconds: Value[float] | None = None
    ) -> Self:
        """Call a function between batches, by default after each epoch. Unlike `call`, it leaves the steps fused.

        Args:
            function: The function. It may raise `StopPipeline` to end the run.
            *args: Its arguments, such as `I()`, `V('loss')` or `M('net')`.
            batches: Call it after this many batches.
            seconds: Call it after this many seconds.

        Returns:
            A new pipeline that makes the calls.

        Examples:
            >>> _ = Dataset(4).p.every(print, "step", I()).run(batch_size=2, n_epochs=2)
            step 2
            step 4
        """
        return self._extend(Plan(intervals=(Every(_check_callable(function), args, batches, seconds),)))

    def save_model(self, name: Name, path: Path, fmt: ModelFormat = None) -> Self:
        """Save a model when the run ends; or at each batch, if `path` changes or the batches are handed to you.

        Args:
            name: The model's name.
            path: The file to write. One that ends in `.keras` gets the network alone, for serving.
            fmt: `'saved_model'` for a TensorFlow SavedModel. By default the file holds all that training needs.

        Returns:
            A new pipeline with the step.
        """
        return self._add(SaveModel(name, path, fmt))

    def gather_metrics(self, metrics_class: Value[str | type], /, *args: Data, save_to: Place, **kwargs: Data) -> Self:
        """Score each batch.

        Args:
            metrics_class: A metrics class, or `'classification'`, `'regression'`, `'segmentation'` or `'instance'`.
            *args: The targets and the predictions.
            save_to: Where to store the metrics. With mode `'a'` or `'u'`, one object counts all the batches.
            **kwargs: The class's other arguments.

        Returns:
            A new pipeline with the step.

        Examples:
            >>> data = Dataset.from_arrays(true=[1.0, 2.0], guess=[1.0, 3.0]).p.init_variable("metrics")
            >>> scored = data.gather_metrics("regression", B.true, B.guess, save_to=V("metrics", mode="a"))
            >>> scored.run(batch_size=1).v("metrics").evaluate("mae")
            0.5
        """
        return self._add(GatherMetrics(compat.metrics_class(metrics_class), args, kwargs, save_to))


def _check_callable(function: Any) -> Any:
    if not callable(function):
        raise TypeError(f"Expected a function to call, found {describe(function)}.")
    return function
