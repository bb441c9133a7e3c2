import numpy as np
import pytest
from sklearn import metrics

from batchflow_lite import B, Dataset, V
from batchflow_lite.models.metrics import SegmentationMetrics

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
