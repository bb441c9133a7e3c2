"""`run(bucket_by=)` and `run(weights=)`."""

import numpy as np
import pytest

from batchflow_lite import B, Dataset, V
from tests.numpy_model import NumpyModel
from tests.support import assert_same, state_of

RANDOM = np.random.default_rng(0)
LENGTHS, KINDS = RANDOM.integers(1, 60, 1003), RANDOM.choice(3, 1003, p=[0.9, 0.08, 0.02])
DATA = Dataset.from_arrays(
    text=["a " * each for each in LENGTHS],
    length=LENGTHS,
    kind=np.array(["x", "y", "z"])[KINDS],
    share=KINDS * 1.0,
    x=RANDOM.random((1003, 2)),
).split(0.8)


class Recorder:
    def train(self, inputs, targets):
        return inputs

    predict = train


def batches(pipeline, *args, **options):
    return [batch.indices.tolist() for batch in pipeline.gen_batch(*args, **options)]


@pytest.mark.parametrize("name", ["text", "length", "ids"])
def test_buckets_hold_each_item_once_in_a_new_order_with_little_padding(name):
    steps = DATA.train.p.tokenize("text", dst="ids").pad_sequences("ids").fit()
    first, second = (batches(steps, 8, shuffle=True, seed=0, bucket_by=name) for _ in range(2))
    for epoch in first, second:
        assert sorted(np.concatenate(epoch)) == sorted(DATA.train.indices)
        longest = np.array([LENGTHS[each].max() for each in epoch])
        assert longest @ [len(each) for each in epoch] < 1.05 * LENGTHS[DATA.train.indices].sum()
        assert abs(np.corrcoef(longest, np.arange(len(epoch)))[0, 1]) < 0.3
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
    assert batches(steps << DATA.train, 8, shuffle=True, seed=0, bucket_by=name) == first


@pytest.mark.parametrize("size", [16, 5000])
def test_collect_keeps_the_order_with_buckets(size):
    assert_same(DATA.p.collect(B.length, size, bucket_by="text"), LENGTHS)


def test_items_are_drawn_by_weight():
    drawn = np.concatenate(batches(DATA.train.p, 1000, n_iters=20, weights="share", seed=0, bucket_by="text"))
    own = KINDS[DATA.train.indices]
    assert set(drawn) == set(DATA.train.indices[own > 0])
    assert np.bincount(KINDS[drawn]) / len(drawn) == pytest.approx(np.bincount(own, own) / own.sum(), abs=0.01)


@pytest.mark.parametrize("method", ["ordinal", "onehot"])
def test_balanced_goes_by_the_targets_that_the_model_gets(method):
    steps = DATA.train.p.encode("kind", method, dst="answer").fit().init_variable("drawn").init_model("net", Recorder)
    steps = steps.train_model("net", inputs=B.indices, targets=B.answer, save_to=V("drawn", mode="e"))
    drawn = steps.run(1000, n_iters=20, weights="balanced", seed=0).v("drawn")
    assert np.bincount(KINDS[drawn]) / len(drawn) == pytest.approx([1 / 3] * 3, abs=0.015)


def test_balanced_evaluates_the_targets():
    steps = DATA.p.init_model("net", Recorder).train_model("net", B.x, B.length > 55)
    assert np.mean(steps.next_batch(10_000, weights="balanced", seed=0).length > 55) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("option", [{"bucket_by": "text"}, {"weights": "share"}])
def test_a_run_resumes_exactly_and_only_with_the_same_option(option, tmp_path):
    def run(n_iters, **more):
        steps = DATA.p.init_model("net", NumpyModel).train_model("net", inputs=B.x, targets=B.share)
        return state_of(steps.run(100, True, n_iters, seed=0, **option | more).m("net"))

    run(7, checkpoint=tmp_path)
    assert_same(run(25, checkpoint=tmp_path, prefetch=2), run(25, fuse=False))
    with pytest.raises(ValueError, match=f"digest of {min(option)}"):
        run(30, checkpoint=tmp_path, **dict.fromkeys(option, "length"))


@pytest.mark.parametrize(
    ("values", "option", "message"),
    [
        ([1, -1], {"weights": "labels"}, "id 1 has -1.0"),
        ([1, np.nan], {"weights": "labels"}, "id 1 has nan"),
        ([0, 0], {"weights": "labels"}, "All the weights"),
        ([1, 2], {"weights": "label"}, "Did you mean 'labels'"),
        ([1, 2], {"weights": np.ones(2)}, "name of a component"),
        ([0.5, 2], {"weights": "balanced"}, "one class for each item"),
        ([[1, 1], [0, 1]], {"weights": "balanced"}, "one class for each item"),
        (["a", None], {"weights": "balanced"}, "id 1 has no class"),
    ],
)
def test_what_gives_no_weights_is_refused(values, option, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        Dataset.from_arrays(labels=values).p.run(2, **option)


def test_the_weights_are_those_that_an_action_leaves():
    def flip(batch):
        batch.share = 1.0 * (batch.share == 0)

    drawn = np.concatenate(batches(DATA.p.call(flip, B()), 100, n_iters=5, weights="share"))
    assert not KINDS[drawn].any()


def test_collect_takes_no_weights():
    with pytest.raises(TypeError, match="no weights"):
        DATA.p.collect(B.x, weights="share")


def test_buckets_cannot_change_within_an_epoch():
    pipeline = DATA.p
    first = pipeline.next_batch(1000, bucket_by="text")
    with pytest.raises(ValueError, match="Cannot change `batch_size` in the middle of an epoch"):
        pipeline.next_batch(5, bucket_by="text")
    with pytest.raises(ValueError, match="Cannot change `bucket_by`"):
        pipeline.next_batch(1000)
    assert sorted([*first.indices, *pipeline.next_batch(1000, bucket_by="text").indices]) == list(range(1003))
    assert len(pipeline.next_batch(5, bucket_by="text")) == 5
