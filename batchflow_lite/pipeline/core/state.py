"""Everything about one pipeline that running it changes."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from typing import Any, Self

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch, RunContext, run_of
from batchflow_lite.data.batch_factory import attach_to_run, batch_factory, has_code
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.schedule import Cursor
from batchflow_lite.expressions import Binder
from batchflow_lite.expressions.binder import has_expression
from batchflow_lite.parallel.ordering import ProcessLocal, wait_in_order
from batchflow_lite.pipeline.core.callback import Callback
from batchflow_lite.pipeline.core.model_store import ModelStore
from batchflow_lite.pipeline.core.plan import BindContext, Plan, Step, bind_all, run_all
from batchflow_lite.pipeline.core.variables import Variables
from batchflow_lite.rng import derive_seed, stream


class BasePipeline(ProcessLocal, ABC):
    """What the library itself uses of a pipeline. A pipeline's public names belong to users and to their actions."""

    _state: State

    @abstractmethod
    def _with_plan(self, plan: Plan) -> Self: ...


def state_of(pipeline: BasePipeline) -> State:
    """The way to a pipeline's plan, options, variables and models."""
    return pipeline._state


class State:
    """A pipeline's variables, models and position in the data. It is the scope of the pipeline's expressions."""

    def __init__(
        self, pipeline: Any, plan: Plan, dataset: Dataset | None, config: Config, options: dict[str, Any] | None = None
    ) -> None:
        self.pipeline = pipeline
        self.plan = Plan()
        self.dataset = dataset
        self.config = config
        #: What `run(lazy=True)` stored.
        self.options = {} if options is None else options
        self.variables = Variables()
        self.models = ModelStore(self)
        self.cursor = Cursor.start()
        #: The latest loss and the like, for the progress bar.
        self.logs: dict[str, float] = {}
        self.has_started = False
        #: That of the run under way, or of the last one.
        self.run: RunContext | None = None
        self._callbacks: dict[Any, Callback] = {}
        #: The callbacks that come from the latest run's options and from the models' configs.
        self.run_callbacks: list[Callback] = []
        #: The keys of the config that steps store in.
        self.config_written: set[Any] = set()
        #: Steps bound for batches that are part of no run, and not in use.
        self.cached_steps: dict[Any, list[Any]] = {}
        self._single_batches = itertools.count()
        self.extend(plan)

    def extend(self, addition: Plan) -> None:
        """Take on more of a plan."""
        self.plan += addition
        for declaration in addition.declarations:
            declaration.declare(self)

    def with_plan(self, plan: Plan) -> Any:
        """A new pipeline with this one's dataset, config and options, and another plan."""
        return self.pipeline._with_plan(plan)

    @property
    def batch_class(self) -> type[Batch]:
        """The dataset's batch class or, in place of one with no code, the class that a saved pipeline brought."""
        own = Batch if self.dataset is None else self.dataset.batch_class
        return self.plan.batch_classes[0] if self.plan.batch_classes and not has_code(own) else own

    @property
    def callbacks(self) -> list[Callback]:
        """One for each that the plan has, and then the run's. A checkpoint holds their state."""
        specs = list(enumerate(self.plan.callbacks))
        self._callbacks |= {key: key[1].create(self) for key in specs if key not in self._callbacks}
        return [*(self._callbacks[key] for key in specs), *self.run_callbacks]

    def on_models_reset(self) -> None:
        for each in (*self._callbacks.values(), *self.run_callbacks):
            each.on_models_reset()

    def model(self, name: str) -> Any:
        return self.models.get(name)

    def binder(self) -> Binder:
        return Binder(self, Batch)

    def evaluate_constant(self, value: Any, role: str) -> Any:
        """The value of a name or the like, which may come from the config."""
        return self.binder().evaluate_constant(value, role)

    def evaluate(self, value: Any, batch: Batch | None = None) -> Any:
        """The value of expressions, by default outside any batch."""
        if not has_expression(value):
            return value
        return self.binder().reader(value)(self.attach_single_batch(Batch(0)) if batch is None else batch)

    def placeholder_batch(self, *use: int | str) -> Batch:
        """An empty batch with the number of the run's latest one, and with random draws of its own for each use."""
        run = self.run or RunContext(self.cursor.seed, self.pipeline, self.dataset)
        return attach_to_run(Batch(0), run, self.cursor.batch - 1, stream(run.seed, "between", self.cursor.batch, *use))

    def first_batch(self) -> Batch:
        """The dataset's first items as they reach the first model. The pipeline's own variables are untouched."""
        if self.dataset is None:
            raise ValueError("The model's config reads the batch, so the pipeline needs a dataset to build it.")
        run = self.run or RunContext(self.cursor.seed, self.pipeline, self.dataset)
        steps = itertools.takewhile(lambda step: not any(each.uses_model for each in step.walk()), self.plan.steps)
        scratch = State(self.pipeline, self.plan, self.dataset, self.config.copy())
        bound = bind_all(tuple(steps), BindContext(scratch, self.batch_class, run, self.dataset.index))
        positions = self.dataset._first_items(max(run.batch_sizes, default=1))
        return run_all(bound, batch_factory(self.dataset, self.batch_class, run)(positions, run.first_batch))

    def attach_single_batch(self, batch: Batch) -> Batch:
        """Make a batch that is part of no run this pipeline's own, with a random stream of its own."""
        wait_in_order()
        number = next(self._single_batches)
        dataset = self.dataset if run_of(batch).dataset is None else run_of(batch).dataset
        run = RunContext(derive_seed(self.cursor.seed, "lone"), self.pipeline, dataset, first_batch=number, total=1)
        return attach_to_run(batch, run, number)

    def begin(self) -> None:
        """Do what comes before a run's first batch."""
        self.variables.reset(per_run_only=True)
        self.logs.clear()
        self.run_once(self.plan.before)
        self.has_started = True

    def run_once(self, steps: tuple[Step, ...], batch: Batch | None = None) -> None:
        """Run `before` or `after` steps, which have an empty batch."""
        if steps:
            batch = self.attach_single_batch(Batch(0)) if batch is None else batch
            for step in steps:  # bound one by one, since each may change what the next refers to
                run_all(bind_all((step,), BindContext(self, Batch, run_of(batch))), batch)
