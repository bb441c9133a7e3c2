import inspect

import pytest

from batchflow_lite import B, Batch, Dataset, Pipeline, action
from batchflow_lite.data.actions import actions_of
from batchflow_lite.images.batch import ImagesBatch
from batchflow_lite.pipeline.precedence import RESERVED

METHODS = [name for name, _ in inspect.getmembers(Pipeline, inspect.isfunction) if name[0] != "_"]


def dataset_with(name):
    @action
    def add(self, amount=1):
        self.x += amount
        return self

    return Dataset.from_arrays(x=[1.0, 3.0], batch_class=type("Own", (Batch,), {name: add}))


@pytest.mark.parametrize("name", sorted(set(METHODS) - RESERVED))
def test_an_action_comes_before_any_method_that_is_not_reserved(name):
    dataset = dataset_with(name)
    try:
        for pipeline in (getattr(dataset.p, name)(10), getattr(Pipeline(), name)(amount=10) << dataset):
            assert Pipeline.collect(pipeline, B.x).tolist() == [11, 13]
    finally:
        delattr(dataset.batch_class, name)  # templates of other tests look at every batch class


def test_the_method_stays_within_reach():
    dataset = dataset_with("fit")
    assert Pipeline.fit(dataset.p.standardize("x")).collect(B.x).tolist() == [-1, 1]
    assert (Pipeline().standardize("x").fit(dataset) << dataset).collect(B.x).tolist() == [-1, 1]
    del dataset.batch_class.fit


def test_no_action_of_the_library_hides_a_method_of_another_meaning():
    assert set(actions_of(ImagesBatch)) & set(METHODS) <= {"transform"}
