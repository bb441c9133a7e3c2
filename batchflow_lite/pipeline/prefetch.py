"""Running a pipeline's leading steps ahead of the caller, in workers."""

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
from batchflow_lite.data.batch import Batch, RunContext
from batchflow_lite.data.making import batch_maker, detach, reattach
from batchflow_lite.data.schedule import Walk
from batchflow_lite.errors import WorkerError
from batchflow_lite.expressions import Effects
from batchflow_lite.parallel.executor import Executor, Task, most_workers
from batchflow_lite.parallel.turns import Absent, gated, refuse_turn
from batchflow_lite.pipeline.model_steps import ModelStep
from batchflow_lite.pipeline.model_store import ImportModel
from batchflow_lite.pipeline.plan import Bound, Plan, Setting, Step, show_ids
from batchflow_lite.pipeline.profile import Profile
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import Action, bind_all, run_all
from batchflow_lite.pipeline.vocabulary import VOCABULARY
from batchflow_lite.references import VariableWatch, class_members, is_user_code
from batchflow_lite.storage import archive

#: A cluster loses machines for reasons of its own, so there a batch is run again after its worker's death.
_RETRIES = 3

#: Makes the batch with this number, runs the steps on it, and gives it with the seconds that each took.
Job = Callable[[np.ndarray, int], tuple[Any, list[float]]]


class Prefetcher:
    """Keeps the next `depth` batches of a walk under way. The walk itself moves only as they are taken."""

    def __init__(
        self, steps: Sequence[Bound], setting: Setting, walk: Walk, depth: int, target: str, profile: Profile | None
    ) -> None:
        self._steps, self._setting, self._walk, self._profile = list(steps), setting, walk, profile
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
        return batch if self._target == "threads" else reattach(batch, self._setting.run)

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
            ids = self._setting.run.dataset.index.root.indices[positions]
            error.add_note(f"It was preparing the batch with ids {show_ids(ids)}")
            raise

    def _restart(self, positions: np.ndarray, number: int) -> None:
        self._drop_pending()
        if self._executor is None:
            self._executor = Executor(self._target, min(self._depth, most_workers(self._target)))
        self._inputs, self._ahead = self._read_inputs(), self._walk.fork()
        self._variables = VariableWatch(_code_of([each.step for each in self._steps], self._setting.batch_class))
        is_local = self._target == "threads"
        self._job = (
            _job(self._steps, self._setting) if is_local else _RemoteJob(self._steps, self._setting, self._reads)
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
        state = self._setting.state
        leaves = _config_read(state.config, self._reads).flatten().items()
        attributes = {(kind, name): vars(state.dataset).get(name) for kind, name in self._reads if kind == "D"}
        return {key: value for key, value in leaves if not isinstance(value, Config)} | attributes


def _code_of(steps: Sequence[Step], batch_class: type[Batch]) -> list[Any]:
    """The functions that these steps are given, their actions, and the methods that those may call."""
    inner = [each for step in steps for each in step.walk()]
    names = {each.name for each in inner if isinstance(each, Action)}
    members = [pair for kind in batch_class.__mro__ if is_user_code(kind) for pair in class_members(kind).items()]
    methods = [member for name, member in members if name in names or not is_action(batch_class, name)]
    return [methods, [list(vars(each).values()) for each in inner]]


def _config_read(config: Config, reads: set[tuple[str, Any]]) -> Config:
    if ("C", None) in reads:
        return config
    return Config({name: config[name] for kind, name in reads if kind == "C" and name in config})


def _job(steps: list[Bound], setting: Setting) -> Job:
    make = batch_maker(setting.run.dataset, setting.batch_class, setting.run)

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

    def __init__(self, steps: list[Bound], setting: Setting, reads: set[tuple[str, Any]]) -> None:
        state, run = setting.state, setting.run
        self._steps = tuple(each.step for each in steps)
        self._batch_class, self._namespaces = setting.batch_class, state.plan.namespaces
        self._config = _config_read(state.config, reads)
        self._run = RunContext(run.seed, Absent(), run.dataset, run.first_batch, run.total, run.batch_sizes)
        used = [step for each in self._steps for step in each.walk() if isinstance(step, ModelStep)]
        names = {state.fixed(step.name, "A model's name") for step in used}
        self._models = {name: archive.to_bytes("model", state.model(name), VOCABULARY) for name in names}
        self._bound: Job | None = None

    def __call__(self, positions: np.ndarray, number: int) -> tuple[Any, list[float]]:
        if self._bound is None:
            self._bound = self._bind()
        with gated(refuse_turn):
            batch, seconds = self._bound(positions, number)
        return detach(batch, self._run.dataset.index.root), seconds

    def _bind(self) -> Job:
        dataset = self._run.dataset
        models = [
            ImportModel(name, archive.from_bytes(content, "model", VOCABULARY))
            for name, content in self._models.items()
        ]
        state = State(Absent(), Plan(tuple(models), namespaces=self._namespaces), dataset, self._config)
        setting = Setting(state, self._batch_class, self._run, dataset.index)
        with warnings.catch_warnings(action="ignore"):  # the caller has bound the same steps, and was warned
            return _job(bind_all(self._steps, setting), setting)
