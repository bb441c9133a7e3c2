import collections
import io
import pickle

import numpy as np
import pytest

from batchflow_lite import FileFormatError, UntrustedFileError
from batchflow_lite.storage import archive
from batchflow_lite.storage.codec import Registry
from batchflow_lite.storage.pickles import read_plain_pickle

DATA = {
    "floats": np.arange(6.0).reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    "turned": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    "text": np.array(["é", "ab"]),
    "days": np.array(["2020-01-02"], "M8[D]"),
    "empty": np.zeros((0, 2)),
    "plain": [np.float32(2), (1, b"\xff", None), {3}, collections.OrderedDict(a=np.ones(1))],
}


def read(content):
    return read_plain_pickle(io.BytesIO(content), "data.pkl")


@pytest.mark.parametrize("protocol", range(6))
def test_data_is_read_as_pickle_reads_it(protocol):
    ragged = np.fromiter([np.ones(1), np.ones(2)], object)
    data, objects = read(pickle.dumps((DATA, ragged), protocol))
    np.testing.assert_equal(data, DATA)
    assert type(data["floats"]) is type(objects[1]) is np.ndarray
    assert objects[1].tolist() == [1, 1]


def test_code_is_refused_even_inside_an_array(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(UntrustedFileError, match="data.pkl refers to _?io.open"):
        read(pickle.dumps(np.array([Trap()])))
    assert not (tmp_path / "made").exists()


def test_damage():
    with pytest.raises(FileFormatError, match="data.pkl is not a pickle, or is truncated"):
        read(pickle.dumps(DATA)[:-30])


def test_a_pytorch_optimizer_is_stored_by_the_name_of_its_class():
    import torch

    content = archive.to_bytes("thing", torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()), Registry())
    assert type(archive.from_bytes(content, "thing", Registry())) is torch.optim.AdamW
