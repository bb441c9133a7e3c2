"""The tutorials run, and reach the results that their text promises."""

import re
import runpy
import shutil

import nbclient
import nbformat
import pytest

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


@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    shutil.copytree(ROOT / "tutorials" / "sine", tmp_path / "sine")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert notebook.cells[-1].execution_count


def test_demo(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "demo.py"))
    assert float(re.search(r"accuracy ([\d.]+)", capsys.readouterr().out)[1]) > 0.96
