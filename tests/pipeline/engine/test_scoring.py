import keras
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from batchflow_lite import B, Batch, Dataset, Pipeline, V, action
from tests.numpy_model import NumpyModel
from tests.support import dense, table, training, values

DATA = table(40)
X, Y, LABEL = (values(DATA, name) for name in ("x", "y", "label"))


@pytest.mark.parametrize(
    ("units", "loss", "targets", "proba"),
    [
        (1, "bce", Y > 1, lambda output: expit(output[:, 0])),
        (3, "ce", LABEL, lambda output: softmax(output, 1)),
        (3, "bce", (X > 0).astype(int), expit),
    ],
)
def test_scores_of_probabilities_equal_scikit_learns(units, loss, targets, proba):
    dataset = Dataset.from_arrays(x=X, y=targets)
    pipeline = training(dataset, lambda: dense(units), {"loss": loss}).run(8, seed=0)
    scores = pipeline.evaluate_model("net", dataset, ["roc_auc", "average_precision", "log_loss", "loss"])
    expected = proba(pipeline.m("net").predict(X))
    assert scores["roc_auc"] == pytest.approx(reference.roc_auc_score(targets, expected, multi_class="ovr"))
    assert scores["average_precision"] == pytest.approx(reference.average_precision_score(targets, expected))
    assert scores["log_loss"] == pytest.approx(scores["loss"], 1e-5)


def test_a_list_takes_one_pass_and_its_first_metric_decides():
    seen = []

    class Counted(Batch):
        @action
        def note_size(self):
            seen.append(len(self))
            return self

    other = Dataset.from_arrays(x=X, y=Y, batch_class=Counted).p.note_size()
    pipeline = training(DATA, NumpyModel).init_variable("scores")
    metrics = ["r2", "loss", reference.max_error]
    pipeline = pipeline.validate_model("net", other, V("scores", "a"), metric=metrics).run(8, n_epochs=3)
    assert sum(seen) == 3 * len(X)
    best = max(pipeline.v("scores"), key=lambda each: each["r2"])
    assert list(best) == ["r2", "loss", "max_error"]
    assert pipeline.evaluate_model("net", DATA, metrics) == best
    assert [each.get_label() for each in pipeline.plot("scores").axes[0].lines] == [f"scores: {key}" for key in best]


def test_compiled_and_keras_metrics_equal_those_of_evaluate():
    network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "sigmoid")])
    network.compile("adam", "bce", metrics=[keras.metrics.AUC(name="auc"), "binary_accuracy"])
    dataset = Dataset.from_arrays(x=X, y=Y > 1)
    pipeline = dataset.p.init_model("net", network, "static").train_model("net", B.x, B.y).run(7)
    scores = pipeline.evaluate_model("net", dataset, ["auc", "binary_accuracy", "loss", keras.metrics.AUC(name="own")])
    expected = network.evaluate(X, Y > 1, verbose=0, return_dict=True)
    assert scores == pytest.approx(expected | {"own": expected["auc"]}, 1e-5)
    with pytest.raises(ValueError, match="Did you mean 'binary_accuracy'"):
        pipeline.evaluate_model("net", dataset, "binary_acuracy")


def test_each_of_several_outputs_has_its_loss_and_its_compiled_metrics():
    inputs = keras.Input((3,))
    network = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    network.compile("sgd", ["mse", "mse"], metrics=[["mae"], ["mae"]])
    pipeline = DATA.p.init_model("net", network, "static").train_model("net", B.x, [B.y, B.label]).run(7)
    first, second = (each[:, 0] for each in pipeline.m("net").predict(X))
    assert pipeline.evaluate_model("net", DATA, ["loss/a", "b_mae"]) == pytest.approx(
        {"loss/a": np.mean((first - Y) ** 2), "b_mae": np.mean(abs(second - LABEL))}, 1e-5
    )


def test_a_model_that_no_step_trains_is_given_its_feeds_and_may_have_any_labels():
    labels = np.array(["c", "a", "b"])[LABEL]
    estimator = LogisticRegression(C=0.01).fit(X, labels)
    pipeline, dataset = Pipeline().import_model("m", estimator), Dataset.from_arrays(x=X, y=labels)
    assert pipeline.evaluate_model("m", dataset, ["log_loss", "mcc"], inputs=B.x, targets=B.y) == pytest.approx(
        {
            "log_loss": reference.log_loss(labels, estimator.predict_proba(X)),
            "mcc": reference.matthews_corrcoef(labels, estimator.predict(X)),
        }
    )
    with pytest.raises(ValueError, match="give evaluate_model `inputs=`"):
        pipeline.evaluate_model("m", dataset, "mcc")


def test_one_prediction_of_a_plain_class_serves_all_metrics():
    class First:
        def train(self, inputs, targets):
            pass

        def predict(self, inputs):
            return expit(inputs[:, 0])

    pipeline = DATA.p.init_model("m", First).train_model("m", B.x, B.y > 1).run(8)
    assert pipeline.evaluate_model("m", DATA, {"area": "roc_auc", "right": "accuracy"}) == pytest.approx(
        {"area": reference.roc_auc_score(Y > 1, X[:, 0]), "right": reference.accuracy_score(Y > 1, X[:, 0] > 0)}
    )


def test_mistakes_are_refused():
    pipeline = training(DATA, NumpyModel)
    with pytest.raises(ValueError, match="has not run"):
        pipeline.evaluate_model("net", DATA)
    with pytest.raises(TypeError, match="Expected a metric's name"):
        pipeline.run(8).evaluate_model("net", DATA, [])
