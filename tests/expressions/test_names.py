import numpy as np
import pytest

from batchflow_lite import B, C, D, Dataset, F, I, M, Pipeline, R, V, W


def seen(expression, config=None, **options):
    """The expression's value for each batch of two items."""
    dataset = Dataset(4, preloaded={"x": np.arange(4.0)}, unit="cm")
    pipeline = dataset.pipeline(config).init_variable("v", [1, 2]).init_variable("seen")
    return pipeline.update(V("seen", mode="a"), expression).run(2, **options).v("seen")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (B.x, [[0, 1], [2, 3]]),
        (B("x")[-1], [1, 3]),
        (B.size, [2, 2]),
        (B().indices, [[0, 1], [2, 3]]),
        (B(C("name")), [[0, 1], [2, 3]]),
        (1 - B.x.sum() * 2, [-1, -9]),
        (-(abs(B.x[0] - 1) ** 2) // 1, [-1, -1]),
        (np.array([1, 10]) * B.x, [[0, 10], [2, 30]]),
        (np.square(B.x), [[0, 1], [4, 9]]),
        (B.x[: V.v[0]] >= 2, [[False], [True]]),
        ({"k": [B.size, C("a/b")]}, [{"k": [2, 5]}] * 2),
        (C("missing", default=B.size), [2, 2]),
        (C()["a"]["b"], [5, 5]),
        (D.unit.upper(), ["CM", "CM"]),
        (D().size, [4, 4]),
        (F(list), [[], []]),
        (F(lambda batch, add: len(batch) + add)(B(), add=1), [3, 3]),
        (F(len)(B), [2, 2]),
        ((I(), I("max"), I("ratio")), [(1, 2, 0.5), (2, 2, 1)]),
    ],
    ids=repr,
)
def test_values(expression, expected):
    np.testing.assert_equal(seen(expression, {"a/b": 5, "name": "x"}), expected)


def test_random_values_follow_the_runs_seed_or_their_own():
    assert seen(R("normal", 0, 1), seed=1) == seen(R("normal", 0, 1), seed=1) != seen(R("normal", 0, 1), seed=2)
    assert seen(R("uniform", seed=5), seed=1) == seen(R("uniform", seed=5), seed=2)
    assert len(set(seen(R("uniform", seed=5)))) == 2
    assert set(np.ravel(seen(R(["a", "b"], size=B.size), n_epochs=9, seed=0))) == {"a", "b"}


def test_a_wrapped_expression_reaches_a_function_unevaluated():
    def double(batch, place):
        place.set(place.get(batch=batch) * 2, batch=batch)

    assert Dataset(3).p.init_variable("n", 1).call(double, B(), W(V.n)).run(1).v("n") == 8


def test_a_copy_protects_the_batch():
    dataset = Dataset.from_arrays(x=np.ones(2))
    assert dataset.p.call(lambda batch: batch.x.fill(0), B(copy=True)).collect(B.x).tolist() == [1, 1]


def test_another_pipelines_variable_is_read():
    assert seen(V("n", pipeline=Pipeline().init_variable("n", 7))) == [7, 7]


def test_items_components_and_config_take_values():
    pipeline = (
        Dataset.from_arrays(x=np.zeros(2)).p.update(B.x[0], 1).update(B.y, B.x + 1).update(C("last"), B.y.tolist())
    )
    assert pipeline.run(2).config["last"] == [2, 1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: V("v", mode="apend"), "Did you mean 'append'"),
        (lambda: R("normall"), "Did you mean 'normal'"),
        (lambda: seen(V("vv")), "Did you mean 'v'"),
        (lambda: seen(B("xx")), "Did you mean 'x'"),
        (lambda: seen(D("units")), "Did you mean 'unit'"),
        (lambda: seen(C("rat"), {"rate": 1}), "Did you mean 'rate'"),
        (lambda: seen(M("net")), "init_model or import_model"),
        (lambda: seen(I("total"), n_epochs=None), "needs the length of the run"),
        (lambda: seen(B(V("v"))), "can come from C or D"),
        (lambda: bool(B.x > 1), "no value until the pipeline runs"),
        (lambda: Dataset(1).p.update("v", 1).run(1), r"such as V\('v'\)"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        mistake()
