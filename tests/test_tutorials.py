"""The tutorials run, and reach the results that their text promises."""

import re
import subprocess
import sys

import nbformat
import pytest

from docs.hooks.tutorials import NOTEBOOKS, execute, to_markdown
from tests.support import ROOT

CHECKS = {
    "01_three_regressions": """
assert linear_scores["rmse"] < 0.11
assert logistic_scores["accuracy"] > 0.9
assert max(weight_errors.values()) < 0.04
""",
    "02_fitting_a_line": """
assert abs(slope - 3) < 0.02 and abs(intercept - 2) < 0.02
assert scores["rmse"] < 0.105
""",
    "03_two_moons": """
assert abs(linear_scores["precision"] - 0.87) < 0.02 and abs(linear_scores["recall"] - 0.90) < 0.02
assert min(cubic_scores.values()) > 0.98
""",
    "04_a_table_to_one_file": """
assert error < 1.3 * noise
assert abs(quote / fair_rent - 1) < 0.1
""",
    "05_a_cnn_with_augmentation": """
assert accuracies["plain"] > 0.97 and accuracies["tilted"] > 0.93
""",
    "06_a_model_from_a_file": "assert len(accuracies) == 5 and min(accuracies) > 0.997",
    "07_actions_and_shared_models": "assert test.v('metrics').accuracy() > 0.97 and guess == 1",
    "08_a_sweep": "assert scores.max() > 0.98 > 0.9 > scores.min()",
    "09_classifying_text": "assert accuracy > 0.97 and verdicts == ['liked', 'disliked']",
    "10_forecasting_a_series": "assert error < 1.4 * noise and error < 0.8 * naive_error and coming.shape == (1, 6)",
}


@pytest.fixture(autouse=True)
def default_logging(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.delenv("MPLBACKEND", raising=False)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, a kernel does not capture what C++ writes
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    execute(notebook)
    assert notebook.cells[-1].execution_count

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    plots = sum("image/png" in output.get("data", {}) for output in outputs)
    assert to_markdown(notebook).count("](data:image/png") == plots


def test_demo():
    demo = subprocess.run([sys.executable, "-m", "tutorials.demo"], cwd=ROOT, capture_output=True, check=True)
    assert float(re.search(rb"accuracy ([\d.]+)", demo.stdout)[1]) > 0.96
    assert demo.stderr.count(b"\n") == 1  # the progress bar
