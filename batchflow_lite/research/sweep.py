"""`Research`: a trial for each config of a domain, with results that outlive the process."""

from __future__ import annotations

import inspect
import json
import os
import traceback
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.display.html import Table, card, counted
from batchflow_lite.display.plots import plot_trials
from batchflow_lite.display.progress import Bar
from batchflow_lite.errors import check_names, import_extra
from batchflow_lite.fingerprint import Fingerprint, fingerprint
from batchflow_lite.opened_files import paths_in
from batchflow_lite.pipeline.serialization import fingerprints  # noqa: F401  # it says how datasets and steps are fingerprinted
from batchflow_lite.references import is_user_code
from batchflow_lite.research.table import as_frame
from batchflow_lite.research.trial_files import OpenedFiles, changed_files
from batchflow_lite.research.trials import Trial, TrialResult, run_trials
from batchflow_lite.rng import derive_seed, digest
from batchflow_lite.storage import archive
from batchflow_lite.storage.codec import Registry
from batchflow_lite.storage.files import lock_directory

_REPEATS = ("fold", "repeat", "seed")


class _Record(NamedTuple):
    #: As JSON, for a reader of the file.
    config: str
    #: The fingerprint of the trial function, or the `version` that stood for it.
    function: str
    results: dict[str, Any]
    seconds: float | None
    error: str | None
    traceback: str | None
    #: `None` if they were not recorded, as in version 1 of the format.
    files: OpenedFiles | None = None


class Research:
    """Runs `trial(config)`, which returns a dict of results, for each config of a domain.

    Args:
        trial: The function.
        domain: A `Domain`, or any configs.
        path: A folder for the results. With one, a later run skips the trials that have succeeded.
        seed: With each config, it gives that trial's `config['seed']`, unless the config has one.
        version: A name for the trial's code, in place of its fingerprint. Keep it to keep the results after an edit.

    Examples:
        >>> from batchflow_lite.research import Domain, Research
        >>> Research(lambda config: {"area": config["side"] ** 2}, Domain(side=[2, 3])).run()["area"].tolist()
        [4, 9]
    """

    def __init__(
        self,
        trial: Trial,
        domain: Iterable[Mapping[str, Any]],
        path: str | os.PathLike[str] | None = None,
        seed: int = 0,
        version: str | None = None,
    ) -> None:
        if not callable(trial) or isinstance(domain, Mapping):
            raise TypeError("Expected a function and then a domain, as in Research(trial, Domain(units=[8, 16])).")
        import_extra("pandas", "research")
        self.trial, self.version = trial, version
        self.path = None if path is None else Path(path).expanduser().absolute()
        self._configs: dict[str, Config] = {}
        for config in map(Config, domain):
            config.setdefault("seed", derive_seed(seed, describe_config(config.flatten())))
            self._configs[digest(describe_config(config.flatten()))] = config
        self._records: dict[str, _Record] = {}

    def run(
        self,
        workers: int | None = None,
        target: str | None = None,
        *,
        time_limit: float | None = None,
        bar: bool = False,
    ) -> Any:
        """Run the trials that have not succeeded yet. Failures are recorded, with one warning.

        Args:
            workers: How many trials run at once. With a `target`, the default is one for each core.
            target: `'serial'`, `'processes'` or `'ray'`. The default is the first, or with `workers` the second.
            time_limit: The seconds after which a trial is stopped.
            bar: Show a progress bar.

        Returns:
            The DataFrame `results`.
        """
        code = Fingerprint(self.trial if self.version is None else None)
        function = code.digest if self.version is None else str(self.version)
        with nullcontext() if self.path is None else lock_directory(self.path), code.ignoring_own_changes():
            self._read()
            self._refuse_other_results(function, code.incomparable)
            keys = [key for key in self._configs if key not in self._records or self._records[key].error]
            done = len(self._configs) - len(keys)
            logs: dict[str, float] = {}
            shown = Bar(len(self._configs), done, logs, unit="trial") if bar else None
            configs = [self._configs[key] for key in keys]
            outcomes = run_trials(self.trial, configs, workers, target, time_limit, self._paths_in(code))
            try:
                with closing(outcomes):
                    for number, outcome in outcomes:
                        self._record(keys[number], function, outcome)
                        done += 1
                        logs |= {"failed": logs.get("failed", 0) + 1} if outcome.error else {}
                        if shown is not None:
                            shown.show(done)
            finally:
                if shown is not None:
                    shown.close(done, complete=False)
        if failures := list(self.failures.values()):
            count = f"{len(failures)} of {len(self._configs)} trials failed"
            warnings.warn(f"{count}; see the column 'error', and `failures`. The first:\n{failures[0]}", stacklevel=2)
        return self.results

    @property
    def results(self) -> Any:
        """A pandas DataFrame with a row for each trial that has ended: its config, results, `seconds` and `error`."""
        self._read()
        ended = self._ended()
        rows = [
            (self._configs[key].flatten(), each.results, {"seconds": each.seconds, "error": each.error})
            for key, each in ended.values()
        ]
        return as_frame(rows, list(ended))

    @property
    def failures(self) -> dict[int, str]:
        """The traceback of each trial that failed, by its row in `results`."""
        return {row: each.traceback for row, (_, each) in self._ended().items() if each.traceback}

    def plot(self, y: str | None = None, x: str | None = None, by: str | None = None) -> Any:
        """Plot a result against a key of the config.

        Args:
            y: The result. By default, the first.
            x: The key. By default, the first that varies, other than `fold` and `repeat`.
            by: Another key, with a line of means for each of its values. By default, the next that varies.

        Returns:
            A matplotlib figure.
        """
        table = self.results
        table = table[table.error.isna()]
        if table.empty:
            raise ValueError("No trial has succeeded yet, so there is nothing to plot.")
        check_names("column", [each for each in (y, x, by) if each is not None], table.columns)
        keys = dict.fromkeys(key for each in self._configs.values() for key in each.flatten())
        scores = (name for name in table.select_dtypes("number") if name not in keys)
        varying = [key for key in keys if key not in (*_REPEATS, x, by) and table[key].astype(str).nunique() > 1]
        x = x or (varying.pop(0) if varying else next(iter(keys)))
        by = by or next((key for key in varying if table[key].astype(str).nunique() <= 8), None)
        y = y or next(scores)
        groups = [("", table)] if by is None else table.groupby(table[by].astype(str), sort=False)
        lines = {f"{by} = {name}" if by else y: (list(part[x]), list(part[y])) for name, part in groups}
        return plot_trials(lines, x, y)

    def __repr__(self) -> str:
        ended, failed = len(self._ended()), len(self.failures)
        trials = counted(len(self._configs), "trial", "trials")
        return f"<Research of {trials}: {ended - failed} succeeded, {failed} failed>"

    def _repr_html_(self) -> str:
        table = self.results
        rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
        summary = repr(self).removeprefix("<Research ").removesuffix(">")
        return card("Research", summary, Table("Trials", list(table.columns), rows))

    def _ended(self) -> dict[int, tuple[str, _Record]]:
        return {row: (key, self._records[key]) for row, key in enumerate(self._configs) if key in self._records}

    def _paths_in(self, code: Fingerprint) -> list[str]:
        """The files that trials may read unseen, other than the sweep's own results."""
        paths = paths_in([code, Fingerprint(list(self._configs.values()))])
        own = None if self.path is None else self.path.resolve()
        return [each for each in paths if own is None or not Path(each).is_relative_to(own)]

    def _read(self) -> None:
        for file in self.path.glob("*.trial") if self.path is not None else ():
            if file.stem not in self._records or self._records[file.stem].error:
                self._records[file.stem] = _Record(**archive.read(file, "trial", Registry(), trust=False))

    def _refuse_other_results(self, function: str, incomparable: list[str]) -> None:
        succeeded = [each for each in self._records.values() if each.error is None]
        others = {each.function for each in succeeded} - {function}
        if others and incomparable:
            cause = f"it uses a {incomparable[0]}, which cannot be compared"
        elif others:
            cause = "its code has changed, or something that it uses, or Python's version"
        elif self.version is not None:
            return
        elif any(each.files is None for each in succeeded):
            cause = "there is no record of which files it read"
        elif changed := changed_files([each.files for each in succeeded if each.files is not None]):
            cause = f"it read {changed[0]}, which has changed"
        else:
            return
        raise ValueError(
            f"The results in {self.path or 'this Research'} may come from a different trial function: {cause}. "
            "Use another `path`, or delete that one. "
            f"If the change cannot affect the results, pass version={min(others, default=function)!r}."
        )

    def _record(self, key: str, function: str, outcome: TrialResult) -> None:
        error = outcome.error
        summary = None if error is None else f"{type(error).__name__}: {error}"
        trace = None if error is None else "".join(traceback.format_exception(error))
        config = describe_config(self._configs[key].flatten())
        record = _Record(config, function, outcome.results, outcome.seconds, summary, trace, outcome.files)
        self._records[key] = record
        if self.path is not None:
            archive.write(self.path / f"{key}.trial", "trial", record._asdict(), Registry())


def describe_config(config: Mapping[str, Any]) -> str:
    """A config as JSON, whatever the order of its keys."""

    def name(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.ndarray | np.generic | PurePath):
            return value.as_posix() if isinstance(value, PurePath) else value.tolist()
        if hasattr(value, "__qualname__") and not inspect.ismethod(value):
            return f"{value.__qualname__} {fingerprint(value) if is_user_code(value) else ''}"
        raise TypeError(
            f"A config cannot hold {type(value).__name__} objects, which a later run could not recognise. "
            "Use numbers, strings, lists, functions or classes, and make the object in the trial."
        )

    return json.dumps(dict(config), default=name, sort_keys=True)
