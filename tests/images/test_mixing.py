"""Mixup and cutmix, on images whose colour tells which item a pixel came from."""

import numpy as np
import pytest

from batchflow_lite import Dataset, ImagesBatch, Pipeline

ITEMS = 200
LABELS = np.arange(ITEMS) % 3
#: Each image is white in the channel of its class.
IMAGES = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[LABELS][:, None, None], (ITEMS, 9, 14, 3))
p = Pipeline()


def run(template, **components):
    dataset = Dataset.from_arrays(batch_class=ImagesBatch, **{"images": IMAGES, "labels": LABELS} | components)
    return (dataset >> template).next_batch(ITEMS, seed=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float16])
@pytest.mark.parametrize("template", [p.mixup(1.0, classes=3), p.cutmix(classes=3)])
def test_labels_are_mixed_as_the_pixels_are(template, dtype):
    batch = run(template, images=IMAGES.astype(dtype))
    assert batch.images.dtype == dtype
    np.testing.assert_allclose(batch.images.mean((1, 2), dtype=float) / 255, batch.labels, atol=0.003)
    assert 0.5 < np.mean(batch.labels.max(1) < 1) < 0.8  # a third of the partners are of the same class


def test_shares_follow_the_beta_distribution_and_no_item_is_its_own_partner():
    shares = run(p.mixup(2.0), labels=np.eye(ITEMS)).labels.diagonal()
    assert shares.max() < 1
    assert (shares.mean(), shares.var()) == pytest.approx((0.5, 0.05), rel=0.2)


@pytest.mark.parametrize("action", ["mixup", "cutmix"])
def test_items_that_are_not_chosen_stay_as_they_are(action):
    batch = run(getattr(p, action)(1.0, p=0.5), labels=np.eye(ITEMS))
    is_kept = batch.labels.diagonal() == 1
    assert 0.35 < is_kept.mean() < 0.65
    assert np.array_equal(batch.images[is_kept], IMAGES[is_kept])


def test_cutmix_moves_masks_with_their_pixels():
    batch = run(p.cutmix(), labels=None, masks=IMAGES.argmax(3))
    assert np.array_equal(batch.masks, batch.images.argmax(3))
    assert not np.array_equal(batch.images, IMAGES)


@pytest.mark.parametrize(
    ("template", "components", "error"),
    [
        (p.mixup(), {}, "give their number as `classes=`"),
        (p.mixup(classes=2), {}, "id 2 has the label 2"),
        (p.cutmix(), {"labels": None, "digit": LABELS}, "Name yours with `labels=`"),
        (p.mixup(classes=3), {"masks": IMAGES[..., 0]}, "cannot blend"),
        (p.cutmix(0, classes=3), {}, "above zero"),
        (p.cutmix(classes=3), {"images": [each[: 5 + n % 2] for n, each in enumerate(IMAGES)]}, "Resize or crop"),
    ],
)
def test_what_cannot_be_mixed_is_refused(template, components, error):
    with pytest.raises(ValueError, match=error):
        run(template, **components)
