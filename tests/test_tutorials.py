"""The tutorials run, and reach the results that their text promises."""

import re
import runpy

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
}


@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS[path.stem]))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    assert notebook.cells[-1].execution_count


def test_demo(capsys):
    runpy.run_path(str(ROOT / "tutorials" / "demo.py"))
    assert float(re.search(r"accuracy ([\d.]+)", capsys.readouterr().out)[1]) > 0.96
