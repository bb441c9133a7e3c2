import numpy as np
import pytest

from batchflow_lite import B, Dataset, F


def test_shuffled_batches_come_back_in_the_datasets_order():
    dataset = Dataset.from_arrays(x=np.arange(400) * 2).split(271 / 400).train
    assert len(dataset) == 271
    assert np.array_equal(dataset.p.collect(B.x, batch_size=8, shuffle=True), dataset.indices * 2)


def test_rows_of_different_shapes_make_an_object_array():
    found = Dataset(3).p.collect(F(np.zeros)((B.size, B.size)), batch_size=2)
    assert [row.shape for row in found] == [(2,), (2,), (1,)]


def test_a_dict_gives_a_dict():
    found = Dataset.from_arrays(x=[1, 2, 3]).p.collect({"id": B.indices, "x": B.x}, 2)
    np.testing.assert_equal(found, {"id": [0, 1, 2], "x": [1, 2, 3]})


def test_what_cannot_give_one_row_for_each_item_is_refused():
    with pytest.raises(ValueError, match="a row to collect for each of the 3 items"):
        Dataset(3).p.collect(B.size)
    with pytest.raises(TypeError, match="each item once"):
        Dataset(3).p.collect(B.indices, n_epochs=2)
