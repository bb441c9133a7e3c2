"""`TorchModel`, and the loop that PyTorch's tutorial teaches, on the networks of `torch_loop`. A unit is an epoch."""

from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchflow_lite.models.torch  # noqa: F401  # so that no contender's time includes its imports
from batchflow_lite import B, Dataset, V
from benchmarks.contenders.torch_loop import job


def ours(name):
    workload, x, y, network, kind, rate = job(name)
    pipeline = (
        Dataset.from_arrays(x=x.numpy(), y=y.numpy())
        .p.init_variable("loss", init_on_each_run=list)
        .init_model("net", lambda: network, config={"loss": "mse", "optimizer": (kind, {"lr": rate})})
        .train_model("net", inputs=B.x, targets=B.y, save_to=V("loss", mode="a"))
    )
    return lambda epochs: pipeline.run(workload.batch_size, shuffle=True, n_epochs=epochs)


def data_loader(name):
    workload, x, y, network, kind, rate = job(name)
    loader = DataLoader(TensorDataset(x, y), workload.batch_size, shuffle=True)
    optimizer = kind(network.parameters(), rate)

    def train(epochs):
        for _ in range(epochs):
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(network(inputs), targets).backward()
                optimizer.step()

    return train
