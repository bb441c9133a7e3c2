import argparse

from benchmarks.suites import SUITES

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the library beside its peers.")
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
chosen = parser.parse_args().suites or list(SUITES)
if unknown := set(chosen) - set(SUITES):
    parser.error(f"unknown suite {min(unknown)!r}")
for name in chosen:
    print(f"\n## {name}", flush=True)
    SUITES[name]()
