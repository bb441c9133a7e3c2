"""The parts of a training step: losses, outputs, optimizers, and ways to divide a batch."""
