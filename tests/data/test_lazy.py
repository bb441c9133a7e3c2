"""Arrays on disk and sparse matrices are read a batch at a time, and give what NumPy would."""

import os
import pickle

import h5py
import numpy as np
import pytest
import zarr
from scipy import sparse

from batchflow_lite import B, Dataset
from batchflow_lite.data import lazy
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.pipeline.serialization.fingerprints import dataset_content
from tests.numpy_model import NumpyModel
from tests.support import assert_same, training

VALUES = np.random.default_rng(0).integers(-3, 100, (300, 5, 40)).astype("f4")
LAYOUTS = {
    "plain": {},
    "big-endian": {"dtype": ">f8"},
    "chunks": {"chunks": (7, 2, 40)},
    "gzip": {"compression": "gzip"},
}


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w", userblock_size=512) as file:
        for name, options in LAYOUTS.items():
            file.create_dataset(name, data=VALUES, **options)
        file.create_dataset("unwritten", VALUES.shape, "f4", fillvalue=7)
        file["words"], file["flags"] = [str(each) for each in range(300)], VALUES[:, 0, 0] > 50
    return tmp_path / "data.h5"


def assert_reads(source, expected):
    dataset = Dataset.from_arrays(x=source)
    for options in ({"batch_size": 64}, {"batch_size": 9, "shuffle": 1}, {"batch_size": 200, "replace": True}):
        for batch in dataset.gen_batch(**options):
            assert_same(batch.x, expected[batch.indices])
            assert batch.x.flags.writeable
    assert dataset.create_subset(np.arange(0)).x.shape == (0, *expected.shape[1:])


@pytest.mark.parametrize("name", [*LAYOUTS, "unwritten", "words", "flags"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_hdf5(path, name, mode, monkeypatch):
    monkeypatch.setattr(lazy, "MAX_READ_BYTES", 20_000)
    with h5py.File(path, mode) as file:
        expected = file[name][:]
        monkeypatch.setattr(h5py.Dataset, "__array__", None)
        assert_reads(file[name], expected)


def test_a_closed_file_is_opened_again_even_from_another_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with h5py.File(path.name) as file:
        dataset = Dataset(300, preloaded={"x": file["plain"]})
        monkeypatch.chdir(path.parent.parent)
        pickled = pickle.dumps(dataset)
    assert_same(dataset.split().test.x, VALUES[dataset.test.indices])
    assert_same(pickle.loads(pickled).x, VALUES)


@pytest.mark.parametrize(("mode", "values"), [("r", -VALUES), ("r+", VALUES[:, 0])])
def test_a_file_that_has_changed_is_refused(path, mode, values):
    os.utime(path, (0, 0))
    with h5py.File(path, mode) as file:
        dataset = Dataset.from_arrays(x=file["plain"])
    with h5py.File(path, "w") as file:
        file["plain"] = values
    with pytest.raises(ValueError, match="has changed"):
        dataset.p.collect(B.x)


def test_zarr(tmp_path, monkeypatch):
    stored = zarr.create_array(tmp_path / "data.zarr", data=VALUES, chunks=(100, 5, 40))
    monkeypatch.setattr(zarr.Array, "__array__", None)
    assert_reads(stored, VALUES)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix, sparse.dok_array])
def test_sparse_matrices_become_dense(kind):
    dense = VALUES[:, 0] * (VALUES[:, 0] > 80)
    assert_reads(kind(dense), dense)
    assert_same(Dataset(300, preloaded=kind(dense)).next_batch(2).data, dense[:2])


def test_any_array_is_read_in_sorted_runs():
    class Recorded:
        shape, dtype, reads = VALUES.shape, VALUES.dtype, []

        def __getitem__(self, key):
            self.reads.append((key.start, key.stop))
            return VALUES[key]

    assert_same(Dataset.from_arrays(x=Recorded()).create_batch([9, 3, 8, 4, 20]).x, VALUES[[9, 3, 8, 4, 20]])
    assert Recorded.reads == [(3, 5), (8, 10), (20, 21)]


def test_an_array_that_takes_only_numbers():
    class ByItem:
        shape = VALUES.shape

        def __getitem__(self, row):
            return VALUES[int(row)]

    assert_reads(ByItem(), VALUES)


@pytest.mark.parametrize("target", ["threads", "processes"])
def test_workers_read_for_themselves(path, target):
    with h5py.File(path, "r+") as file:
        file["plain"][0] = 5
        dataset = Dataset.from_arrays(x=file["plain"], z=sparse.csr_array(VALUES[:, 0]))
        pipeline = dataset.p.load(src=file["gzip"], dst="y").update(B.total, B.x + B.y + B.z[:, None])
        found = pipeline.collect(B.total, 50, shuffle=True, prefetch=1, target=target)
        assert_same(found, file["plain"][:] + VALUES + VALUES[:, :1])


def test_windows_and_fingerprints_are_those_of_the_array(path):
    with h5py.File(path) as file:
        on_disk, in_memory = Dataset.from_arrays(x=file["gzip"]), Dataset.from_arrays(x=VALUES)
        assert_same(on_disk.windows(4, stride=3).x, in_memory.windows(4, stride=3).x)
        assert fingerprint(dataset_content(on_disk)) == fingerprint(dataset_content(in_memory))


def test_training_is_that_on_the_array():
    x, y = VALUES[:, 0, :3] / 100, VALUES[:, 1, 0] / 100
    losses = [
        training(Dataset.from_arrays(x=each, y=y), NumpyModel).run(16, shuffle=3, n_epochs=2).v("loss")
        for each in (x, sparse.csr_array(x))
    ]
    assert_same(*losses)
