"""The examples of each page run in order, and print what the page shows after them."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC_MODULES = ["", ".models", ".models.metrics", ".models.tf", ".models.torch", ".research", ".spec"]
BATCHFLOW_NAMES = {"NamedExpression", "SegmentationMetricsByPixels", "eval_expr", "make_rng"}


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
        assert capsys.readouterr().out == shown, code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_builds_with_its_api_reference(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"RUN_TUTORIALS": "false"}, check=True)

    listed = (ROOT / "mkdocs.yml").read_text()
    pages = [*PAGES[1:], *(ROOT / "tutorials").glob("*.ipynb")]
    assert [page.name for page in pages if f"{page.stem}.md" not in listed] == []

    reference = (tmp_path / "api.html").read_text()
    documented = set(re.findall(r'(?:id="batchflow_lite[\w.]*\.|<td><code>)(\w+)["<]', reference))
    modules = [importlib.import_module(f"batchflow_lite{name}") for name in PUBLIC_MODULES]
    public = {name for module in modules for name in module.__all__}
    assert (public | {"train_model", "from_table", "elastic_transform"}) - documented == BATCHFLOW_NAMES
