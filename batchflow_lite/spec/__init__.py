"""Kur's model files, translated into ordinary pipelines."""

from batchflow_lite.spec.job import Job
from batchflow_lite.spec.log import load_column

__all__ = ["Job", "load_column"]
