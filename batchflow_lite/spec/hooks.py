"""What is done with an epoch's losses or a model's results."""

from __future__ import annotations

import importlib
import io
import json
import pickle
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchflow_lite.data.table_sources import open_table
from batchflow_lite.display.plots import plot_lines
from batchflow_lite.errors import HookError, import_extra
from batchflow_lite.spec.log import Log
from batchflow_lite.spec.nodes import Node
from batchflow_lite.storage.files import atomic_write
from batchflow_lite.storage.pickles import read_plain_pickle
from batchflow_lite.tables.writing import as_json, writing

_PLOTS = ("loss_per_batch", "loss_per_time", "throughput_per_time")
_TABLES = ("csv", "tsv", "parquet", "jsonl", "xlsx")

#: The results of the model's outputs and, if the data has it, their truth.
Results = tuple[Any, Any]


class Hook(NamedTuple):
    kind: str
    node: Node
    #: Gives the function to call: with the `Log` after each epoch in `train`, and elsewhere with `Results`.
    prepare: Callable[[], Callable[[Any], Any]]
    #: The files that it writes, each with a test of whether one that exists was written by it, for these outputs.
    writes: Mapping[Any, Callable[..., bool]] = {}


def read_hooks(node: Node, is_training: bool) -> list[Hook]:
    kinds: dict[str, Callable[[Node], Hook]] = {"plot": _plot} if is_training else {"output": _output, "mnist": _mnist}
    kinds["python"] = lambda args: _python(args, is_training)
    return [kinds[kind](args) for kind, args in node.enabled_entries("hook", kinds)]


def read_destination(node: Node) -> list[Hook]:
    return [] if node.value is None else [_output(node)._replace(kind="destination")]


def _output(args: Node) -> Hook:
    args = args.with_keys("path", "format", short="path")
    path = args.get("path").path()
    suffix, named = path.suffix.lower().lstrip("."), ("json", *_TABLES)
    fmt = args.get("format").choice(("pkl", "pickle", *named), suffix if suffix in named else "pkl")

    def write(results: Results) -> Results:
        result, truth = results
        if fmt not in _TABLES:
            content = {"result": result} if truth is None else {"truth": truth, "result": result}
            with atomic_write(path) as draft:
                draft.write_bytes(json.dumps(as_json(content)).encode() if fmt == "json" else pickle.dumps(content))
        else:
            columns = {**result, **{f"{name} expected": each for name, each in (truth or {}).items()}}
            with writing(path, fmt) as add_rows:
                add_rows({name: np.asarray(each) for name, each in columns.items()})
        return results

    if (fmt in named or suffix in named) and suffix != fmt:
        raise args.get("path").expected(f"a path that ends in .{fmt}")
    return Hook("output", args, lambda: write, {path: _is_table_of if fmt in _TABLES else _holds_results})


def _is_table_of(path: Path, outputs: Sequence[str]) -> bool:
    return all(name.startswith(tuple(outputs)) for name in open_table(path, {"header": True}).columns)


def _holds_results(path: Path, outputs: Sequence[str]) -> bool:
    try:
        with path.open("rb") as file:
            content = json.load(file) if file.peek(1)[:1] == b"{" else read_plain_pickle(file, path)
    except (ValueError, RecursionError, HookError):
        return False
    return isinstance(content, dict) and "result" in content


def _mnist(args: Node) -> Hook:
    def report(results: Results) -> Results:
        result, truth = results
        for name in result if truth else ():
            true = truth[name].argmax(-1) if truth[name].shape[-1] > 1 else truth[name][..., 0]
            is_right = result[name].argmax(-1) == true
            print(f"{name:<10}{'right':>8}{'items':>8}{'accuracy':>10}")
            by_label = [(f"{each:g}", is_right[true == each]) for each in np.unique(true)]
            for label, marks in [*by_label, ("all", is_right)]:
                print(f"{label:<10}{marks.sum():>8}{marks.size:>8}{marks.mean():>10.1%}")
        return results

    return Hook("mnist", args.with_keys(), lambda: report)


def _plot(args: Node) -> Hook:
    args = args.with_keys(*_PLOTS, short="loss_per_batch")
    paths = {kind: path for kind in _PLOTS if (path := args.get(kind).path(None))}
    for kind, path in paths.items():
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise args.get(kind).expected("the path of a .png, .svg or .pdf file")
    if not paths:
        raise args.expected("a path")

    def draw(log: Log) -> None:
        for kind, path in paths.items():
            content, figure = io.BytesIO(), plot_lines(*_lines(log, kind))
            figure.savefig(content, format=path.suffix[1:].lower())
            import_extra("matplotlib.pyplot", "plot").close(figure)
            with atomic_write(path, durable=False) as draft:
                draft.write_bytes(content.getvalue())

    def prepare() -> Callable[[Log], None]:
        import_extra("matplotlib", "plot")
        return draw

    writes = dict.fromkeys(paths.values(), lambda path, outputs: b"Matplotlib" in path.read_bytes())
    return Hook("plot", args, prepare, writes)


def _lines(log: Log, kind: str) -> tuple[dict[str, tuple[Any, Any]], str, str]:
    batches, seconds = log.column("training_batches"), log.column("training_seconds")
    if kind == "throughput_per_time":
        speed = np.diff(batches, prepend=0) / np.diff(seconds, prepend=0)
        return {"training": (seconds, speed)}, "seconds", "batches a second"
    places = batches if kind == "loss_per_batch" else seconds
    lines = {part: (places, log.column(f"{part}_loss_total")) for part in ("training", "validation")}
    finite = {part: line for part, line in lines.items() if np.isfinite(line[1]).any()}
    return finite, "batch" if places is batches else "seconds", "loss"


def _python(args: Node, is_training: bool) -> Hook:
    parameters = args.plain() if isinstance(args.value, dict) else {}
    named = args.get("function") if isinstance(args.value, dict) else args
    source, _, name = named.string().rpartition(":")
    parameters.pop("function", None)
    if not source or not name.isidentifier():
        raise named.expected("a function such as hooks.py:report or package.module:report")

    def prepare() -> Callable[[Any], Any]:
        folder = Path(args.file).parent
        sys.path.append(str(folder))  # as for a script, so that the hook can import its neighbours
        with named.reporting(OSError, ImportError, SyntaxError):
            is_file = source.endswith(".py")
            names = runpy.run_path(str(folder / source)) if is_file else vars(importlib.import_module(source))
        named.check_name("function", name, [key for key, each in names.items() if callable(each)])

        def function(*given: Any) -> Any:
            try:
                return names[name](*given, **parameters)
            except Exception as error:
                raise HookError(f"The hook {name} of {args.file}, line {args.line}, failed.") from error

        def transform(results: Results) -> Results:
            changed = function(*results)
            return results if changed is None else changed if isinstance(changed, tuple) else (changed, results[1])

        return (lambda log: function(log.epochs, log.latest())) if is_training else transform

    return Hook("python", args, prepare)
