"""The engine needs nothing of a fusable model but what `FusableModel` declares."""

from tests.support import ROOT, run_python

PROGRAM = """
import sys

from batchflow_lite import V
from tests.numpy_model import NumpyModel
from tests.support import FlushLog, assert_same, table, training


def run(epochs, **options):
    dataset = table(200).split(0.8)
    pipeline = (
        training(dataset.train, NumpyModel)
        .init_variables("held_out", "mae")
        .validate_model("net", dataset.test.p, save_to=V("held_out", "a"), patience=9)
        .validate_model("net", dataset.test.p, metric="mae", save_to=V("mae", "a"))
    )
    with FlushLog() as flushes:
        pipeline.run(8, shuffle=True, seed=0, n_epochs=epochs, **options)
    assert max(flushes) > 1
    return sum(flushes), [pipeline.m("net").get_state(), *map(pipeline.v, ("loss", "held_out", "mae"))]


all_steps, whole = run(6)
first_steps, _ = run(2, checkpoint=sys.argv[1])
other_steps, resumed = run(6, checkpoint=sys.argv[1])
assert first_steps + other_steps == all_steps
assert_same(resumed, whole)
assert len(whole[-1]) == 6 and whole[-1][-1] < 0.2, whole[-1]
print(sorted({"tensorflow", "keras"} & set(sys.modules)))
"""


def test_a_numpy_model_trains_validates_and_resumes_without_tensorflow(tmp_path):
    assert run_python(PROGRAM, tmp_path, cwd=ROOT) == "[]\n"
