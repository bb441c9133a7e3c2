"""Work that only processes can share out."""

from batchflow_lite import B, Batch, Dataset, action
from benchmarks.timing import seconds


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


def ray_costs():
    """Print the seconds to start, for each batch of no work, and for a job here and on two running actors."""
    idle = Dataset.from_arrays(x=range(1024)).p.update(B.x, B.x + 1).run(32, prefetch=2, target="ray", lazy=True)
    start = _take(idle, 8)
    each_batch = _take(idle, 1000) / 1000
    busy = [Dataset.from_arrays(batch_class=Sums, x=range(1024)).p.add_up() for _ in range(2)]
    spent = []
    for pipeline, depth in zip(busy, (0, 4), strict=True):
        pipeline.run(32, prefetch=depth, target="ray", lazy=True)
        spent.append([_take(pipeline, count) for count in (8, 320)][1])
    print(start, each_batch, *spent)


def _take(pipeline, batches):
    return seconds(lambda: [pipeline.next_batch() for _ in range(batches)])
