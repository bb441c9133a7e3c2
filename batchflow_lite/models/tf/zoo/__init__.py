"""Networks that are built from a config."""
