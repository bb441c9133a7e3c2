import numpy as np
import pytest
from sklearn.linear_model import SGDRegressor
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.preprocessing import StandardScaler

from batchflow_lite import B, Dataset, Pipeline, R, V
from batchflow_lite.models import SklearnModel
from batchflow_lite.research import cross_validate
from tests.numpy_model import NumpyModel
from tests.support import linear, table


def test_scores_equal_scikit_learn_with_a_scaler_fitted_on_each_fold():
    x = np.random.default_rng(0).lognormal(size=(40, 1))
    dataset, estimator = Dataset.from_arrays(x=x[:, 0], y=x[:, 0] * 2), SGDRegressor(shuffle=False)
    template = Pipeline().standardize("x").stack("x").init_model("dynamic", SklearnModel, "m", {"estimator": estimator})
    scores = cross_validate(
        template.train_model("m", B.features, B.y), dataset, ["mae", "r2"], n_splits=4, batch_size=40, shuffle=False
    )
    assert not dataset._folds
    for number, fold in enumerate(dataset.cv_split(n_splits=4)._folds):
        train, test = fold.train.indices, fold.test.indices
        scaler = StandardScaler().fit(x[train])
        predicted = (
            SGDRegressor(shuffle=False)
            .partial_fit(scaler.transform(x[train]), x[train, 0] * 2)
            .predict(scaler.transform(x[test]))
        )
        expected = [score(x[test, 0] * 2, predicted) for score in (mean_absolute_error, r2_score)]
        assert scores.loc[number].tolist() == pytest.approx(expected, rel=1e-4)


def test_workers_give_the_same_scores():
    template = Pipeline().init_model("dynamic", linear, "net", {"loss": "mse"}).train_model("net", B.x, B.y)
    serial, parallel = (
        cross_validate(template, table(48), n_splits=3, batch_size=8, workers=each) for each in (None, 2)
    )
    assert serial.equals(parallel)
    assert serial.loss.nunique() == 3


def test_a_model_that_folds_would_share_is_refused():
    with pytest.raises(ValueError, match="Make 'net' 'dynamic'"):
        cross_validate(
            Pipeline().init_model("static", linear, "net").train_model("net", B.x, B.y), table(), batch_size=8
        )


def test_a_network_from_outside_the_function_is_refused():
    shared = linear()
    template = Pipeline().init_model("dynamic", lambda: shared, "net", {"loss": "mse"}).train_model("net", B.x, B.y)
    with pytest.raises(ValueError, match="another fold has trained"):
        cross_validate(template, table(48), n_splits=3, batch_size=8)


def test_only_other_items_may_choose_the_weights():
    dataset = table(48).split(0.75)
    template = Pipeline().init_model("dynamic", linear, "net", {"loss": "mse"}).train_model("net", B.x, B.y)
    template = template.init_variable("score").validate_model("net", dataset.test.p, V("score"))
    with pytest.raises(ValueError, match="the folds' test items"):
        cross_validate(template, dataset, n_splits=2, batch_size=6)
    metrics = [lambda a, b: 1.0, lambda a, b: 2.0]
    scores = cross_validate(template, dataset.train, metrics, n_splits=2, batch_size=6, prefetch=1, target="threads")
    assert scores.to_numpy().tolist() == [[1, 2]] * 2


def test_augmentation_is_not_applied_to_held_out_items_unasked():
    template = Pipeline().update(B.x, B.x + R("normal")).init_model("net", NumpyModel).train_model("net", B.x, B.y)
    with pytest.raises(ValueError, match="prepare="):
        cross_validate(template, table(), n_splits=2, batch_size=8)
    assert len(cross_validate(template, table(), n_splits=2, batch_size=8, prepare=Pipeline())) == 2
