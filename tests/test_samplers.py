import numpy as np
import pytest
from scipy import stats

from batchflow_lite import (
    B,
    ConstantSampler,
    Dataset,
    HistoSampler,
    NumpySampler,
    P,
    R,
    Sampler,
    ScipySampler,
)


def normal(seed=0, **parameters):
    return NumpySampler("n", seed=seed, **parameters)


@pytest.mark.parametrize(
    ("sampler", "cdf"),
    [
        (normal(loc=2), stats.norm(2).cdf),
        (ScipySampler("gamma", seed=0, a=2), stats.gamma(2).cdf),
        (1 - normal() * 2, stats.norm(1, 2).cdf),
        (normal() + normal(1), stats.norm(0, 2**0.5).cdf),
        (normal().apply(np.exp), stats.lognorm(1).cdf),
        (normal().truncate(high=2, low=1), stats.truncnorm(1, 2).cdf),
        (normal().truncate(expr=lambda x: x > 0), stats.halfnorm.cdf),
        (0.2 & normal(1) | 0.8 & normal(2, loc=4), lambda x: 0.2 * stats.norm.cdf(x) + 0.8 * stats.norm.cdf(x - 4)),
        (normal(1) | normal(2) | normal(3, loc=4), lambda x: (2 * stats.norm.cdf(x) + stats.norm.cdf(x - 4)) / 3),
        (HistoSampler(([1, 3], [0, 1, 3]), seed=0), lambda x: np.interp(x, [0, 1, 3], [0, 0.25, 1])),
    ],
)
def test_distributions(sampler, cdf):
    points = sampler.sample(4000)
    assert points.shape == (4000, 1)
    assert stats.kstest(points[:2000, 0], cdf).pvalue > 0.001  # the first half, so order must not matter


def test_products_keep_their_columns_and_types():
    points = (NumpySampler("u", low=[0, 5], high=[1, 6]) & ConstantSampler("a") & normal(dim=2)).sample(3)
    assert points.shape == (3, 5)
    assert 5 < points[0, 1] < 6
    assert points[0, 2] == "a"


def test_a_histogram_learns_points():
    sampler = HistoSampler(edges=[[0, 1, 2], [0, 1, 2]])
    with pytest.raises(ValueError, match="empty"):
        sampler.sample(1)
    sampler.update([[1.5, 0.5]])
    assert (sampler.sample(20).astype(int) == [1, 0]).all()


def test_an_impossible_truncation_ends():
    with pytest.raises(ValueError, match="passed the truncation"):
        NumpySampler("u").truncate(low=2).sample(1)


def test_in_a_pipeline_they_follow_the_seed_of_the_run():
    class Own(Sampler):
        def sample(self, size):
            return self.random.random((size, 2))

    def draws():
        return Dataset(6).p.update(B.r, P(R(Own() | NumpySampler("u", dim=2)))).collect(B.r, 2, seed=0)

    assert len(np.unique(draws())) == 12
    np.testing.assert_equal(draws(), draws())
