"""Writing values to versioned files and reading them back. It knows nothing of pipelines or models."""
