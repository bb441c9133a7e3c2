import numpy as np
import pytest
from scipy import ndimage
from sklearn import metrics

from batchflow_lite import B, Dataset, V
from batchflow_lite.models.metrics import SegmentationMetrics, SegmentationMetricsByInstances

RANDOM = np.random.default_rng(0)
MASKS, LOGITS = RANDOM.integers(3, size=(7, 40, 30)), RANDOM.normal(size=(7, 40, 30, 3))


def test_gathered_scores_equal_scikit_learn_on_the_pixels_that_count():
    counted = RANDOM.random(MASKS.shape) < 0.8
    pipeline = Dataset.from_arrays(masks=np.where(counted, MASKS, 255), logits=LOGITS).p.init_variable("m")
    pipeline = pipeline.gather_metrics("segmentation", B.masks, B.logits, "logits", ignore=255, save_to=V("m", "a"))
    pixels = MASKS[counted], LOGITS.argmax(-1)[counted]
    expected = {
        "iou": metrics.jaccard_score(*pixels, average="macro"),
        "dice": metrics.f1_score(*pixels, average="macro"),
        "accuracy": metrics.accuracy_score(*pixels),
    }
    assert pipeline.run(3).v("m").evaluate(list(expected)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("targets", "predictions", "options"),
    [
        (MASKS > 0, LOGITS[..., 1:2] - LOGITS[..., :1], {}),
        (np.eye(2)[MASKS.clip(0, 1)], LOGITS[..., :2], {}),
        (MASKS.clip(0, 1)[..., None], LOGITS[..., :2], {}),
        (MASKS > 0, np.moveaxis(LOGITS[..., :2], 3, 1), {"axis": 1}),
    ],
)
def test_the_forms_of_a_binary_mask(targets, predictions, options):
    expected = metrics.jaccard_score(MASKS.ravel() > 0, LOGITS[..., :2].argmax(-1).ravel())
    assert SegmentationMetrics(targets, predictions, "logits", **options).evaluate("iou") == pytest.approx(expected)


def count_objects(true, predicted, iot):
    """True positives, false positives and false negatives, an object at a time."""
    found, false = [], 0
    for one, other in zip(true, predicted, strict=True):
        (objects, count), (guesses, guessed) = ndimage.label(one), ndimage.label(other)
        found += [other[objects == n].mean() >= iot for n in range(1, count + 1)]
        false += sum(not one[guesses == n].any() for n in range(1, guessed + 1))
    return sum(found), false, len(found) - sum(found)


@pytest.mark.parametrize(("classes", "shape", "iot"), [(2, (9, 9), 0.5), (3, (8, 8), 0.3), (2, (4, 4, 4), 1)])
def test_instances_are_counted_over_all_batches(classes, shape, iot):
    true, predicted = np.random.default_rng(0).integers(-2, classes, (2, 7, *shape)).clip(0)
    pipeline = Dataset.from_arrays(y=true, p=np.eye(classes)[predicted]).p.init_variable("m")
    metrics = pipeline.gather_metrics("instance", B.y, B.p, iot=iot, save_to=V("m", "a")).run(3).v("m")
    tp, fp, fn = np.array([count_objects(true == n, predicted == n, iot) for n in range(1, classes)]).T
    assert metrics.false_positive(label=1) == fp[0]
    assert metrics.evaluate("recall", multiclass=None) == pytest.approx(tp / (tp + fn))
    assert metrics.evaluate("f1") == pytest.approx(np.mean(2 * tp / (2 * tp + fp + fn)))


def test_masks_with_no_object_score_zero_and_have_no_true_negatives():
    metrics = SegmentationMetricsByInstances(np.zeros((2, 3, 3)), np.zeros((2, 3, 3)), "labels")
    assert metrics.evaluate("recall") == metrics.evaluate("recall", multiclass="macro") == 0
    with pytest.raises(ValueError, match="Unknown metric 'specificity'"):
        metrics.evaluate("specificity")
