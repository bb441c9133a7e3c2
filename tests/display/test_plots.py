import io

import matplotlib.pyplot as plt
import nbclient
import nbformat
import numpy as np
import pytest

from batchflow_lite import Dataset, I, V
from batchflow_lite.models.metrics import ClassificationMetrics, RegressionMetrics
from tests.support import table, training


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def lines(figure):
    figure.savefig(io.BytesIO())
    return {line.get_label(): line.get_xydata() for line in figure.axes[0].lines}


def test_training_and_validation_losses_share_one_axis_of_steps_across_runs():
    pipeline = training(table(40)).init_variable("held out").validate_model("net", table(9), V("held out", "a"))
    drawn = lines(pipeline.run(10, n_epochs=2).run(10, n_iters=5).plot())
    assert drawn["loss"].T.tolist() == [list(range(1, 14)), pipeline.v("loss")]
    assert drawn["held out"].T.tolist() == [[4, 8, 12, 13], pipeline.v("held out")]


def test_weights_get_a_line_each():
    pipeline = training(table(), fetches="weights").run(10)
    assert lines(pipeline.plot("loss"))["loss[3]"][-1, 1] == pipeline.m("net").get_weights()[1][0]


def test_a_long_history_is_drawn_as_means_and_a_name_as_text():
    pipeline = Dataset(5000).p.init_variable(r"$\oops$").update(V(r"$\oops$", "a"), I()).run(1)
    (points,) = lines(pipeline.plot()).values()
    assert len(points) == 250
    assert np.array_equal(*points.T)


def test_a_variable_without_a_history_is_explained():
    with pytest.raises(ValueError, match="mode='a'"):
        Dataset(1).p.init_variable("v", 3).plot("v")


def test_the_confusion_matrix_has_true_classes_in_rows():
    metrics = ClassificationMetrics([0, 0, 0, 1], [0, 1, 1, 1], fmt="labels")
    axes = metrics.plot_confusion_matrix(["no", "yes"]).axes[0]
    assert axes.images[0].get_array().tolist() == [[1, 2], [0, 1]]
    assert (axes.get_ylabel(), axes.get_yticklabels()[1].get_text()) == ("true", "yes")
    assert metrics.plot_confusion_matrix(normalize=True).axes[0].texts[1].get_text() == "0.67"


def test_predictions_are_drawn_against_targets():
    metrics = RegressionMetrics([1, 2], [1.5, 4]) + RegressionMetrics([3], [2])
    assert sorted(metrics.plot_predictions().axes[0].collections[0].get_offsets().tolist()) == [
        [1, 1.5],
        [2, 4],
        [3, 2],
    ]


def test_a_notebook_shows_a_figure_once(monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    start = "from batchflow_lite import *\np = Dataset(3).p.init_variable('v').update(V('v', 'a'), I()).run(1)\n"
    cells = [nbformat.v4.new_code_cell(start + end) for end in ("p.plot()", "figure = p.plot()")]
    for cell in nbclient.execute(nbformat.v4.new_notebook(cells=cells)).cells:
        assert ["image/png" in output.get("data", {}) for output in cell.outputs] == [True]
