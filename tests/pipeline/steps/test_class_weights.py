import keras
import numpy as np
import pytest
from sklearn.linear_model import SGDClassifier
from sklearn.utils.class_weight import compute_sample_weight

import batchflow_lite as bf
from batchflow_lite import B, Batch, C, Dataset, SkipBatchException, V, action
from tests.support import FlushLog, assert_close, assert_same, dense, training, values

LABELS = np.array([0, 0, 1, 0, 2, 0, 1, 0, 0, 0, 0, 1, 0])
X = np.random.default_rng(0).normal(size=(13, 3))
BALANCED = compute_sample_weight("balanced", LABELS)


class Recorder:
    def __init__(self):
        self.weights = []

    def train(self, inputs, targets, sample_weight):
        self.weights += sample_weight.tolist()

    def predict(self, inputs):
        return inputs


def fed(pipeline, targets=B.y, class_weight="balanced", **feeds):
    pipeline = pipeline.init_model("net", Recorder).train_model("net", B.x, targets, class_weight=class_weight, **feeds)
    return pipeline.run(4).m("net").weights


def data(labels=LABELS, **more):
    return Dataset.from_arrays(x=X, y=labels, **more)


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS[:, None] * 1.0, np.eye(3)[LABELS], np.array(["a", "b", "c"])[LABELS]]
)
def test_balanced_weights_equal_scikit_learns(labels):
    assert fed(data(labels).p) == pytest.approx(BALANCED)


def test_only_the_training_part_is_counted():
    part = data().split(0.7).train
    assert fed(part.p) == pytest.approx(compute_sample_weight("balanced", values(part, "y")))


def test_a_dict_gives_other_classes_one_and_multiplies_sample_weights():
    weights = fed(data(w=np.arange(13)).p << {"w": {2: 5, 1: 0.5}}, class_weight=C("w"), sample_weight=B.w)
    assert weights == pytest.approx(np.array([1, 0.5, 5])[LABELS] * np.arange(13))


def test_the_labels_are_counted_as_the_model_gets_them_and_other_steps_run_once(capsys):
    class Relabelled(Batch):
        @action
        def relabel(self):
            if 12 in self.indices:
                raise SkipBatchException
            self.y = self.y > 0
            return self

    pipeline = data(batch_class=Relabelled).p.init_variable("n", 0).update(V.n, V.n + 1).relabel().print(V.n)
    assert fed(pipeline) == pytest.approx(compute_sample_weight("balanced", LABELS[:12] > 0))
    assert capsys.readouterr().out.split() == ["1", "2", "3"]


def test_labels_at_each_position_get_a_weight_each():
    masks = np.stack([LABELS, LABELS[::-1]], 1)
    assert np.ravel(fed(data(masks).p, B.y[..., None])) == pytest.approx(BALANCED[[0, 2, 4]][masks].ravel())


def test_keras_trains_as_under_fit_and_stays_fused_and_validation_is_not_weighted(tmp_path):
    theirs, weights = dense(3), {0: 0.5, 1: 2.0, 2: 4.0}
    ours = training(data(), lambda: dense(3), {"loss": "ce", "optimizer": "SGD"}, class_weight=weights)
    ours.m("net").set_weights(theirs.get_weights())
    bf.save(ours, tmp_path / "weighted.bfl")
    with FlushLog() as windows:
        ours.run(4, n_epochs=30)

    theirs.compile("SGD", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    theirs.fit(X, LABELS, 4, 30, 0, class_weight=weights, shuffle=False)
    assert_close(ours.m("net").get_weights(), theirs.get_weights())
    assert max(windows) > 4
    assert "many batches are read at once" in ours.explain()
    assert ours.evaluate_model("net", data())["loss"] == pytest.approx(theirs.evaluate(X, LABELS, verbose=0), 1e-4)
    loaded = (bf.load(tmp_path / "weighted.bfl") << data()).run(4, n_epochs=30, fuse=False)
    assert_same(loaded.m("net").get_weights(), ours.m("net").get_weights())


def test_an_estimator_gets_them_as_sample_weights():
    estimator = SGDClassifier(random_state=0)
    pipeline = data().p.init_model("m", estimator, config={"classes": 3})
    ours = pipeline.train_model("m", inputs=B.x, targets=B.y, class_weight="balanced").run(13).m("m").estimator
    assert_close(ours.coef_, estimator.partial_fit(X, LABELS, [0, 1, 2], BALANCED).coef_)


def test_a_model_whose_train_names_the_argument_gets_it_as_it_is():
    class Own(Recorder):
        def train(self, inputs, targets, class_weight):
            self.weights = class_weight

    assert data().p.init_model("m", Own).train_model("m", B.x, B.y, class_weight="x").run(13).m("m").weights == "x"


@pytest.mark.parametrize(
    ("labels", "class_weight", "message"),
    [
        (LABELS, "balance", "Did you mean 'balanced'"),
        (LABELS, [1, 2, 3], "a dict such as"),
        (LABELS, {0: -1}, "zero or more"),
        (LABELS, {"Yes": 2}, "after any encoding"),
        (np.eye(3)[LABELS], {3: 2}, "Unknown class"),
        (LABELS / 2, "balanced", "id 2 has the target 0.5"),
        (np.where(np.arange(13) == 9, np.nan, LABELS), "balanced", "id 9 has the target nan"),
        (np.ones((13, 2)), "balanced", "not one-hot"),
    ],
)
def test_mistakes_are_refused(labels, class_weight, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fed(data(labels).p, class_weight=class_weight)


def test_a_key_that_is_no_class_is_refused_as_in_scikit_learn():
    with pytest.raises(ValueError, match="class 3, which is not in the training targets"):
        fed(data().p, class_weight={1: 2, 3: 5})
    for weights in ({2: 5}, {0: 1, 1: 2, 2: 3, 3: 4}):
        assert fed(data().p, class_weight=weights) == pytest.approx([weights.get(each, 1) for each in LABELS])
