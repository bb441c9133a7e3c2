"""Datasets whose batches come from an iterator, with no index."""
