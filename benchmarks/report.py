"""Getting a contender's figures, and printing them as Markdown."""

import os
import subprocess
import sys


def table(title, rows):
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, row in rows.items():
        cells = (f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in row.values())
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def verdict(claim, ratio, least=0.0, most=float("inf")):
    target = f"at least {least}×" if least else f"at most {most}×"
    print(f"- {claim}: {ratio:.2f}× (target: {target}{'' if least <= ratio <= most else ', MISSED'})", flush=True)


def printed(call, backend="tensorflow"):
    """The numbers that a contender's function prints, in a process of its own."""
    environment = os.environ | {"KERAS_BACKEND": backend}
    code = f"from benchmarks.contenders import {call.partition('.')[0]}; {call}"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{call} failed:\n{result.stderr}")
    return [float(each) for each in result.stdout.split()]
