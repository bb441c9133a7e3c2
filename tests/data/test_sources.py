import numpy as np
import pandas as pd
import pytest

from batchflow_lite import B, Batch, Dataset, action
from batchflow_lite.data import sources

X, Y = np.arange(12.0).reshape(6, 2), np.arange(6) * 10


class Pair(Batch):
    components = "x", "y"

    @action
    def spoil(self):
        for item in self.x:
            item[...] = -1
        return self

    @action
    def fetch(self, source):
        return self.load(src=source, dst="y")


@pytest.mark.parametrize(
    "arguments",
    [
        {"src": (X, Y)},
        {"src": [X, Y]},
        {"src": {"y": Y, "x": X}},
        {"src": (Y, X), "dst": ("y", "x")},
        {"src": (Y, np.asfortranarray(X)), "components": ["y", "x"]},
        {"src": (pd.DataFrame(X), pd.Series(Y))},
        {"src": (X.tolist(), dict(enumerate(Y)))},
    ],
)
def test_every_form_of_source_gives_the_same_rows(arguments):
    batch = Dataset(6, Pair).create_subset([4, 1]).p.load(**arguments).next_batch(2)
    assert batch.x.tolist() == X[[4, 1]].tolist()
    assert batch.y.tolist() == [40, 10]


def test_a_frame_fills_components_by_column_or_one_as_a_whole():
    frame = pd.DataFrame({"y": Y, "other": 0, "x": X[:, 0]})
    assert Dataset(6, Pair, frame).next_batch(2).x.tolist() == [0, 2]
    assert Dataset(6).p.load(src=frame, dst="features").next_batch(2).features.shape == (2, 3)


def test_a_npy_file_is_mapped_and_gives_plain_copies(tmp_path):
    np.save(tmp_path / "x.npy", X)
    for source in (tmp_path / "x.npy", np.load(tmp_path / "x.npy", mmap_mode="r+")):
        batch = Dataset(6, Pair).p.load(src=source, dst="x").spoil().next_batch(3)
        assert type(batch.x) is np.ndarray
    assert np.array_equal(np.load(tmp_path / "x.npy"), X)


def test_editing_a_batch_leaves_the_source_unchanged_ragged_items_included():
    dense, ragged = X.copy(), [np.zeros(size) for size in range(1, 7)]
    for source in (dense, ragged):
        Dataset(6, Pair, (source, Y)).p.spoil().run(6)
        Dataset(6, Pair).p.load(src=(source, Y)).spoil().run(4)
    assert np.array_equal(dense, X)
    assert not np.concatenate(ragged).any()


@pytest.mark.filterwarnings("ignore:The dataset has")
def test_unequal_and_short_sources_are_refused_before_the_first_batch():
    seen = []
    with pytest.raises(ValueError, match="'x' has 6 rows and 'y' has 7"):
        Dataset(6, Pair, (X, np.arange(7)))
    with pytest.raises(ValueError, match="index has 7 items, but 'x' has 6 rows"):
        Dataset(7, Pair).p.call(seen.append, 1).load(src=(X, Y)).run(1)
    with pytest.raises(ValueError, match="same length"):
        Dataset(6, Pair).p.load(src=X, dst="x").load(src=np.arange(7), dst="y").run(1)
    assert not seen


def test_unused_rows_warn_once():
    dataset = Dataset(4, Pair).split(0.5)
    with pytest.warns(UserWarning, match="last 2 rows") as caught:
        found = [part.p.load(src=(X, Y)).collect(B.y) for part in (dataset.train, dataset.test)]
    assert len(caught) == 1
    assert sorted(np.concatenate(found)) == [0, 10, 20, 30]


def test_integer_ids_are_row_numbers_and_other_ids_follow_the_rows():
    assert Dataset([5, 0], Pair, (X, Y)).p.collect(B.y).tolist() == [50, 0]
    for ids in (list("fedcba"), [106, 105, 104, 103, 102, 101]):
        assert Dataset(ids, Pair, (X, Y)).create_batch([ids[1]]).y.tolist() == [10]


class TestPandasBesideNumPy:
    shuffled = pd.Series(Y, index=[3, 5, 0, 1, 4, 2])

    def test_a_sized_dataset_pairs_by_position(self):
        x, y = Dataset(6, Pair, (X, self.shuffled)).p.collect((B.x, B.y), batch_size=4, shuffle=True)
        assert np.array_equal(x[:, 0] * 5, y)

    def test_ids_pick_pandas_rows_by_label(self):
        assert Dataset([0, 3], Pair, {"y": self.shuffled}).p.collect(B.y).tolist() == [20, 0]

    def test_ambiguous_pairs_are_refused(self):
        with pytest.raises(ValueError, match="Cannot pair the rows"):
            Dataset(self.shuffled.index, Pair, (X, self.shuffled))
        with pytest.raises(ValueError, match="pandas indices differ"):
            Dataset.from_arrays(x=pd.DataFrame(X), y=self.shuffled)


def test_an_action_that_loads_reads_its_source_once(monkeypatch):
    reads, read = [], sources.as_array
    monkeypatch.setattr(sources, "as_array", lambda *args: reads.append(1) or read(*args))
    assert Dataset(6, Pair).p.fetch(list(Y)).collect(B.y, batch_size=1).tolist() == Y.tolist()
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"src": X}, "1 arrays for the components"),
        ({"src": {"xx": X}}, "Did you mean 'x'"),
        ({"src": 3, "dst": "x"}, "row for each item"),
        ({}, "Give `load` a source"),
    ],
)
def test_a_bad_source_is_explained(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset(6, Pair).p.load(**arguments).run(2)
