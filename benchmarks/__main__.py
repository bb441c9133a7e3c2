import argparse
import importlib

#: The suites of each module, which is imported only if one of them runs.
MODULES = {
    "models": "architectures many_models",
    "suites": "small unfused validation memory tables reading large_tables batches images processes fashion command "
    "sweep ray interfaces imports",
    "own_step": "own_step",
    "recipes": "callbacks metrics",
    "pytorch": "pytorch augmentation",
    "sources": "sources sources_memory",
    "text": "text",
}
SUITES = {name: module for module, names in MODULES.items() for name in names.split()}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the library beside its peers.")
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
chosen = parser.parse_args().suites or list(SUITES)
if unknown := set(chosen) - set(SUITES):
    parser.error(f"unknown suite {min(unknown)!r}")
for name in chosen:
    print(f"\n## {name}", flush=True)
    getattr(importlib.import_module(f"benchmarks.{SUITES[name]}"), name)()
