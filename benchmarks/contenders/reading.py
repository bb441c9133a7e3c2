"""Reading a table's file, with us and with pandas' defaults."""

import functools
import os
import statistics
from pathlib import Path

import numpy as np
import pandas as pd

from batchflow_lite import Dataset
from benchmarks import cars
from benchmarks.timing import seconds

_PANDAS = {".csv": pd.read_csv, ".jsonl": functools.partial(pd.read_json, lines=True), ".parquet": pd.read_parquet}
FORMATS = tuple(_PANDAS)


def tables():
    """The CSV files that TABLES_CSV lists, or else generated tables: one mixed, one mostly text, one of numbers."""
    if "TABLES_CSV" in os.environ:
        return {Path(each).stem: pd.read_csv(each) for each in os.environ["TABLES_CSV"].split(os.pathsep)}
    random, rows = np.random.default_rng(0), 10_000
    answers = {f"answer{n}": random.choice(["Yes", "No", "No such service"], rows) for n in range(17)}
    counts = {f"count{n}": random.integers(-20, 2000, rows) for n in range(8)}
    levels = {f"level{n}": random.normal(500, 200, rows).round(2) for n in range(4)}
    levels["level0"][random.random(rows) < 0.05] = np.nan
    ids = [f"{each:04}-ABCDE" for each in range(rows)]
    return {
        "cars": cars.generate(),
        "customers": pd.DataFrame({"id": ids, **answers, "months": counts["count0"], "charge": levels["level1"]}),
        "weather": pd.DataFrame({**counts, **levels, "wind": random.choice(["NW", "NE", "SE"], rows)}),
    }


def write(frame, rows, path):
    """Write a table, repeated to so many rows."""
    frame = frame.iloc[np.arange(rows) % len(frame)].reset_index(drop=True)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)


def _mebibytes(key):
    (line,) = (each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith(key))
    return int(line.split()[1]) / 1024


def measure(side, path, small):
    """Print the milliseconds of a read, and the MiB that the first adds at its peak. `small` loads the libraries."""
    read = Dataset.from_table if side == "ours" else _PANDAS[Path(path).suffix]
    read(small)
    before = _mebibytes("VmRSS")
    first = seconds(read, path)
    peak = _mebibytes("VmHWM") - before
    print(statistics.median(seconds(read, path) for _ in range(3 if first > 0.5 else 9)) * 1e3, peak)
