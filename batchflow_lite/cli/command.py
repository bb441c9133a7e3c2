"""The `batchflow-lite` command."""

from __future__ import annotations

import argparse
import ast
import logging
import sys
from collections.abc import Sequence
from typing import Any

from batchflow_lite.errors import DivergenceError, HookError, TableError

_COMMANDS = {
    "train": "train the model, resuming from its saved weights and log",
    "test": "print the loss on the test data",
    "evaluate": "write the model's results for the evaluation data",
    "build": "check the file, and print the model",
    "dump": "print the file with its includes, expressions and loops written out",
}
_BAD_INPUT, _FAILED, _INTERRUPTED = 2, 1, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if arguments.verbose:
        logging.getLogger("batchflow_lite").addHandler(logging.StreamHandler())
        logging.getLogger("batchflow_lite").setLevel(logging.DEBUG)
    try:
        _predict(arguments) if arguments.command == "predict" else _run_job(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if arguments.verbose or isinstance(error, HookError):
            raise
        message = str(error).replace("pass trust=True", "give --trust")
        if isinstance(error, TableError):
            message += " (Here such an option is written as --read name=value.)"
        print(f"error: {message}", file=sys.stderr)
        return _FAILED if isinstance(error, DivergenceError) else _BAD_INPUT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="batchflow-lite", description="Train and use a model from a Kur file.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.add_argument("file", help="a YAML or JSON file in Kur's format")
        command.add_argument("--seed", type=int, help="fix the initial weights, the order and dropout")
        _add_common(command, "run the file's Python hooks, and let it write anywhere")
    purpose = "run a saved pipeline on a table"
    command = commands.add_parser("predict", help=purpose, description=f"{purpose.capitalize()}.")
    command.add_argument("saved_file", help="a pipeline from batchflow_lite.save")
    command.add_argument("table", help="a CSV, TSV, Parquet, JSON Lines or xlsx file")
    command.add_argument("-o", "--output", required=True, help="the table to write: the same rows, with the results")
    about = "an option for reading the table, such as decimal=,"
    command.add_argument("--read", action="append", default=[], type=_option, metavar="NAME=VALUE", help=about)
    _add_common(command, "let the saved file run code of its own")
    return parser


def _add_common(command: argparse.ArgumentParser, trust: str) -> None:
    command.add_argument("--trust", action="store_true", help=trust)
    command.add_argument("-q", "--quiet", action="store_true", help="show no bars or messages")
    command.add_argument("-v", "--verbose", action="store_true", help="show `debug` messages and tracebacks")


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _run_job(arguments: argparse.Namespace) -> None:
    from batchflow_lite.spec import Job

    job = Job(arguments.file, trust=arguments.trust, seed=arguments.seed, quiet=arguments.quiet)
    if arguments.command == "train":
        job.train()
    elif arguments.command == "test":
        for name, loss in job.test().items():
            print(f"loss {name}: {loss:.6g}")
    elif arguments.command == "evaluate":
        if not job.section("evaluate").hooks:
            raise job.section("evaluate").node.error(
                "The results would not be saved. Give this section a `destination`."
            )
        job.evaluate()
    else:
        print(job.summary() if arguments.command == "build" else job.dump().rstrip())


def _predict(arguments: argparse.Namespace) -> None:
    from batchflow_lite.cli.predict import predict_table

    paths = arguments.saved_file, arguments.table, arguments.output
    predict_table(*paths, dict(arguments.read), arguments.trust, bar=not arguments.quiet)
