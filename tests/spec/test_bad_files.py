"""A bad or hostile file gives its name, its line and the cause, with status 2 and no traceback."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from batchflow_lite.cli.command import main
from tests.support import run_python

pytestmark = pytest.mark.timeout(60)
LAYER = "  - dense: 1\n"
LAUGHS = "settings:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
DOUBLING = "settings:\n  a0: xx\n" + "".join(f"  a{n + 1}: '{{{{ a{n} ~ a{n} }}}}'\n" for n in range(40))


def size(expression):
    return LAYER, f'  - dense: "{expression}"\n'


def before(text):
    return LAYER, f"  - {text}\n{LAYER}"


BEFORE_TENSORFLOW = [
    (("epochs", "epoch"), r"line 8: Unknown key of 'train' 'epoch'. Did you mean 'epochs'\?"),
    (("validate", "validat"), r"line 11: .* Did you mean 'validate'\?"),
    (("dense", "dence"), r"line 3: .* Did you mean 'dense'\?"),
    (("    name: y", "    activation: relu"), "line 3: Expected one layer in this entry, found dense and activation"),
    (("    name: y\n", ""), "line 3: This dense layer is an output, so it needs the `name`"),
    (("name: y", "name: x"), "line 3: The name 'x' is taken, by line 2"),
    (("name: y", "name: total"), "line 3: An output cannot be called 'total'"),
    (("name: y", "name: y\n    when: n > 3"), "line 5: A condition must lie wholly inside the braces"),
    (("log: log", "log: linked"), "line 10: linked holds other data"),
    (
        ("- pickle: data.pkl", "- pickle: data.pkl\n    - pickle: other.pkl"),
        "line 8: other.pkl has none of the sources",
    ),
    (("name: y", "inputs: xx"), r"line 4: Unknown earlier layer 'xx'. Did you mean 'x'\?"),
    (("name: y", "name: y\n    freeze: maybe"), "line 5: Expected yes or no for 'freeze', found 'maybe'"),
    (("target: y", "target: z"), "line 21: Unknown output 'z'"),
    (("epochs: 2", "epochs: 2.5"), "line 8: Expected a whole number"),
    (("epochs: 2", "epochs: 2\n  epochs: 3"), "line 9: The key 'epochs' is a duplicate of that on line 8"),
    (("  epochs", "\tepochs"), "line 8: This is not valid YAML.*spaces, not tabs"),
    (("epochs: 2", "epochs: {{ n }}"), "line 8: .*An expression needs quotes"),
    (("epochs: 2", "epochs: !!python/object/apply:os.getcwd []"), "line 8: The YAML tag .* is not allowed"),
    (("epochs: 2", "optimizer: {name: sgd, momentun: 0.9}"), r"line 8: .* Did you mean 'momentum'\?"),
    (("pickle: data.pkl", "speech_recognition: {}"), r"line 7: Kur's speech recognition \(speech_recognition\) is not"),
    (("mean_squared_error", "ctc"), "line 22: Kur's CTC loss"),
    (("epochs: 2", "hooks: [slack]"), "line 8: Kur's Slack hook"),
    (("model:", "settings: {plugins: [a]}\nmodel:"), "line 1: Kur's plugin system"),
    (("epochs: 2", "hooks:\n    - python: hooks.py:f"), "line 9: This hook runs Python code.*--trust"),
    (size("{{ width }}"), "line 3: .*Unknown setting 'width'"),
    (size("{{ ''.__class__ }}"), "line 3: .*Unknown key '__class__'"),
    (size("{{ range.__globals__ }}"), "line 3: .*Unknown key '__globals__'"),
    (size("{{ '{0.__class__}'.format(1) }}"), "line 3: .*Unknown key 'format'"),
    (size("{{ 9 ** (9 ** 9) }}"), "line 3: .*too large"),
    (size("{{ 'a' * 10 ** 12 }}"), "line 3: .*too large"),
    (size("{{ range(10 ** 12) | list }}"), "line 3: .*too large"),
    (size("{{ '%999999999d' % 1 }}"), "line 3: .*cannot be formatted"),
    (size("{% for a in range(9) %}{% endfor %}"), "line 3: .*only `if` is allowed"),
    (("model:", "settings: {a: '{{ b }}', b: '{{ a }}'}\nmodel:"), "line 1: .* depends on itself"),
    (("model:", f"{LAUGHS}model:"), r"line \d+: With its aliases written out, the file has more than 100,000 values"),
    (("model:", f"{DOUBLING}model:"), r"line 15: .*too large"),
    (("model:", "settings: &a [*a]\nmodel:"), "line 1: .*a depth of over 50"),
    (("model:", f"settings: {'[' * 5000}\nmodel:"), "line 1: This is not valid YAML"),
    (("model:", f"{'#' * 300_000}\nmodel:"), " is larger than 256 KiB"),
    (("model:", "include: job.yml\nmodel:"), "line 1: job.yml includes itself"),
    (("model:", "include: none.yml\nmodel:"), "line 1: There is no file none.yml"),
    (("model:", f"include: [{'empty.yml, ' * 70}]\nmodel:"), "line 1: .*a job may read at most 64 files"),
    (before("for: {range: 1e9, iterate: [flatten]}"), "line 3: Expected a whole number from 0 to 2,000 for 'range'"),
    (before("for: {range: 2000, iterate: [for: {range: 2000, iterate: []}]}"), "line 3: .*loop iterations"),
    (("model:", "templates: {t: [t]}\nmodel:", *before("t")), "line 1: .*Does a template use itself"),
    (before("assert: '{{ 1 > 2 }}'"), "line 3: The assertion .* does not hold"),
    (("data.pkl", "none.pkl"), "line 7: There is no file none.pkl"),
    (("data.pkl", "trap.pkl"), "line 7: trap.pkl refers to builtins.eval"),
    (("data.pkl", "gaps.pkl"), "line 7: Item 2 of 'x' in gaps.pkl is missing or infinite"),
    (("data.pkl", "{path: data.pkl, checksum: abc}"), "line 7: The SHA-256 checksum of data.pkl is"),
    (("data.pkl", "{url: 'https://example.org/none.pkl', path: .}"), "line 7: .*Nothing is downloaded"),
    (("input: x", "input: xs"), r"line 7: The data lacks a source for the layer 'xs'.*Did you mean 'x'\?"),
    (("log: log", "log: ../log"), "line 10: ../log is hidden, or outside"),
    (("weights: best.w", "weights: {last: .profile}"), "line 9: .profile is hidden"),
    (("weights: best.w", "weights: {last: data.pkl}"), "line 9: data.pkl holds other data"),
    (("weights: best.w", "weights: {last: empty.yml}"), "line 9: empty.yml is empty"),
    (("weights: best.w", "weights: {last: best.w}"), "line 14: The best weights at best.w would be replaced"),
]


@pytest.fixture(autouse=True)
def _other_files(data):
    Path("empty.yml").touch()
    Path("linked").mkdir()
    Path("linked/training_loss_y").symlink_to("../data.pkl")
    Path("other.pkl").write_bytes(pickle.dumps({"X": [1]}))
    Path("trap.pkl").write_bytes(pickle.dumps({"x": eval}))
    Path("gaps.pkl").write_bytes(pickle.dumps({"x": np.array([1, np.nan]), "y": np.ones(2)}))


def assert_refused(capsys, command, message):
    assert main([command, "job.yml"]) == 2
    assert re.search(f"error: job.yml(, )?{message}", capsys.readouterr().err)


@pytest.mark.parametrize(("changes", "message"), BEFORE_TENSORFLOW, ids=[each[1][:50] for each in BEFORE_TENSORFLOW])
def test_mistakes_and_traps(write, capsys, changes, message):
    write(*changes)
    assert_refused(capsys, "train", message)


def test_those_and_help_do_not_import_tensorflow(write):
    names = [write(*changes, name=f"{number}.yml") for number, (changes, _) in enumerate(BEFORE_TENSORFLOW)]
    code = """
import contextlib, sys
from batchflow_lite.cli.command import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print({main(["train", name]) for name in sys.argv[1:]}, "tensorflow" in sys.modules)
"""
    write()
    assert run_python(code, *(name for name in names if "job.yml" not in Path(name).read_text())).endswith(
        "{2} False\n"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (before("convolution: {kernels: 2, size: [2, 2]}"), r"line 3: This convolution layer cannot take .*\(3,\)"),
        (("    name: y", "  - {activation: softmax, name: y}"), "line 4: .*softmax of one value is always 1"),
        (before("dense: [100000, 100000]"), "line 3: .*more than 1,000,000,000 weights"),
        (
            ("input: x", "input: {shape: [4]}\n    name: x"),
            r"line 2: The input 'x' has the shape \[4\], but its data has \[3\]",
        ),
        (("dense: 1", "dense: 2"), r"line 11: The output 'y' has the shape \(2,\), but its data has \(1,\)"),
    ],
)
def test_layers_that_do_not_fit(write, capsys, changes, message):
    write(*changes)
    assert_refused(capsys, "train", message)


def test_missing_weights_and_a_destination_that_holds_something_else(write, capsys):
    write()
    assert_refused(capsys, "evaluate", "line 18: There are no weights at best.w")
    Path("out.pkl").write_text("my thesis")
    assert_refused(capsys, "evaluate", "line 19: out.pkl holds other data")
