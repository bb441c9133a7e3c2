import numpy as np
import pytest

from batchflow_lite import B, Batch, Dataset, Pipeline, R, SkipBatchException, V, action
from tests.support import assert_same, linear, state_of, table


class Numbers(Batch):
    @action
    def add(self, *others, factor=1):
        self.x = self.x + factor * sum(other.x for other in others)
        return self

    @action
    def skip_odd(self):
        if self.iteration % 2:
            raise SkipBatchException
        return self


def numbers(count=10, start=0):
    return Dataset.from_arrays(batch_class=Numbers, x=np.arange(start, start + count))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_join_passes_batches_of_the_same_ids(prefetch):
    backwards = Dataset(list(range(9, -1, -1)), preloaded={"x": {n: n * 10 for n in range(10)}})
    pipeline = numbers().p.join(backwards.p, numbers().p.update(B.x, B.x * 100)).add(factor=2)
    assert pipeline.collect(B.x, 3, shuffle=True, prefetch=prefetch).tolist() == [n * 221 for n in range(10)]


def test_a_joined_pipeline_follows_the_seed():
    pipeline = numbers().p.join(numbers().p.update(B.x, R("normal", size=B.size))).add()
    assert_same((pipeline << {}).collect(B.x, 3, seed=1), (pipeline << {}).collect(B.x, 3, seed=1))


def test_join_needs_an_action_and_the_ids():
    with pytest.raises(TypeError, match="must be an action"):
        numbers().p.join(numbers().p).run(2)
    with pytest.raises(KeyError, match="no item with id 4"):
        numbers().p.join(numbers(4).p).add().run(2)


def test_merge_adds_the_next_batches_of_others():
    pipeline = numbers(4).p.merge(numbers(3, 100).p.run_later(1), numbers(4, 200).p)
    assert [each.x.tolist() for each in pipeline.gen_batch(2)] == [[0, 1, 100, 200, 201], [2, 3, 101, 202, 203]]
    with pytest.raises(ValueError, match="some lack 'y'"):
        numbers().p.merge(Dataset.from_arrays(x=[1], y=[2]).p).run(2)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(("before", "after"), [(3, 4), (7, 2), (10, 10), (2, 50)])
def test_rebatch_equals_batching_at_that_size(before, after, prefetch):
    options = {"shuffle": 3, "n_epochs": 2}
    batches = numbers().p.add().rebatch(5).rebatch(after).gen_batch(before, prefetch=prefetch, **options)
    expected = numbers().gen_batch(after, **options)
    assert_same([(each.indices, each.x) for each in batches], [(each.indices, each.x) for each in expected])


def test_rebatch_fills_the_gaps_of_skipped_batches_and_drops_the_last():
    pipeline = numbers(16).p.skip_odd().rebatch(3)
    assert [each.x.tolist() for each in pipeline.gen_batch(2, drop_last=True)] == [[2, 3, 6], [7, 10, 11]]


def test_training_and_validation_after_rebatch():
    data = table(24)
    rest = Pipeline().init_variable("scores").init_model("dynamic", linear, "net", {"loss": "mse"})
    rest = rest.train_model("net", B.x, B.y).validate_model("net", data.p, V("scores", mode="a"), batch_size=24)
    direct = (data >> rest).run(4, seed=0, n_epochs=2)
    regrouped = (data.p.rebatch(4) + rest).run(10, seed=0, n_epochs=2)
    assert_same((state_of(regrouped.m("net")), regrouped.v("scores")), (state_of(direct.m("net")), direct.v("scores")))


def test_what_cannot_be_exact_is_refused(tmp_path):
    with pytest.raises(TypeError, match="checkpoint cannot hold"):
        numbers().p.rebatch(3).run(2, checkpoint=tmp_path)
    with pytest.raises(TypeError, match="cannot be in a pipeline that is repeated"):
        (numbers().p.rebatch(3) * 2).run(2)
