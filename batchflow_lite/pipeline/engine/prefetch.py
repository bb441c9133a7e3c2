"""Running a pipeline's first steps ahead of the caller, in workers."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.data.actions import is_action
from batchflow_lite.data.batch import Batch, RunContext, index_of
from batchflow_lite.data.batch_factory import batch_factory, detach, reattach
from batchflow_lite.data.schedule import BatchIterator
from batchflow_lite.errors import WorkerError
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.binder import SETTINGS
from batchflow_lite.models.base import FusableModel
from batchflow_lite.parallel.executor import Executor, Task, max_workers
from batchflow_lite.parallel.ordering import Unavailable, gated, refuse_shared_state
from batchflow_lite.pipeline.core import BindContext, BoundStep, Plan, State, Step, bind_all, run_all
from batchflow_lite.pipeline.core.plan import show_ids
from batchflow_lite.pipeline.engine.globals_watcher import GlobalsWatcher
from batchflow_lite.pipeline.engine.profile import Profile
from batchflow_lite.pipeline.serialization.registry import REGISTRY
from batchflow_lite.pipeline.steps.actions import Action
from batchflow_lite.pipeline.steps.declarations import ImportModel
from batchflow_lite.pipeline.steps.models import ModelStep
from batchflow_lite.references import class_members, is_user_code
from batchflow_lite.storage import archive

#: A cluster loses machines for reasons of its own, so there a batch is run again after its worker's death.
_RETRIES = 3

#: Makes the batch with this number, runs the steps on it, and gives it with the seconds that each took.
Job = Callable[[np.ndarray, int], tuple[Any, list[float]]]


class Prefetcher:
    """Keeps the next `depth` batches of a walk under way. The walk itself moves only as they are taken."""

    def __init__(
        self,
        steps: Sequence[BoundStep],
        context: BindContext,
        iterator: BatchIterator,
        depth: int,
        target: str,
        profile: Profile | None,
    ) -> None:
        self._steps, self._context, self._iterator, self._profile = list(steps), context, iterator, profile
        self._depth, self._target = depth, target
        self._reads = Effects.of(each.effects for each in steps).reads
        self._executor: Executor | None = None
        self._pending: deque[tuple[int, Task]] = deque()
        self._inputs: dict[Any, Any] = {}

    def take(self, positions: np.ndarray, number: int) -> Batch:
        """The batch that the walk has just given, with the leading steps done."""
        if not self._pending or self._pending[0][0] != number or self._have_inputs_changed():
            self._restart(positions, number)
        while len(self._pending) <= self._depth and (later := self._ahead.take_one()) is not None:
            self._submit(later, self._ahead.cursor.batch - 1)
        batch, seconds = self._result(self._pending.popleft()[1], positions, number, _RETRIES * (self._target == "ray"))
        if self._profile is not None:
            self._profile.add_from_worker([each.step for each in self._steps], seconds)
        return batch if self._target == "threads" else reattach(batch, self._context.run)

    def close(self) -> None:
        """End the workers. Another `take` starts new ones."""
        self._drop_pending()
        if self._executor is not None:
            self._executor.close()
            self._executor = None

    def _result(self, task: Task, positions: np.ndarray, number: int, retries: int) -> tuple[Any, list[float]]:
        try:
            return task.result()  # type: ignore[no-any-return]
        except KeyboardInterrupt:
            task.drop()
            raise
        except WorkerError as error:
            if retries and self._executor is not None:
                return self._result(self._executor.submit(self._job, positions, number), positions, number, retries - 1)
            batch = batch_factory(self._context.run.dataset, Batch, self._context.run)(positions, number)
            error.add_note(f"It was preparing the batch with ids {show_ids(index_of(batch).indices)}")
            raise

    def _restart(self, positions: np.ndarray, number: int) -> None:
        self._drop_pending()
        if self._executor is None:
            self._executor = Executor(self._target, min(self._depth, max_workers(self._target)))
        self._inputs, self._ahead = self._read_inputs(), self._iterator.fork()
        self._variables = GlobalsWatcher(_code_of([each.step for each in self._steps], self._context.batch_class))
        is_local = self._target == "threads"
        self._job = (
            _job(self._steps, self._context) if is_local else _RemoteJob(self._steps, self._context, self._reads)
        )
        self._submit(positions, number)

    def _submit(self, positions: np.ndarray, number: int) -> None:
        assert self._executor is not None
        self._pending.append((number, self._executor.submit(self._job, positions, number)))

    def _drop_pending(self) -> None:
        while self._pending:
            self._pending.pop()[1].drop()

    def _have_inputs_changed(self) -> bool:
        """Whether an action or the caller has replaced something that the batches under way were made with."""
        now = self._read_inputs()
        is_same = now.keys() == self._inputs.keys() and all(now[key] is self._inputs[key] for key in now)
        return not is_same or self._variables.has_changed()

    def _read_inputs(self) -> dict[Any, Any]:
        state = self._context.state
        leaves = _config_read(state.config, self._reads).flatten().items()
        attributes = {
            (kind, name): vars(state.dataset).get(name) for kind, name in self._reads if kind is Resource.DATASET
        }
        return {key: value for key, value in leaves if not isinstance(value, Config)} | attributes


def _code_of(steps: Sequence[Step], batch_class: type[Batch]) -> list[Any]:
    """The functions that these steps are given, their actions, and the methods that those may call."""
    inner = [each for step in steps for each in step.walk()]
    names = {each.name for each in inner if isinstance(each, Action)}
    members = [pair for kind in batch_class.__mro__ if is_user_code(kind) for pair in class_members(kind).items()]
    methods = [member for name, member in members if name in names or not is_action(batch_class, name)]
    return [methods, [list(vars(each).values()) for each in inner]]


def _config_read(config: Config, reads: set[tuple[Resource, Any]]) -> Config:
    if (Resource.CONFIG, None) in reads:
        return config
    return Config({name: config[name] for kind, name in reads if kind is Resource.CONFIG and name in config})


def _job(steps: list[BoundStep], context: BindContext) -> Job:
    make = batch_factory(context.run.dataset, context.batch_class, context.run)

    def run(positions: np.ndarray, number: int) -> tuple[Batch, list[float]]:
        batch, seconds = make(positions, number), []
        for bound in steps:
            start = perf_counter()
            # A model that runs here is the worker's own copy.
            with gated(None) if isinstance(bound.step, ModelStep) else nullcontext():
                batch = run_all([bound], batch)
            seconds.append(perf_counter() - start)
        return batch, seconds

    return run


class _RemoteJob:
    """The steps as they were written, with what they need. Each worker binds them for itself, once."""

    def __init__(self, steps: list[BoundStep], context: BindContext, reads: set[tuple[Resource, Any]]) -> None:
        state, run = context.state, context.run
        self._steps = tuple(each.step for each in steps)
        self._batch_class, self._namespaces = context.batch_class, state.plan.namespaces
        self._config = _config_read(state.config, reads)
        dataset = run.dataset._for_workers()
        self._run = RunContext(run.seed, Unavailable(), dataset, run.first_batch, run.total, run.batch_sizes)
        used = [step for each in self._steps for step in each.walk() if isinstance(step, ModelStep)]
        names = {state.evaluate_constant(step.name, "A model's name") for step in used}
        self._models = {name: archive.to_bytes("model", state.model(name), REGISTRY) for name in names}
        self._bound: Job | None = None

    def __call__(self, positions: np.ndarray, number: int) -> tuple[Any, list[float]]:
        if self._bound is None:
            self._bound = self._bind()
        with gated(refuse_shared_state):
            batch, seconds = self._bound(positions, number)
        return detach(batch, self._run.dataset.index.root), seconds

    def _bind(self) -> Job:
        dataset = self._run.dataset
        models = [
            ImportModel(name, archive.from_bytes(content, "model", REGISTRY)) for name, content in self._models.items()
        ]
        state = State(Unavailable(), Plan(tuple(models), namespaces=self._namespaces), dataset, self._config)
        context = BindContext(state, self._batch_class, self._run, dataset.index)
        with warnings.catch_warnings(action="ignore"):  # the caller has bound the same steps, and was warned
            return _job(bind_all(self._steps, context), context)


def count_prefetchable(steps: Sequence[BoundStep], context: BindContext, with_predictions: bool = False) -> int:
    """How many of the first steps change nothing but their batch, and read nothing that another batch changes."""
    changed = Effects.of(each.effects for each in steps).writes
    # Users' code can read a Keras model that they hold without a call that would make it wait.
    is_exposed = any(isinstance(each, FusableModel) and each.exposed for each in context.trained)
    is_stateful = any(isinstance(each, FusableModel) and each.is_stateful for each in context.models.values())
    predicts = with_predictions and not context.trained and not is_stateful
    for count, bound in enumerate(steps):
        effects = bound.effects
        suits = all(
            predicts and step is bound.step and not step.may_sample
            if isinstance(step, ModelStep)
            else step.can_prefetch(context.batch_class)
            for step in bound.step.walk()
        )
        is_settled = all(_is_constant(*place, changed) for place in effects.reads)
        is_private = all(kind is Resource.BATCH or (predicts and kind is Resource.MODEL) for kind, _ in effects.writes)
        if not (suits and is_settled and is_private) or (effects.opaque and is_exposed):
            return count
    return len(steps)


def _is_constant(kind: Resource, name: object, changed: set[tuple[Resource, Any]]) -> bool:
    """Whether what is read is the batch's own, or a part of the config or dataset that no step stores in."""
    if kind not in SETTINGS:
        return kind in (Resource.BATCH, Resource.ITERATION)
    branch = str(name).split("/")[0]
    return not any(each == kind and (name is None or str(key).split("/")[0] == branch) for each, key in changed)
