"""Timing one contender in a process of its own."""

import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

COLD_UNITS = 10
_WARM_SECONDS = 0.7
_WARM_RUNS = 3


class Timing(NamedTuple):
    #: Seconds to set up and do the first ten units (such as epochs), imports aside.
    cold: float
    #: Seconds for each unit afterwards: the median of three runs.
    warm: float


def measure(contender: str, *args, backend: str = "tensorflow") -> Timing:
    """Time `module.function(*args)`, which sets a job up and returns a function that does so many units of it."""
    environment = os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, "-m", __name__, contender, json.dumps(args)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{contender}{args} failed:\n{result.stderr}")
    return Timing(*json.loads(result.stdout.splitlines()[-1]))


def seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _work(contender: str, args: list) -> Timing:
    module, name = contender.rsplit(".", 1)
    set_up = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)
    start = time.perf_counter()
    do = set_up(*args)
    do(COLD_UNITS)
    cold = time.perf_counter() - start
    if getattr(do, "is_cold_only", False):
        return Timing(cold, math.nan)
    units = getattr(do, "multiple", 1)
    while (spent := seconds(do, units)) < _WARM_SECONDS / 4:
        units *= 4
    units *= max(1, round(_WARM_SECONDS / spent))
    return Timing(cold, statistics.median(seconds(do, units) for _ in range(_WARM_RUNS)) / units)


if __name__ == "__main__":
    print(json.dumps(_work(sys.argv[1], json.loads(sys.argv[2]))))
