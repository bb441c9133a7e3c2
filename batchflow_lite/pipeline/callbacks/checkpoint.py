"""`run(checkpoint=folder)`: saving a run as it goes, and going on with it exactly."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from batchflow_lite.data.schedule import BatchIterator, Cursor, Schedule, read_count
from batchflow_lite.errors import FileFormatError, NewerFormatError
from batchflow_lite.fingerprint import Fingerprint
from batchflow_lite.models.base import get_fingerprint, get_state, set_state
from batchflow_lite.opened_files import FileRecorder, path_digest, paths_in
from batchflow_lite.pipeline.callbacks.compatibility import fingerprint_pipeline, saved_models
from batchflow_lite.pipeline.core import Callback, RunInfo, State
from batchflow_lite.pipeline.engine.interrupts import deferring_interrupts
from batchflow_lite.pipeline.serialization.registry import REGISTRY
from batchflow_lite.pipeline.steps.combining import Merge, Rebatch
from batchflow_lite.pipeline.steps.models import trained_models
from batchflow_lite.rng import digest
from batchflow_lite.storage import archive
from batchflow_lite.storage.files import lock_directory

#: The most of a run's time that saving takes by default.
MAX_TIME_SHARE = 0.05
MAX_DIFFERENCES_SHOWN = 5
_KEPT = 2
#: The one setting of a model that `checkpoint_version` stands for.
_CODE = "code/layers and losses"
_NAME, _PATTERN = "step-{:012}.checkpoint", f"step-{'[0-9]' * 12}.checkpoint"


@contextmanager
def checkpointing(state: State, options: Mapping[str, Any]) -> Iterator[Checkpoint]:
    """Lock the folder for a run. Ctrl-C is held back until the run has saved."""
    folder = Path(os.fspath(options["checkpoint"])).expanduser()
    with lock_directory(folder), deferring_interrupts() as interrupts, ExitStack() as running:
        yield Checkpoint(state, folder, options, interrupts, running)


def get_run_state(state: State) -> dict[str, Any]:
    """All that running has changed in a pipeline."""
    callbacks = [each.get_state() for each in state.callbacks]
    return {
        "cursor": state.cursor,
        "models": {name: {"state": get_state(model)} for name, model in saved_models(state).items()},
        "variables": dict(state.variables.values),
        "config": {key: state.config[key] for key in state.config_written if key in state.config},
        "stored_at": state.variables.stored_at,
        "progress": dict(enumerate(each for each in callbacks if each is not None)),
    }


def set_run_state(state: State, saved: Mapping[str, Any]) -> None:
    """The reverse of `get_run_state`."""
    for name, model in saved["models"].items():
        set_state(state.model(name), model["state"])
    for name, value in saved["variables"].items():
        state.variables.declare(name, lambda: None)
        state.variables.values[name] = value
    state.cursor, state.variables.stored_at = saved["cursor"], saved["stored_at"]
    state.config.update(saved["config"])
    for number, callback in enumerate(each for each in state.callbacks if each.get_state() is not None):
        callback.set_state(saved["progress"][number])


class Checkpoint(Callback):
    """The checkpoints of one run. Of several replicas all resume from them, and one `writes`."""

    def __init__(
        self,
        state: State,
        folder: Path,
        options: Mapping[str, Any],
        interrupts: list[int],
        until_end: ExitStack,
        writes: bool = True,
    ) -> None:
        self._state, self._folder, self._interrupts, self._writes = state, folder, interrupts, writes
        self._every = read_count(options, "checkpoint_every", least=1)
        self._version = options.get("checkpoint_version")
        self._has_workers = options.get("target") not in (None, "threads")
        self._damaged: list[Path] = []
        self._digest_of = functools.cache(path_digest)
        self._latest, self._saved = self._read_latest(options.get("trust", False))
        self._not_before, self._until_end = 0.0, until_end

    def resume_from(self, schedule: Schedule) -> Cursor | None:
        """Refuse a checkpoint of another job."""
        state, saved, self._schedule = self._state, self._saved, schedule
        if any(isinstance(step, Merge | Rebatch) for step in state.plan.walk()):
            raise TypeError("A checkpoint cannot hold the batches that `merge` or `rebatch` has under way.")
        fingerprints = fingerprint_pipeline(state)
        self._pipeline = {name: each.digest for name, each in fingerprints.items()}
        for each in fingerprints.values():
            self._until_end.enter_context(each.ignoring_own_changes())
        self._files = FileRecorder(paths_in(fingerprints.values(), self._has_workers))
        for path in (saved or {}).get("files", ()):  # the rest of the run may not open it again
            self._files.add(path)
        self._until_end.enter_context(self._files.recording())
        if saved is None:
            return None
        cursor: Cursor = saved["cursor"]
        seeds = {} if schedule.seed is None else {"seed": cursor.seed}
        self._refuse_differences(saved["job"] | seeds, self._job() | dict.fromkeys(seeds, schedule.seed))
        self._refuse_changes(saved, fingerprints)
        assert state.dataset is not None
        iterator = BatchIterator(state.dataset.index.positions, schedule, replace(cursor))
        if iterator.total is not None and iterator.done > iterator.total:
            raise ValueError(
                f"The checkpoint {self._latest} is at step {iterator.done}, past this run's {iterator.total} steps. "
                "Ask for as many epochs or more, or use another folder."
            )
        return replace(cursor)

    def on_run_begin(self, run: RunInfo) -> None:
        self._iterator, self._last = run.iterator, run.iterator.done
        if self._saved is not None:
            set_run_state(self._state, self._saved | {"cursor": run.iterator.cursor})
            self._saved = None
        for path in self._damaged if self._writes else ():
            path.replace(path.with_suffix(".damaged"))
        self._next = run.iterator.next_multiple(self._every)

    def next_step(self) -> float:
        if self._interrupts:
            return self._iterator.done
        if not self._writes or (self._every is None and perf_counter() < self._not_before):
            return math.inf
        if self._iterator.done > self._next:  # it was too soon at that epoch's end, so wait for another
            at_end = self._iterator.done == self._iterator.previous_multiple(None)
            self._next = self._iterator.done if at_end else self._iterator.next_multiple(None)
        return self._next

    def on_step(self) -> None:
        self._save()
        if self._interrupts:
            self._interrupts.clear()
            raise KeyboardInterrupt

    def on_last_batch(self) -> None:
        self._save()  # before the final weights, which a longer run would not have taken

    def _save(self) -> None:
        """Write a checkpoint, unless this step has one, and remove the older ones."""
        done, state, start = self._iterator.done, self._state, perf_counter()
        if done == self._last or not self._writes:
            return
        content = {"job": self._job(), "pipeline": self._pipeline, "version": self._version, **get_run_state(state)}
        content["files"] = {path: self._digest_of(path) for path in self._files_read()}
        for name, saved in content["models"].items():
            saved["fingerprint"] = get_fingerprint(state.model(name), saved["state"])
        archive.write(self._folder / _NAME.format(done), "checkpoint", content, REGISTRY)
        for old in sorted(self._folder.glob(_PATTERN))[:-_KEPT]:
            old.unlink()
        self._last, self._not_before = done, start + (perf_counter() - start) / MAX_TIME_SHARE
        self._next = self._iterator.next_multiple(self._every)

    def _files_read(self) -> list[str]:
        """A file that the run has written, such as a log, decides nothing. Modules count by their fingerprint."""
        folder = self._folder.absolute()
        files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
        modules = {os.path.abspath(each) for each in files if isinstance(each, str)}  # noqa: PTH100
        return [
            path
            for path in sorted(self._files.read_and_written()[0])
            if str(Path(path).absolute()) not in modules and not Path(path).absolute().is_relative_to(folder)
        ]

    def _read_latest(self, trust: bool) -> tuple[Path | None, Any]:
        """The latest checkpoint that is whole."""
        errors = []
        for path in sorted(self._folder.glob(_PATTERN), reverse=True):
            try:
                content = archive.read(path, "checkpoint", REGISTRY, trust)
            except NewerFormatError:
                raise
            except FileFormatError as error:
                errors.append(error)
                self._damaged.append(path)
                continue
            for each in errors:
                warnings.warn(f"{each} The run goes on from {path.name}.", stacklevel=6)
            return path, content
        if errors:
            raise errors[0]
        return None, None

    def _job(self) -> dict[str, Any]:
        """How the run goes through its items, and which models it trains."""
        dataset, schedule = self._state.dataset, self._schedule
        assert dataset is not None
        positions = dataset.index.positions.astype("<i8")
        return {
            "the dataset's size": len(dataset),
            "the digest of its rows' numbers": hashlib.sha256(positions.data).hexdigest()[:12],
            **{name: getattr(schedule, name) for name in ("batch_size", "shuffle", "drop_last", "replace")},
            **{f"the digest of {name}": each for name, each in schedule.digests.items()},
            "the list of trained models": list(trained_models(self._state)),
            "the list of validations": [repr(each) for each in self._state.plan.validations],
            "the list of callbacks": [name for each in self._state.callbacks for name in each.settings()] or None,
        }

    def _refuse_changes(self, saved: Mapping[str, Any], fingerprints: Mapping[str, Fingerprint]) -> None:
        """Refuse other models and, unless `checkpoint_version` allows them, other code, data or files."""
        here: dict[str, str | None]
        there, here = dict(saved.get("pipeline", self._pipeline)), dict(self._pipeline)
        for path, then in saved.get("files", {}).items():
            there[f"the file {path}"], here[f"the file {path}"] = then, self._digest_of(path)
        for name, model in saved_models(self._state).items():
            if name in saved["models"] and (settings := saved["models"][name]["fingerprint"]):
                own = get_fingerprint(model, saved["models"][name]["state"])
                if _CODE in settings:
                    there[f"the code of {name!r}"], here[f"the code of {name!r}"] = settings[_CODE], own[_CODE]
                self._refuse_differences(settings, own | {_CODE: settings.get(_CODE)}, f"the model {name!r}: ")
        stored = [f"C({key!r}"[:-1] for key in saved["config"]]  # steps change these as they run
        changed = [
            name for name in there | here if there.get(name) != here.get(name) and not name.startswith(tuple(stored))
        ]
        version = saved.get("version") or digest(repr(there))
        if changed and self._version != version:
            incomparable = [
                each for name in changed if name in fingerprints for each in fingerprints[name].incomparable
            ]
            raise ValueError(
                f"The checkpoint {self._latest} may be of another run. It differs in "
                f"{', '.join(changed[:MAX_DIFFERENCES_SHOWN])}"
                + (f", where a {incomparable[0]} cannot be compared" if incomparable else "")
                + ". Use another folder, or delete this one to start again. If the change cannot affect the results, "
                f"pass checkpoint_version={version!r}."
            )

    def _refuse_differences(self, there: Mapping[str, Any], here: Mapping[str, Any], subject: str = "") -> None:
        # An option that one side lacks came with another version of a library. What holds it is still compared.
        keys = [key for key in {**there, **here} if "/" not in key or (key in there and key in here)]
        differences = [
            f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
            for key in keys
            if there.get(key) != here.get(key)
        ]
        if differences:
            listed = "; ".join(differences[:MAX_DIFFERENCES_SHOWN])
            raise ValueError(
                f"The checkpoint {self._latest} is of another run. It differs in {subject}{listed}. "
                "Use another folder, or delete this one to start again."
            )
