"""`Pipeline`: the face of a plan and its state."""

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
from batchflow_lite.display.plots import plot_histories
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import B, Expression, F
from batchflow_lite.expressions.modes import read_mode
from batchflow_lite.fingerprint import parts_of
from batchflow_lite.models.protocol import group
from batchflow_lite.parallel.turns import Stays, await_turn
from batchflow_lite.pipeline import fitting, lone
from batchflow_lite.pipeline.callback import Callback
from batchflow_lite.pipeline.collect import Collect
from batchflow_lite.pipeline.combining import Merge
from batchflow_lite.pipeline.data_chain import DataChain
from batchflow_lite.pipeline.explain import explain
from batchflow_lite.pipeline.history import histories
from batchflow_lite.pipeline.model_files import write_model
from batchflow_lite.pipeline.model_store import ImportModel
from batchflow_lite.pipeline.once import Once
from batchflow_lite.pipeline.options import RunOptions, read_options
from batchflow_lite.pipeline.plan import Plan, Step
from batchflow_lite.pipeline.profile import Profile
from batchflow_lite.pipeline.run import Run
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import (
    Action,
    Group,
    check_probability,
    check_times,
    find_function,
    is_any_action,
    unknown_action,
)
from batchflow_lite.pipeline.synonyms import Synonyms
from batchflow_lite.pipeline.variables import InitVariable, VariableView

_COLLECT_BATCH_SIZE = 256
_FIT_BATCH_SIZE = 2048


class Pipeline(DataChain, Synonyms, Stays):
    """Steps to run on each batch of a dataset. Without a dataset it is a template, to be bound with `>>` or `<<`.

    Chaining and the operators return a new pipeline with fresh variables and dynamic models, and never change
    their operands. Any action of the batch class is a method here.
    """

    def __init__(self, dataset: Dataset | None = None, config: Any = None) -> None:
        if dataset is not None and not isinstance(dataset, Dataset):
            raise TypeError(f"Expected a Dataset, found {type(dataset).__name__}.")
        self._dataset = dataset
        self._config = Config(config)
        self._plan = Plan()
        #: What `run(lazy=True)` stored.
        self._options: dict[str, Any] = {}
        #: The arguments of the last `next_batch`, and the run that it draws from.
        self._open: tuple[Any, Run] | None = None

    @functools.cached_property
    def _state(self) -> State:
        return State(self, self._plan, self._dataset, self._config)

    @property
    def dataset(self) -> Dataset | None:
        """The dataset, or `None` for a template."""
        return self._dataset

    @property
    def config(self) -> Config:
        """The values that `C` reads."""
        await_turn()
        return self._config

    @property
    def profile_info(self) -> Profile:
        """The time in each step of the last run, which must have had `profile=True`."""
        if self._state.profile is None:
            raise ValueError("The last run was not profiled. Give it profile=True.")
        return self._state.profile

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
        from batchflow_lite.pipeline.view import show_pipeline

        return show_pipeline(self._state)

    def __add__(self, other: Pipeline) -> Self:
        if not isinstance(other, Pipeline):
            return NotImplemented
        if self._dataset is not None and other._dataset is not None and self._dataset is not other._dataset:
            raise ValueError("Cannot add pipelines of different datasets. Add templates, and bind their sum.")
        total = self._extend(other._plan) << other._config
        total._options |= other._options
        dataset = self._dataset if other._dataset is None else other._dataset
        return total if dataset is None else total << dataset

    def __mul__(self, times: Any) -> Self:
        """Repeat the steps."""
        return self._grouped(times=times if isinstance(times, Expression) else check_times(times))

    __rmul__ = __mul__

    def __matmul__(self, chance: Any) -> Self:
        """Run the steps on each batch with this probability."""
        return self._grouped(probability=chance if isinstance(chance, Expression) else check_probability(chance))

    def __lshift__(self, other: Dataset | Mapping[Any, Any]) -> Self:
        """Bind a dataset, or merge in a config."""
        bound = self._extend(Plan())
        if isinstance(other, Dataset):
            bound._dataset, bound._plan = other, bound._plan.for_class(other.batch_class)
        elif isinstance(other, Mapping):
            bound._config.update(other)
        else:
            return NotImplemented
        return bound

    __rshift__ = __rrshift__ = __rlshift__ = __lshift__

    def fit(self, dataset: Dataset | None = None, batch_size: int = _FIT_BATCH_SIZE) -> Self:
        """A new pipeline whose `encode`, `standardize`, `impute` and `transform` learn from this dataset alone."""
        dataset = self._dataset if dataset is None else dataset
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Expected a Dataset to fit on, such as dataset.train, found {type(dataset).__name__}.")
        plan = self._plan.for_class(dataset.batch_class)
        return self._with_plan(fitting.fit(self, plan, self._config, dataset, batch_size))

    def inverse(self) -> Self:
        """A template that maps each fitted step's `dst` back to its source, in the original units or labels."""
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

    def run(self, *args: Any, lazy: bool = False, **options: Unpack[RunOptions]) -> Self:
        """Run the steps on every batch, for one epoch unless told otherwise, and return this pipeline.

        A second run goes on to new epochs. `lazy=True` only stores the options, for a later `run`,
        `gen_batch` or `next_batch`.
        """
        if lazy:
            self._options = read_options(args, options, self._options)
            self._close()
            return self
        settings = self._read(args, options)
        if (replicas := read_count(settings, "replicas", least=1)) is not None:
            from batchflow_lite.pipeline.replicating import run_replicated

            self._close()
            run_replicated(self._state, settings, replicas)
            return self
        if settings.get("checkpoint") is None:
            self._start(self._plan.steps, settings).complete()
            return self
        from batchflow_lite.pipeline.checkpoint import checkpointing

        with checkpointing(self._state, settings) as checkpoint:
            self._start(self._plan.steps, settings, [checkpoint]).complete()
        return self

    def gen_batch(self, *args: Any, **options: Unpack[RunOptions]) -> Iterator[Batch]:
        """Like `run`, but yield each batch when its steps are done."""
        return self._generate(self._start(self._plan.steps, self._read(args, options), yields=True))

    def next_batch(self, *args: Any, **options: Unpack[RunOptions]) -> Batch:
        """Run the next batch and return it. It is endless unless given a length; then it raises `StopIteration`."""
        if self._open is None or self._open[0] != (args, options) or self._open[1].program.setting.has_stale_models:
            settings, continues = self._read(args, options), self._open is not None
            run = self._start(self._plan.steps, settings, default_epochs=None, yields=True, continues=continues)
            self._open = (args, options), run
        try:
            batch = self._open[1].advance()
        except StopIteration as error:
            raise _stray(error) from error
        if batch is None:
            raise StopIteration("The run has ended. Call reset('iter') to start another.")
        return batch

    def collect(self, expression: Any, *args: Any, **options: Unpack[RunOptions]) -> Any:
        """Run one epoch, and return the expression's value for all items as one array, in the dataset's order.

        A tuple or a dict of expressions gives a tuple or a dict of arrays.
        """
        if any(isinstance(step, Merge) for step in self._plan.walk()):
            raise TypeError("`collect` gives a row for each item of the dataset, and `merge` brings in others.")
        kept = {name: self._options[name] for name in ("batch_size", "prefetch", "target") if name in self._options}
        settings: dict[Any, Any] = {"batch_size": _COLLECT_BATCH_SIZE, **kept}
        settings = self._state.evaluate(read_options(args, options, settings))
        if any(settings.get(name) for name in ("n_iters", "drop_last", "replace")) or settings.get("n_epochs", 1) != 1:
            raise TypeError("`collect` visits each item once, so it takes no n_iters, n_epochs, drop_last or replace.")
        step = Collect(expression)
        self._start((*self._plan.steps, step), settings).complete()
        assert self._dataset is not None
        return step.result(self._dataset.index)

    def as_tf_dataset(
        self, inputs: Any = None, targets: Any = None, sample_weight: Any = None, **options: Unpack[RunOptions]
    ) -> Any:
        """The batches as a `tf.data.Dataset`, for `keras.Model.fit`. Each pass over it is a new `gen_batch`.

        Each argument is an expression, or a tuple or dict of them. With none, the elements are all the components.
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
        """Run the steps on this batch."""
        return lone.execute(self._state, batch)

    def __call__(self, table: Any = None, /, **columns: Any) -> Batch:
        """Run the steps on this data, which takes the place of what `load` would read. A scalar is one item."""
        return lone.call(self._state, table, columns)

    def reset(self, *what: Any) -> Self:
        """Forget the position in the data (`'iter'`, the default), the `'variables'`, or the dynamic `'models'`."""
        parts = [part for each in what for part in ([each] if isinstance(each, str) else each)] or ["iter"]
        check_names("thing to reset", parts, ("iter", "variables", "vars", "models"))
        if "iter" in parts:
            self._close()
            self._state.cursor = Cursor.start()
        if "variables" in parts or "vars" in parts:
            self._state.variables.reset()
        if "models" in parts:
            self._state.models.held.clear()
            self._state.on_models_reset()
        return self

    def explain(self) -> str:
        """The steps, with what is fused and compiled and what prevents it."""
        return explain(self._state)

    def _read(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        return self._state.evaluate(read_options(args, options, self._options))

    def _start(
        self, steps: tuple[Step, ...], options: Mapping[str, Any], callbacks: Sequence[Callback] = (), **how: Any
    ) -> Run:
        if not callbacks and any(options.get(name) for name in ("checkpoint", "checkpoint_every")):
            raise TypeError("Checkpoints need `run(checkpoint=folder)`.")
        if options.get("replicas") is not None:
            raise TypeError("`replicas` is an option of `run` alone.")
        if self._open is not None:
            self._open[1].abandon()
        if options.get("reset") and not how.get("continues"):
            self.reset(("iter", "variables", "models") if options["reset"] is True else options["reset"])
        if options.get("plot"):
            from batchflow_lite.pipeline.live import LivePlot

            callbacks = [*callbacks, LivePlot(options["plot"], self._state)]
        run = Run(self._state, steps, options, callbacks, **how)
        self._open = None
        return run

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
            raise _stray(error) from error
        finally:
            run.abandon()

    # Variables and models, now

    def get_variable(self, name: str, default: Any = None, *, create: bool = False) -> Any:
        """A variable's value. With `create=True`, one that does not exist starts as `default`."""
        if create:
            InitVariable(name, default).declare(self._state)
        return self._state.variables.get(name)

    v = get_variable

    @property
    def variables(self) -> VariableView:
        """The variables by name: `pipeline.variables.loss` or `pipeline.variables['loss']`, with tab completion."""
        return VariableView(self._state.variables)

    def has_variable(self, name: str) -> bool:
        """Whether the variable exists."""
        return name in self._state.variables

    def set_variable(self, name: str, value: Any, mode: str = "w") -> None:
        """Store a value now. A new name makes a variable."""
        InitVariable(name).declare(self._state)
        self._state.variables.writer(name, read_mode(mode))(value)

    def delete_variable(self, name: str) -> None:
        """Remove a variable now."""
        self._state.variables.delete(name)

    del_variable = delete_variable

    def get_model_by_name(self, name: str) -> Any:
        """A model, with every step so far applied."""
        return self._state.model(name)

    m = get_model_by_name

    def save_model(self, name: Any, path: Any, fmt: str | None = None) -> Self:
        state = vars(self).get("_state")
        if state is not None and state.has_started and state.models.is_made(state.evaluate(name)):
            raise RuntimeError(
                f"This pipeline has run, and save_model would only add a step to a new one. "
                f"To write the model now, call save_model_now({name!r}, path)."
            )
        return super().save_model(name, path, fmt)

    def save_model_now(self, name: str, path: Any, fmt: str | None = None) -> None:
        """Save a model as it is now. The arguments are those of `save_model`."""
        write_model(self._state.model(name), self._state.evaluate(path), fmt)

    def load_model_now(self, *args: Any, **kwargs: Any) -> Self:
        """Read a model into this very pipeline, in place of any of that name. See `load_model`."""
        loader = Pipeline(config=self._config).load_model(*args, **kwargs)._state
        (name,) = loader.models.declarations
        state, loaded = self._state, ImportModel(name, loader.model(name))
        others = (each for each in self._plan.declarations if each is not state.models.declarations.get(name))
        self._plan = state.plan = replace(self._plan, declarations=(*others, loaded))
        state.models.replace(name, loaded)
        state.on_models_reset()
        return self

    def plot(self, *variables: str, log: bool | None = None) -> Any:
        """A figure of these variables' histories, by default all, on one axis of training steps."""
        return plot_histories(histories(self._state, variables), log)


@parts_of.register
def _(pipeline: Pipeline) -> Any:
    from batchflow_lite.pipeline import job  # noqa: F401  # it registers the parts of a state

    return pipeline._state, pipeline._options


def _components(batch: Batch) -> tuple[Any, ...]:
    return tuple(values for _, values in filled(batch))


def _stray(error: StopIteration) -> RuntimeError:
    """An error that a loop over batches cannot take for their end."""
    wrapper = RuntimeError("A step raised StopIteration. To end a run, raise StopPipeline.")
    for note in getattr(error, "__notes__", ()):
        wrapper.add_note(note)
    return wrapper
