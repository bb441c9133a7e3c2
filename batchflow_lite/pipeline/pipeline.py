"""`Pipeline`: a plan, its state, and the methods that run it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

from batchflow_lite.config import Config
from batchflow_lite.data.actions import actions_of, family, is_action
from batchflow_lite.data.batch import Batch, filled
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor, read_count
from batchflow_lite.data.splits import refuse_missing_part
from batchflow_lite.display.plots import plot_histories
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import B, Expression, F
from batchflow_lite.expressions.modes import read_mode
from batchflow_lite.models.base import group
from batchflow_lite.parallel.ordering import wait_in_order
from batchflow_lite.pipeline.callbacks.keras_callbacks import KerasCallbacks, describe_callbacks
from batchflow_lite.pipeline.callbacks.plateau import ReduceOnPlateau
from batchflow_lite.pipeline.compat import SYNONYMS, BatchFlowMethods
from batchflow_lite.pipeline.core import BasePipeline, Callback, Plan, State, Step
from batchflow_lite.pipeline.core.variables import VariableView
from batchflow_lite.pipeline.data_builder import DataBuilder
from batchflow_lite.pipeline.engine import fitting, single_batch
from batchflow_lite.pipeline.engine.profile import Profile
from batchflow_lite.pipeline.engine.run import Run
from batchflow_lite.pipeline.engine.sampling import refuse_new_buckets
from batchflow_lite.pipeline.engine.scoring import Scorer, as_asked
from batchflow_lite.pipeline.inspection.explain import explain
from batchflow_lite.pipeline.inspection.history import histories
from batchflow_lite.pipeline.once import Once
from batchflow_lite.pipeline.options import RunOptions, read_options
from batchflow_lite.pipeline.precedence import actions_first
from batchflow_lite.pipeline.serialization.model_files import write_model
from batchflow_lite.pipeline.steps.actions import (
    Action,
    Group,
    check_probability,
    check_times,
    find_function,
    is_any_action,
    unknown_action,
)
from batchflow_lite.pipeline.steps.collect import Collect
from batchflow_lite.pipeline.steps.combining import Merge
from batchflow_lite.pipeline.steps.declarations import ImportModel, InitVariable
from batchflow_lite.pipeline.types import Count, Data, Metrics, ModelFormat, Name, Names, Path, Value

_COLLECT_BATCH_SIZE = 256
_FIT_BATCH_SIZE = 2048


@actions_first
class Pipeline(DataBuilder, BatchFlowMethods, BasePipeline):
    """Steps to run on each batch of a dataset. Without a dataset it is a template, to be bound with `>>` or `<<`.

    Chaining and the operators return a new pipeline with fresh variables and dynamic models, and never change
    their operands. Any action of the batch class is a method here.

    Args:
        dataset: The items to run on.
        config: The values that `C` reads.
    """

    def __init__(self, dataset: Dataset | None = None, config: Mapping[str, object] | None = None) -> None:
        if dataset is not None and not isinstance(dataset, Dataset):
            raise TypeError(f"Expected a Dataset, found {type(dataset).__name__}.")
        self._dataset = dataset
        self._config = Config(config)
        self._plan = Plan()
        #: What `run(lazy=True)` stored.
        self._options: dict[str, Any] = {}
        #: The arguments of the last `next_batch`, and the run that it draws from.
        self._open: tuple[Any, Run] | None = None
        self._last_run: Run | None = None
        #: The Keras callbacks of the last run.
        self._last_callbacks: Any = None

    @functools.cached_property
    def _state(self) -> State:  # type: ignore[override]
        return State(self, self._plan, self._dataset, self._config, self._options)

    @functools.cached_property
    def _plateau(self) -> ReduceOnPlateau:
        return ReduceOnPlateau(self._state)

    @property
    def dataset(self) -> Dataset | None:
        """The dataset, or `None` for a template."""
        return self._dataset

    @property
    def config(self) -> Config:
        """The values that `C` reads."""
        wait_in_order()
        return self._config

    @property
    def profile_info(self) -> Profile:
        """The time in each step of the last run, which must have had `profile=True`."""
        if self._last_run is None or self._last_run.profile is None:
            raise ValueError("The last run was not profiled. Give it profile=True.")
        return self._last_run.profile

    @property
    def before(self) -> Once:
        """Adds steps to this very pipeline that run once, before the first batch of each run."""
        return Once(self, "before")

    @property
    def after(self) -> Once:
        """Adds steps to this very pipeline that run once, when a run has reached its end."""
        return Once(self, "after")

    def __repr__(self) -> str:
        steps = "".join(
            f"\n    .{each!r}" for each in (*self._plan.declarations, *self._plan.steps, *self._plan.validations)
        )
        return f"Pipeline({'' if self._dataset is None else repr(self._dataset)}){steps}"

    # Making new pipelines

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name.startswith("_"):
            return object.__getattribute__(self, name)  # type: ignore[no-any-return]
        if self._dataset is not None:  # a template's batch class may not exist yet
            self._check_action(name, self._dataset.batch_class)

        def add_action(*args: Any, **kwargs: Any) -> Any:
            return self._add(Action(name, args, kwargs))

        # So that `help` and a notebook show the action's own signature and text.
        owner = next((each for each in reversed(self._batch_classes()) if is_action(each, name)), None)
        return (
            add_action if owner is None else functools.wraps(types.MethodType(getattr(owner, name), self))(add_action)
        )

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *{name for each in self._batch_classes() for name in actions_of(each)}]

    def _batch_classes(self) -> list[type]:
        """Those whose actions it may have."""
        return family(Batch) if self._dataset is None else [self._dataset.batch_class]

    def _repr_html_(self) -> str:
        from batchflow_lite.pipeline.inspection.view import show_pipeline

        return show_pipeline(self._state, None if self._last_run is None else self._last_run.bound_plan)

    def __add__(self, other: Pipeline) -> Self:
        if not isinstance(other, Pipeline):
            return NotImplemented
        if self._dataset is not None and other._dataset is not None and self._dataset is not other._dataset:
            raise ValueError(
                "Cannot add pipelines of different datasets. "
                "Add pipelines that have no dataset, and bind a dataset to the result."
            )
        total = self._extend(other._plan) << other._config
        total._options |= other._options
        dataset = self._dataset if other._dataset is None else other._dataset
        return total if dataset is None else total << dataset

    def __mul__(self, times: Value[int]) -> Self:
        """Repeat the steps."""
        return self._grouped(times=times if isinstance(times, Expression) else check_times(times))

    __rmul__ = __mul__

    def __matmul__(self, chance: Value[float]) -> Self:
        """Run the steps on each batch with this probability."""
        return self._grouped(probability=chance if isinstance(chance, Expression) else check_probability(chance))

    def __lshift__(self, other: Dataset | Mapping[Any, Any]) -> Self:
        """Bind a dataset, or merge in a config."""
        refuse_missing_part(other)
        bound = self._extend(Plan())
        if isinstance(other, Dataset):
            bound._dataset, bound._plan = other, bound._plan.for_class(other.batch_class)
        elif isinstance(other, Mapping):
            bound._config.update(other)
        else:
            return NotImplemented
        return bound

    __rshift__ = __rrshift__ = __rlshift__ = __lshift__

    def fit(self, dataset: Dataset | types.EllipsisType = ..., batch_size: int = _FIT_BATCH_SIZE) -> Self:
        """Learn the statistics of `encode`, `standardize`, `impute` and `transform` from one dataset alone.

        Args:
            dataset: The data to learn from, such as `dataset.train`. By default, the pipeline's own.
            batch_size: How many items to read at a time.

        Returns:
            A new pipeline whose steps are fitted.
        """
        refuse_missing_part(dataset)
        data = self._dataset if dataset is ... else dataset
        if not isinstance(data, Dataset):
            raise TypeError(f"Expected a Dataset to fit on, such as dataset.train, found {type(data).__name__}.")
        plan = self._plan.for_class(data.batch_class)
        return self._with_plan(fitting.fit(self, plan, self._config, data, batch_size))

    def inverse(self) -> Self:
        """Undo the fitted steps, to get predictions in the original units or labels.

        Returns:
            A template that maps each fitted step's `dst` back to its source.

        Examples:
            >>> scale = Pipeline().standardize("y", dst="scaled").fit(Dataset.from_arrays(y=[1.0, 3.0]))
            >>> scale.inverse()(scaled=1.0).y.tolist()
            [3.0]
        """
        return type(self)()._with_plan(fitting.invert(self._plan))

    def _batch_class(self) -> type[Batch] | None:
        return None if self._dataset is None else self._dataset.batch_class

    def _extend(self, addition: Plan) -> Self:
        return self._with_plan(self._plan + addition)

    def _add(self, step: Step) -> Self:
        return self._extend(Plan(steps=(step,)))

    def _grouped(self, **how: Any) -> Self:
        return self._with_plan(replace(self._plan, steps=(Group(self._plan.steps, **how),)))

    def _with_plan(self, plan: Plan) -> Self:
        derived = type(self)(self._dataset, self._config)
        derived._plan, derived._options = plan, dict(self._options)
        return derived

    def _check_action(self, name: str, batch_class: type[Batch]) -> None:
        if not is_any_action(name) and find_function(name, self._plan.namespaces) is None:
            methods = tuple(each for each in dir(type(self)) if not each.startswith("_"))
            raise AttributeError(unknown_action(name, batch_class, methods))

    # Running

    def run(self, *args: Data, lazy: bool = False, **options: Unpack[RunOptions]) -> Self:
        """Run the steps on every batch, for one epoch unless told otherwise. A second run goes on to new epochs.

        Args:
            *args: `batch_size`, `shuffle`, `n_iters`, `n_epochs` and `drop_last`, if they are not given by name.
            lazy: Only store the options, for a later `run`, `gen_batch` or `next_batch`.
            **options: `batch_size` is the number of items in a batch, and `drop_last` leaves out a short last one.
                `shuffle` gives each epoch a new order, `replace` draws items with replacement, and `seed` fixes
                everything random. `n_epochs` and `n_iters` limit the run; `n_epochs=None` is endless.
                `weights` draws items by a component or `'balanced'` by class, and `bucket_by` batches them by length.
                `bar` shows progress, `plot` draws histories in a notebook, and `profile` times each step.
                `checkpoint` is a folder to save in and resume from, with `checkpoint_every`, `checkpoint_version`
                and `trust`. `prefetch` and `target` prepare batches in workers, and `replicas` trains on Ray.
                `callbacks` is a list of Keras's callbacks.
                `reset` names what to forget first, and `fuse=False` takes one model step at a time.

        Returns:
            This pipeline.

        Examples:
            >>> total = Dataset.from_arrays(x=[1, 2, 3]).p.init_variable("sum", 0).update(V.sum, V.sum + B.x.sum())
            >>> int(total.run(batch_size=2, n_epochs=10).v("sum"))
            60
        """
        if lazy:
            stored = read_options(args, options, self._options)
            self._options.clear()  # in place, since the state has it too
            self._options.update(stored)
            self._close()
            return self
        settings = self._read(args, options)
        given = self._last_callbacks = settings.pop("callbacks", None)
        keras_callbacks = KerasCallbacks(self._state, given) if given else None
        if (replicas := read_count(settings, "replicas", least=1)) is not None:
            from batchflow_lite.pipeline.distributed import run_replicated

            if keras_callbacks is not None:
                raise TypeError("`callbacks` cannot be used with `replicas`, which train in other processes.")
            self._close()
            self._state.run_callbacks = []
            run_replicated(self._state, settings, replicas)
            return self
        if settings.get("checkpoint") is None:
            self._start(self._plan.steps, settings, keras_callbacks=keras_callbacks).complete()
            return self
        from batchflow_lite.pipeline.callbacks.checkpoint import checkpointing

        with checkpointing(self._state, settings) as checkpoint:
            self._start(self._plan.steps, settings, [checkpoint], keras_callbacks).complete()
        return self

    def gen_batch(self, *args: Data, **options: Unpack[RunOptions]) -> Iterator[Batch]:
        """Like `run`, but hand over each batch when its steps are done.

        Args:
            *args: `batch_size`, `shuffle`, `n_iters`, `n_epochs` and `drop_last`, if they are not given by name.
            **options: Those of `run`.

        Returns:
            An iterator of batches.

        Examples:
            >>> [len(batch) for batch in Dataset(5).p.gen_batch(2)]
            [2, 2, 1]
        """
        return self._generate(self._start(self._plan.steps, self._read(args, options), yields=True))

    def next_batch(self, *args: Data, **options: Unpack[RunOptions]) -> Batch:
        """Run the next batch. It is endless unless given a length; then it raises `StopIteration` at the end.

        Args:
            *args: `batch_size`, `shuffle`, `n_iters`, `n_epochs` and `drop_last`, if they are not given by name.
            **options: Those of `run`.

        Returns:
            The batch, with its steps done.
        """
        if self._open is None or self._open[0] != (args, options) or self._open[1].bound_plan.context.has_stale_models:
            settings, continues = self._read(args, options), self._open is not None
            if self._open is not None and self._state.cursor.offset:
                refuse_new_buckets(self._read(*self._open[0]), settings)
            run = self._start(self._plan.steps, settings, default_epochs=None, yields=True, continues=continues)
            self._open = (args, options), run
        try:
            batch = self._open[1].advance()
        except StopIteration as error:
            raise _not_the_end(error) from error
        if batch is None:
            raise StopIteration("The run has ended. Call reset('iter') to start another.")
        return batch

    def collect(self, expression: Data, *args: Data, **options: Unpack[RunOptions]) -> Any:
        """Run one epoch, and gather a value for every item.

        Args:
            expression: What to gather, such as `B.predictions`, or a tuple or dict of expressions.
            *args: The batch size, which is 256 by default.
            **options: Those of `run`, other than those that set its length.

        Returns:
            One array in the dataset's order, or a tuple or dict of arrays.

        Examples:
            >>> Dataset.from_arrays(x=[1, 2, 3]).p.collect(B.x**2, batch_size=2, shuffle=True)
            array([1, 4, 9])
        """
        if any(isinstance(step, Merge) for step in self._plan.walk()):
            raise TypeError(
                "`collect` gives a row for each item of the dataset, and `merge` adds items from other datasets."
            )
        kept = {name: self._options[name] for name in ("batch_size", "prefetch", "target") if name in self._options}
        settings: dict[Any, Any] = {"batch_size": _COLLECT_BATCH_SIZE, **kept}
        settings = self._state.evaluate(read_options(args, options, settings))
        if any(settings.get(name) for name in ("n_iters", "drop_last", "replace")) or settings.get("n_epochs", 1) != 1:
            raise TypeError("`collect` visits each item once, so it takes no n_iters, n_epochs, drop_last or replace.")
        if settings.get("weights") is not None:
            raise TypeError("`collect` visits each item once, so it takes no weights.")
        step = Collect(expression)
        self._start((*self._plan.steps, step), settings).complete()
        assert self._dataset is not None
        return step.result(self._dataset.index)

    def evaluate_model(
        self,
        name: str,
        pipeline: Pipeline | Dataset,
        metrics: Metrics = "loss",
        batch_size: Count = None,
        **feeds: Data,
    ) -> dict[str, float]:
        """Score a model now, in one pass over another pipeline's batches.

        Args:
            name: The model's name.
            pipeline: The data with any steps that prepare it, such as `dataset.test >> prepare`.
            metrics: A list of what `validate_model` takes as its `metric`, or one of them.
            batch_size: By default it is that of the last run, or else 256.
            **feeds: `inputs=` and `targets=`. By default the model is fed as `train_model` feeds it.

        Returns:
            Each metric's score, by its name.

        Examples:
            >>> data = Dataset.from_arrays(x=np.ones((20, 3)), y=np.ones(20)).split(0.8)
            >>> train = (
            ...     data.train.p
            ...     .init_model("net", lambda: keras.Sequential([keras.layers.Dense(1)]), config={"loss": "mse"})
            ...     .train_model("net", inputs=B.x, targets=B.y)
            ...     .run(batch_size=4)
            ... )
            >>> list(train.evaluate_model("net", data.test, ["loss", "mae"]))
            ['loss', 'mae']
        """
        state = self._state
        if not state.models.is_made(name):
            raise ValueError(f"This pipeline has not run, so {name!r} is untrained. Run it first.")
        scorer = Scorer(state, name, pipeline, state.evaluate(metrics), feeds)
        last = None if self._last_run is None else self._last_run.iterator.schedule.batch_size
        size = state.evaluate(batch_size) or scorer.options.get("batch_size") or last or _COLLECT_BATCH_SIZE
        scores: dict[str, float] = as_asked(scorer(size), scorer.metrics)
        return scores

    def as_tf_dataset(
        self, inputs: Data = None, targets: Data = None, sample_weight: Data = None, **options: Unpack[RunOptions]
    ) -> Any:
        """Hand the batches to `keras.Model.fit`. With no expressions, the elements are all the components.

        Args:
            inputs: An expression, or a tuple or dict of them.
            targets: Likewise.
            sample_weight: Likewise.
            **options: Those of `run`.

        Returns:
            A `tf.data.Dataset`. Each pass over it is a new `gen_batch`.
        """
        from batchflow_lite.models.tf.datasets import as_tf_dataset

        given = [group(each, Expression) for each in (inputs, targets, sample_weight) if each is not None]
        if any(isinstance(each, str) for each in given) or (sample_weight is not None and targets is None):
            raise TypeError("Expected expressions such as B.images for `inputs`, then `targets`, then `sample_weight`.")
        read = self._state.binder().reader(tuple(given) if given else F(_components)(B()))

        def generate() -> Iterator[Any]:
            for batch in self.gen_batch(**options):
                element = read(batch)
                yield element[0] if len(element) == 1 else element

        return as_tf_dataset(generate)

    def execute_for(self, batch: Batch) -> Batch:
        """Run the steps on a batch that you made.

        Args:
            batch: The batch. Its steps may change it.

        Returns:
            The batch that the last step gives.
        """
        return single_batch.execute(self._state, batch)

    def __call__(self, table: object = None, /, **columns: object) -> Batch:
        """Run the steps on some data, which takes the place of what `load` would read.

        Args:
            table: A DataFrame or a dict, with a column for each component.
            **columns: Arrays by name. A scalar is one item.

        Returns:
            The batch, with its steps done.

        Examples:
            >>> Pipeline().update(B.y, B.x + 1)(x=[1, 2]).y
            array([2, 3])
        """
        return single_batch.call(self._state, table, columns)

    def reset(self, *what: Names) -> Self:
        """Forget some of what running has changed.

        Args:
            *what: `'iter'` for the position in the data, which is the default, `'variables'`, or `'models'` for the
                dynamic models.

        Returns:
            This pipeline.
        """
        parts = [SYNONYMS.get(part, part) for each in what for part in ([each] if isinstance(each, str) else each)] or [
            "iter"
        ]
        check_names("thing to reset", parts, ("iter", "variables", "models"))
        if "iter" in parts:
            self._close()
            self._state.cursor = Cursor.start()
        if "variables" in parts:
            self._state.variables.reset()
        if "models" in parts:
            self._state.models.held.clear()
            self._state.on_models_reset()
        return self

    def explain(self) -> str:
        """Say how the pipeline would run.

        Returns:
            The steps, with what is fused and compiled and what prevents it.
        """
        return explain(self._state, *describe_callbacks(self._last_callbacks or self._options.get("callbacks")))

    def _read(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        return self._state.evaluate(read_options(args, options, self._options))

    def _start(
        self,
        steps: tuple[Step, ...],
        options: Mapping[str, Any],
        callbacks: Sequence[Callback] = (),
        keras_callbacks: Callback | None = None,
        **how: Any,
    ) -> Run:
        if not callbacks and any(options.get(name) for name in ("checkpoint", "checkpoint_every")):
            raise TypeError("Checkpoints need `run(checkpoint=folder)`.")
        for name in ("replicas", "callbacks"):
            if options.get(name) is not None:
                raise TypeError(f"`{name}` can only be passed to `run`.")
        if self._open is not None:
            self._open[1].abandon()
        if options.get("reset") and not how.get("continues"):
            self.reset(("iter", "variables", "models") if options["reset"] is True else options["reset"])
        if options.get("plot"):
            from batchflow_lite.pipeline.callbacks.live_plot import LivePlot

            callbacks = [*callbacks, LivePlot(options["plot"], self._state)]
        self._state.run_callbacks = [self._plateau, *filter(None, [keras_callbacks])]
        self._last_run, self._open = Run(self._state, steps, options, callbacks, **how), None
        return self._last_run

    def _close(self) -> None:
        """End the run that `next_batch` draws from."""
        if self._open is not None:
            self._open[1].abandon()
            self._open = None

    @staticmethod
    def _generate(run: Run) -> Iterator[Batch]:
        try:
            while (batch := run.advance()) is not None:
                yield batch
        except StopIteration as error:
            raise _not_the_end(error) from error
        finally:
            run.abandon()

    # Variables and models, now

    def get_variable(self, name: str, default: object = None, *, create: bool = False) -> Any:
        """Read a variable, with every step so far applied. `v` is short for it.

        Args:
            name: The variable's name.
            default: The first value of a variable that `create` makes.
            create: Make the variable if it does not exist.

        Returns:
            Its value, which is not a copy.
        """
        if create:
            InitVariable(name, default).declare(self._state)
        return self._state.variables.get(name)

    v = get_variable

    @property
    def variables(self) -> VariableView:
        """The variables by name: `pipeline.variables.loss` or `pipeline.variables['loss']`, with tab completion."""
        return VariableView(self._state.variables)

    def has_variable(self, name: str) -> bool:
        """Check for a variable.

        Args:
            name: The variable's name.

        Returns:
            Whether it exists.
        """
        return name in self._state.variables

    def set_variable(self, name: str, value: object, mode: str = "w") -> None:
        """Store a value now.

        Args:
            name: The variable's name. A new name makes a variable.
            value: What to store.
            mode: `'w'` to replace the value, `'a'` to append, `'e'` to extend or `'u'` to update.
        """
        InitVariable(name).declare(self._state)
        self._state.variables.writer(name, read_mode(mode))(value)

    def delete_variable(self, name: str) -> None:
        """Remove a variable now.

        Args:
            name: The variable's name.
        """
        self._state.variables.delete(name)

    def get_model_by_name(self, name: str) -> Any:
        """Get a model, with every step so far applied. `m` is short for it.

        Args:
            name: The model's name.

        Returns:
            The model. A Keras model comes as a `TFModel`, which has it as `model`.
        """
        return self._state.model(name)

    m = get_model_by_name

    def save_model(self, name: Name, path: Path, fmt: ModelFormat = None) -> Self:
        state = vars(self).get("_state")
        if state is not None and state.has_started and state.models.is_made(state.evaluate(name)):
            raise RuntimeError(
                f"This pipeline has run, and save_model would only add a step to a new one. "
                f"To write the model now, call save_model_now({name!r}, path)."
            )
        return super().save_model(name, path, fmt)

    def save_model_now(self, name: str, path: Path, fmt: ModelFormat = None) -> None:
        """Save a model as it is now.

        Args:
            name: The model's name.
            path: The file to write. One that ends in `.keras` gets the network alone, for serving.
            fmt: `'saved_model'` for a TensorFlow SavedModel. By default the file holds all that training needs.
        """
        write_model(self._state.model(name), self._state.evaluate(path), fmt)

    def load_model_now(self, *args: Data, **kwargs: Data) -> Self:
        """Read a model into this very pipeline, in place of any of that name.

        Args:
            *args: The model's name and the file's path.
            **kwargs: The other arguments of `load_model`.

        Returns:
            This pipeline.
        """
        loader = Pipeline(config=self._config).load_model(*args, **kwargs)._state  # type: ignore[arg-type]
        (name,) = loader.models.declarations
        state, loaded = self._state, ImportModel(name, loader.model(name))
        others = (each for each in self._plan.declarations if each is not state.models.declarations.get(name))
        self._plan = state.plan = replace(self._plan, declarations=(*others, loaded))
        state.models.replace(name, loaded)
        state.on_models_reset()
        return self

    def plot(self, *variables: str, log: bool | None = None) -> Any:
        """Draw histories on one axis of training steps.

        Args:
            *variables: The names of variables that hold lists. By default, all lists of numbers.
            log: Whether the scale is logarithmic. By default it is chosen from the values.

        Returns:
            The matplotlib figure.
        """
        return plot_histories(histories(self._state, variables), log)


def _components(batch: Batch) -> tuple[Any, ...]:
    return tuple(values for _, values in filled(batch))


def _not_the_end(error: StopIteration) -> RuntimeError:
    """An error that a loop over batches cannot take for their end."""
    wrapper = RuntimeError("A step raised StopIteration. To end a run, raise StopPipeline.")
    for note in getattr(error, "__notes__", ()):
        wrapper.add_note(note)
    return wrapper
