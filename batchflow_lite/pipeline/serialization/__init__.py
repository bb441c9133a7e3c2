"""Pipelines and models as stored values."""
