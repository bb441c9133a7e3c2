"""Prefetch never changes a result. Every test has a time limit, so none can hang."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from batchflow_lite import (
    B,
    Batch,
    C,
    Dataset,
    I,
    NumpySampler,
    Pipeline,
    R,
    SkipBatchException,
    StopPipeline,
    V,
    WorkerError,
    action,
    apply_parallel,
)

pytestmark = pytest.mark.timeout(120)
TARGETS = ["threads", "processes"]


class Refusal(Exception):
    def __init__(self, item, reason):
        super().__init__(f"{item}: {reason}")


class Rows(Batch):
    @action
    def jitter(self, size=0.1):
        time.sleep(0.002 * (self.iteration % 3 == 1))  # so that batches finish out of order
        self.x = self.x + self.random.normal(0, size, self.x.shape)
        return self

    @apply_parallel(src="x")
    def shake(self, row):
        return row * self.random.uniform(0.9, 1.1)

    @action
    def skip(self, *iterations):
        if self.iteration in iterations:
            raise SkipBatchException
        return self

    @action
    def fail(self, iteration, error):
        if self.iteration == iteration:
            raise error
        return self

    @action
    def refuse(self):
        raise Refusal(3, "no") from KeyError("cause")

    @action
    def halve(self):
        half = type(self)(self.index.create_batch(slice(None, None, 2)))
        half.add_components(("x", "y"), (self.x[::2], self.y[::2]))
        return half

    @action
    def count(self):
        time.sleep(0.002 * (self.iteration % 2))
        self.pipeline.set_variable("total", self.pipeline.v("total") * 0.5 + self.x.sum())
        self.x = self.x + self.pipeline.v("total") * 0.01
        return self

    @action
    def peek(self):
        self.x = self.x + self.pipeline.m("net").get_weights()[-1] if self.iteration > 1 else self.x
        return self

    @action
    def retune(self):
        self.pipeline.config["size"] = self.iteration // 3 / 10
        return self

    @action(use_lock=True)
    def log(self, seen):
        time.sleep(0.002 * (self.iteration % 2))
        seen.append(self.iteration)
        return self

    @action
    def describe(self):
        self.add_components("worker", [(os.getpid(), threading.get_ident(), "tensorflow" in sys.modules)] * len(self))
        return self

    @action
    def die(self, iteration):
        if self.iteration == iteration:
            os.kill(os.getpid(), signal.SIGKILL)
        return self


def rows(items=22):
    x = np.random.default_rng(0).normal(size=(items, 3))
    return Dataset.from_arrays(batch_class=Rows, x=x, y=x.sum(1))


def network():
    from tests.support import noisy

    return noisy()


def assert_workers_end():
    deadline = time.monotonic() + 10
    while multiprocessing.active_children() or any(each.name == "batchflow_lite" for each in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def no_pools():
    from batchflow_lite.parallel import pools

    pools._idle.clear()
    gc.collect()


ANYWHERE = [
    lambda p: p.jitter(),
    lambda p: p.jitter(C("size")),
    lambda p: p.shake(p=0.5),
    lambda p: p.skip(1, 4),
    lambda p: p.halve(),
    lambda p: p.update(B.x, B.x * R(NumpySampler("u", low=0.5)) + I() / 100),
    lambda p: p + Pipeline().jitter() @ 0.5,
    lambda p: p + Pipeline().jitter() * 2,
    lambda p: p.update(V("means", mode="a"), B.x.mean()),
    lambda p: p.update(C("size"), I() / 50),
    lambda p: p.rebatch(4),
]
IN_THREADS = [lambda p: p.count(), lambda p: p.peek(), lambda p: p.retune()]


@pytest.mark.parametrize("seed", range(8))
def test_generated_pipelines_give_the_same_batches_variables_and_weights(seed):
    from tests.support import state_of

    random, target = np.random.default_rng(seed), TARGETS[seed % 2]
    links = ANYWHERE + IN_THREADS * 2 * (target == "threads")
    template = Pipeline(config={"size": 0.1}).init_variables("means", "seen", "loss").init_variable("total", 0.0)
    template = template.init_model("dynamic", network, "net", {"loss": "mse"}).jitter(C("size"))
    for number in random.choice(len(links), 4):
        template = links[number](template)
    template = template.update(V("seen", mode="a"), (B.indices, B.x, R("normal")))
    template = template.train_model("net", B.x, B.y, save_to=V("loss", mode="a"))

    def outcome(**options):
        pipeline = (rows(24) >> template).run(6, shuffle=seed, n_epochs=2, **options)
        batches = [(each.indices, each.x) for each in pipeline.gen_batch(6, shuffle=True, **options)]
        variables = [pipeline.v(name) for name in ("means", "seen", "loss", "total")]
        return batches, variables, state_of(pipeline.m("net"))

    expected = outcome()
    for depth in (1, 4):
        np.testing.assert_equal(outcome(prefetch=depth, target=target), expected)


@pytest.mark.parametrize("target", [*TARGETS, "mpc"])
def test_every_way_to_run_uses_the_workers(target):
    pipeline, caller = rows().p.describe(), (os.getpid(), threading.get_ident())
    options = {"batch_size": 8, "prefetch": 2, "target": target}
    stored = pipeline.init_variable("w").update(V("w", mode="e"), B.worker).run(**options).v("w")
    yielded = [each.worker[0] for each in pipeline.gen_batch(**options)]
    workers = [*stored, *yielded, *pipeline.collect(B.worker, **options), pipeline.next_batch(**options).worker[0]]
    assert len(workers) == 22 + 3 + 22 + 1
    assert all(tuple(each[:2]) != caller for each in workers)
    assert target == "threads" or not any(each[2] for each in workers)
    pipeline.reset()


def test_training_behind_workers_stays_fused():
    from tests.support import FlushLog

    pipeline = rows(64) >> (Pipeline().jitter().init_model("dynamic", network, "net", {"loss": "mse"}))
    with FlushLog() as steps:
        pipeline.train_model("net", B.x, B.y).run(4, n_epochs=10, prefetch=3)
    assert sum(steps) == 160
    assert max(steps) > 4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("error", [ValueError("bad"), StopIteration(), FileNotFoundError(2, "Gone", "a.png")])
def test_an_error_reaches_the_caller_after_the_batches_before_it(target, error, no_pools):
    pipeline = rows().p.init_variable("seen").fail(3, error).update(V("seen", mode="a"), I())
    with pytest.raises(type(error), match=r"(?s)fail\(3.*on batch 3 with ids \[8, 9, 10, 11\]") as caught:
        pipeline.run(4, prefetch=3, target=target)
    assert str(caught.value) == str(error)
    assert pipeline.v("seen") == [1, 2]
    assert_workers_end()


def test_an_error_from_a_process_keeps_its_class_cause_and_line():
    with pytest.raises(Refusal, match=r"(?s)3: no.*in refuse") as caught:
        rows().p.refuse().run(4, prefetch=1, target="processes")
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("target", TARGETS)
def test_skipped_batches_are_omitted_and_a_stop_ends_the_run(target):
    pipeline = rows().p.skip(1, 3).fail(6, StopPipeline())
    assert [each.indices[0] for each in pipeline.gen_batch(4, prefetch=2, target=target)] == [4, 12, 16]


@pytest.mark.parametrize("target", TARGETS)
def test_next_batch_goes_on_after_an_error_and_with_another_size(target):
    pipeline, options = rows().p.fail(2, ValueError()), {"prefetch": 3, "target": target}
    assert pipeline.next_batch(2, **options).indices.tolist() == [0, 1]
    with pytest.raises(ValueError, match="on batch 2"):
        pipeline.next_batch(2, **options)
    assert pipeline.next_batch(2, **options).indices.tolist() == [4, 5]
    assert pipeline.next_batch(3, **options).indices.tolist() == [6, 7, 8]
    pipeline.reset()


@pytest.mark.parametrize("target", TARGETS)
def test_break_ends_the_workers_and_touches_no_later_variable(target, no_pools):
    pipeline = rows().p.init_variable("total", 0.0).jitter()
    pipeline = pipeline.count() if target == "threads" else pipeline
    totals = []
    for options in ({}, {"prefetch": 4, "target": target}):
        bound = pipeline << {}
        for batch in bound.gen_batch(2, seed=0, n_epochs=None, **options):
            if batch.iteration == 3:
                break
        assert_workers_end()
        totals.append(bound.v("total"))
    assert totals[0] == totals[1]


def test_a_forgotten_next_batch_run_ends_its_processes(no_pools):
    rows().p.jitter().next_batch(2, prefetch=2, target="processes")
    gc.collect()
    assert_workers_end()


def test_a_death_is_an_error(no_pools):
    with pytest.raises(WorkerError, match=r"(?s)killed by SIGKILL.*ids \[8, 9, 10, 11\]"):
        rows().p.die(3).run(4, prefetch=2, target="processes")
    assert_workers_end()


SCRIPT = """
import enum, os, sys, time
from batchflow_lite import *

OFFSET = 5
Step = enum.Enum("Step", "ONE")

class Slow(Batch):
    @action
    def work(self, pause):
        self.x, self.pid = self.x + OFFSET, os.getpid()
        time.sleep(pause * (self.iteration > 1))
        return self

    @apply_parallel(src="x")
    def grow(self, value):
        return value + Step.ONE.value

    @action(use_lock=True)
    def look(self):
        self.pipeline.v("n")
        return self

pipeline = Dataset.from_arrays(batch_class=Slow, x=range(99)).p.init_variable("n")
"""


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_the_end_of_the_caller_ends_busy_workers(target, ending):
    code = (
        f"{SCRIPT}\nfor b in pipeline.work(600).gen_batch(2, prefetch=2, target={target!r}): print(b.pid, flush=True)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as process:
        process.stdout.readline()
        (os.killpg if ending == signal.SIGINT else os.kill)(process.pid, ending)
        _, errors = process.communicate(timeout=30)  # which waits for every process that holds the pipes
    assert errors.count("KeyboardInterrupt") == (ending == signal.SIGINT)


def test_a_script_without_a_main_guard_gets_its_own_classes_back_and_can_exit(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""{SCRIPT}
batch = pipeline.work(0).grow().next_batch(2, prefetch=2, target="processes")
assert list(pipeline.grow(target="mpc").collect(B.x, 30, prefetch=3)) == list(range(1, 100))
waiting = pipeline.call(lambda batch: batch.look(), B(), save_to=B.same)
waiting.next_batch(2, prefetch=2)
print(type(batch) is Slow, batch.x, batch.pid != os.getpid())
""")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60, check=True)
    assert (result.stdout, result.stderr) == ("True [6 7] True\n", "")


@pytest.mark.parametrize("target", TARGETS)
def test_draws_differ_across_workers_and_epochs_and_repeat_under_the_seed(target):
    def draws():
        pipeline = Dataset.from_arrays(batch_class=Rows, x=np.zeros(8)).p.jitter()
        return np.concatenate([b.x for b in pipeline.gen_batch(2, n_epochs=2, seed=1, prefetch=2, target=target)])

    assert len(set(draws())) == 16
    np.testing.assert_equal(draws(), draws())


@pytest.mark.parametrize("target", TARGETS)
def test_five_items_on_two_workers_count_as_five(target):
    pipeline = rows(5).p.jitter(0).init_variable("m")
    pipeline = pipeline.gather_metrics("class", B.y > 0, B.x[:, 0] > 0, fmt="labels", save_to=V("m", mode="a"))
    assert pipeline.run(2, prefetch=2, target=target).v("m").total_population() == 5


def test_a_process_cannot_reach_a_variable_even_through_a_closure():
    pipeline = rows().p.init_variable("total", 0.0)
    for reaching in (pipeline.count(), pipeline.call(lambda: pipeline.v("total"), save_to=B.total)):
        with pytest.raises(RuntimeError, match="stay in the calling process"):
            reaching.run(4, prefetch=1, target="processes")


@pytest.mark.parametrize("target", TARGETS)
def test_locked_actions_and_bare_calls_run_in_order(target):
    locked, called = [], []
    rows().p.jitter().log(locked).run(2, prefetch=4, target=target)
    rows().p.jitter().call(called.append, I()).run(2, prefetch=4, target=target)
    assert locked == called == list(range(1, 12))


def test_no_more_than_the_depth_is_made_ahead():
    made = []
    batches = rows(100).p.call(made.append, I(), save_to=B.nothing).gen_batch(1, prefetch=3)
    next(batches), next(batches)
    time.sleep(0.1)
    assert sorted(made) == [1, 2, 3, 4, 5]


def test_sources_are_mapped_by_processes_and_not_sent_with_batches(monkeypatch):
    from batchflow_lite.parallel.remote import RemoteWorker

    sizes, ask = [], RemoteWorker._ask
    monkeypatch.setattr(RemoteWorker, "_ask", lambda *args: (sizes.append(len(args[3].content)), ask(*args))[1])
    dataset = rows(200_000)
    batches = list(dataset.p.jitter(0).gen_batch(4, n_iters=3, prefetch=2, target="processes"))
    np.testing.assert_equal(batches[2].x, dataset.preloaded["x"][8:12])
    assert max(sizes) < 10_000


def test_a_model_that_you_hold_keeps_actions_in_the_caller():
    pipeline = rows().p.describe().init_model("static", network(), "net", {"loss": "mse"}).train_model("net", B.x, B.y)
    assert pipeline.next_batch(22, prefetch=2).worker[0][1] == threading.get_ident()


def test_a_process_sees_changed_settings_and_a_generator_stays_in_the_caller(monkeypatch):
    monkeypatch.setattr(Rows, "factor", 10, raising=False)
    pipeline = rows(4).p.update(B.k, B.factor).call(np.random.default_rng(0).random, 2, save_to=B.draws)
    batches = list(pipeline.gen_batch(2, prefetch=2, target="processes"))
    assert batches[0].k == 10
    np.testing.assert_equal([each.draws for each in batches], np.random.default_rng(0).random((2, 2)))


def test_bad_options():
    with pytest.raises(ValueError, match="Did you mean 'processes'"):
        rows().p.run(2, prefetch=1, target="process")
    with pytest.raises(ValueError, match="`prefetch` of at least 0"):
        rows().p.run(2, prefetch=-1)


@pytest.mark.parametrize("seed", range(16))
def test_a_failure_leaves_the_same_state_with_and_without_workers(seed):
    random = np.random.default_rng(seed)
    error = [ValueError("injected"), StopPipeline(), SkipBatchException(), KeyboardInterrupt()][seed % 4]
    steps = [Pipeline().jitter(), Pipeline().fail(int(random.integers(2, 15)), error), Pipeline().count()]
    template = sum((steps[each] for each in random.permutation(3)), Pipeline().init_variable("total", 0.0))
    template = template.init_variable("seen").update(V("seen", "e"), B.x[:, 0])
    found = []
    for options in ({}, {"prefetch": int(random.integers(1, 5))}):
        pipeline, raised = rows() >> template, None
        try:
            pipeline.run(4, shuffle=seed, n_epochs=3, **options)
        except (ValueError, KeyboardInterrupt) as caught:
            raised = repr(caught)
        found.append([raised, pipeline.v("total"), pipeline.v("seen"), pipeline.next_batch(4).indices])
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("change", ["assigned", "edited in place"])
def test_batches_under_way_follow_a_changed_closure(change):
    scale = np.ones(1)
    pipeline = Dataset.from_arrays(x=np.ones(12)).p.call(lambda x: x * scale, B.x, save_to=B.x)
    seen = []
    for batch in pipeline.gen_batch(2, prefetch=3):
        seen.append(batch.x[0])
        if change == "assigned":
            scale = scale + 1
        else:
            scale[0] += 1
    assert seen == [1, 2, 3, 4, 5, 6]
