import pickle

import numpy as np
import pytest
from sklearn import metrics as reference

from batchflow_lite.models.metrics import RegressionMetrics

SCORES = {
    "mae": reference.mean_absolute_error,
    "mse": reference.mean_squared_error,
    "rmse": reference.root_mean_squared_error,
    "r2": reference.r2_score,
    "explained_variance_ratio": reference.explained_variance_score,
    "median_absolute_error": reference.median_absolute_error,
}


def gather(targets, predictions, weights=None, size=7, **options):
    batches = [slice(start, start + size) for start in range(0, len(targets), size)]
    first, *rest = (
        RegressionMetrics(targets[rows], predictions[rows], None if weights is None else weights[rows], **options)
        for rows in batches
    )
    return sum(rest, first)


@pytest.mark.parametrize("seed", range(12))
def test_batches_merge_to_scikit_learns_scores(seed):
    random = np.random.default_rng(seed)
    shape = (40 + seed % 2, 1 + seed % 3)
    targets = random.normal(size=shape) + 1e7 * (seed % 4 == 0)  # an offset that sums of squares could not bear
    predictions = targets + random.normal(size=shape) + 0.3
    weights = random.integers(4, size=len(targets)) if seed > 5 else None
    for multi, output in [(False, "uniform_average"), (True, "raw_values")]:
        found = gather(targets, predictions, weights, multi=multi).evaluate(list(SCORES))
        for name, score in SCORES.items():
            expected = score(targets, predictions, sample_weight=weights, multioutput=output)
            assert found[name] == pytest.approx(expected, rel=1e-6), name


def test_a_column_matches_a_vector_item_by_item():
    metrics = gather(np.arange(10.0), np.arange(10.0)[:, None] + np.eye(10, 1) * 4)
    assert metrics.evaluate(["mae", "max_error", "accuracy"], gap=1) == pytest.approx(
        {"mae": 0.4, "max_error": 4, "accuracy": 0.9}
    )


def test_a_constant_target_scores_as_in_scikit_learn():
    targets = np.full(20, 0.1)
    assert (gather(targets, targets).r2_score(), gather(targets, targets + 1).r2_score()) == (1, 0)


def test_without_kept_errors_memory_is_flat():
    small, large = (gather(np.ones(n), np.ones(n), size=50, keep_errors=False) for n in (100, 5000))
    assert len(pickle.dumps(small)) == len(pickle.dumps(large))
    with pytest.raises(ValueError, match="keep_errors"):
        large.median_absolute_error()


def test_mismatched_and_missing_values_are_refused():
    with pytest.raises(ValueError, match="do not match"):
        RegressionMetrics(np.ones(3), np.ones((3, 3)))
    with pytest.raises(ValueError, match="Row 1 of the batch has the prediction nan"):
        RegressionMetrics([1, 2], [1, np.nan])


def test_agg_chooses_between_each_output_and_their_mean():
    metrics = RegressionMetrics([[0, 0], [0, 0]], [[1, 4], [3, 8]], multi=True)
    assert metrics.evaluate("mae", agg=None).tolist() == metrics.evaluate("mae").tolist() == [2, 6]
    assert metrics.evaluate(["mae"], agg="mean") == {"mae": 4}
