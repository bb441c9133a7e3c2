"""Running many trials: sweeps and cross-validation."""

from batchflow_lite.research.domain import Domain
from batchflow_lite.research.folds import cross_validate
from batchflow_lite.research.sweep import Research

__all__ = ["Domain", "Research", "cross_validate"]
