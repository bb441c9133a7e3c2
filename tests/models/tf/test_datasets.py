import numpy as np
import pytest

from batchflow_lite import B, Dataset
from tests.support import assert_close, linear, table, values


def test_fit_on_a_pipeline_equals_fit_on_its_arrays():
    data, networks = table(), [linear(), linear()]
    networks[1].set_weights(networks[0].get_weights())
    for network in networks:
        network.compile("sgd", "mse")
    batches = data.p.update(B.x, B.x * 2).as_tf_dataset(B.x, B.y, batch_size=8, prefetch=2)
    networks[0].fit(batches, epochs=3, verbose=0, shuffle=False)
    networks[1].fit(values(data, "x") * 2, values(data, "y"), 8, epochs=3, verbose=0, shuffle=False)
    assert_close(*(each.get_weights() for each in networks))


def test_each_pass_is_a_new_epoch_of_all_the_components():
    batches = Dataset.from_arrays(n=np.arange(20), s=["a"] * 20).p.as_tf_dataset(batch_size=20, shuffle=0)
    ((first, text),), ((second, _),) = (list(batches.as_numpy_iterator()) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(20))
    assert (first.tolist() != second.tolist(), text[0]) == (True, b"a")


def test_ragged_items_are_refused():
    with pytest.raises(ValueError, match="different shapes"):
        Dataset.from_arrays(x=[[1], [1, 2]]).p.as_tf_dataset(B.x, batch_size=2)
