"""Everything about one pipeline that running it changes."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.making import batch_maker, enrol, has_code
from batchflow_lite.data.schedule import Cursor
from batchflow_lite.expressions import Binder
from batchflow_lite.expressions.binder import has_expression
from batchflow_lite.parallel.turns import await_turn
from batchflow_lite.pipeline.callback import Callback
from batchflow_lite.pipeline.model_store import ModelStore
from batchflow_lite.pipeline.plan import Plan, Setting, Step
from batchflow_lite.pipeline.profile import Profile
from batchflow_lite.pipeline.steps import bind_all, run_all
from batchflow_lite.pipeline.variables import Variables
from batchflow_lite.rng import derive_seed, stream

if TYPE_CHECKING:
    from batchflow_lite.pipeline.program import Program


class State:
    """A pipeline's variables, models and position in the data. It is the scope of the pipeline's expressions."""

    def __init__(self, pipeline: Any, plan: Plan, dataset: Dataset | None, config: Config) -> None:
        self.pipeline = pipeline
        self.plan = Plan()
        self.dataset = dataset
        self.config = config
        self.variables = Variables()
        self.models = ModelStore(self)
        self.cursor = Cursor.start()
        #: The latest loss and the like, for the progress bar.
        self.readings: dict[str, float] = {}
        self.has_started = False
        #: That of the last run, for its view.
        self.program: Program | None = None
        #: That of the last run, if it was profiled.
        self.profile: Profile | None = None
        #: That of the run under way, or of the last one.
        self.run: RunContext | None = None
        self._callbacks: dict[Any, Callback] = {}
        #: For each variable that validation stores in, the steps at which it did.
        self.stored_at: dict[str, list[int]] = {}
        #: The keys of the config that steps store in.
        self.config_written: set[Any] = set()
        #: Steps bound for batches that are part of no run, and not in use.
        self.idle_steps: dict[Any, list[Any]] = {}
        self._lone_batches = itertools.count()
        self.extend(plan)

    def extend(self, addition: Plan) -> None:
        """Take on more of a plan."""
        self.plan += addition
        for declaration in addition.declarations:
            declaration.declare(self)

    @property
    def batch_class(self) -> type[Batch]:
        """The dataset's batch class or, in place of one with no code, the class that a saved pipeline brought."""
        own = Batch if self.dataset is None else self.dataset.batch_class
        return self.plan.batch_classes[0] if self.plan.batch_classes and not has_code(own) else own

    @property
    def callbacks(self) -> list[Callback]:
        """One for each that the plan has."""
        specs = list(enumerate(self.plan.callbacks))
        self._callbacks |= {key: key[1].create(self) for key in specs if key not in self._callbacks}
        return [self._callbacks[key] for key in specs]

    def on_models_reset(self) -> None:
        for each in self._callbacks.values():
            each.on_models_reset()

    def model(self, name: str) -> Any:
        return self.models.get(name)

    def binder(self) -> Binder:
        return Binder(self, Batch)

    def fixed(self, value: Any, role: str) -> Any:
        """The value of a name or the like, which may come from the config."""
        return self.binder().fixed(value, role)

    def evaluate(self, value: Any, batch: Batch | None = None) -> Any:
        """The value of expressions, by default outside any batch."""
        if not has_expression(value):
            return value
        return self.binder().reader(value)(self.enrol_lone(Batch(0)) if batch is None else batch)

    def latest_batch(self, *use: int | str) -> Batch:
        """An empty batch with the number of the run's latest one, and with random draws of its own for each use."""
        run = self.run or RunContext(self.cursor.seed, self.pipeline, self.dataset)
        batch = enrol(Batch(0), run, self.cursor.batch - 1)
        batch._random = stream(run.seed, "between", self.cursor.batch, *use)
        return batch

    def first_batch(self) -> Batch:
        """The dataset's first items as they reach the first model. The pipeline's own variables are untouched."""
        if self.dataset is None:
            raise ValueError("The model's config reads the batch, so the pipeline needs a dataset to build it.")
        run = self.run or RunContext(self.cursor.seed, self.pipeline, self.dataset)
        steps = itertools.takewhile(lambda step: not any(each.uses_model for each in step.walk()), self.plan.steps)
        scratch = State(self.pipeline, self.plan, self.dataset, self.config.copy())
        bound = bind_all(tuple(steps), Setting(scratch, self.batch_class, run, self.dataset.index))
        positions = self.dataset.index.positions[: max(run.batch_sizes, default=1)]
        return run_all(bound, batch_maker(self.dataset, self.batch_class, run)(positions, run.first_batch))

    def enrol_lone(self, batch: Batch) -> Batch:
        """Make a batch that is part of no run this pipeline's own, with a random stream of its own."""
        await_turn()
        number = next(self._lone_batches)
        dataset = self.dataset if batch._run.dataset is None else batch._run.dataset
        run = RunContext(derive_seed(self.cursor.seed, "lone"), self.pipeline, dataset, first_batch=number, total=1)
        return enrol(batch, run, number)

    def begin(self) -> None:
        """Do what comes before a run's first batch."""
        self.variables.reset(per_run_only=True)
        self.readings.clear()
        self.run_once(self.plan.before)
        self.has_started = True

    def run_once(self, steps: tuple[Step, ...], batch: Batch | None = None) -> None:
        """Run `before` or `after` steps, which have an empty batch."""
        if steps:
            batch = self.enrol_lone(Batch(0)) if batch is None else batch
            for step in steps:  # bound one by one, since each may change what the next refers to
                run_all(bind_all((step,), Setting(self, Batch, batch._run)), batch)
