"""A plain PyTorch loop over tensors in memory, with no DataLoader and with the fused optimizer."""

import torch
import torch._dynamo  # the first optimizer imports this, and imports are not timed
from torch import nn

from benchmarks.workloads import WORKLOADS


def _network(workload, example):
    network = nn.Sequential()
    for kind, size in (*workload.layers, ("output", 1)):
        shape = network(example).shape
        if kind in ("dense", "output"):
            network.extend([nn.Linear(shape[1], size), *[nn.ReLU()] * (kind == "dense")])
        elif kind == "conv":
            network.extend([nn.Conv2d(shape[1], size, 3), nn.ReLU(), nn.MaxPool2d(2)])
        else:
            others = {"dropout": nn.Dropout(size), "norm": nn.BatchNorm1d(shape[1]), "flatten": nn.Flatten()}
            network.append(others[kind])
    return network


def job(name):
    """The workload, its inputs and targets, a network, and the optimizer's class and rate."""
    workload = WORKLOADS[name]
    x, y = map(torch.from_numpy, workload.data())
    x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x
    network = _network(workload, x[:2])
    if x.ndim == 4:
        network = network.to(memory_format=torch.channels_last)
    kind, rate = (torch.optim.Adam, 1e-3) if workload.optimizer == "adam" else (torch.optim.SGD, 1e-2)
    return workload, x, y, network, kind, rate


def loop(name):
    workload, x, y, network, kind, rate = job(name)
    optimizer = kind(network.parameters(), rate, fused=True)

    def train(epochs):
        for _ in range(epochs):
            for rows in torch.randperm(workload.items).split(workload.batch_size):
                optimizer.zero_grad()
                nn.functional.mse_loss(network(x[rows]), y[rows]).backward()
                optimizer.step()

    return train
