"""Work that only processes can share out."""

from batchflow_lite import Batch, Dataset, action


class Sums(Batch):
    @action
    def add_up(self):
        self.total = [sum(number * number % 7 for number in range(start, start + 10_000)) for start in self.x.tolist()]
        return self


def python_action(depth):
    """A unit is an epoch of 32 batches."""
    pipeline = Dataset.from_arrays(batch_class=Sums, x=range(1024)).p.add_up()

    def run(epochs):
        pipeline.run(32, n_epochs=epochs, prefetch=depth, target="processes")

    run.is_cold_only = True
    return run
