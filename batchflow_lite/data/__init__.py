"""Indices, splits, schedules, sources, batches and datasets."""
