"""Whether an output holds logits or probabilities is decided once, and checked where it is a guess."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from batchflow_lite.models.tf import TFModel
from tests.support import dense, table, values

X, LABEL = (values(table(12), name) for name in ("x", "label"))


def ending_in(head):
    inputs = keras.Input((3,))
    return keras.Model(inputs, head(lambda units, activation=None: layers.Dense(units, activation)(inputs)))


def gated(unit):
    gate = unit(1, "sigmoid")
    return gate * unit(3, "softmax") + (1 - gate) * unit(3, "softmax")


def experts(unit):
    return ops.einsum("ne,nec->nc", unit(2, "softmax"), ops.stack([unit(3, "softmax"), unit(3, "softmax")], 1))


@pytest.mark.parametrize(
    ("head", "is_probability"),
    [
        (gated, True),
        (experts, True),
        (lambda unit: ops.clip(unit(3, "softmax"), 1e-9, 1), True),
        (lambda unit: (odds := unit(3, "exponential")) / ops.sum(odds, -1, keepdims=True), True),
        (lambda unit: unit(3, "log_softmax"), False),
        (lambda unit: layers.Dense(3)(unit(4, "softmax")), False),
        (lambda unit: unit(3, "tanh") * 5, False),
        (lambda unit: unit(1, "hard_sigmoid"), True),
        (lambda unit: layers.Average()([unit(1, "sigmoid"), unit(1, "sigmoid")]), True),
        (lambda unit: unit(1, "silu"), False),
        (lambda unit: layers.Rescaling(0.5, 0.5)(unit(1, "tanh")), True),
        (lambda unit: (unit(1, "tanh") - 1) / -2, True),
        (lambda unit: -unit(1, "sigmoid") + 1, True),
        (lambda unit: layers.Rescaling(10.0)(unit(3, "sigmoid")), False),
        (lambda unit: unit(1, "sigmoid") / 0.25 + 1, False),
    ],
)
def test_the_loss_and_the_fetches_agree_on_what_an_output_is(head, is_probability):
    network = ending_in(head)
    output = network(X).numpy()
    labels = LABEL % max(output.shape[1], 2)
    expected = output if is_probability else softmax(output, 1) if output.shape[1] > 1 else expit(output)
    proba, loss = TFModel({"loss": "ce"}, network).predict(X, labels, fetches=["proba", "loss"])
    np.testing.assert_allclose(proba, expected, atol=1e-6)
    assert loss == pytest.approx(log_loss(labels, np.clip(expected, 1e-7, 1 - 1e-7)), 1e-2)


@pytest.mark.parametrize(
    ("head", "loss", "message"),
    [
        (lambda unit: 3 * unit(3, "softmax"), "ce", "taken for probabilities"),
        (lambda unit: unit(3, "sparsemax"), "ce", "taken for logits"),
        (lambda unit: unit(3), "sparse_categorical_crossentropy", "use the loss 'ce'"),
        (lambda unit: ops.copy(unit(3, "softmax"))[:, ::-1], ("ce", {"from_logits": True}), "holds probabilities"),
        (lambda unit: unit(1, "softmax"), "ce", "softmax of one unit"),
    ],
)
@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_a_wrong_guess_stops_training_and_changes_no_weight(head, loss, message):
    model = TFModel({"loss": loss}, ending_in(head))
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.train(X, LABEL % 2)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("loss", [keras.losses.Tversky(0.3, 0.7), keras.losses.Dice(), keras.losses.KLDivergence()])
def test_a_loss_of_probabilities_takes_logits_too(loss):
    network, targets = dense(3), np.eye(3)[LABEL]
    found = TFModel({"loss": loss}, network).predict(X, targets, fetches="loss")
    assert found == pytest.approx(float(loss(targets, softmax(network(X), 1))), 1e-5)


def test_what_cannot_be_known_is_refused():
    with pytest.raises(ValueError, match="a target has several"):
        TFModel({"loss": "dice"}, dense(3)).train(X, X > 0)
    with pytest.raises(ValueError, match="neither a logit nor a probability"):
        TFModel({"loss": "mse"}, dense()).predict(X, fetches="labels")


def test_a_dict_of_inputs_or_outputs_takes_no_list():
    second, first = keras.Input((3,)), keras.Input((3,))
    network = keras.Model({"z": first, "a": second}, {"y": layers.Dense(1)(first), "b": layers.Dense(1)(second)})
    model = TFModel({"loss": "mse"}, network)
    with pytest.raises(ValueError, match="Feed them by name: a, z"):
        model.predict([X, X])
    with pytest.raises(ValueError, match="Give the targets by name"):
        model.train({"z": X, "a": X}, [LABEL, LABEL])
