import pytest

from batchflow_lite import B, Dataset, I, Pipeline, V


@pytest.mark.parametrize(
    ("default", "mode", "value", "expected"),
    [
        (0, "w", V.v + I(), 3),
        (None, "a", I(), [1, 2]),
        ([0], "append", I(), [0, 1, 2]),
        (set(), "a", B.size, {2}),
        (None, "e", B.indices, [0, 1, 2, 3]),
        (None, "u", {I(): 0}, {1: 0, 2: 0}),
    ],
)
def test_modes(default, mode, value, expected):
    assert Dataset(4).p.init_variable("v", default).update_variable("v", value, mode).run(2).v("v") == expected


def test_only_init_on_each_run_resets():
    pipeline = Dataset(2).p.init_variables({"kept": {"default": []}, "fresh": {"init_on_each_run": list}})
    pipeline = pipeline.update([V("kept", "a"), V("fresh", "a")], (I(), I())).run(1).run(1)
    assert (pipeline.v("kept"), pipeline.v("fresh")) == ([1, 2, 1, 2], [1, 2])
    assert pipeline.reset("variables").v("kept") == []


def test_a_literal_in_a_step_is_not_shared_between_batches():
    pipeline = Dataset(3).p.init_variable("v").update(V.v, []).update(V("v", "a"), I())
    assert pipeline.run(1).v("v") == [3]


def test_set_variable_acts_now():
    pipeline = Pipeline().init_variable("history")
    pipeline.set_variable("history", 1, mode="a")
    pipeline.set_variable("other", 2)
    assert (pipeline.get_variable("history"), pipeline.v("other")) == ([1], 2)
    pipeline.set_variable("history2", 3)
    assert pipeline.v("history2") == 3


def test_an_undeclared_variable_is_refused_before_the_first_batch():
    seen = []
    with pytest.raises(KeyError, match=r"init_variable\('loss'\)"):
        Dataset(2).p.call(seen.append, 1).update(V.loss, 1).run(1)
    assert not seen


def test_a_mode_that_the_value_lacks_is_explained():
    with pytest.raises(TypeError, match="Cannot append.*int"):
        Dataset(1).p.init_variable("v", 0).update(V("v", "a"), 1).run(1)
