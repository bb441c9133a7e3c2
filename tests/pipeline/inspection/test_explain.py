import pytest

from batchflow_lite import B, C, Pipeline, V
from tests.support import table, training


@pytest.mark.parametrize(
    ("extend", "expected"),
    [
        (lambda p: p, "fused: many batches"),
        (lambda p: p.call(len, B()), "fused: batches are prepared one by one"),
        (lambda p: p.print(V.loss), "not fused: print(V('loss')) uses V('loss')"),
        (lambda p: p.predict_model("net", B.x), "uses the same model"),
        (lambda p: p * 2, "not fused: it is in a pipeline that is repeated"),
    ],
)
def test_says_what_is_fused_and_what_prevents_it(extend, expected):
    assert expected in extend(training(table())).explain()


def test_says_how_a_model_was_compiled_once_it_has_run():
    pipeline = training(table())
    assert "compiled at its first batch" in pipeline.explain()
    assert "compiled with XLA" in pipeline.run(50).explain()


def test_a_template_lists_its_steps_and_what_it_lacks():
    text = Pipeline().train_model(C("name"), B.x).explain()
    assert "1. train_model(C('name'), B('x'))" in text
    assert "Unknown config key 'name'" in text
