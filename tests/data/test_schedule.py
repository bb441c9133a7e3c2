import numpy as np
import pytest

from batchflow_lite import Dataset
from batchflow_lite.data.schedule import BatchIterator, Cursor, Schedule


def ids(dataset, *args, **options):
    return [batch.indices.tolist() for batch in dataset.gen_batch(*args, **options)]


def test_a_batch_never_spans_two_epochs():
    assert ids(Dataset(5), 2, n_epochs=2) == [[0, 1], [2, 3], [4]] * 2
    assert ids(Dataset(5), 2, n_epochs=2, drop_last=True) == [[0, 1], [2, 3]] * 2
    assert ids(Dataset(5), 2, n_iters=4) == [[0, 1], [2, 3], [4], [0, 1]]
    assert ids(Dataset(5), 2, n_iters=4, n_epochs=1) == [[0, 1], [2, 3], [4]]


def test_a_batch_size_above_the_dataset_gives_one_short_batch():
    assert ids(Dataset(3), 10) == [[0, 1, 2]]
    with pytest.raises(ValueError, match="3 items are too few for a batch of 10"):
        ids(Dataset(3), 10, drop_last=True)


@pytest.mark.parametrize("options", [{"shuffle": 3}, {"shuffle": np.int64(3)}, {"shuffle": True, "seed": 3}])
def test_a_seed_fixes_a_new_order_for_each_epoch(options):
    first, second = ids(Dataset(20), 20, n_epochs=2, **options)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert [first, second] == ids(Dataset(20), 20, n_epochs=2, shuffle=3)


def test_a_second_run_goes_on_to_new_epochs_until_reset():
    dataset = Dataset(20)
    runs = ids(dataset, 20, shuffle=0) + ids(dataset, 20, shuffle=0)
    assert runs == ids(Dataset(20), 20, shuffle=0, n_epochs=2)
    dataset.reset()
    assert ids(dataset, 20, shuffle=0) == runs[:1]


def test_replace_draws_full_batches_with_repeats():
    batches = ids(Dataset(5), 8, replace=True, n_iters=200, seed=0)
    assert {len(each) for each in batches} == {8}
    assert np.abs(np.bincount(np.ravel(batches)) / 1600 - 0.2).max() < 0.04


def test_next_batch_follows_a_change_of_size_and_is_endless():
    dataset = Dataset(8)
    sizes = [2, 5, 5, 5]
    assert [dataset.next_batch(size).indices.tolist() for size in sizes] == [[0, 1], [2, 3, 4, 5, 6], [7], [*range(5)]]


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"batch_size": 2.5}, {}, {"batch_size": 2, "n_epochs": -1}, {"batch_size": 2, "shuffle": "no"}],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match="`(batch_size|n_epochs|shuffle)`"):
        ids(Dataset(5), **options)


@pytest.mark.parametrize("seed", range(40))
def test_many_batches_at_once_and_seeking_agree_with_one_at_a_time(seed):
    random = np.random.default_rng(seed)
    items = int(random.integers(5, 20))
    options = {name: bool(random.integers(2)) for name in ("shuffle", "drop_last", "replace")}
    options |= {"batch_size": random.integers(1, 6), ("n_epochs", "n_iters")[seed % 2]: random.integers(1, 9)}
    single, several, sought = (
        BatchIterator(np.arange(items), Schedule.from_options(options, 1), Cursor(1)) for _ in range(3)
    )
    expected = []
    while (positions := single.take_one()) is not None:
        expected.append(positions.tolist())
    found = []
    while (taken := several.take_many(int(random.integers(1, 12))))[1]:
        found += [each.tolist() for each in np.split(taken[0], np.cumsum(taken[1])[:-1])]
    assert found == expected
    assert single.total == len(expected)
    assert {len(each) for each in expected} <= set(single.batch_sizes)
    sought.seek(len(expected) - 1)
    assert sought.take_one().tolist() == expected[-1]
    assert sought.cursor == single.cursor == several.cursor
