"""Everything in docs/api.md documents its parameters and its result, and the examples in docstrings run."""

import ast
import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

import batchflow_lite
from batchflow_lite.models.tf import TFModel

ROOT = Path(__file__).parent.parent
#: The other methods of `TFModel` are hooks for the library.
MODEL_METHODS = {"train", "predict", "get_weights", "set_weights", "default_config", "initial_block", "body", "head"}


def is_ours(member):
    return getattr(member, "__module__", "").startswith("batchflow_lite")


def methods_of(owner, options):
    names = options.get("members", dir(owner) if options.get("inherited_members", True) else vars(owner)) or ()
    for name in names:
        if not name.startswith("_") and (name in MODEL_METHODS or not issubclass(owner, TFModel)):
            method = getattr(owner, name)
            if inspect.isroutine(method) and callable(method) and is_ours(method):
                yield f"{owner.__name__}.{name}", method


def public_api():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for path, given in re.findall(r"^::: (\S+)\n(?: +options: (.*))?", page, re.MULTILINE):
        target, options = pkgutil.resolve_name(path), YAML(typ="safe").load(given or "{}")
        members = {path.rpartition(".")[2]: target}
        if inspect.ismodule(target):
            hidden = [each.removeprefix("!") for each in options.get("filters", ["!^_"])]
            own = {name: each for name, each in vars(target).items() if getattr(each, "__module__", None) == path}
            members = {name: each for name, each in own.items() if not re.search("|".join(hidden), name)}
        for name, member in members.items():
            yield name, member
            if inspect.isclass(member):
                yield from methods_of(member, options)


def docstring_of(member):
    """A class that inherits its constructor also inherits the description of its parameters."""
    if not inspect.isclass(member):
        return inspect.getdoc(member) or ""
    parent = next(each for each in member.__mro__ if "__init__" in vars(each))
    return "\n\n".join(inspect.getdoc(each) or "" for each in (member, parent))


def problems_of(member):
    docstring = docstring_of(member)
    if docstring.startswith("The same as"):
        return
    if not docstring.strip():
        yield "it has no docstring"
    sections = "".join(re.findall(r"^Args:\n((?: .*\n?)+)", docstring, re.MULTILINE))
    documented = re.findall(r"^    \**(\w+): \S", sections, re.MULTILINE)
    is_protocol = inspect.isclass(member) and member.__dict__.get("_is_protocol")
    signature = inspect.Signature() if is_protocol else inspect.signature(member)
    for name, parameter in signature.parameters.items():
        if name == "self":
            continue
        if name.lstrip("_") not in documented:
            yield f"`{name}` is not under Args"
        if parameter.annotation is parameter.empty or "Any" in re.split(r" \| |\.", str(parameter.annotation)):
            yield f"`{name}` has no real type"
    has_result = not inspect.isclass(member) and signature.return_annotation not in (None, "None")
    if has_result and not re.search(r"^(Returns|Yields):\n +\S", docstring, re.MULTILINE):
        yield "it has no Returns"


def examples():
    """From the source, so that no module with an optional dependency is imported."""
    for path in sorted((ROOT / "batchflow_lite").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and ">>>" in (ast.get_docstring(node) or ""):
                yield pytest.param(path, node, id=f"{path.stem}.{node.name}")


@pytest.mark.parametrize("member", [pytest.param(member, id=name) for name, member in public_api()])
def test_parameters_and_results_are_documented_and_typed(member):
    problems = list(problems_of(member))
    assert not problems, "; ".join(problems)


def test_the_check_finds_what_is_missing():
    def scale(values: "Any", factor: float) -> float:  # noqa: F821
        """Scale.

        Args:
            values: Numbers.
        """

    assert list(problems_of(scale)) == ["`values` has no real type", "`factor` is not under Args", "it has no Returns"]


@pytest.mark.parametrize(("path", "node"), list(examples()))
def test_an_example_prints_what_it_shows(path, node, tmp_path, monkeypatch):
    import keras

    monkeypatch.chdir(tmp_path)
    names = {name: getattr(batchflow_lite, name) for name in dir(batchflow_lite) if not name.startswith("_")}
    names |= {"np": np, "keras": keras, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(ast.get_docstring(node), names, node.name, str(path), node.lineno)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)
