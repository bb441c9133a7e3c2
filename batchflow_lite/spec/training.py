"""What happens between the epochs of a job: validation, the log, hooks and saved weights."""

from __future__ import annotations

import math
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from batchflow_lite.errors import StopPipeline
from batchflow_lite.models.metrics.best import BestScore
from batchflow_lite.pipeline.engine.interrupts import deferring_interrupts
from batchflow_lite.rng import derive_seed, digest
from batchflow_lite.spec.log import Log, is_log
from batchflow_lite.spec.nodes import Node
from batchflow_lite.spec.weights import Weights
from batchflow_lite.storage.files import lock_directory

if TYPE_CHECKING:
    from batchflow_lite.spec.job import Job

_CLOCK_SECONDS = 0.2


class Training:
    """One `train` command. Each epoch is one `run` of the job's training pipeline."""

    def __init__(self, job: Job) -> None:
        self._job, self._section = job, job.section("train")
        self._validates = "validate" in job.sections
        self._hooks = job.hooks("train")
        self._validation_hooks = job.hooks("validate") if self._validates else []
        self._logs_time = any(each.kind == "plot" for each in self._section.hooks)

        named = self._section.weights
        nodes = {"last": named.get("last"), "training": named.get("best")}
        nodes["validation"] = job.sections["validate"].weights.get("best") if self._validates else None
        if nodes["validation"] is None and not isinstance(self._section.node.get("weights").value, dict):
            nodes["training"] = named.get("initial")
        nodes["checkpoint"] = job.checkpoint.path if job.checkpoint and job.checkpoint.path.value else None
        self._nodes: dict[str, Node] = {role: node for role, node in nodes.items() if node is not None}
        self._paths = {role: job.outputs.check(node, node.path(), _holds_weights) for role, node in self._nodes.items()}
        for role in self._paths.keys() & {"training", "validation"}:
            if [path.resolve() for path in self._paths.values()].count(self._paths[role].resolve()) > 1:
                raise self._nodes[role].error(
                    f"The best weights at {self._paths[role]} would be replaced by others. Give each kind its own path."
                )
        self._folder = job.log_path.path(None) and job.outputs.check(job.log_path, job.log_path.path(), is_log)
        if self._folder and self._folder.resolve() in [path.resolve() for path in self._paths.values()]:
            raise job.log_path.error("The log and the weights need a path each.")
        self._saved: set[str] = set()
        self._best = {"training": BestScore(), "validation": BestScore()}

    def run(self) -> dict[str, np.ndarray]:
        job = self._job
        with lock_directory(self._folder) if self._folder else nullcontext():
            self._log = log = Log(self._folder)
            last = job.limits.epochs + (0 if job.limits.is_total else log.epochs)
            if log.epochs >= last:
                job.report.info(f"There is nothing to do: {log.epochs} epochs are done.")
                return {"training_loss_total": log.column("training_loss_total")}
            self._prepare()
            try:
                while log.epochs < last and perf_counter() < self._deadline:
                    self._train_epoch(f"Epoch {log.epochs + 1}" + f"/{last}" * (last < math.inf))
            except KeyboardInterrupt:
                with deferring_interrupts():
                    self._save(None, "last", "checkpoint")
                kept = ", ".join(dict.fromkeys(str(path) for path in self._paths.values() if path.exists()))
                saved = f"Weights are in {kept}." if kept else "No weights were saved."
                job.report.info(f"Stopped after {log.epochs} epochs. {saved}")
                raise
        for role in sorted(self._best.keys() & self._paths.keys()):
            news = "The best weights are in" if role in self._saved else "No epoch improved on the weights in"
            job.report.info(f"{news} {self._paths[role]}, with a {role} loss of {self._best[role].loss:.4g}.")
        return {name: log.column(name) for name in log.latest()}

    def _prepare(self) -> None:
        job = self._job
        (dataset,) = job.datasets("train").values()
        self._task = digest(repr(job.config), *(each.values for each in dataset.columns.values()))
        self._validations = job.pipelines("validate") if self._validates else {}
        for role, path in self._paths.items():
            if path.exists():
                saved = self._read_own(role)
                if role in self._best:
                    self._best[role].update(self._score_saved(role, saved))
        pipeline = job.pipeline("train")
        if not job.model.model.trainable_weights:
            raise self._section.node.error("The model has no weights to train. Are all its layers frozen?")
        if any(path.exists() for path in self._paths.values()) and "initial" not in self._section.weights:
            job.report.info("The file names no initial weights, so training starts from new ones.")
        if not self._paths:
            job.report.info("The file names no weights to save, so the trained model will not be kept.")
        if (interval := job.checkpoint) is not None and (interval.batches or interval.seconds):
            pipeline = pipeline.every(self._save_checkpoint, batches=interval.batches, seconds=interval.seconds)
        if job.limits.seconds < math.inf:
            pipeline = pipeline.every(self._check_clock, seconds=_CLOCK_SECONDS)
        self._pipeline, self._first_epoch = pipeline, self._log.epochs
        self._started = perf_counter()
        self._deadline = self._started + job.limits.seconds

    def _read_own(self, role: str) -> Weights:
        """The weights that training will replace, which must be this model's."""
        saved = Weights.read(self._paths[role])
        if mismatches := saved.mismatches(self._job.model):
            raise self._nodes[role].error(
                f"The {'best' if role in self._best else role} weights at {self._paths[role]} belong to another model, "
                "and would be overwritten. Choose another path, or delete them. "
                f"These layers differ: {', '.join(mismatches)}."
            )
        return saved

    def _score_saved(self, role: str, saved: Weights) -> float:
        """What new weights must beat. They are scored again if the data or the loss may have changed."""
        job = self._job
        if role == "training" and self._task in saved.loss:
            return saved.loss[self._task]
        pipeline = job.scoring("train") if role == "training" else next(iter(self._validations.values()))
        fresh = job.model.get_weights()
        saved.restore(job.model)
        score = job.score(pipeline, None)["total"]
        job.model.set_weights(fresh)
        return score

    def _train_epoch(self, title: str) -> None:
        job, log, provider = self._job, self._log, self._section.provider
        # A later command continues with new orders, also with the same seed.
        seed = None if job.seed is None else derive_seed(job.seed, "epochs from", self._first_epoch)
        start, options = perf_counter(), {"n_epochs": 1, "n_iters": provider.num_batches, "seed": seed}
        losses = job.score(self._pipeline, title, shuffle=log.epochs >= provider.shuffle_after, **options)
        row = {f"training_loss_{name}": each for name, each in losses.items()}
        if self._logs_time:
            spent = {"training_batches": len(self._pipeline.v("losses")), "training_seconds": perf_counter() - start}
            row |= {name: np.nanmax(log.column(name), initial=0) + each for name, each in spent.items()}
        validation = self._validate()
        with deferring_interrupts():
            is_due = job.checkpoint and job.checkpoint.epochs and (log.epochs + 1) % job.checkpoint.epochs == 0
            best = self._improved(training=losses["total"], validation=next(iter(validation.values()), math.inf))
            self._save(losses["total"], "last", *best, *["checkpoint"] * bool(is_due))
            log.add_epoch(row | validation)
        for hook in self._hooks:
            hook(log)

    def _validate(self) -> dict[str, float]:
        """The log's columns. The first is the total on the first set of data, which decides what is best."""
        row: dict[str, float] = {}
        for number, (name, pipeline) in enumerate(self._validations.items()):
            losses = self._job.score(pipeline, "Validating" + f" {name}" * (len(self._validations) > 1))
            prefix = f"validation_{name}" if number else "validation"
            row |= {f"{prefix}_loss_{key}": each for key, each in losses.items()}
            self._job.show_batch("validate", pipeline, self._validation_hooks)
        return row

    def _improved(self, **scores: float) -> list[str]:
        return [role for role, score in scores.items() if self._best[role].update(score)]

    def _save(self, loss: float | None, *roles: str) -> None:
        if paths := {self._paths[role] for role in roles if role in self._paths}:
            job, losses = self._job, {} if loss is None else {self._task: loss}
            weights = Weights.of(job.model, job.settings, job.description, losses, self._log.epochs + 1)
            self._saved.update(roles)
            for path in paths:
                weights.write(path)

    def _save_checkpoint(self) -> None:
        assert self._job.checkpoint is not None
        validation = self._validate() if self._job.checkpoint.validates else {}
        self._save(None, "checkpoint", *self._improved(validation=next(iter(validation.values()), math.inf)))

    def _check_clock(self) -> None:
        if perf_counter() > self._deadline:
            raise StopPipeline


def _holds_weights(path: Path) -> bool:
    return bool(Weights.read(path).layers)
