import csv
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from batchflow_lite import B, Dataset, F, I
from tests.support import FlushLog, assert_same, table, training

COLUMNS = {
    "n": np.arange(5) - 2,
    "x": np.array([0.1, np.nan, 2, 3, 4], "f"),
    "word": np.array([None, None, 'a "b", c', "é\nd", "e"], object),
    "day": np.arange(5).astype("datetime64[D]"),
}
READERS = {
    "csv": lambda path: pd.read_csv(path, parse_dates=["day"]),
    "tsv": lambda path: pd.read_csv(path, sep="\t", parse_dates=["day"]),
    "parquet": pd.read_parquet,
    "jsonl": lambda path: pd.read_json(path, lines=True, convert_dates=["day"]),
    "xlsx": pd.read_excel,
}


@pytest.mark.parametrize("fmt", READERS)
def test_a_file_holds_all_three_batches_for_pandas_and_for_us(tmp_path, fmt):
    path = tmp_path / f"out.{fmt}"
    Dataset.from_arrays(**COLUMNS).p.dump(path).run(2).run(2)
    for found in (Dataset.from_table(path), Dataset.from_table(READERS[fmt](path))):
        assert_same(found.p.collect((B.n, B.x.astype("f"), B.word)), tuple(COLUMNS.values())[:3])
        assert_same(found.p.collect(B.day).astype("datetime64[D]"), COLUMNS["day"])


def test_text_cannot_become_a_formula(tmp_path):
    attacks = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", " =1", "\t=1"]
    pipeline = Dataset.from_arrays(**{"=name": [*attacks, "-5", "a;=1"]}).p
    pipeline.dump(tmp_path / "a.csv").dump(tmp_path / "a.xlsx").run(3)
    with (tmp_path / "a.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [f"'{each}" for each in ["=name", *attacks]] + ["-5", "a;=1"]
    assert '"a;=1"' in (tmp_path / "a.csv").read_text()
    cells = [cell for (cell,) in openpyxl.load_workbook(tmp_path / "a.xlsx").active]
    assert {cell.data_type for cell in cells} == {"s"}
    assert cells[1].value == "=1+1"


def test_predictions_are_dumped_fused_with_a_column_for_each_value(tmp_path):
    dataset = table(200)
    pipeline = dataset.p.import_model("net", training(dataset).run(200)).predict_model("net", B.x, save_to=B.out)
    with FlushLog() as windows:
        pipeline.dump(tmp_path / "a.csv", components=["indices", "x", "out"]).run(2)
    frame = pd.read_csv(tmp_path / "a.csv")
    assert list(frame) == ["indices", "x_0", "x_1", "x_2", "out"]
    assert frame.out.tolist() == pytest.approx(pipeline.collect(B.out, 2)[:, 0])
    assert len(windows) < 20


def test_a_failed_run_leaves_the_earlier_file(tmp_path):
    (tmp_path / "a.csv").write_text("earlier")
    pipeline = Dataset.from_arrays(**COLUMNS).p.dump(tmp_path / "a.csv")
    with pytest.raises(ZeroDivisionError):
        pipeline.call(lambda step: 1 / (2 - step), I()).run(2)
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        list(pipeline.update(B.x, F(open)(tmp_path / "elsewhere")).gen_batch(2))
    with pytest.raises(TypeError, match="needs a run with an end"):
        pipeline.next_batch(2)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_json_lines_are_json_and_keep_their_shape(tmp_path):
    Dataset.from_arrays(m=[[[1, np.nan], [3, 4]]], x=[-np.inf]).p.dump(tmp_path / "a.jsonl").run(1)
    found = json.loads((tmp_path / "a.jsonl").read_text(), parse_constant=pytest.fail)
    assert found == {"m": [[1, None], [3, 4]], "x": "-Infinity"}
    assert Dataset.from_table(tmp_path / "a.jsonl").x.tolist() == [-np.inf]


@pytest.mark.parametrize("fmt", READERS)
def test_floats_keep_every_digit(tmp_path, fmt):
    x = np.random.default_rng(0).normal(size=50)
    Dataset.from_arrays(x=x).p.dump(tmp_path / f"a.{fmt}").run(20)
    assert Dataset.from_table(tmp_path / f"a.{fmt}").x.tolist() == x.tolist()


def test_a_long_ragged_row_is_written_whole(tmp_path):
    Dataset.from_arrays(x=[np.arange(2000), np.arange(3)]).p.dump(tmp_path / "a.csv").run(2)
    assert json.loads(pd.read_csv(tmp_path / "a.csv").x[0]) == list(range(2000))
