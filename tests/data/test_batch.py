import copy
import pickle

import numpy as np
import pytest

from batchflow_lite import B, Batch, Dataset, action


class Pair(Batch):
    components = "x", "y"


@pytest.fixture
def batch():
    return Dataset(list("abcd"), Pair, (np.arange(4), np.arange(4) * 10)).create_batch(["d", "b"])


def test_items_are_reached_by_id_and_write_through(batch):
    assert (batch["b"].x, batch.get("d", "y"), batch.get_pos(None, "x", "b")) == (1, 30, 1)
    batch["b"].x = 7
    batch["d"] = 5, 6
    assert [tuple(item) for item in batch] == [(5, 6), (7, 10)]


def test_a_declared_component_is_none_until_loaded_and_a_misspelt_one_is_an_error():
    batch = Pair(3)
    assert batch.x is None
    with pytest.raises(AttributeError, match="Did you mean 'x'"):
        _ = batch.xx


def test_added_components_belong_to_one_batch(batch):
    batch.add_components(("u", "v"), (np.zeros(2), np.ones(2)))
    assert batch["b"].v == 1
    assert batch.components == ("x", "y", "u", "v")
    assert Pair.components == ("x", "y")
    with pytest.raises(ValueError, match="already has"):
        batch.add_components("x")


def test_a_component_may_take_the_name_of_a_batch_property():
    dataset = Dataset.from_arrays(size=[5, 6, 7], index=list("abc"), load=[1, 2, 3])
    sizes, names, loads = dataset.p.collect((B.size, B.index, B.load), batch_size=2, shuffle=True)
    assert (sizes.tolist(), names.tolist(), loads.tolist()) == ([5, 6, 7], list("abc"), [1, 2, 3])


def test_a_subclass_with_its_own_constructor_is_constructed():
    class Tagged(Pair):
        def __init__(self, index, *args, **kwargs):
            super().__init__(index, *args, **kwargs)
            self.tag = len(index)

    batch = Dataset(3, Tagged, ([1, 2, 3], [4, 5, 6])).next_batch(2)
    assert (batch.tag, batch.y.tolist()) == (2, [4, 5])


def test_random_differs_between_batches_and_repeats_under_a_seed():
    def draws(seed):
        return [batch.random.random() for batch in Dataset(4).gen_batch(2, n_epochs=2, seed=seed)]

    assert draws(1) == draws(1)
    assert len(set(draws(1) + draws(2))) == 8


def test_copies_own_their_rows_and_a_pickle_holds_no_more():
    batch = Dataset.from_arrays(x=np.arange(100_000)).next_batch(2, shuffle=0)
    stored = pickle.dumps(batch)
    assert len(stored) < 3000
    for twin in (copy.deepcopy(batch), pickle.loads(stored)):
        assert twin.indices.tolist() == twin.x.tolist() == batch.x.tolist()
        twin.x[:] = -1
    assert (batch.x >= 0).all()


def test_an_override_of_an_action_is_an_action():
    class Base(Batch):
        @action
        def mark(self):
            raise NotImplementedError

    class Child(Base):
        def mark(self):
            self.marked = True
            return self

    assert Dataset(1, Child).p.mark().next_batch(1).marked


def test_data_holds_the_parts_of_a_source_that_no_component_names():
    left, right = np.arange(6), np.arange(6) * 10
    assert Dataset(6, preloaded=(left, right)).next_batch(3).data[1].tolist() == [0, 10, 20]
    assert Dataset(6, preloaded={"a": left, "b": right}).next_batch(3).data["b"].tolist() == [0, 10, 20]
