import numpy as np
import pytest

from batchflow_lite import B, C, Dataset, Pipeline, V
from tests.support import assert_same, linear, table, training


class Counter:
    """A model with no framework behind it."""

    def __init__(self, config):
        self.total = config.get("start", 0)

    def train(self, amounts):
        self.total += amounts.sum()
        return self.total

    def predict(self, amounts, fetches="plain"):
        return [(fetches, self.total)] * len(amounts)


@pytest.fixture
def dataset():
    return Dataset.from_arrays(x=np.arange(4))


@pytest.mark.parametrize(
    "declare",
    [
        lambda p: p.init_model("dynamic", Counter, "sum", {"start": C("start")}),
        lambda p: p.init_model("dynamic", Counter, name="sum", config={"start": 10}),
        lambda p: p.init_model("sum", Counter, "dynamic", C()),
        lambda p: p.init_model(name="sum", model_class=C("kind"), config={"start": 10}),
    ],
)
def test_any_class_with_train_and_predict_is_a_model(dataset, declare):
    pipeline = declare(dataset.pipeline({"start": 10, "kind": Counter})).init_variable("totals")
    pipeline = pipeline.train_model("sum", feed_dict={"amounts": B.x}, save_to=V("totals", "a")).run(2)
    assert pipeline.v("totals") == [11, 16]


def test_dynamic_models_are_each_pipelines_own_and_static_ones_are_shared(dataset):
    for mode, expected in [("dynamic", 6), ("static", 12)]:
        first = (dataset >> Pipeline().init_model(mode, Counter, "sum").train_model("sum", B.x)).run(2)
        assert (first << dataset).run(2).get_model_by_name("sum").total == expected


def test_an_import_is_the_same_model_and_follows_its_pipeline(dataset):
    train = dataset.p.init_model("dynamic", Counter, "sum").train_model("sum", B.x)
    test = dataset.p.import_model("sum", train).predict_model("sum", B.x, fetches="f", save_to=B.y)
    with pytest.raises(ValueError, match="has not run"):
        test.run(4)
    train.run(4).run(4)
    assert test.next_batch(1).y == [("f", 12)]
    train.reset("models").run(4)
    assert test.m("sum") is train.m("sum")
    assert test.next_batch(1).y == [("f", 6)]


def test_a_keras_object_must_be_static_and_is_trained_in_place():
    network = linear()
    before = network.get_weights()
    with pytest.raises(TypeError, match="use 'static'"):
        training(table(), network).run(10)
    training(table(), network, mode="static").run(10)
    assert not np.array_equal(network.get_weights()[0], before[0])


def test_a_seed_fixes_the_initial_weights_and_leaves_pythons_generator_alone():
    import random

    state = random.getstate()
    first, again, other = (training(table()).run(50, seed=seed).m("net").get_weights() for seed in (1, 1, 2))
    assert_same(first, again)
    assert not np.array_equal(first[0], other[0])
    assert random.getstate() == state


def test_two_models_of_one_name_and_a_misspelt_one_are_refused(dataset):
    pipeline = dataset.p.init_model("dynamic", Counter, "counter")
    with pytest.raises(ValueError, match="two models called 'counter'"):
        pipeline.init_model("dynamic", Counter, "counter").run(1)
    with pytest.raises(KeyError, match="Did you mean 'counter'"):
        pipeline.train_model("conuter", B.x).run(1)
