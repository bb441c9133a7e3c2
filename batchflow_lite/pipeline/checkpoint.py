"""`run(checkpoint=folder)`: saving a run as it goes, and going on with it exactly."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from batchflow_lite.data.schedule import Cursor, Schedule, Walk, read_count
from batchflow_lite.models.snapshots import fingerprint_of, restore_state, state_of
from batchflow_lite.pipeline.interrupts import deferring_interrupts
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.validation import trained_models
from batchflow_lite.pipeline.vocabulary import VOCABULARY
from batchflow_lite.storage import archive
from batchflow_lite.storage.files import owning

#: The most of a run's time that saving takes by default.
_BUDGET = 0.05
_KEPT = 2
_NAME, _PATTERN = "step-{:012}.checkpoint", f"step-{'[0-9]' * 12}.checkpoint"
_MOST_DIFFERENCES_SHOWN = 5


@contextmanager
def checkpointing(options: Mapping[str, Any]) -> Iterator[Checkpoints]:
    """Own the folder for a run. Ctrl-C is held back until the run has saved."""
    folder = Path(os.fspath(options["checkpoint"])).expanduser()
    every = read_count(options, "checkpoint_every", least=1)
    with owning(folder), deferring_interrupts() as interrupts:
        yield Checkpoints(folder, every, options.get("trust", False), interrupts)


def take_progress(state: State) -> dict[str, Any]:
    """All that running has changed in a pipeline."""
    return {
        "cursor": state.cursor,
        "models": {name: {"state": state_of(model)} for name, model in trained_models(state).items()},
        "variables": dict(state.variables.values),
        "config": {key: state.config[key] for key in state.config_written if key in state.config},
        "stored_at": state.stored_at,
        "progress": state.progress,
    }


def restore_progress(state: State, saved: Mapping[str, Any]) -> None:
    """The reverse of `take_progress`."""
    for name, model in saved["models"].items():
        restore_state(state.model(name), model["state"])
    for name, value in saved["variables"].items():
        state.variables.declare(name, lambda: None)
        state.variables.values[name] = value
    state.cursor, state.stored_at, state.progress = saved["cursor"], saved["stored_at"], saved["progress"]
    state.config.update(saved["config"])


class Checkpoints:
    """The checkpoints of one run. Of several replicas all resume from them, and one `writes`."""

    wants_stop = False
    _state: State
    _walk: Walk

    def __init__(
        self, folder: Path, every: int | None, trust: bool, interrupts: list[int], writes: bool = True
    ) -> None:
        self._writes = writes
        self._folder = folder
        self._every = every
        self._interrupts = interrupts
        self._latest = max(folder.glob(_PATTERN), default=None)
        self._saved = archive.read(self._latest, "checkpoint", VOCABULARY, trust) if self._latest else None
        self._not_before = 0.0

    def check(self, state: State, schedule: Schedule) -> Cursor | None:
        """Refuse a checkpoint of another job, before anything is changed. Give the position to go on from."""
        self._state, self._schedule = state, schedule
        if self._saved is None:
            return None
        saved = self._saved
        cursor: Cursor = saved["cursor"]
        seeds = {} if schedule.seed is None else {"seed": cursor.seed}
        self._refuse_differences(saved["job"] | seeds, self._job() | dict.fromkeys(seeds, schedule.seed))
        for name, model in trained_models(state).items():
            here = fingerprint_of(model, saved["models"][name]["state"])
            there = saved["models"][name]["fingerprint"]
            self._refuse_differences(there, here if there else {}, f"the model {name!r}: ")
        assert state.dataset is not None
        walk = Walk(state.dataset.index.positions, schedule, replace(cursor))
        if walk.total is not None and walk.done > walk.total:
            raise ValueError(
                f"The checkpoint {self._latest} is at step {walk.done}, past this run's {walk.total} steps. "
                "Ask for as many epochs or more, or use another folder."
            )
        return replace(cursor)

    def start(self, walk: Walk) -> None:
        """Put the saved state in place."""
        self._walk, state, saved = walk, self._state, self._saved
        self._last = walk.done
        self._fingerprints: dict[str, Any] = {}
        if saved is not None:
            restore_progress(state, saved | {"cursor": walk.cursor})
            self._saved = None
        self._next = walk.next_multiple(self._every)

    def due(self) -> float:
        if self._interrupts:
            return self._walk.done
        if not self._writes or (self._every is None and perf_counter() < self._not_before):
            return math.inf
        if self._walk.done > self._next:  # it was too soon at that epoch's end, so wait for another
            at_end = self._walk.done == self._walk.previous_multiple(None)
            self._next = self._walk.done if at_end else self._walk.next_multiple(None)
        return self._next

    def visit(self) -> None:
        self.save()
        if self._interrupts:
            self._interrupts.clear()
            raise KeyboardInterrupt

    def save(self) -> None:
        """Write a checkpoint, unless this step has one, and remove the older ones."""
        done, state, start = self._walk.done, self._state, perf_counter()
        if done == self._last or not self._writes:
            return
        content = {"job": self._job(), **take_progress(state)}
        for name, model in trained_models(state).items():
            saved = content["models"][name]
            self._fingerprints[name] = self._fingerprints.get(name) or fingerprint_of(model, saved["state"])
            saved["fingerprint"] = self._fingerprints[name]
        archive.write(self._folder / _NAME.format(done), "checkpoint", content, VOCABULARY)
        for old in sorted(self._folder.glob(_PATTERN))[:-_KEPT]:
            old.unlink()
        self._last, self._not_before = done, start + (perf_counter() - start) / _BUDGET
        self._next = self._walk.next_multiple(self._every)

    def _job(self) -> dict[str, Any]:
        """What must be the same for a checkpoint to be this run's, the models' insides apart."""
        dataset, schedule = self._state.dataset, self._schedule
        assert dataset is not None
        return {
            "the dataset's size": len(dataset),
            "the digest of its rows' numbers": hashlib.sha256(dataset.index.positions.astype("<i8").data).hexdigest()[
                :12
            ],
            **{name: getattr(schedule, name) for name in ("batch_size", "shuffle", "drop_last", "replace")},
            "the list of trained models": list(trained_models(self._state)),
            "the list of validations": [repr(each) for each in self._state.plan.validations],
        }

    def _refuse_differences(self, there: Mapping[str, Any], here: Mapping[str, Any], subject: str = "") -> None:
        # An option that one side lacks came with another version of a library. What holds it is still compared.
        keys = [key for key in {**there, **here} if "/" not in key or (key in there and key in here)]
        differences = [
            f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
            for key in keys
            if there.get(key) != here.get(key)
        ]
        if differences:
            listed = "; ".join(differences[:_MOST_DIFFERENCES_SHOWN])
            raise ValueError(
                f"The checkpoint {self._latest} is of another run. It differs in {subject}{listed}. "
                "Use another folder, or delete this one to start again."
            )
