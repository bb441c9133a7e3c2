"""Forms of Keras's layers and optimizers that are faster on a CPU, and stand in for them while a step is traced."""
