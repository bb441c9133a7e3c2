import batchflow_lite.models.tf  # noqa: F401  # so that no contender's time includes its imports
from batchflow_lite import B, Batch, Dataset, Pipeline, V, action
from benchmarks.workloads import WORKLOADS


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
