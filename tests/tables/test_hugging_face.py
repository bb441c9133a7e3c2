"""A Hugging Face dataset is a table."""

import datasets
import numpy as np
import pytest

from batchflow_lite import Dataset
from tests.support import assert_same


@pytest.fixture
def reviews():
    columns = {
        "text": list("abcdef"),
        "label": [0, 1] * 3,
        "grid": np.arange(24).reshape(6, 2, 2),
        "ids": [[1], [2, 3]] * 3,
    }
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    features |= {"grid": datasets.Array2D((2, 2), "int64"), "ids": [datasets.Value("int32")]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def test_rows_come_in_the_order_that_shuffle_and_select_gave(reviews, tmp_path):
    reviews.save_to_disk(tmp_path / "reviews")
    chosen = datasets.load_from_disk(tmp_path / "reviews").shuffle(seed=0).select([4, 0, 2, 1])
    dataset = Dataset.from_table(chosen)
    for name in chosen.column_names:
        assert_same([np.asarray(each).tolist() for each in getattr(dataset, name)], chosen[:][name])


def test_what_is_not_one_table_is_refused(reviews):
    with pytest.raises(TypeError, match=r"the splits \['train'\]"):
        Dataset.from_table(datasets.DatasetDict(train=reviews))
    with pytest.raises(TypeError, match="with_transform"):
        Dataset.from_table(reviews.with_transform(lambda rows: rows))
    stream = reviews.to_iterable_dataset()
    with pytest.raises(TypeError, match="from_batches"):
        Dataset.from_table(stream)
    assert Dataset.from_batches(lambda: stream.iter(4)).next_batch().text.tolist() == list("abcd")
