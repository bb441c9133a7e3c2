import pickle

import numpy as np
import pytest
from sklearn import metrics as reference

from batchflow_lite import B, Dataset, V
from batchflow_lite.models.metrics import ClassificationMetrics

SCORES = {
    "precision": reference.precision_score,
    "recall": reference.recall_score,
    "f1_score": reference.f1_score,
    "iou": reference.jaccard_score,
}


def gather(targets, predictions, size, mode="a", **options):
    pipeline = Dataset.from_arrays(t=targets, p=predictions).p.init_variable("m")
    return pipeline.gather_metrics(ClassificationMetrics, B.t, B.p, save_to=V("m", mode), **options).run(size).v("m")


@pytest.mark.parametrize("seed", range(12))
def test_batches_merge_to_scikit_learns_scores(seed):
    random = np.random.default_rng(seed)
    targets, logits = np.sort(random.integers(4, size=60)), random.normal(size=(60, 5))
    logits[:, seed % 5] -= 9  # a class that is never predicted
    predicted = logits.argmax(1)
    given = [
        (targets, logits, {"fmt": "logits", "axis": -1}),
        (np.eye(5)[targets], np.exp(logits) / np.exp(logits).sum(1, keepdims=True), {"axis": 1}),
        (targets[:, None] * 1.0, predicted, {"fmt": "labels"}),
    ][seed % 3]
    metrics = gather(*given[:2], 7, "au"[seed % 2], **given[2])
    assert metrics.evaluate("accuracy") == pytest.approx(reference.accuracy_score(targets, predicted))
    for average in ("macro", "micro", "weighted"):
        expected = {name: score(targets, predicted, average=average, zero_division=0) for name, score in SCORES.items()}
        assert metrics.evaluate(list(SCORES), multiclass=average) == pytest.approx(expected)
    labels = metrics.classes
    assert np.array_equal(metrics.confusion_matrix, reference.confusion_matrix(targets, predicted, labels=labels))
    each = reference.recall_score(targets, predicted, average=None, labels=labels, zero_division=0)
    assert metrics.evaluate("recall", multiclass=None) == pytest.approx(each)


def test_two_classes_score_the_positive_one():
    random = np.random.default_rng(0)
    targets, logits = random.integers(2, size=50), random.normal(size=50)
    proba = 1 / (1 + np.exp(-logits))
    tn, fp, fn, tp = reference.confusion_matrix(targets, proba >= 0.7).ravel()
    plr, nlr = reference.class_likelihood_ratios(targets, proba >= 0.7)
    expected = {name: score(targets, proba >= 0.7) for name, score in SCORES.items()}
    expected |= {"specificity": tn / (tn + fp), "fdr": fp / (fp + tp), "npv": tn / (tn + fn), "true_negative": tn}
    expected |= {"plr": plr, "nlr": nlr, "dor": plr / nlr, "prevalence": targets.mean(), "for": fn / (fn + tn)}
    expected |= {"fpr": fp / (fp + tn), "fnr": fn / (fn + tp), "true_positive": tp, "false_positive": fp}
    expected |= {"false_negative": fn, "condition_positive": tp + fn, "condition_negative": fp + tn}
    expected |= {"prediction_positive": tp + fp, "prediction_negative": fn + tn, "total_population": 50}
    for predictions, options in [
        (proba[:, None], {"axis": -1}),
        (logits, {"fmt": "logits"}),
        (logits, {"fmt": "logits", "axis": -1}),
        (np.c_[1 - proba, proba], {}),
        (np.c_[0 * logits, logits], {"fmt": "logits", "axis": 1}),
    ]:
        metrics = gather(targets, predictions, 8, threshold=0.7, **options)
        assert metrics.evaluate(list(expected)) == pytest.approx(expected)


def test_batches_count_by_their_items():
    assert gather([1] * 10, [1] * 9 + [0], 9, fmt="labels").evaluate("accuracy") == 0.9


def test_labels_may_be_text():
    metrics = gather(["cat", "dog", "emu", "dog"], ["cat", "cat", "emu", "dog"], 1, fmt="labels")
    assert metrics.evaluate("precision", label="cat") == 0.5


def test_stated_classes_all_count_in_an_average():
    assert ClassificationMetrics([0, 1], [0, 1], "labels", num_classes=4).evaluate("f1_score") == 0.5


def test_memory_does_not_grow_with_the_data():
    sizes = [len(pickle.dumps(gather(np.arange(n) % 3, np.arange(n) % 2, 500, fmt="labels"))) for n in (9000, 90_000)]
    assert sizes[1] < sizes[0] * 1.1


@pytest.mark.parametrize(
    ("targets", "predictions", "options", "message"),
    [
        ([0, 1], [0.2, np.nan], {}, "id 1 has the prediction nan"),
        ([0, 3], np.eye(2, 3), {"axis": -1}, "id 1 has the label 3, outside the classes 0 to 2"),
        (np.eye(2), [[0.6, 0.4], [0.3, 0.7]], {}, "Pass axis=-1"),
        ([0, 0.5], [0.2, 0.9], {}, "not a whole number"),
        ([0, 1], [-2.0, 3.0], {}, "fmt='logits'"),
        (np.zeros((2, 2)), np.zeros((2, 3)), {}, "do not match"),
        ([0, 1], [0, 1], {"fmt": "label"}, "Did you mean 'labels'"),
    ],
)
def test_bad_input_is_refused(targets, predictions, options, message):
    with pytest.raises(ValueError, match=message):
        gather(targets, predictions, 2, **options)


def test_a_misspelt_metric_or_option_suggests_the_nearest():
    metrics = ClassificationMetrics([0], [0.1])
    with pytest.raises(KeyError, match="Did you mean 'accuracy'"):
        metrics.evaluate("acuracy")
    with pytest.raises(KeyError, match="Did you mean 'multiclass'"):
        metrics.evaluate("recall", multiclas="macro")


@pytest.mark.parametrize("fmt", ["proba", "labels"])
def test_multilabel_scores_over_batches_equal_scikit_learns(fmt):
    from sklearn import metrics as sk

    random = np.random.default_rng(3)
    targets, proba = random.integers(0, 2, (40, 4)) * [1, 1, 1, 0], random.random((40, 4)) * [1, 1, 1, 0]
    predicted = (proba >= 0.5) * 1
    first, second = (
        ClassificationMetrics(targets[rows], (proba if fmt == "proba" else predicted)[rows], fmt)
        for rows in (slice(7), slice(7, 40))
    )
    scores = first + second
    assert scores.evaluate("accuracy") == pytest.approx(sk.accuracy_score(targets, predicted))
    np.testing.assert_array_equal(scores.confusion_matrix, sk.multilabel_confusion_matrix(targets, predicted))
    for name, score in [("precision", sk.precision_score), ("f1", sk.f1_score), ("iou", sk.jaccard_score)]:
        for average in ("macro", "micro", "weighted", None):
            expected = score(targets, predicted, average=average, zero_division=0)
            assert scores.evaluate(name, multiclass=average) == pytest.approx(expected)
    cells = ClassificationMetrics(targets, predicted, "labels", multilabel=False)
    assert cells.evaluate("accuracy") == pytest.approx(np.mean(targets == predicted))


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 0, 1]])
def test_one_hot_targets_need_one_class(row):
    with pytest.raises(ValueError, match="Row 1 of the batch has one-hot targets that sum to"):
        ClassificationMetrics([[0, 1, 0], row], np.ones((2, 3)), "logits", axis=-1)


@pytest.mark.parametrize("classes", [[0, 1, 2], ["a", "b", "c"]])
def test_weighted_counts_merge_and_equal_scikit_learns(classes):
    rng = np.random.default_rng(0)
    (true, predicted), weights = rng.choice(classes, (2, 30)), rng.random(30)
    first, second = (
        ClassificationMetrics(true[rows], predicted[rows], "labels", weights=weights[rows])
        for rows in (slice(9), slice(9, None))
    )
    expected = reference.confusion_matrix(true, predicted, sample_weight=weights)
    np.testing.assert_allclose((first + second).confusion_matrix, expected)
    np.testing.assert_allclose((first + second).true_positive(), expected.diagonal())
