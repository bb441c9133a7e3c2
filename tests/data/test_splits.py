import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

from batchflow_lite import B, Dataset, Pipeline
from batchflow_lite.research import cross_validate
from tests.numpy_model import NumpyModel
from tests.support import table, training


def parts(dataset):
    return [part.indices for part in (dataset.train, dataset.test, dataset.validation) if part is not None]


@pytest.mark.parametrize(
    ("shares", "sizes"),
    [
        (0.8, [80, 20]),
        ((0.8, 0.2), [80, 20]),
        ([0.56, 0.34, 0.1], [56, 34, 10]),
        ([0.6, 0.3], [60, 30, 10]),
        ([0.7, 0.3, 0], [70, 30]),
        (0.999, [99, 1]),
        (1, [100]),
    ],
)
def test_shares_are_train_test_validation(shares, sizes):
    found = parts(Dataset(100).split(shares))
    assert [len(each) for each in found] == sizes
    assert sorted(np.concatenate(found)) == list(range(100))


@pytest.mark.parametrize("shares", [-0.1, 1.2, (0.8, 0.3), (0.9, -0.1), (0.2,) * 4, (0.5, 0.2, 0.1), float("nan")])
def test_impossible_shares_are_refused(shares):
    with pytest.raises(ValueError, match="shares"):
        Dataset(100).split(shares)


def test_the_default_order_is_random_but_fixed():
    test = Dataset(100).split().test.indices
    assert test.min() < 50 < test.max()
    assert np.array_equal(test, Dataset(100).split().test.indices)
    assert not np.array_equal(test, Dataset(100).split(shuffle=1).test.indices)


def test_without_shuffling_training_comes_first_and_the_test_last():
    found = parts(Dataset(10).split([0.5, 0.3, 0.2], shuffle=False))
    assert [each.tolist() for each in found] == [[0, 1, 2, 3, 4], [7, 8, 9], [5, 6]]


def test_a_new_split_leaves_no_stale_part():
    dataset = Dataset(20).split([0.6, 0.2, 0.2])
    assert dataset.split(0.5).validation is None
    assert dataset.cv_split(n_splits=2).test is None
    assert not set(dataset.cv0.train.indices) & set(dataset.cv0.test.indices)
    with pytest.raises(ValueError, match="no folds"):
        dataset.split().cv(0)


def test_folds_of_a_train_part_hold_no_test_item():
    dataset = Dataset(30).split()
    dataset.train.cv_split(n_splits=3)
    assert not set(dataset.train.cv(1).train.indices) & set(dataset.test.indices)


def test_unshuffled_folds_are_scikit_learns():
    dataset = Dataset(11).cv_split(n_splits=3, shuffle=False)
    for fold, (train, test) in enumerate(KFold(3).split(range(11))):
        assert dataset.cv(fold).train.indices.tolist() == train.tolist()
        assert dataset.cv(fold).test.indices.tolist() == test.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_stratified_parts_and_folds_have_their_share_of_each_class(seed):
    labels = np.sort(np.random.default_rng(seed).choice(4, 203, p=[0.6, 0.25, 0.1, 0.05]))
    dataset = Dataset.from_arrays(label=labels).split([0.6, 0.3, 0.1], shuffle=seed, stratify="label")
    for ids, share in zip(parts(dataset), [0.6, 0.3, 0.1], strict=True):
        assert np.abs(np.bincount(labels[ids], minlength=4) - share * np.bincount(labels)).max() < 1.5
    dataset.cv_split(n_splits=5, shuffle=seed, stratify=labels)
    for fold in range(5):
        counts = np.bincount(labels[dataset.cv(fold).test.indices], minlength=4)
        assert np.abs(counts - np.bincount(labels) / 5).max() < 1


@pytest.mark.parametrize("seed", range(20))
def test_no_group_is_divided_and_no_part_is_empty(seed):
    random = np.random.default_rng(seed)
    groups = np.r_[0:4, random.zipf(1.6, 150) % random.integers(4, 40)]
    stratify = groups % 2 if seed % 2 else None
    dataset = Dataset(len(groups)).split([0.7, 0.2, 0.1], shuffle=seed, groups=groups, stratify=stratify)
    divisions = [parts(dataset)]
    dataset.cv_split(n_splits=4, shuffle=seed, groups=groups, stratify=stratify)
    divisions.append([dataset.cv(fold).test.indices for fold in range(4)])
    for division in divisions:
        assert all(map(len, division))
        assert sum(len(set(groups[ids])) for ids in division) == len(set(groups))
        assert sum(map(len, division)) == len(groups)


def test_groups_and_classes_together_balance_both():
    groups = np.repeat(np.arange(100), 5)
    dataset = Dataset(500).split(0.8, groups=groups, stratify=groups < 20)
    assert len(dataset.test) == 100
    assert (groups[dataset.test.indices] < 20).sum() == 20


def test_a_part_takes_labels_for_itself_or_for_the_whole():
    labels = np.arange(40) % 2
    train = Dataset(40).split(0.5, stratify=labels).train
    assert labels[train.split(0.5, stratify=labels).test.indices].sum() == 5
    with pytest.raises(ValueError, match="each of the 20 items, found 7"):
        train.split(stratify=labels[:7])


def test_too_few_items_or_groups_are_refused():
    with pytest.raises(ValueError, match="2 items into 3 parts"):
        Dataset(2).split([0.5, 0.3, 0.2])
    with pytest.raises(ValueError, match="1 groups into 2 parts"):
        Dataset(4).split(groups=[1, 1, 1, 1])


def test_groups_are_matched_to_items_as_a_source_is():
    groups, ids = np.repeat(np.arange(5), 4), np.random.default_rng(0).permutation(20)
    names = np.array([f"item {each}" for each in range(20)])
    for dataset in (
        Dataset(ids, preloaded={"group": groups}).split(0.6, groups=groups),
        Dataset(names[ids], preloaded={"group": pd.Series(groups, names)}).split(0.6, groups=pd.Series(groups, names)),
    ):
        assert not set(dataset.train.p.collect(B.group)) & set(dataset.test.p.collect(B.group))
    with pytest.raises(ValueError, match="Cannot pair"):
        Dataset(ids, preloaded={"group": pd.Series(groups, ids)}).split(groups=groups)


@pytest.mark.parametrize(
    "use",
    [
        lambda dataset: dataset.validation >> Pipeline(),
        lambda dataset: dataset.p.standardize("y").fit(dataset.validation),
        lambda dataset: training(dataset.train, NumpyModel).validate_model("net", dataset.validation).run(8),
        lambda dataset: cross_validate(Pipeline(), dataset.validation),
    ],
)
def test_a_part_that_the_split_did_not_make_is_named(use):
    with pytest.raises(TypeError, match="a part that `split` did not make"):
        use(table().split(0.8))
