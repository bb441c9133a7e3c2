"""Pipelines: a frozen plan, the state of its runs, and the one loop that runs it."""

from batchflow_lite.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
