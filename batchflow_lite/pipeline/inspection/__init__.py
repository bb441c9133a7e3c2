"""Showing a pipeline without running it."""
