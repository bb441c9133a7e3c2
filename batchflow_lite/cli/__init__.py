"""The `batchflow-lite` command."""

from batchflow_lite.cli.command import main

__all__ = ["main"]
