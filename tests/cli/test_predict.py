import csv
from pathlib import Path

import pytest
from sklearn.linear_model import LinearRegression

from batchflow_lite import B, Dataset, Pipeline, save
from batchflow_lite.cli.command import main


@pytest.fixture(autouse=True)
def _saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flats = Dataset.from_arrays(area=[10.0, 20, 30], rent=[100.0, 200, 300])
    scale = Pipeline().standardize("area").stack("area").fit(flats)
    model = LinearRegression().fit((flats >> scale).collect(B.features), flats.rent)
    save(scale.import_model("m", model).predict_model("m", B.features, save_to=B.rent), "p.bfl")


def test_predict_writes_the_rows_as_they_were_with_their_results():
    Path("in.csv").write_text("name;area;rent\n=cmd;12,5;1\nb;40;2\n")
    assert main(["predict", "p.bfl", "in.csv", "-o", "out.csv", "--trust", "--read", "decimal=,"]) == 0
    rows = list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert list(rows[0]) == ["name", "area", "rent", "predicted_rent"]
    assert [(float(row["area"]), round(float(row["predicted_rent"]))) for row in rows] == [(12.5, 125), (40, 400)]
    assert not rows[0]["name"].startswith("=")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "out.csv"], "give --trust"),
        (["-o", "in.csv", "--trust"], "is an input"),
        (["-o", "out.csv", "--trust"], "The column 'area' is missing from in.csv. Did you mean 'aera'?"),
    ],
)
def test_mistakes(arguments, message, capsys):
    Path("in.csv").write_text("aera,rent\n1,2\n")
    assert main(["predict", "p.bfl", "in.csv", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.csv").exists()
