"""A row gets the result that it would have had in the training file, however it arrives."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression

from batchflow_lite import B, Dataset, Pipeline, load, save
from tests.support import assert_same, training

HEADER = "kind;price;sold\n"
ROWS = [
    "NA;€1.200,50;25/03/2024",
    "2.0;€12.990;02/01/2024",
    "2;€950;01/02/2024",
    "1.10;€1,250;25/03/2024",
    "None;€7;02/01/2024",
    "007;-1;02/01/2024",
    *(f"{word};€5;25/03/2024" for word in ("oak", "elm", "ash", "fir", "yew")),
]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(rows, name, **options):
    Path(name).write_text(HEADER + "\n".join(rows), encoding="utf-8")
    return Dataset.from_table(name, **options)


@pytest.fixture
def trained():
    train = read(ROWS, "train.csv", missing=[-1])
    steps = Pipeline().impute("price", value=0).encode(["kind", "sold"], method="ordinal", min_count=1)
    steps = steps.stack(["kind", "price", "sold"]).fit(train)
    save(steps, "steps.bfl")
    features = (train >> steps).collect(B.features)
    assert features[:6, 1].tolist() == [1200.5, 12990, 950, 1.25, 7, 0]
    assert len(set(features[:, 0])) == len(ROWS)
    return load("steps.bfl"), features


@pytest.mark.parametrize("row", range(6))
def test_a_row_alone_in_a_file_or_in_a_call(trained, row):
    steps, features = trained
    assert_same((read([ROWS[row]], "new.csv") >> steps).collect(B.features), features[[row]])
    raw = dict(zip(HEADER.strip().split(";"), ROWS[row].split(";"), strict=True))
    assert_same(steps(**raw).features, features[[row]])
    for table in (pd.DataFrame([raw]), pl.DataFrame([raw]), pa.Table.from_pylist([raw]), pd.Series(raw), raw):
        assert_same(steps(table).features, features[[row]])


def test_what_the_training_file_does_not_explain_is_refused(trained):
    steps, features = trained
    assert steps(kind=1.1, price=1.25, sold="2024-03-25").features.tolist() == [features[3].tolist()]
    with pytest.raises(ValueError, match="may be any of"):
        steps(kind=2.0, price=1, sold="2024-03-25")
    with pytest.raises(ValueError, match=r"'\$5' in the column 'price'"):
        steps(kind="oak", price="$5", sold="2024-03-25")


def test_a_column_that_an_action_changed_is_not_read_again(trained):
    steps, features = trained
    changed = read([ROWS[3]], "new.csv").p.update(B.kind, np.array(["oak"])) + steps
    assert changed.collect(B.features)[0, 0] == features[6, 0]


def test_a_frame_is_matched_by_column_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal([0, 50, 9], size=(20, 3)), columns=["a", "b", "c"])
    turned = frame[["c", "a", "b"]]
    scale = Pipeline().standardize("x").fit(Dataset.from_arrays(x=frame))
    expected = ((frame - frame.mean()) / frame.std(ddof=0)).to_numpy()
    np.testing.assert_allclose(scale(x=turned).x, expected, atol=1e-9)
    np.testing.assert_allclose((Dataset.from_arrays(x=turned) >> scale).collect(B.x), expected, atol=1e-9)
    predict = Pipeline().import_model("m", LinearRegression().fit(frame, frame.b)).predict_model("m", B.x, save_to=B.y)
    np.testing.assert_allclose(predict(x=turned).y, frame.b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_no_spread_but_small_values_have_one(dtype):
    steady, small = np.array([7, np.nextafter(dtype(7), 8)], dtype), np.array([1e-20, 3e-20], dtype)
    scale = Pipeline().standardize(["steady", "small"]).fit(Dataset.from_arrays(steady=steady, small=small))
    found = scale(steady=7.5, small=3e-20)
    np.testing.assert_allclose([found.steady, found.small], [[0.5], [1]], atol=1e-5)


@pytest.mark.parametrize("cache", [None, "cache"])
def test_workers_read_a_row_as_the_main_process_does(trained, cache):
    steps, features = trained
    new = read(ROWS[1:4], "new.csv", cache=cache)
    assert_same((new >> steps).collect(B.features, 1, prefetch=2, target="processes"), features[1:4])


def test_a_dataset_with_an_estimators_columns_in_another_order_is_refused():
    frame = pd.DataFrame({"a": [1.0, 2, 4], "b": [5.0, 3, 9]})
    predict = Pipeline().import_model("m", LinearRegression().fit(frame, frame.b)).predict_model("m", B.x, save_to=B.y)
    with pytest.raises(ValueError, match="another order"):
        (Dataset.from_arrays(x=frame[["b", "a"]]) >> predict).run(3)


def test_a_saved_network_remembers_the_order_of_a_frames_columns(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2], "b": [5.0, 3], "c": [0.0, 9]})
    trained = training(Dataset.from_arrays(x=frame, y=frame.a)).run(2)
    save(Pipeline().import_model("net", trained).predict_model("net", B.x, save_to=B.y), tmp_path / "net.bfl")
    predict, shuffled = load(tmp_path / "net.bfl"), frame[["c", "a", "b"]]
    assert_same(predict(x=shuffled).y, predict(x=frame).y)
    with pytest.raises(ValueError, match="another order"):
        (Dataset.from_arrays(x=shuffled) >> predict).run(2)
