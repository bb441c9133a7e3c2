import nbclient
import nbformat

from batchflow_lite import Dataset, I, StopPipeline
from tests.support import table, training


def last_line(capsys):
    return capsys.readouterr().err.strip().split("\r")[-1]


def test_the_bar_ends_at_100_percent_with_the_last_loss(capsys):
    pipeline = training(table()).run(7, n_epochs=3, bar=True)
    line = last_line(capsys)
    assert line.startswith("100%")
    assert "24/24" in line
    assert f"loss={pipeline.v('loss')[-1]:.4g}" in line


def test_a_run_that_stops_early_ends_at_100_percent(capsys):
    def stop(iteration):
        if iteration == 3:
            raise StopPipeline

    Dataset(10).p.call(stop, I()).run(1, notifier=True)
    assert last_line(capsys).startswith("100%")


def test_a_notebooks_bar_is_full_and_green_after_an_early_stop():
    code = """
from batchflow_lite import *
def stop(step):
    if step == 3:
        raise StopPipeline
Dataset(10).p.call(stop, I()).run(1, bar=True)
"""
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]))
    (widgets,) = notebook.metadata.widgets.values()
    (bar,) = [each["state"] for each in widgets["state"].values() if each["model_name"] == "FloatProgressModel"]
    assert (bar["value"], bar["max"], bar["bar_style"]) == (3, 3, "success")
