import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

import batchflow_lite as bf
from batchflow_lite import B, Dataset, V
from batchflow_lite.models.metrics import ClassificationMetrics, RegressionMetrics, SegmentationMetrics, probabilities

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(4, size=200)
BITS = (RANDOM.random((200, 4)) < 0.3).astype(int)
#: Rounded, so that there are ties.
LOGITS = (RANDOM.normal(size=(200, 4)) + np.eye(4)[LABELS] + BITS).round(1)
WEIGHTS = pytest.mark.parametrize("weights", [None, RANDOM.integers(4, size=200) / 2])
FORMATS = pytest.mark.parametrize("fmt", ["proba", "logits"])


def gathered(targets, predictions, weights=None, kind=ClassificationMetrics, **options):
    dataset = Dataset.from_arrays(y=targets, p=predictions, **({} if weights is None else {"w": weights}))
    options |= {} if weights is None else {"weights": B.w}
    return dataset.p.init_variable("m").gather_metrics(kind, B.y, B.p, save_to=V("m", "a"), **options).run(33)


def expected(targets, proba, labels, weights, **options):
    return {
        "roc_auc": reference.roc_auc_score(targets, proba, sample_weight=weights, **options),
        "average_precision": reference.average_precision_score(targets, proba, sample_weight=weights),
        "log_loss": reference.log_loss(targets, proba, sample_weight=weights),
        "brier": reference.brier_score_loss(targets, proba, sample_weight=weights),
        "balanced_accuracy": reference.balanced_accuracy_score(targets, labels, sample_weight=weights),
        "mcc": reference.matthews_corrcoef(targets, labels, sample_weight=weights),
    }


@WEIGHTS
@FORMATS
@pytest.mark.parametrize("columns", [0, 1, 2])
def test_two_classes(weights, fmt, columns):
    targets, logits = BITS[:, 0], LOGITS[:, 0] + 0.01
    given = logits if fmt == "logits" else expit(logits)
    given = [given, given[:, None], np.c_[0 * given if fmt == "logits" else 1 - given, given]][columns]
    scores = expected(targets, expit(logits), logits > 0, weights)
    scores["top_1_accuracy"] = reference.top_k_accuracy_score(targets, expit(logits), k=1, sample_weight=weights)
    assert gathered(targets, given, weights, fmt=fmt).v("m").evaluate(list(scores)) == pytest.approx(scores)


@WEIGHTS
@pytest.mark.parametrize("targets", [LABELS, np.eye(4)[LABELS]])
def test_many_classes(weights, targets):
    proba = softmax(LOGITS, 1)
    scores = expected(LABELS, proba, LOGITS.argmax(1), weights, multi_class="ovr")
    scores["top_k_accuracy"] = reference.top_k_accuracy_score(LABELS, proba, sample_weight=weights)
    scores["top_3_accuracy"] = reference.top_k_accuracy_score(LABELS, proba, k=3, sample_weight=weights)
    assert gathered(targets, proba, weights, axis=-1).v("m").evaluate(list(scores)) == pytest.approx(scores)
    from_logits = gathered(targets, LOGITS, weights, axis=-1, fmt="logits").v("m")
    assert from_logits.evaluate(list(scores)) == pytest.approx(scores, 1e-3)


@WEIGHTS
@FORMATS
def test_multilabel_scores_are_means_over_the_labels(weights, fmt):
    each = [expected(BITS[:, n], expit(LOGITS[:, n]), LOGITS[:, n] >= 0, weights) for n in range(4)]
    scores = {name: np.mean([one[name] for one in each]) for name in each[0]}
    metrics = gathered(BITS, LOGITS if fmt == "logits" else expit(LOGITS), weights, fmt=fmt).v("m")
    assert metrics.evaluate(list(scores)) == pytest.approx(scores)


@WEIGHTS
@pytest.mark.parametrize("average", ["micro", "weighted", None])
@pytest.mark.parametrize(("targets", "proba"), [(BITS, expit(LOGITS)), (LABELS, softmax(LOGITS, 1))])
def test_averages(weights, average, targets, proba):
    metrics, options = ClassificationMetrics(targets, proba, weights=weights), {"sample_weight": weights}
    area = reference.roc_auc_score(targets, proba, average=average, multi_class="ovr", **options)
    assert metrics.roc_auc(multiclass=average) == pytest.approx(area)
    precision = reference.average_precision_score(targets, proba, average=average, **options)
    assert metrics.average_precision(multiclass=average) == pytest.approx(precision)


def test_a_class_that_the_targets_lack_is_left_out_of_the_average():
    labels, proba = LABELS % 3, softmax(LOGITS, 1)
    areas = [reference.roc_auc_score(labels == n, proba[:, n]) for n in range(3)]
    assert ClassificationMetrics(labels, proba).roc_auc() == pytest.approx(np.mean(areas))


def test_large_logits_do_not_tie_and_certain_mistakes_are_finite():
    assert ClassificationMetrics([0, 1], [50.0, 60.0], "logits").roc_auc() == 1
    assert ClassificationMetrics([0, 1], [1.0, 1.0]).log_loss() == pytest.approx(reference.log_loss([0, 1], [1, 1]))


@pytest.mark.parametrize(
    ("metrics", "name", "message"),
    [
        (ClassificationMetrics([1, 1], [0.2, 0.9]), "roc_auc", "not defined"),
        (ClassificationMetrics([0, 1], [0, 1], "labels"), "roc_auc", "not of predicted labels"),
        (ClassificationMetrics([0, 1], [0.2, 0.9], keep_scores=False), "brier", "keep_scores=True"),
        (ClassificationMetrics(LABELS, LOGITS), "log_loss", "fmt='logits'"),
        (ClassificationMetrics(BITS, expit(LOGITS)), "top_2_accuracy", "multilabel"),
        (ClassificationMetrics(LABELS, LOGITS), "top_0_accuracy", "at least 1"),
        (SegmentationMetrics([[0, 1]], [[0.2, 0.9]]), "roc_auc", "ClassificationMetrics"),
    ],
)
def test_what_cannot_be_computed_is_refused(metrics, name, message):
    with pytest.raises(ValueError, match=message):
        metrics.evaluate(name)


def test_by_default_only_so_many_scores_are_kept(monkeypatch):
    monkeypatch.setattr(probabilities, "MAX_KEPT_SCORES", 100)
    with pytest.raises(ValueError, match="keep_scores=True"):
        gathered(BITS[:, 0], expit(LOGITS[:, 0])).v("m").roc_auc()
    assert gathered(BITS[:, 0], expit(LOGITS[:, 0]), keep_scores=True).v("m").roc_auc() > 0.5


def test_the_scores_are_saved_with_a_pipeline(tmp_path):
    pipeline = gathered(LABELS, LOGITS, fmt="logits")
    bf.save(pipeline, tmp_path / "scored.bfl")
    assert bf.load(tmp_path / "scored.bfl").v("m").roc_auc() == pipeline.v("m").roc_auc()


@WEIGHTS
def test_mape(weights):
    metrics = gathered(LOGITS + 0.05, LOGITS[::-1], weights, RegressionMetrics).v("m")
    error = reference.mean_absolute_percentage_error(LOGITS + 0.05, LOGITS[::-1], sample_weight=weights)
    assert metrics.evaluate("mape") == pytest.approx(error)


def test_the_plots_show_scikit_learns_curves():
    targets, proba = BITS[:, 0], expit(LOGITS[:, 0])
    metrics = ClassificationMetrics(targets, proba)
    curves = {
        metrics.plot_roc_curve: reference.roc_curve(targets, proba, drop_intermediate=False)[:2],
        metrics.plot_precision_recall_curve: np.flip(reference.precision_recall_curve(targets, proba)[:2]),
        metrics.plot_calibration_curve: calibration_curve(targets, proba, n_bins=10)[::-1],
    }
    for plot, curve in curves.items():
        np.testing.assert_allclose(plot().axes[0].lines[0].get_data(), curve)
    assert len(ClassificationMetrics(LABELS, LOGITS, "logits").plot_precision_recall_curve().axes[0].lines) == 4
    plt.close("all")
