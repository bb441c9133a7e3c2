import resource
import tempfile

import batchflow_lite.models.tf  # noqa: F401  # so that no contender's time includes its imports
from batchflow_lite import B, Batch, Dataset, Pipeline, V, action
from benchmarks.timing import COLD_UNITS
from benchmarks.workloads import HELD_OUT, TABLE, TABLE_EPOCHS, WORKLOADS


class Rows(Batch):
    @action
    def scale(self):
        self.x = self.x * 0.5
        return self


def _training(name, before):
    workload = WORKLOADS[name]
    x, y = workload.data()
    pipeline = (
        (Dataset.from_arrays(batch_class=Rows, x=x, y=y) >> before)
        .init_variable("loss", init_on_each_run=list)
        .init_model("dynamic", workload.keras_network, "net", {"loss": "mse", "optimizer": workload.optimizer})
        .train_model("net", inputs=B.x, targets=B.y, fetches="loss", save_to=V("loss", mode="a"))
    )
    return workload, pipeline


def run(name, with_action=False):
    workload, pipeline = _training(name, Pipeline().scale() if with_action else Pipeline())
    return lambda epochs: pipeline.run(workload.batch_size, shuffle=True, n_epochs=epochs)


def next_batch(name):
    workload, pipeline = _training(name, Pipeline())

    def train(epochs):
        for _ in range(epochs * workload.epoch_steps):
            pipeline.next_batch(workload.batch_size, shuffle=True)

    return train


def validated(with_checkpoints=False):
    """One unit is a tenth of the whole job, so the cold time is that of the job."""
    x, y = TABLE.data()
    table = Dataset.from_arrays(x=x, y=y).split(1 - HELD_OUT / TABLE.items)
    pipeline = (
        table.train.p.init_variables("loss", "validation_loss")
        .init_model("dynamic", TABLE.keras_network, "net", {"loss": "mse"})
        .train_model("net", inputs=B.x, targets=B.y, save_to=V("loss", mode="a"))
        .validate_model("net", table.test.p, save_to=V("validation_loss", mode="a"))
    )

    def train(units):
        with tempfile.TemporaryDirectory() as folder:
            saving = {"checkpoint": folder} if with_checkpoints else {}
            pipeline.reset("variables").run(
                TABLE.batch_size, shuffle=True, n_epochs=units * TABLE_EPOCHS // COLD_UNITS, **saving
            )

    return train


def memory(with_action):
    """Print the peak resident MiB after 100,000 steps, and after a million more, with validation and no history."""
    workload = WORKLOADS["MLP 2-128-1"]
    x, y = workload.data()
    dataset = Dataset.from_arrays(batch_class=Rows, x=x, y=y)
    pipeline = (
        (dataset.p.scale() if with_action else dataset.p)
        .init_variables("loss")
        .init_model("dynamic", workload.keras_network, "net", {"loss": "mse"})
        .train_model("net", inputs=B.x, targets=B.y, save_to=V("loss"))
        .validate_model("net", dataset.p, every=1000)
    )
    for steps in (100_000, 1_000_000):
        pipeline.run(workload.batch_size, shuffle=True, n_iters=steps)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
