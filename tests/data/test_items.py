import asyncio
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from batchflow_lite import (
    PP,
    B,
    Batch,
    Dataset,
    F,
    P,
    R,
    V,
    action,
    any_action_failed,
    apply_parallel,
    inbatch_parallel,
)
from tests.support import run_python

pytestmark = pytest.mark.timeout(120)
TARGETS = ["for", "threads", "mpc", "async"]


class Items(Batch):
    components = ("x",)

    def keep(self, results, *args, dst="out", **kwargs):
        setattr(self, dst, results)
        return self

    def tolerate(self, results, *args, **kwargs):
        self.out = self.get_errors(results) if any_action_failed(results) else None
        return self

    @action
    @inbatch_parallel(init="indices", post="keep")
    def each(self, ix, function, *args):
        return function(self, ix, *args)

    @action
    @inbatch_parallel(init="indices", post="tolerate")
    def risky(self, ix):
        return 1 // int(ix != "c")

    @action
    @inbatch_parallel(init="indices")
    def double(self, ix):
        self.x[self.get_pos(None, "x", ix)] *= 2

    @action
    @inbatch_parallel(init=lambda **kwargs: [[1, 2], {"a": 3, "b": 4}, ((5,), {"b": 6})], post="keep", dst="sums")
    def add(self, a, b):
        return a + b

    @action
    @inbatch_parallel(init="indices", post="keep", target="async")
    async def meet(self, ix, barrier):
        await asyncio.wait_for(barrier.wait(), 10)
        return ix

    @apply_parallel(src="x")
    def grow(self, value, by=1):
        return value + by

    @apply_parallel(src="x")
    def twice(self, value):
        return self._grow_(self._grow_(value))


def items():
    return Dataset(list("abcd"), Items, preloaded=np.arange(4.0)).p


@pytest.mark.parametrize("target", TARGETS)
def test_results_keep_their_order_and_items_get_their_own_arguments(target):
    step = items().each(lambda batch, ix, by: batch[ix].x * by, P([1, 2, 3, 4]), target=target)
    assert step.next_batch(4).out == [0, 2, 6, 12]


def test_items_have_streams_that_differ_and_repeat_on_any_target():
    def draws(target):
        pipeline = items().each(lambda batch, ix: batch.random.random(), target=target)
        return [value for batch in pipeline.gen_batch(2, n_epochs=2, seed=0) for value in batch.out]

    assert len(set(draws("for"))) == 8
    assert all(draws(target) == draws("for") for target in TARGETS)


@pytest.mark.parametrize("target", TARGETS)
def test_a_failure_names_its_item_and_is_raised_unless_post_looks_for_it(target):
    with pytest.raises(ZeroDivisionError, match="On the item with id 'c'"):
        items().each(lambda batch, ix: 1 // int(ix != "c"), target=target).run(4)
    (error,) = items().risky(target=target).next_batch(4).out
    assert isinstance(error, ZeroDivisionError)
    assert "id 'c'" in error.__notes__[-1]


@pytest.mark.parametrize(("target", "where"), [("threads", threading.get_ident), ("mpc", os.getpid)])
def test_pools_are_reused(target, where):
    pipeline = items().each(lambda batch, ix: where(), target=target, n_workers=2)
    seen = {each for batch in pipeline.gen_batch(4, n_epochs=5) for each in batch.out}
    assert len(seen) <= 2
    assert where() not in seen


def test_threads_change_the_batch_in_place_and_a_process_is_refused():
    assert items().double().next_batch(4).x.tolist() == [0, 2, 4, 6]
    with pytest.raises(RuntimeError, match="cannot change the batch in place"):
        items().double(target="mpc").run(4)


def test_items_use_variables_in_order_also_under_prefetch():
    pipeline = items().init_variable("seen").each(lambda batch, ix: batch.pipeline.set_variable("seen", ix, "a"))
    assert pipeline.run(2, n_epochs=10, prefetch=3).v("seen") == list("abcd") * 10


def test_the_forms_of_init():
    assert items().add().next_batch(4).sums == [3, 7, 11]


def test_coroutines_run_together_even_inside_a_running_loop():
    async def notebook_cell():
        return items().meet(asyncio.Barrier(4)).next_batch(4).out

    assert asyncio.run(notebook_cell()) == list("abcd")


def test_a_plain_function():
    assert inbatch_parallel([1, 2, 3])(lambda n, power: n**power)(2) == [1, 4, 9]


@pytest.mark.parametrize("target", TARGETS)
def test_apply_parallel(target):
    batch = items().grow(by=P(B.x), dst="y", target=target).twice().next_batch(4)
    assert (batch.x.tolist(), batch.y.tolist()) == ([2, 3, 4, 5], [0, 2, 4, 6])


def test_a_list_of_sources_shares_its_draws():
    dataset = Dataset.from_arrays(a=np.zeros(400), b=np.zeros(400))
    step = dataset.p.apply_parallel(lambda value, rng: rng.random(), src=["a", "b"], p=0.25, requires_rng=True)
    batch = step.next_batch(400, seed=0)
    np.testing.assert_equal(batch.a, batch.b)
    assert 70 < np.count_nonzero(batch.a) == len(set(batch.a)) - 1 < 130


def test_a_tuple_of_sources_and_ragged_results():
    dataset = Dataset.from_arrays(a=[1, 2], b=[3, 4])
    batch = dataset.p.apply_parallel(lambda pair: (sum(pair), np.ones(pair[0])), src=("a", "b"), dst=("s", "r"))
    batch = batch.next_batch(2)
    assert batch.s.tolist() == [4, 6]
    assert [len(each) for each in batch.r] == [1, 2]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda: items().apply_parallel(lambda value: None, src="x"), "returned None for every item"),
        (lambda: items().apply_parallel(abs), "Name the component"),
        (lambda: items().grow(p=1.5), "probability from 0 to 1"),
        (lambda: items().grow(target="thread"), "Did you mean 'threads'"),
        (lambda: items().grow(by=P([1, 2])), "each of the 4 items"),
    ],
)
def test_mistakes(pipeline, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pipeline().run(4)


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        (P(R("normal")), (4,)),
        (P(R("normal", size=3)), (4, 3)),
        (P(R("uniform", [0, 5], [1, 6])), (4, 2)),
        (P(R("normal", R("normal")) * 2 + B.x), (4,)),
        (P((R("normal"), R("normal"))), (4, 2)),
        (PP(R("normal", R("normal", size=3))), (4, 3)),
        (PP(F(lambda batch: batch.random.random())(B())), (4,)),
    ],
)
def test_a_draw_for_each_item(expression, shape):
    values = np.asarray(items().init_variable("v").update(V("v"), expression).run(4).v("v"))
    assert values.shape == shape
    assert len(np.unique(values)) == values.size


def test_a_reused_process_follows_the_working_folder(tmp_path, monkeypatch):
    pipeline = items().each(lambda batch, ix: str(Path.cwd()), target="mpc")
    pipeline.run(4)
    monkeypatch.chdir(tmp_path)
    assert set(pipeline.next_batch(4).out) == {str(tmp_path)}


def test_a_script_class_with_parallel_actions_can_be_saved(tmp_path):
    code = """
from batchflow_lite import *
class Own(Batch):
    @apply_parallel(src="x")
    def grow(self, value):
        return value + 1
    @action(use_lock=True)
    @inbatch_parallel(init="indices", post="_assemble")
    def number(self, ix, dst):
        return ix
save(Dataset(1, Own).p.grow().number(dst="n"), "p.bfl")
batch = load("p.bfl", trust=True)(x=[5, 6])
print(batch.x, batch.n)
"""
    assert run_python(code, cwd=tmp_path) == "[6 7] [0 1]\n"
