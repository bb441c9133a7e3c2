"""In a real kernel, and a real browser."""

import re
import shutil
import time

import nbclient
import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.xdist_group("notebook")
TRAP = "<img src=x onerror='window.trapped=1'><script>window.trapped=1</script>$a$"
SET_UP = f"""
import numpy as np
from batchflow_lite import *
from batchflow_lite import ImagesBatch
from batchflow_lite.models.metrics import ClassificationMetrics, RegressionMetrics
from batchflow_lite.models.tf import TFModel
from batchflow_lite.research import Domain, Research
TRAP = {TRAP!r}
class Rows(Batch):
    @action
    def grow(self, amount=1):
        "Adds to x."
        self.x = self.x + amount
        return self
dataset = Dataset.from_arrays(batch_class=Rows, x=np.ones((8, 2)), target=np.ones(8), **{{TRAP: [TRAP] * 8}}).split(0.5)
pipeline = dataset.pipeline({{TRAP: TRAP}}).init_variables("losses", TRAP).grow().update(B.note, TRAP)
pipeline = pipeline.init_model("dynamic", TFModel, TRAP, {{"head": {{"layout": "f", "units": 1}}, "loss": "mse"}})
pipeline = pipeline.train_model(TRAP, B.x, B.target, save_to=V("losses", "a"))
"""
VIEWS = [
    "pipeline.run(4)",
    "dataset",
    "Dataset([TRAP], ImagesBatch, np.arange(64.0).reshape(1, 8, 8)).next_batch(1)",
    "ClassificationMetrics([TRAP, 'b'], [TRAP, TRAP], 'labels')",
    "(research := Research(lambda config: {TRAP: 1.5}, Domain(name=TRAP))).run(); research",
]


def luminance(colour):
    channels = [float(each) / 255 for each in re.findall(r"[\d.]+", colour)[:3]]
    return sum(weight * each**2.2 for weight, each in zip((0.2126, 0.7152, 0.0722), channels, strict=True))


@pytest.mark.skipif(shutil.which("chromium") is None, reason="it needs chromium on the PATH")
def test_views_are_readable_in_both_themes_and_keep_text_as_text(tmp_path):
    from nbconvert import HTMLExporter
    from playwright.sync_api import sync_playwright

    cells = [SET_UP, *VIEWS, "RegressionMetrics([1, 2], [1, 3])"]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), cwd=tmp_path)
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for theme in ("light", "dark"):
            page = browser.new_page(viewport={"width": 900, "height": 900})
            page.route("**/*", lambda route: route.abort())
            page.set_content(HTMLExporter(theme=theme, exclude_input=True).from_notebook_node(notebook)[0])
            page.screenshot(path=tmp_path / f"{theme}.png", full_page=True)
            views = page.locator(".batchflow-lite").all()
            assert [TRAP in each.inner_text() for each in views] == [True] * len(VIEWS) + [False]
            assert page.evaluate("window.trapped") is None
            assert "fused: batches are prepared one by one" in views[0].inner_text()
            assert views[2].locator("img").evaluate("image => image.naturalWidth") == 8

            ground = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert (ground < 0.5) == (theme == "dark")
            inks = page.locator(".batchflow-lite :is(td, th, b, summary)")
            for ink in set(inks.evaluate_all("all => all.map(each => getComputedStyle(each).color)")):
                darker, lighter = sorted([ground, luminance(ink)])
                assert (lighter + 0.05) / (darker + 0.05) > 7
            assert all(each.bounding_box()["width"] <= 900 for each in views)

            views[0].get_by_text("Steps").click()
            assert not views[0].locator("table").first.is_visible()
        browser.close()


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, on_output=lambda message: None):
        """The kinds and contents of a cell's outputs."""
        outputs = []

        def note(message):
            if message["msg_type"] not in ("status", "execute_input"):
                outputs.append((message["msg_type"], message["content"]))
                on_output(message)

        self.client.execute_interactive(code, output_hook=note, timeout=120, stop_on_error=False)
        return outputs

    def value(self, code):
        ((_, content),) = self.run(code)
        return content["data"]["text/plain"]

    def complete(self, code):
        return self.client.complete(code, reply=True, timeout=60)["content"]["matches"]


@pytest.fixture(scope="module")
def kernel():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TF_CPP_MIN_LOG_LEVEL", "MPLBACKEND", "PYTEST_CURRENT_TEST"):
            patch.delenv(name, raising=False)
        started = Kernel(*start_new_kernel())
    started.first_outputs = started.run(f"{SET_UP}\npipeline.run(4);")
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel(now=True)


def test_tensorflow_starts_silently_and_a_real_warning_gets_through(kernel):
    assert kernel.first_outputs == []
    code = """
import os, time
from batchflow_lite.models.tf.quiet import quietly
with quietly():
    os.write(2, b"I0000 00:00:1.5 1 port.cc:1] oneDNN is on\\nW0000 00:00:1.5 1 bfc_allocator.cc:1] Out of memory\\n")
time.sleep(0.5)
"""
    assert "".join(content["text"] for _, content in kernel.run(code)).endswith(":1] Out of memory\n")
    assert "oneDNN" not in str(kernel.run(code))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pipeline.gr", "grow"),
        ("template.rot", "rotate"),
        ("batch.tar", "target"),
        ("dataset.tar", "target"),
        ("B.tar", "target"),
        ("V.los", "losses"),
        ("variables.los", "losses"),
    ],
)
def test_tab_completion(kernel, typed, offered):
    kernel.run("template, batch, variables = Pipeline(), dataset.next_batch(2), pipeline.variables")
    assert offered in [each.rpartition(".")[2] for each in kernel.complete(typed)]


def test_help_shows_the_action_itself(kernel):
    ((_, content),) = kernel.run("help(pipeline.grow)")
    assert "grow(amount=1)\n    Adds to x." in content["text"]


def test_a_live_plot_follows_a_run_and_an_interrupt_leaves_it_usable(kernel):
    def interrupt_at_an_update(message):
        if message["msg_type"] == "update_display_data" and not interrupted:
            interrupted.append(time.sleep(0.1))
            kernel.manager.interrupt_kernel()

    interrupted = []
    outputs = kernel.run("pipeline.run(4, n_epochs=None, prefetch=2, plot=True)", interrupt_at_an_update)
    assert [kind for kind, _ in outputs[:2]] == ["display_data", "update_display_data"]
    assert "image/png" in outputs[1][1]["data"]
    assert outputs[-1][1]["ename"] == "KeyboardInterrupt"
    assert (
        kernel.value("len(pipeline.run(4).v('losses')) == int(pipeline.m(TRAP).get_state()['optimizer'][0])") == "True"
    )


def test_a_class_that_is_defined_again(kernel):
    cell = "class Own(Batch):\n    @action\n    def mark(self):\n        self.x = self.x * {}\n        return self\n"
    kernel.run(f"{cell.format(2)}old = Dataset.from_arrays(batch_class=Own, x=[1])\n{cell.format(3)}")
    assert "Own has been defined again" in kernel.run("old.p.mark().run(1);")[0][1]["text"]
    for target in ("threads", "processes"):
        code = f"Dataset.from_arrays(batch_class=Own, x=[1]).p.mark().collect(B.x, target={target!r})"
        assert kernel.value(code) == kernel.value("Pipeline().mark()(x=1).x") == "array([3])"
