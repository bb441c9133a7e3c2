"""`TorchModel` against loops written by hand, and the newer image actions against Keras's layers."""

from benchmarks.contenders.augmentation import ITEMS
from benchmarks.report import table, verdict
from benchmarks.timing import measure
from benchmarks.workloads import SMALL, WORKLOADS

_LOOPS = {"ours": "pytorch.ours", "loop over tensors": "torch_loop.loop", "DataLoader loop": "pytorch.data_loader"}
_AUGMENTERS = {"ours": "augmentation.ours", "Keras layer": "augmentation.keras_layers"}


def pytorch(names=("MLP 2-128-1", "MLP 20-64-1, dropout", "CNN 16-32 on 28×28")):
    rows = {
        name: {title: measure(each, name).warm / WORKLOADS[name].epoch_steps * 1e6 for title, each in _LOOPS.items()}
        for name in names
    }
    table("warm, µs a step", rows)
    for name, row in rows.items():
        verdict(f"{name}, our time over that of a loop over tensors", row["ours"] / row["loop over tensors"], most=1.1)
        if name in SMALL:
            verdict(f"{name}, faster than a DataLoader loop", row["DataLoader loop"] / row["ours"], least=2)


def augmentation(actions=("mixup", "cutmix", "random_resized_crop"), sides=tuple(ITEMS)):
    rows = {
        f"{action}, {side}×{side}": {
            title: measure(each, action, side).warm / ITEMS[side] * 1e6 for title, each in _AUGMENTERS.items()
        }
        for action in actions
        for side in sides
    }
    table("µs an image", rows)
    for name, row in rows.items():
        verdict(f"{name}, faster than Keras", row["Keras layer"] / row["ours"], least=1)
