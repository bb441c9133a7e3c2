"""Public image datasets, from a folder of their files or downloaded by Keras."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from batchflow_lite.data.batch import Batch
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.images.batch import ImagesBatch
from batchflow_lite.storage.cifar import Part, join_parts, read_cifar
from batchflow_lite.storage.idx import read_idx


class Openset(Dataset):
    """8-bit `images` with a channel axis, and `labels`, with the published `train` and `test` parts.

    Args:
        path: A folder with the dataset's files. Without one, Keras downloads them, and keeps them for next time.
        batch_class: The class of its batches.
    """

    #: The name of each label.
    classes: ClassVar[list[str]]
    _keras_name: ClassVar[str]

    def __init__(self, path: str | os.PathLike[str] | None = None, batch_class: type[Batch] = ImagesBatch) -> None:
        if path is None:
            from batchflow_lite.models.tf.datasets import download

            train, test = download(self._keras_name)
        else:
            train, test = self._read(Path(path).expanduser())
        images, labels = (np.concatenate(pair) for pair in zip(train, test, strict=True))
        arrays = {"images": images.reshape(*images.shape[:3], -1), "labels": labels.astype(np.int64).ravel()}
        super().__init__(len(images), batch_class, arrays)
        rows = np.arange(len(images))
        self.train, self.test = self._subset_at(rows[: len(train[0])]), self._subset_at(rows[len(train[0]) :])

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def _read(self, path: Path) -> tuple[Part, Part]:
        raise NotImplementedError


class MNIST(Openset):
    """70,000 handwritten digits of 28 × 28 pixels, by LeCun, Cortes and Burges."""

    classes: ClassVar = [str(digit) for digit in range(10)]
    _keras_name = "mnist"

    def _read(self, path: Path) -> tuple[Part, Part]:
        def read(part: str, kind: str) -> Any:
            found = [each for each in sorted(path.glob(f"**/{part}-{kind}?idx?-ubyte*")) if each.is_file()]
            if not found:
                raise FileNotFoundError(
                    f"{path} has no file such as {part}-{kind}-idx{3 if kind == 'images' else 1}-ubyte.gz."
                )
            return read_idx(found[0])

        return (read("train", "images"), read("train", "labels")), (read("t10k", "images"), read("t10k", "labels"))


class FashionMNIST(MNIST):
    """70,000 pictures of clothes in MNIST's format, by Zalando Research."""

    classes: ClassVar = [
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ]  # fmt: skip
    _keras_name = "fashion_mnist"


class CIFAR10(Openset):
    """60,000 colour pictures of 32 × 32 pixels, by Krizhevsky, Nair and Hinton."""

    classes: ClassVar = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    _keras_name = "cifar10"
    _train_files, _test_file = [f"data_batch_{n}" for n in range(1, 6)], "test_batch"

    def _read(self, path: Path) -> tuple[Part, Part]:
        parts = read_cifar(path, self.num_classes)
        return join_parts(parts, self._train_files, path), join_parts(parts, [self._test_file], path)


class CIFAR100(CIFAR10):
    """Pictures like CIFAR-10's, in its 100 fine classes, which go by their numbers."""

    classes: ClassVar = [str(number) for number in range(100)]
    _keras_name = "cifar100"
    _train_files, _test_file = ["train"], "test"
