import unicodedata

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer

import batchflow_lite as bf
from batchflow_lite import B, Batch, C, Dataset, Pipeline, action
from tests.support import FlushLog, assert_close, assert_same, dense, state_of

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "kind": RANDOM.choice(["van", "car", "bus"], 200),
        "year": RANDOM.integers(2015, 2020, 200),
        "miles": RANDOM.normal(1e6, 3, 200),
        "gappy": np.where(RANDOM.random(200) < 0.2, np.nan, RANDOM.integers(5, size=200) ** 2),
        "size": 0.1,
    }
)
CARS = Dataset.from_table(FRAME).split(0.7)
TRAIN, TEST = FRAME.iloc[CARS.train.indices], FRAME.iloc[CARS.test.indices]


@pytest.mark.parametrize(
    ("steps", "reference", "columns"),
    [
        (lambda p, c: p.standardize(c), preprocessing.StandardScaler(), ["year", "miles", "gappy", "size"]),
        (lambda p, c: p.encode(c), preprocessing.OneHotEncoder(sparse_output=False), ["kind", "year", "size"]),
        (lambda p, c: p.encode(c, "ordinal"), preprocessing.OrdinalEncoder(), ["kind", "year"]),
        (lambda p, c: p.impute(c), SimpleImputer(), ["gappy", "year"]),
        (lambda p, c: p.impute(c, "median"), SimpleImputer(strategy="median"), ["gappy"]),
        (lambda p, c: p.impute(c, "most_frequent"), SimpleImputer(strategy="most_frequent"), ["gappy"]),
        (lambda p, c: p.impute(c, value=-1), SimpleImputer(strategy="constant", fill_value=-1), ["gappy"]),
        (lambda p, c: p.transform(c, preprocessing.MinMaxScaler()), preprocessing.MinMaxScaler(), ["year", "miles"]),
        (lambda p, c: p.transform(preprocessing.RobustScaler(), c), preprocessing.RobustScaler(), ["miles"]),
    ],
)
def test_steps_fitted_in_batches_on_the_train_part_agree_with_scikit_learn(steps, reference, columns):
    fitted = steps(Pipeline(), columns).stack(columns).fit(CARS.train, batch_size=16)
    assert_close((CARS.test >> fitted).collect(B.features), reference.fit(TRAIN[columns]).transform(TEST[columns]))


def test_each_step_learns_from_what_the_steps_before_it_give():
    fitted = Pipeline().impute("gappy").update(B.gappy, np.log1p(B.gappy)).standardize("gappy", dst="z")
    fitted = fitted.transform(["z", "year"], PCA(1), dst="main").fit(CARS.train)
    z, main = (CARS.train >> fitted).collect((B.z, B.main))
    assert (z.mean(), z.std()) == pytest.approx((0, 1))
    assert_close(main, PCA(1).fit_transform(np.c_[z, TRAIN.year]))


def test_a_text_vectorizer_gets_a_flat_column():
    fitted = Pipeline().transform("kind", CountVectorizer(), dst="words").fit(CARS)
    assert fitted(kind="van bus van").words.tolist() == [[1, 0, 2]]


def test_fit_returns_a_new_pipeline_and_fitting_again_forgets():
    template = Pipeline().standardize("x")
    first = template.fit(Dataset.from_arrays(x=[0, 2]))
    assert (first.fit(Dataset.from_arrays(x=[0, 4]))(x=2).x, first(x=2).x) == (0, 1)
    with pytest.raises(RuntimeError, match="not fitted.*`fit`"):
        template(x=2)


def test_inverse_gives_the_original_units_and_labels():
    fitted = Pipeline().encode("kind", dst="a").encode("year", "ordinal", dst="b").standardize("miles", dst="c")
    fitted = fitted.transform("c", preprocessing.MinMaxScaler(), dst="d").fit(CARS)
    a, b, d = (CARS >> fitted).collect((B.a, B.b, B.d))
    batch = fitted.inverse()(a=a * 7 - 3, b=b, d=d)
    assert (batch.kind.tolist(), batch.year.tolist()) == (FRAME.kind.tolist(), FRAME.year.tolist())
    assert batch.miles == pytest.approx(FRAME.miles.to_numpy(), rel=1e-12)
    assert fitted.inverse()(a=a[:1], b=[[0, 0, 9, 0, 0]], d=d[:1]).year == 2017
    with pytest.raises(TypeError, match=r"print\(.*has none"):
        fitted.print("a").inverse()


def test_categories_ignore_spaces_case_and_unicode_form():
    fitted = Pipeline().encode("x", "ordinal").fit(Dataset.from_arrays(x=["Škoda", " škoda", "Škoda", "Straße", "208"]))
    spellings = [unicodedata.normalize("NFD", "ŠKODA\u00a0"), "STRASSE", 208]
    assert [fitted(x=each).x.item() for each in spellings] == [2, 1, 0]
    assert fitted.inverse()(x=2).x == "Škoda"
    years = Pipeline().encode("year", "ordinal").fit(CARS)
    assert [years(year=each).year.item() for each in (2016, 2016.0, " 2016")] == [1, 1, 1]


def test_rare_and_unseen_values_share_a_pool_or_else_an_unseen_one_is_an_error():
    dataset = Dataset.from_arrays(x=["Golf", "golf", "Polo", "Polo", "Up"])
    pooled = Pipeline(config={"least": 2}).encode("x", min_count=C("least")).fit(dataset)
    assert pooled(x=["Polo", "Up", "ID.3"]).x.tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
    with pytest.raises(ValueError, match="id 1 has 'Gofl' in the column 'x'.*nearest known values are 'Golf'"):
        Pipeline().encode("x").fit(dataset)(x=["Up", "Gofl"])


def test_users_own_actions_of_these_names_come_first():
    class Own(Batch):
        @action
        def stack(self):
            self.stacked = True
            return self

    assert Dataset(1, Own).p.stack().next_batch(1).stacked
    del Own.stack  # so that later templates do not take it for theirs


FEATURES = Pipeline().encode("kind").standardize(["year", "gappy"]).stack(["kind", "year", "gappy"])


def trained(features, dataset, **options):
    pipeline = (dataset >> features).init_model("dynamic", lambda: dense(features=5), "net", {"loss": "mse"})
    return pipeline.train_model("net", B.features, B.year).run(8, shuffle=0, n_epochs=3, **options)


def test_training_takes_many_batches_at_once_and_the_saved_file_needs_no_trust(tmp_path):
    features = (Pipeline().impute("gappy") + FEATURES).fit(CARS)
    with FlushLog() as windows:
        train = trained(features, CARS)
    assert len(windows) < 10
    assert "many batches" in train.explain()
    assert_same(state_of(train.m("net")), state_of(trained(features, CARS, fuse=False).m("net")))

    serve = features.import_model("net", train).predict_model("net", B.features, save_to=B.out)
    bf.save(serve, tmp_path / "a.bfl")
    loaded = bf.load(tmp_path / "a.bfl")
    assert_same((CARS >> loaded).collect(B.out), (CARS >> serve).collect(B.out))
    assert_close(loaded(kind="Van", year="2016", gappy=None).out, serve(kind=["van"], year=[2016], gappy=[np.nan]).out)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            "van,2016,",
            r"cars.csv, row 42 \(id 39\) has a missing value \(nan\) in the column 'gappy'.*impute\('gappy'\)",
        ),
        (",2016,1", r"cars.csv, row 42 \(id 39\) has a missing value \(None\) in the column 'kind'"),
        ("ship,2016,1", r"cars.csv, row 42 \(id 39\) has 'ship' in the column 'kind'"),
    ],
)
def test_a_value_that_a_model_cannot_take_is_an_error_with_its_file_column_and_row(tmp_path, row, message):
    (tmp_path / "cars.csv").write_text("kind,year,gappy\n\n" + "car,2015,2\n" * 39 + row + "\nbus,2019,3\n")
    dataset, features = Dataset.from_table(tmp_path / "cars.csv"), FEATURES.fit(CARS)
    with pytest.raises(ValueError, match=message):
        trained(features, dataset)
    with pytest.raises(ValueError, match=message):
        (dataset >> features).import_model("net", dense(features=5)).predict_model("net", B.features).run(4)


def test_a_missing_column_and_text_among_numbers_are_named_at_prediction_time(tmp_path):
    features = FEATURES.fit(CARS)
    (tmp_path / "new.csv").write_text("kind,Year,gappy\nvan,2016,1\n")
    with pytest.raises(KeyError, match="column 'year' is missing from .*new.csv. Did you mean 'Year'"):
        (Dataset.from_table(tmp_path / "new.csv") >> features).run(1)
    with pytest.raises(KeyError, match="column 'size' is missing"):
        Pipeline().standardize("size").fit(CARS)(year=1)
    with pytest.raises(ValueError, match="'about 52' in the column 'year', which cannot be converted"):
        features(kind="van", year="about 52", gappy=1)


def test_booleans_dates_and_numbers_encode_the_same_however_a_request_spells_them(tmp_path):
    (tmp_path / "a.csv").write_text("flag,day,n\ntrue,2020-01-02,1\nfalse,2020-01-01,2\n,,3\n")
    steps = Pipeline().impute("day").encode(["flag", "day"], "ordinal", min_count=1)
    bf.save(steps.fit(Dataset.from_table(tmp_path / "a.csv")), tmp_path / "a.bfl")
    loaded = bf.load(tmp_path / "a.bfl")
    for flag, day in [(True, "2020-01-02"), ("TRUE", "2020-01-02 00:00:00"), (1, np.datetime64("2020-01-02"))]:
        batch = loaded(flag=flag, day=day)
        assert (batch.flag, batch.day) == (1, 1)
    with pytest.raises(ValueError, match="missing value"):
        loaded(flag="NA", day=None)
    one_hot = Pipeline().transform("year", preprocessing.OneHotEncoder(), dst="out").fit(CARS)
    assert one_hot(year="2016").out.tolist() == [[0, 1, 0, 0, 0]]


def test_an_imputed_column_under_a_new_name_is_its_own_array():
    batch = Pipeline().impute("x", dst="y").fit(Dataset.from_arrays(x=[1.0, 2.0]))(x=[3.0])
    batch.y += 1
    assert (batch.x.tolist(), batch.y.tolist()) == ([3], [4])
