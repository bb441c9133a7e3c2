import time

from batchflow_lite import Dataset, F, I, StopPipeline, V
from tests.support import FlushLog, table, training


def test_the_function_sees_every_step_so_far_and_steps_stay_fused():
    by_epoch, by_count = [], []
    pipeline = training(table(40)).every(by_epoch.append, F(len)(V("loss")))
    with FlushLog() as steps:
        pipeline.every(by_count.append, F(len)(V("loss")), batches=25).run(2, n_epochs=2).run(2, n_epochs=2)
    assert (by_epoch, by_count) == ([20, 40, 60, 80], [25, 50, 75])
    assert max(steps) > 4


def test_it_can_stop_an_endless_run_after_some_time():
    def stop():
        raise StopPipeline

    start = time.perf_counter()
    Dataset(3).p.every(stop, seconds=0.05).run(1, n_epochs=None)
    assert time.perf_counter() - start >= 0.05


def test_expressions_see_the_run_as_it_stands():
    seen = []
    pipeline = Dataset(10).p.every(lambda *each: seen.append(each), I(), I("total"), I("ratio"), batches=4)
    pipeline.after.call(seen.append, I())
    pipeline.run(5, n_epochs=4)
    assert seen == [(4, 8, 0.5), (8, 8, 1.0), 8]
