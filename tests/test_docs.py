"""The examples of each page run in order, and print what the page shows after them."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    reference = (tmp_path / "api" / "index.html").read_text()
    assert [name for name in ("train_model", "from_table", "elastic_transform") if name not in reference] == []
    listed = (ROOT / "mkdocs.yml").read_text()
    assert [page.name for page in PAGES[1:] if page.name not in listed] == []
