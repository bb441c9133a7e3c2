import pickle

import numpy as np

from batchflow_lite.rng import permutation, stream


def test_a_stream_depends_on_its_whole_key_and_nothing_else():
    draws = [stream(*key).random() for key in [(1, "a", 0), (1, "a", 1), (1, "b", 0), (2, "a", 0), (1, "a", 0)]]
    assert len(set(draws)) == 4
    assert draws[0] == draws[-1]


def test_neighbouring_streams_are_uncorrelated_and_uniform():
    firsts = np.array([stream(0, "batch", number).random() for number in range(4000)])
    assert abs(firsts.mean() - 0.5) < 0.02
    assert abs(np.corrcoef(firsts[:-1], firsts[1:])[0, 1]) < 0.05


def test_a_stream_spawns_and_pickles():
    first, second = stream(0).spawn(2)
    assert first.random() != second.random()
    assert pickle.loads(pickle.dumps(stream(0))).random() == stream(0).random()


def test_a_long_permutation_has_each_number_once_and_in_no_order():
    order = permutation(stream(0), 200_000)
    assert np.array_equal(np.sort(order), np.arange(200_000))
    assert abs(np.corrcoef(order, np.arange(200_000))[0, 1]) < 0.01
