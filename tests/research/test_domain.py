import numpy as np
import pytest
from sklearn.model_selection import ParameterGrid

from batchflow_lite import NumpySampler
from batchflow_lite.research import Domain


def flat(domain):
    return [each.flatten() for each in domain]


def test_grids_and_sums_equal_scikit_learn():
    grids = [{"a": [1, 2], "b/c": ["x", "y", "z"]}, {"a": [3]}]
    assert flat(Domain(grids[0]) + Domain(a=3)) == list(ParameterGrid(grids))


def test_products_and_repeats():
    assert flat((Domain(a=np.arange(2)) * Domain(b="text")).repeat(2)) == [
        {"a": a, "b": "text", "repeat": repeat} for a in (0, 1) for repeat in (0, 1)
    ]


def test_draws_repeat_and_extend():
    domain = Domain(rate=10 ** NumpySampler("u", low=-3, high=-1), units=[1, 2])
    drawn = flat(domain.draw(30))
    assert drawn[:5] == flat(domain.draw(5)) != flat(domain.draw(5, seed=1))
    assert len({each["rate"] for each in drawn if 0.001 < each["rate"] < 0.1}) == 30
    assert {each["units"] for each in drawn} == {1, 2}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Domain(a=NumpySampler("u")), "how many configs to draw"),
        (lambda: Domain(a=[]), "no values"),
        (lambda: Domain(a={1, 2}), "as a list"),
        (lambda: Domain(a=1) * Domain(a=2), "Both sides"),
        (lambda: Domain(**{key: range(100) for key in "abcde"}), "the limit is 1,000,000"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(make())
