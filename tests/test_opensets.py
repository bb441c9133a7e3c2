import gzip
import pickle
import struct
import tarfile

import numpy as np
import pytest

from batchflow_lite import B, FileFormatError, UntrustedFileError
from batchflow_lite.opensets import CIFAR10, CIFAR100, MNIST, FashionMNIST

PIXELS = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(12) % 10


def check(dataset, images, held_out):
    np.testing.assert_equal(dataset.train.p.collect((B.images, B.labels)), (images[:-held_out], LABELS[:-held_out]))
    np.testing.assert_equal(dataset.test.p.collect((B.images, B.labels)), (images[-held_out:], LABELS[-held_out:]))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(tmp_path, suffix):
    for part, rows in (("train", slice(9)), ("t10k", slice(9, None))):
        for kind, array in (("images", PIXELS[rows, ..., 0]), ("labels", LABELS[rows].astype(np.uint8))):
            content = struct.pack(f">I{array.ndim}I", 2048 + array.ndim, *array.shape) + array.tobytes()
            path = tmp_path / f"{part}-{kind}-idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)
    check(FashionMNIST(tmp_path), PIXELS[..., :1], 3)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FileFormatError, match=f"{path.name} is truncated"):
        MNIST(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels"):
        MNIST(tmp_path)


@pytest.mark.parametrize("form", ["python", "binary", "tar"])
def test_cifar_files(tmp_path, form):
    folder = tmp_path / "cifar-10-batches"
    folder.mkdir()
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        rows = slice(2 * number, 2 * number + 2)
        planes = PIXELS[rows].transpose(0, 3, 1, 2).reshape(2, -1)
        if form == "binary":
            (folder / f"{name}.bin").write_bytes(np.column_stack([LABELS[rows], planes]).astype(np.uint8).tobytes())
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": planes, b"labels": LABELS[rows].tolist()}, 2))
    if form == "tar":
        with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
            archive.add(folder, "batches")
    check(CIFAR10(tmp_path / "cifar.tar.gz" if form == "tar" else tmp_path), PIXELS, 2)


def test_a_cifar_file_runs_no_code(tmp_path):
    (tmp_path / "train").write_bytes(pickle.dumps(eval))
    with pytest.raises(UntrustedFileError, match="builtins.eval"):
        CIFAR100(tmp_path)


def test_keras_loads_what_has_no_folder(monkeypatch):
    import keras

    parts = (PIXELS[:8], LABELS[:8, None]), (PIXELS[8:], LABELS[8:, None])
    monkeypatch.setattr(keras.datasets.cifar10, "load_data", lambda: parts)
    check(CIFAR10(), PIXELS, 4)
