"""One training or prediction step: its losses, outputs and optimizer."""
