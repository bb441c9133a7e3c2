import numpy as np
import pytest

from batchflow_lite import DatasetIndex


@pytest.mark.parametrize(
    "ids", [[7, 3, 5], ["b", "a", "c"], [1, "1", 2.5], [(0, 1), (1, 0), (1, 1)], np.arange(3).astype("M8[D]")]
)
def test_any_unique_ids_keep_their_order_and_are_found(ids):
    index = DatasetIndex(ids)
    assert list(index.indices) == list(ids)
    assert [index.get_pos(each) for each in ids] == [0, 1, 2]
    assert index.get_pos(ids[::-1]).tolist() == [2, 1, 0]


@pytest.mark.parametrize("ids", [[1, 2, 1], ["a", "b", "a"]])
def test_duplicate_ids_are_refused(ids):
    with pytest.raises(ValueError, match=f"id {ids[0]!r} is a duplicate"):
        DatasetIndex(ids)


@pytest.mark.parametrize("bad", [-1, 2.5, "abc", True, np.zeros((2, 2))])
def test_what_is_neither_size_nor_ids_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="Expected"):
        DatasetIndex(bad)


@pytest.mark.parametrize("missing", [5, -1, "a"])
def test_an_unknown_id_is_named(missing):
    with pytest.raises(KeyError, match=f"no item with id {missing!r}"):
        DatasetIndex(5).get_pos(missing)


def test_a_subclass_builds_its_ids_once_and_its_subsets_keep_its_attributes():
    class Letters(DatasetIndex):
        def build_index(self, text, *, upper):
            self.text = text
            return list(text.upper() if upper else text)

    index = Letters("abcde", upper=True).split(0.6)
    assert isinstance(index.test, Letters)
    assert index.test.text == "abcde"
    assert sorted([*index.train.indices, *index.test.indices]) == list("ABCDE")


def test_subsets_nest_and_join():
    index = DatasetIndex(list("abcd"))
    subset = index.create_subset(["d", "b", "a"]).create_subset(["a", "d"])
    assert subset.indices.tolist() == ["a", "d"]
    assert (subset + index.create_subset(["b"])).positions.tolist() == [0, 3, 1]
