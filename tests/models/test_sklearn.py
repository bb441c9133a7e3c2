import pytest
from sklearn.linear_model import LinearRegression, SGDClassifier, SGDRegressor

import batchflow_lite as bf
from batchflow_lite import B, Pipeline, V
from batchflow_lite.models import SklearnModel
from tests.support import assert_same, run_python, table, values

DATA = table(40)
X, Y, LABEL = (values(DATA, name) for name in ("x", "y", "label"))


def test_training_equals_partial_fit_and_leaves_the_given_estimator_alone():
    given, theirs = (SGDClassifier("log_loss", random_state=0) for _ in "ab")
    pipeline = DATA.p.init_model("dynamic", SklearnModel, "m", {"estimator": given, "classes": 3})
    pipeline = pipeline.train_model("m", inputs=B.x, targets=B.label).run(20)
    for rows in (slice(20), slice(20, 40)):
        theirs.partial_fit(X[rows], LABEL[rows], classes=[0, 1, 2])
    test = DATA.p.import_model("m", pipeline).predict_model("m", B.x, fetches="proba", save_to=B.proba)
    assert_same(test.collect(B.proba), theirs.predict_proba(X))
    assert not hasattr(given, "coef_")


def test_a_fitted_estimator_predicts_and_saves_but_cannot_learn_from_batches(tmp_path):
    serve = Pipeline().import_model("m", LinearRegression().fit(X, Y)).predict_model("m", B.x, save_to=B.y)
    bf.save(serve, tmp_path / "m.bfl")
    assert bf.load(tmp_path / "m.bfl", trust=True)(x=X).y == pytest.approx(Y)
    with pytest.raises(TypeError, match="no partial_fit"):
        serve.train_model("m", B.x, B.y)(x=X)


def test_it_validates_and_resumes_exactly(tmp_path):
    def run(epochs, **options):
        pipeline = DATA.p.init_variable("r2").init_model("dynamic", SGDRegressor(), "m").train_model("m", B.x, B.y)
        pipeline = pipeline.validate_model("m", table(seed=1), V("r2", "a"), metric="r2")
        return pipeline.run(10, shuffle=0, n_epochs=epochs, **options)

    run(3, checkpoint=tmp_path)
    resumed, whole = run(20, checkpoint=tmp_path, trust=True), run(20)
    assert resumed.v("r2") == whole.v("r2")
    assert_same(resumed.m("m").estimator.coef_, whole.m("m").estimator.coef_)
    assert whole.v("r2")[-1] > 0.95


def test_a_classifier_needs_its_classes():
    with pytest.raises(ValueError, match="Add 'classes'"):
        SklearnModel(SGDClassifier()).train(X, LABEL)


def test_it_loads_no_tensorflow():
    code = """
import sys, batchflow_lite as bf
from sklearn.linear_model import SGDRegressor
data = bf.Dataset.from_arrays(x=[1.0, 2.0])
data.p.init_model("dynamic", SGDRegressor(), "m").train_model("m", bf.B.x, bf.B.x).run(2)
print("tensorflow" in sys.modules)
"""
    assert run_python(code).strip() == "False"
