"""`run(replicas=n)`: one run on several machines at once, through Ray Train.

Every replica runs the whole pipeline with the same seed, and so has the same batches. They differ only inside a
training step, where each takes its part of the batch.
"""

from __future__ import annotations

import functools
import json
import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchflow_lite.data.schedule import Schedule
from batchflow_lite.data.streams.dataset import StreamDataset
from batchflow_lite.data.streams.iterator import needs_index
from batchflow_lite.errors import WorkerError, import_extra
from batchflow_lite.models.base import FusableModel
from batchflow_lite.parallel import cluster, ray_internals
from batchflow_lite.parallel.pickling import Payload, pack, read_reply, reply, unpack
from batchflow_lite.parallel.process_state import Environment
from batchflow_lite.pipeline.callbacks.checkpoint import Checkpoint, get_run_state, set_run_state
from batchflow_lite.pipeline.callbacks.plateau import ReduceOnPlateau
from batchflow_lite.pipeline.core import ModelDeclaration, State, state_of
from batchflow_lite.pipeline.engine.run import Run
from batchflow_lite.pipeline.serialization.model_files import SaveModel
from batchflow_lite.pipeline.serialization.registry import REGISTRY
from batchflow_lite.pipeline.steps.declarations import ImportModel, InitModel
from batchflow_lite.pipeline.steps.models import trained_models
from batchflow_lite.storage import archive
from batchflow_lite.storage.files import atomic_write, lock_directory

MAX_DEATHS = 3
#: The seconds that a replica gives the others to meet its error too.
_ERROR_WAIT_SECONDS = 5
_RESULT, _ERROR = "result", "error"


def run_replicated(state: State, options: Mapping[str, Any], replicas: int) -> None:
    """Train on the cluster, and leave `state` as a run here would."""
    if isinstance(state.dataset, StreamDataset):
        raise needs_index("`replicas`")
    schedule, models = Schedule.from_options(options, 1), trained_models(state)
    if not models or not all(isinstance(each, FusableModel) for each in models.values()):
        raise TypeError(
            "`replicas` distributes the training of Keras models, so the pipeline must train a Keras model and no "
            "other kind."
        )
    if replicas > (cpus := cluster.count_cpus()):
        raise ValueError(f"Each replica needs a CPU, and the cluster has {cpus}.")
    state.begin()
    seed = state.cursor.seed if schedule.seed is None else schedule.seed
    with (
        tempfile.TemporaryDirectory()
        if options.get("checkpoint") is None
        else nullcontext(options["checkpoint"]) as name
    ):
        folder = Path(name).expanduser().absolute()
        with lock_directory(folder), tempfile.TemporaryDirectory(prefix=".ray-", dir=folder) as exchange:
            job = _Job.of(state, {**options, "seed": seed, "replicas": None}, folder, Path(exchange))
            set_run_state(state, archive.from_bytes(_train(job, replicas), "checkpoint", REGISTRY))
    state.run_once(
        (*(step for step in state.plan.steps if isinstance(step, SaveModel)), *state.plan.after),
        state.placeholder_batch("after"),
    )


def _train(job: _Job, replicas: int) -> bytes:
    ray, train = cluster.connect(), import_extra("ray.train", "ray")
    content, arrays = pack(job, shares_arrays=True, copies_state=True)
    trainer = import_extra("ray.train.tensorflow", "ray").TensorflowTrainer(
        _on_replica,
        train_loop_config={
            "content": content,
            "arrays": [ray.put(each) for each in arrays],
            "environment": Environment.current(with_variables=False),
        },
        scaling_config=train.ScalingConfig(
            num_workers=replicas, use_gpu=ray.cluster_resources().get("GPU", 0) >= replicas
        ),
        run_config=train.RunConfig(storage_path=str(job.exchange), failure_config=train.FailureConfig(MAX_DEATHS)),
    )
    try:
        with ray_internals.training(cluster.is_local()):
            trainer.fit()
    except train.TrainingFailedError as error:
        raise WorkerError(f"The replicas failed {MAX_DEATHS + 1} times. The last time: {error}") from error
    outcome = min(job.errors(), default=job.exchange / _RESULT)
    return read_reply(outcome.read_bytes())  # type: ignore[no-any-return]


def _on_replica(config: Mapping[str, Any]) -> None:
    import ray.train

    os.environ.pop("TF_USE_LEGACY_KERAS", None)  # Ray sets it, and it would make `tf.keras` another library
    from batchflow_lite.models.tf.training.replicas import join_machines

    place = json.loads(os.environ["TF_CONFIG"])
    port = int(place["cluster"]["worker"][place["task"]["index"]].rpartition(":")[2])
    with cluster.tying_to_loopback(port) if cluster.is_local() else nullcontext():
        join_machines()
    config["environment"].apply()  # Ray Train starts a replica in a folder of its own
    job: _Job = unpack(Payload(config["content"], ray.get(list(config["arrays"]))))
    if not job.exchange.is_dir():
        raise FileNotFoundError(
            f"This machine cannot see {job.folder}. Give `checkpoint=` a folder that every machine can reach."
        )
    if not job.errors():  # else another try would only fail again
        job.run(ray.train.get_context().get_world_rank(), ray.train.get_context().get_world_size())


@dataclass
class _Job:
    #: The pipeline, with no state and none of the models that it has made.
    pipeline: Any
    models: dict[str, bytes]
    progress: bytes
    options: dict[str, Any]
    folder: Path
    #: Where the replicas leave their result, or the error that stopped them.
    exchange: Path

    @classmethod
    def of(cls, state: State, options: dict[str, Any], folder: Path, exchange: Path) -> _Job:
        made = {name: state.model(name) for name in state.models.declarations}
        built = {name: each for name, each in made.items() if not isinstance(each, FusableModel) or each.get_state()}
        declarations = [
            replace(each, shared=[]) if isinstance(each, InitModel) else each
            for each in state.plan.declarations
            if not isinstance(each, ModelDeclaration)
            or state.evaluate_constant(each.name, "A model's name") not in built
        ]
        steps = tuple(step for step in state.plan.steps if not isinstance(step, SaveModel))
        plan = replace(state.plan, declarations=tuple(declarations), steps=steps, before=(), after=())
        models = {name: archive.to_bytes("model", each, REGISTRY) for name, each in built.items()}
        progress = archive.to_bytes("checkpoint", get_run_state(state) | {"models": {}}, REGISTRY)
        return cls(state.with_plan(plan), models, progress, options, folder, exchange)

    def errors(self) -> list[Path]:
        return list(self.exchange.glob(f"{_ERROR}-*"))

    def run(self, rank: int, replicas: int) -> None:
        try:
            state = self._train(is_first=rank == 0)
        except Exception as error:
            if type(error).__module__.startswith("tensorflow."):  # which is how another replica's death shows
                raise
            self._leave(f"{_ERROR}-{rank}", reply(functools.partial(_raise, error)))
            deadline = time.monotonic() + _ERROR_WAIT_SECONDS
            while len(self.errors()) < replicas:
                if time.monotonic() > deadline:  # the others wait for us, and only Ray can end them
                    raise
                time.sleep(0.1)
        else:
            if rank == 0:
                self._leave(_RESULT, reply(lambda: archive.to_bytes("checkpoint", get_run_state(state), REGISTRY)))

    def _train(self, is_first: bool) -> State:
        state = state_of(self.pipeline)
        for name, content in self.models.items():
            ImportModel(name, archive.from_bytes(content, "model", REGISTRY)).declare(state)
        set_run_state(state, archive.from_bytes(self.progress, "checkpoint", REGISTRY))
        options: dict[str, Any] = self.options | {
            "bar": is_first and self.options.get("bar"),
            "checkpoint": self.folder,
        }
        state.run_callbacks = [ReduceOnPlateau(state)]
        with ExitStack() as until_end:
            checkpoint = Checkpoint(state, self.folder, options, [], until_end, writes=is_first)
            Run(state, state.plan.steps, options, [checkpoint]).complete()
        return state

    def _leave(self, name: str, content: bytes) -> None:
        with atomic_write(self.exchange / name) as draft:
            draft.write_bytes(content)


def _raise(error: Exception) -> None:
    raise error
