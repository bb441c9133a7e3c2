"""Losses, probabilities and labels of a `TorchModel`, against PyTorch's functions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from batchflow_lite.models.torch import TorchModel
from tests.support import assert_close

RANDOM = torch.Generator().manual_seed(0)
LOGITS, PIXELS = torch.randn(6, 3, generator=RANDOM), torch.randn(6, 3, 4, 3, generator=RANDOM)
LABELS, MASKS = torch.arange(6) % 3, torch.randint(3, (6, 4, 3), generator=RANDOM)
ONE_HOT, WEIGHTS = functional.one_hot(LABELS).float(), torch.arange(6.0)
ENTROPY = functional.cross_entropy(LOGITS, LABELS)
WITHOUT_FIRST_CLASS = functional.cross_entropy(LOGITS, LABELS, ignore_index=0)
OF_SEQUENCES = functional.cross_entropy(PIXELS[:, :, 0].mT, MASKS[:, 0])
BINARY = functional.binary_cross_entropy_with_logits(LOGITS, ONE_HOT)
DICE = 1 - PIXELS.softmax(1).gather(1, MASKS[:, None]).mean()


class Passing(nn.Module):
    """Its output is its input, after `last`."""

    def __init__(self, last=None):
        super().__init__()
        self.scale, self.last = nn.Parameter(torch.ones(())), last or nn.Identity()

    def forward(self, x):
        return self.last(functional.linear(x[..., None], self.scale.view(1, 1))[..., 0])


def mixture(x):
    return (x.softmax(1) + x.softmax(1)) / 2


@pytest.mark.parametrize(
    ("loss", "last", "x", "targets", "expected"),
    [
        ("ce", None, LOGITS, LABELS, ENTROPY),
        ("ce", None, LOGITS, LABELS.double()[:, None], ENTROPY),
        ("ce", nn.Softmax(1), LOGITS, ONE_HOT, ENTROPY),
        ("ce", nn.LogSoftmax(1), LOGITS, LABELS, ENTROPY),
        (("ce", {"from_logits": False}), mixture, LOGITS, LABELS, ENTROPY),
        (nn.NLLLoss(), nn.LogSoftmax(1), LOGITS, LABELS, ENTROPY),
        (functional.cross_entropy, None, LOGITS, LABELS, ENTROPY),
        (lambda y_true, y_pred: functional.cross_entropy(y_pred, y_true), None, LOGITS, LABELS, ENTROPY),
        (lambda logits, y: functional.cross_entropy(logits, y), None, LOGITS, LABELS, ENTROPY),
        (("ce", {"ignore_class": 9}), None, LOGITS, LABELS.where(LABELS > 0, 9), WITHOUT_FIRST_CLASS),
        ("bce", None, LOGITS, ONE_HOT, BINARY),
        ("bce", nn.Sigmoid(), LOGITS, ONE_HOT.bool(), BINARY),
        ("ce", None, LOGITS.reshape(-1, 1), ONE_HOT.ravel().long(), BINARY),
        ("ce", None, PIXELS, MASKS, functional.cross_entropy(PIXELS, MASKS)),
        (("ce", {"axis": -1}), None, PIXELS[:, :, 0], MASKS[:, 0], OF_SEQUENCES),
        (["ce", ("dice", {"weight": 0.5})], None, PIXELS, MASKS, functional.cross_entropy(PIXELS, MASKS) + DICE / 2),
        ("mae", None, LOGITS[:, :1], WEIGHTS, (LOGITS[:, 0] - WEIGHTS).abs().mean()),
        (("huber", {"delta": 2}), None, LOGITS, ONE_HOT, functional.huber_loss(LOGITS, ONE_HOT, delta=2)),
    ],
)  # fmt: skip
def test_a_loss_in_prediction_and_in_training(loss, last, x, targets, expected):
    model = TorchModel({"loss": loss}, Passing(last))
    found = [step(x.numpy(), targets.numpy(), fetches="loss") for step in (model.predict, model.train)]
    assert_close(found, [expected] * 2)


@pytest.mark.parametrize("loss", ["ce", nn.CrossEntropyLoss()])
def test_sample_weights_scale_each_item_as_in_keras(loss):
    model = TorchModel({"loss": loss}, Passing())
    found = model.train(LOGITS.numpy(), LABELS.numpy(), sample_weight=WEIGHTS.numpy(), fetches="loss")
    assert found == pytest.approx((functional.cross_entropy(LOGITS, LABELS, reduction="none") * WEIGHTS).mean().item())


@pytest.mark.parametrize("last", [None, nn.Softmax(1)])
def test_probabilities_have_their_classes_last_even_from_a_frozen_module(last):
    model = TorchModel({"loss": "ce", "frozen": "scale"}, Passing(last))
    proba, labels, accuracy = model.predict(PIXELS.numpy(), MASKS.numpy(), fetches=["proba", "labels", "accuracy"])
    assert_close(proba, PIXELS.softmax(1).movedim(1, -1))
    assert np.array_equal(labels, PIXELS.argmax(1))
    assert accuracy == pytest.approx(np.mean(labels == MASKS.numpy()))
    assert not model.trained_variables()


@pytest.mark.parametrize(
    ("loss", "last", "x", "targets", "error"),
    [
        ("mse", None, LOGITS, WEIGHTS, r"shape \(6,\) do not match predictions of shape \(6, 3\)"),
        (nn.MSELoss(), None, LOGITS, LABELS, "do not match"),
        (lambda output, targets: output - targets, None, LOGITS, WEIGHTS, "state the shape"),
        ("ce", None, LOGITS, LABELS + 1, "Row 2 of the batch has the label 3"),
        ("ce", None, LOGITS, LABELS / 2, "Row 1 of the batch has the label 0.5"),
        ("ce", None, LOGITS, LABELS - 100 * (LABELS == 0), "has the label -100"),
        ("bce", None, LOGITS[:, 0], LABELS, "Row 2 of the batch has the label 2"),
        ("ce", None, PIXELS[:, :, 0], MASKS[:, 0], "either axis"),
        ("ce", mixture, LOGITS, LABELS, "logits or probabilities"),
        (("ce", {"from_logits": False}), None, LOGITS, LABELS, "its values are not"),
        (nn.CrossEntropyLoss(), nn.Softmax(1), LOGITS, LABELS, "ends with a softmax"),
        (nn.CrossEntropyLoss(), None, LOGITS[:, :1], LABELS % 2, "a unit for each class"),
        ("bce", nn.Softmax(1), LOGITS[:, :1], LABELS % 2, "softmax of one unit"),
        (lambda a, b: a - b, None, LOGITS, LOGITS, "which one is the targets"),
    ],
)
def test_what_could_give_a_wrong_loss_is_refused(loss, last, x, targets, error):
    with pytest.raises((TypeError, ValueError), match=error):
        TorchModel({"loss": loss}, Passing(last)).train(x.numpy(), targets.numpy())
