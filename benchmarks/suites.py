"""The comparisons. Each prints Markdown tables, with its ratios beside their targets."""

import compileall
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import batchflow_lite
from benchmarks import cars
from benchmarks.contenders.interfaces import CASES
from benchmarks.contenders.loaders import BATCH_SIZE, ITEMS
from benchmarks.report import printed, table, verdict
from benchmarks.timing import COLD_UNITS, measure, seconds
from benchmarks.workloads import SMALL, WORKLOADS


def _tuned_keras(name, backend):
    steps = min(64, WORKLOADS[name].epoch_steps)
    choices = [{"jit_compile": True, "steps_per_execution": steps}]
    choices.append(
        {"jit_compile": False, "steps_per_execution": steps} if backend == "tensorflow" else {"jit_compile": True}
    )
    return min((measure("keras_fit.fit", name, each, backend=backend) for each in choices), key=lambda each: each.warm)


def _train(workloads, extras):
    """Warm µs for each step, for every workload and contender."""
    timings = {
        name: {
            "ours": measure("ours.run", name),
            "Keras fit": measure("keras_fit.fit", name, {}),
            "Keras tuned": _tuned_keras(name, "tensorflow"),
            "Keras on JAX, tuned": _tuned_keras(name, "jax"),
            "PyTorch loop": measure("torch_loop.loop", name),
            **{title: measure(contender, name, *args) for title, (contender, *args) in extras.items()},
        }
        for name in workloads
    }
    warm = {
        name: {title: timing.warm / workloads[name].epoch_steps * 1e6 for title, timing in row.items()}
        for name, row in timings.items()
    }
    table("warm, µs a step", warm)
    table(
        "cold, seconds for ten epochs", {n: {title: t.cold for title, t in row.items()} for n, row in timings.items()}
    )
    first_runs = [row["Keras fit"].cold / row["ours"].cold for row in timings.values()]
    verdict("a first run against Keras fit, worst case", min(first_runs), least=1)
    return list(warm.values())


def _against_peers(rows):
    peers = ("Keras tuned", "Keras on JAX, tuned", "PyTorch loop")
    return geometric_mean(min(row[peer] for peer in peers) / row["ours"] for row in rows)


def small():
    rows = _train(SMALL, {"JAX scan": ("jax_scan.scan",), "ours, with an action": ("ours.run", True)})
    verdict("against Keras fit, worst case", min(row["Keras fit"] / row["ours"] for row in rows), least=20)
    verdict("against the fastest tuned peer, geometric mean", _against_peers(rows), least=3)
    verdict("our time over the JAX scan's", geometric_mean(row["ours"] / row["JAX scan"] for row in rows), most=1.5)
    with_action = min(row["Keras fit"] / row["ours, with an action"] for row in rows)
    verdict("with a NumPy action, against Keras fit, worst case", with_action, least=15)


def unfused():
    contenders = {"next_batch": "ours.next_batch", "train_on_batch": "keras_fit.train_on_batch"}
    rows = {
        name: {title: measure(each, name).warm / workload.epoch_steps * 1e6 for title, each in contenders.items()}
        for name, workload in SMALL.items()
    }
    table("warm, µs a step", rows)
    verdict("worst case", min(row["train_on_batch"] / row["next_batch"] for row in rows.values()), least=3)


def validation():
    contenders = {
        "ours": ("ours.validated",),
        "ours, with checkpoints": ("ours.validated", True),
        "Keras fit": ("keras_fit.validated",),
    }
    timings = {title: measure(*each) for title, each in contenders.items()}
    cold = {title: each.cold for title, each in timings.items()}
    table("seconds for 50 epochs", {"cold": cold, "warm": {title: t.warm * COLD_UNITS for title, t in timings.items()}})
    verdict("a first run against Keras fit", cold["Keras fit"] / cold["ours"], least=5)


def memory():
    rows = {}
    for name, with_action in {"built-in steps": False, "with an action": True}.items():
        peaks = printed(f"ours.memory({with_action})")
        rows[name] = dict(zip(("100,000 steps", "a million more"), peaks, strict=True))
    table("peak MiB", rows)
    verdict("growth, worst case", max(row["a million more"] / row["100,000 steps"] for row in rows.values()), most=1.02)


def tables():
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "cars.csv"))
        cars.write_csv(path)
        jobs = {side: measure(f"tables_{side}.whole_job", path).cold for side in ("ours", "peers")}
        steps = {side: measure(f"tables_{side}.training", path).warm / cars.EPOCH_STEPS * 1e6 for side in jobs}
        rows = {side: measure(f"tables_{side}.one_row", path).warm * 1e6 for side in jobs}
        reads = {side: measure(f"tables_{side}.reading", path).warm * 1e3 for side in jobs}
    titles = "from CSV to a saved predictor, seconds", "training, µs a step", "one raw row, µs", "reading the CSV, ms"
    table("used cars", dict(zip(titles, (jobs, steps, rows, reads), strict=True)))
    verdict("the whole job", jobs["peers"] / jobs["ours"], least=3)
    verdict("transforms in the pipeline, against Keras fit on prepared data", steps["peers"] / steps["ours"], least=15)
    verdict("one raw row", rows["peers"] / rows["ours"], least=10)


def reading():
    from benchmarks.contenders import reading as readers

    rows = {}
    for (name, frame), suffix, count in itertools.product(readers.tables().items(), readers.FORMATS, (10**5, 10**6)):
        with tempfile.TemporaryDirectory() as folder:
            path, small = Path(folder, f"table{suffix}"), Path(folder, f"small{suffix}")
            readers.write(frame, count, path)
            readers.write(frame, 1000, small)
            (ours, our_peak), (pandas, peak) = (
                printed(f"reading.measure({side!r}, {str(path)!r}, {str(small)!r})") for side in ("ours", "pandas")
            )
        figures = {"ours, ms": ours, "pandas, ms": pandas, "ours, MiB": our_peak, "pandas, MiB": peak}
        rows[f"{name}{suffix}, {count:,} rows"] = figures
    table("reading a file", rows)
    for title, row in rows.items():
        verdict(f"{title}, our time", row["ours, ms"] / row["pandas, ms"], most=1.25 if "parquet" in title else 1)
        verdict(f"{title}, our memory", row["ours, MiB"] / row["pandas, MiB"], most=1.5)


def large_tables():
    # Arrow's allocator would reserve 1 GiB that it never touches, and the cap would count that.
    os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "64MiB")
    rows = {}
    for share in (0.1, 1):
        with tempfile.TemporaryDirectory() as folder:
            printed(f"tables_ours.write_large({folder!r}, {share})")
            figures = printed(f"tables_ours.train_under_cap({folder!r})")
        rows[f"{figures[0]:,.0f} rows"] = dict(
            zip(("table, MiB", "heap cap, MiB", "seconds"), figures[1:], strict=True)
        )
    table("convert, fit and one shuffled epoch", rows)
    tenth, whole = rows.values()
    verdict("the table over the cap", whole["table, MiB"] / whole["heap cap, MiB"], least=4)
    verdict("the time for ten times the rows", whole["seconds"] / tenth["seconds"], most=12)


def batches():
    contenders = {"ours": "ours", "DataLoader": "data_loader", "tf.data": "tf_data", "Grain": "grain"}
    row = {title: measure(f"loaders.{each}").warm * BATCH_SIZE / ITEMS * 1e6 for title, each in contenders.items()}
    table("warm, µs a batch", {f"{BATCH_SIZE} shuffled rows": row})
    ours = row.pop("ours")
    verdict("against the fastest peer", min(row.values()) / ours, least=4)


def images():
    def per_image(contender, *args):
        return measure(f"images.{contender}", *args).warm * 1e6

    rows = {
        title: {
            "ours": per_image("augment_ours", resizes),
            "tf.data": per_image("augment_tf_data", resizes, False),
            "DataLoader": per_image("augment_data_loader", resizes, 2),
            "tf.data, by hand": per_image("augment_tf_data", resizes, True),
            "DataLoader, by hand": per_image("augment_data_loader", resizes, 0),
        }
        for title, resizes in {"crop, flip, scale to floats": False, "the same, and resize": True}.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        printed(f"images.write_photos({folder!r})")
        rows["decode and resize JPEG files"] = {"ours": per_image("decode_ours", folder)} | {
            f"{title}{', by hand' * reduces}": per_image(contender, folder, reduces)
            for reduces in (False, True)
            for title, contender in {"tf.data": "decode_tf_data", "DataLoader": "decode_data_loader"}.items()
        }
    table("warm, µs an image", rows)
    for (title, row), target in zip(rows.items(), (5, 5, 1.5), strict=True):
        ours = row.pop("ours")
        verdict(f"{title}, against the faster peer", min(row["tf.data"], row["DataLoader"]) / ours, least=target)
        verdict("and against the fastest tuned by hand", min(row.values()) / ours, least=target)


def processes():
    row = {
        title: measure("workers.python_action", depth).cold
        for title, depth in {"serial": 0, "two processes": 2}.items()
    }
    table("seconds, the workers' start included", {"a pure-Python action": row})
    verdict("two processes", row["serial"] / row["two processes"], least=1.7)


def fashion():
    accuracy, spent = printed("images.fashion()")
    table("Fashion-MNIST", {"a CNN with augmentation": {"test accuracy, %": accuracy * 100, "seconds": spent}})
    verdict("the accuracy over 90%", accuracy / 0.9, least=1)


def command():
    timings = {"ours": measure("sine.ours"), "Keras fit": measure("sine.keras_fit")}
    warm, cold = ({title: each[part] for title, each in timings.items()} for part in (1, 0))
    table(
        "Kur's tutorial",
        {
            "warm, ms an epoch": {title: each * 1e3 for title, each in warm.items()},
            "cold, seconds for ten epochs": cold,
        },
    )
    verdict("a warm epoch", warm["Keras fit"] / warm["ours"], least=10)


def sweep():
    row = {
        title: printed(f"sweeps.timed({side!r})")[0] for title, side in {"ours": "ours", "Keras fit": "keras"}.items()
    }
    table("seconds, start-up included", {"24 trials in two processes": row})
    verdict("the sweep", row["Keras fit"] / row["ours"], least=10)


def ray():
    start, each_batch, here, there = printed("workers.ray_costs()")
    figures = {
        "starting a local Ray and two actors, s": start,
        "a small batch's round trip, ms": each_batch * 1e3,
        "a pure-Python job here, s": here,
        "the same on two running actors, s": there,
    }
    table("Ray", {title: {"measured": each} for title, each in figures.items()})
    print(f"- with its start, Ray pays from a job of about {start / (1 - there / here):.0f} s")


def interfaces():
    print("\n| interface | peer | size | ours, ms | ratio | at a tenth | our growth | peak MiB | the peer's | target |")
    print(f"|{' --- |' * 10}")
    for title, (peer, size, target, _) in CASES.items():
        if re.search(os.environ.get("ONLY", ""), title):
            ours_tenth, _, theirs_tenth, _, ours, peak, theirs, their_peak = printed(f"interfaces.measure({title!r})")
            ratios = f"{theirs / ours:.2f}× | {theirs_tenth / ours_tenth:.2f}× | {ours / ours_tenth:.1f}"
            peaks = f"{peak:.0f} | {their_peak:.0f}"
            verdict = f"{target}×{', missed' * (min(theirs / ours, theirs_tenth / ours_tenth) < target)}"
            print(
                f"| {title} | {peer} | {size:,} | {ours * 1e3:.4g} | {ratios} | {peaks} | {verdict} |",
                flush=True,
            )


def imports():
    def cost(code):
        return statistics.median(seconds(subprocess.check_call, [sys.executable, "-c", code]) for _ in range(21))

    compileall.compile_dir(Path(batchflow_lite.__file__).parent, quiet=1)  # as an installation does
    start_up = cost("pass")
    row = {name: (cost(f"import {name}") - start_up) * 1e3 for name in ("batchflow_lite", "numpy")}
    table("ms", {"import": row})
    verdict("our time over NumPy's", row["batchflow_lite"] / row["numpy"], most=2)
