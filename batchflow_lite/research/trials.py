"""Running trials, here or in workers, each to a result or an error."""

from __future__ import annotations

import copy
import functools
import random
import traceback
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.errors import check_names
from batchflow_lite.parallel.executor import Executor, max_workers
from batchflow_lite.research.trial_files import OpenedFiles, recording_files
from batchflow_lite.rng import seeds_from

Trial = Callable[[Config], Mapping[str, Any]]


class TrialResult(NamedTuple):
    results: dict[str, Any]
    seconds: float | None
    error: BaseException | None
    files: OpenedFiles | None = None


def run_trials(
    trial: Trial,
    configs: Sequence[Config],
    workers: int | None,
    target: str | None,
    time_limit: float | None,
    strings: Collection[str] | None = None,
) -> Generator[tuple[int, TrialResult], None, None]:
    """The number of each config with its outcome, as they end. Given the trial's `strings`, its files are recorded."""
    check_names("target", [] if target is None else [target], ("serial", "processes", "mpc", "ray"))
    if workers is not None and workers < 1:
        raise ValueError(f"Expected at least one worker, found {workers}.")
    if target == "serial" and time_limit is not None:
        raise ValueError("A time limit needs a worker that can be stopped: give target='processes'.")
    if target == "serial" or (target is None and workers in (None, 1) and time_limit is None):
        yield from enumerate(_attempt(trial, strings, config) for config in configs)
    elif configs:
        workers = workers or (1 if target is None else max_workers(target))
        executor = Executor(target or "processes", min(workers, len(configs)), time_limit, copies_state=True)
        attempt, tasks = functools.partial(_attempt, trial, strings), {}
        try:
            tasks.update({executor.submit(attempt, config): number for number, config in enumerate(configs)})
            for task in as_completed(tasks):
                yield tasks[task], TrialResult({}, None, task.exception()) if task.exception() else task.result()  # type: ignore[index]
        finally:
            for each in tasks:
                each.drop()
            executor.close()


def _attempt(trial: Trial, strings: Collection[str] | None, config: Config) -> TrialResult:
    start, settings = perf_counter(), map(str, config.flatten().values())
    try:
        with (
            nullcontext() if strings is None else recording_files([*strings, *settings]) as files,
            _seeded(config["seed"]),
        ):
            results = _plain_results(trial(Config(copy.deepcopy(config.flatten()))), config)
    except (Exception, SystemExit) as error:
        traceback.clear_frames(error.__traceback__)  # which would keep its models in memory
        return TrialResult({}, perf_counter() - start, error)
    return TrialResult(results, perf_counter() - start, None, files)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A trial that uses the global generators must not depend on the trials before it either."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    try:
        with seeds_from(seed):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002


def _plain_results(results: Any, config: Config) -> dict[str, Any]:
    if not isinstance(results, Mapping):
        raise TypeError(
            f"A trial must return a dict of results, such as {{'accuracy': 0.9}}, not {type(results).__name__}."
        )
    flat = {str(name): _plain(name, value) for name, value in Config(results).flatten().items()}
    given = config.flatten()
    for name in flat.keys() & {*given, "seconds", "error"}:
        if name not in given or not np.array_equal(flat.pop(name), given[name]):
            raise ValueError(f"A result cannot be called {name!r}: the table has that column already.")
    return flat


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(name, each) for each in value]
    if hasattr(value, "__array__") and not (array := np.asarray(value)).dtype.hasobject:
        return array if array.ndim else array.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"Results are numbers, strings, lists and arrays, but {name!r} holds a {type(value).__name__}.")
