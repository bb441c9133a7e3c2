"""Networks of many kinds, trained by each contender in turn."""

import os
import re
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.architectures import ARCHITECTURES, HELD_OUT, STEPS
from benchmarks.report import printed, table, verdict

#: Each with its function and its Keras backend.
CONTENDERS = {
    "ours": ("ours", "tensorflow"),
    "fit": ("fit", "tensorflow"),
    "JAX": ("fit", "jax"),
    "PyTorch": ("pytorch", "torch"),
}


class Figures(NamedTuple):
    first_epoch: float
    step: float
    prediction: float
    memory: float

    @property
    def job(self):
        """The seconds for 200 steps."""
        return self.first_epoch + (200 - STEPS) * self.step / 1e3


def architectures():
    """`ONLY` is a pattern for the names to run, and `CHART` a file to draw the warm steps in."""
    rows = {}
    for name in filter(re.compile(os.environ.get("ONLY", "")).search, ARCHITECTURES):
        rows[name] = {
            title: Figures(*printed(f"architectures.measure(architectures.{function}, {name!r})", backend))
            for title, (function, backend) in CONTENDERS.items()
        }
        print(f"{name}: {rows[name]}", flush=True)
    report(rows)


def report(rows):
    for field, title in zip(
        Figures._fields, ("first epoch, s", "warm step, ms", "prediction, ms", "peak MiB"), strict=True
    ):
        table(title, {name: {side: getattr(each, field) for side, each in row.items()} for name, row in rows.items()})

    def over_fit(field):
        return [getattr(row["ours"], field) / getattr(row["fit"], field) for row in rows.values()]

    gains = {
        name: min(each.step for side, each in row.items() if side != "ours") / row["ours"].step
        for name, row in rows.items()
    }
    verdict("a warm step against the fastest peer, geometric mean", geometric_mean(gains.values()), least=1.3)
    if held_out := [gain for name, gain in gains.items() if name in HELD_OUT]:
        verdict("the same for the networks that were held out", geometric_mean(held_out), least=1.3)
    verdict("the worst case", min(gains.values()), least=0.9)
    verdict("a warm step against fit, worst case", 1 / max(over_fit("step")), least=1.5)
    verdict("prediction against Keras, worst case", 1 / max(over_fit("prediction")), least=1.5)
    verdict("our first epoch over fit's, worst case", max(over_fit("first_epoch")), most=1.5)
    verdict("our 200 steps over fit's, worst case", max(over_fit("job")), most=1)
    verdict("our peak memory over fit's, worst case", max(over_fit("memory")), most=1.25)
    if "CHART" in os.environ:
        _draw(rows, os.environ["CHART"])


def many_models():
    """The memory that a process keeps for each model of another shape that it has trained."""
    kept = {side: printed(f"architectures.many_models(architectures.{side})")[0] for side in ("ours", "fit")}
    table("MiB kept", {"for each of 40 small models": kept})


def _draw(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((7, 0.24 * len(rows) + 1.2), layout="constrained")
    axes, names = figure.subplots(), [name + " *" * (name in HELD_OUT) for name in rows]
    styles = {"ours": ("batchflow_lite", "o"), "PyTorch": ("PyTorch loop", "x"), "JAX": ("Keras on JAX", "+")}
    for side, (label, marker) in styles.items():
        gains = [row["fit"].step / row[side].step for row in rows.values()]
        axes.plot(gains, names, marker, label=label, zorder=3 if side == "ours" else 2)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="Training speed relative to Keras fit (* held out from tuning)", ylim=(len(rows), -1))
    axes.set_xticks([0.2, 0.5, 1, 2, 5, 10, 20])
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=90)
