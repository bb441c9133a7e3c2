from concurrent.futures import ThreadPoolExecutor

import numpy as np

from batchflow_lite import B, Batch, Dataset, Pipeline, R, V, action
from tests.support import table, training


class Shouting(Batch):
    @action
    def shout_words(self):
        self.word = np.char.upper(self.word)
        return self


def test_scalars_mean_one_item_and_a_template_finds_its_batch_class():
    batch = Pipeline().shout_words()(word="hey", n=3)
    assert (batch.word.tolist(), batch.n.tolist()) == (["HEY"], [3])


def test_the_data_of_a_call_takes_the_place_of_load_and_is_not_changed():
    given = np.array([7, 8])
    pipeline = Dataset(4).p.load(src=np.arange(4), dst="x").update(B.x[0], 0)
    assert pipeline(x=given).x.tolist() == [0, 8]
    assert given.tolist() == [7, 8]


def test_execute_for_runs_on_a_given_batch():
    pipeline = Pipeline().init_variable("seen").load(src=np.arange(5) * 2, dst="x").update(V("seen", "e"), B.x)
    pipeline.execute_for(Dataset(5).create_batch([4, 1]))
    assert pipeline.v("seen") == [8, 2]


def test_a_pipeline_run_from_an_action_draws_from_the_outer_runs_seed():
    def draws():
        inner = Pipeline().update(B.noise, R("normal", size=B.size))
        return Dataset(4).p.call(inner.execute_for, B()).collect(B.noise, 2, seed=1).tolist()

    assert draws() == draws()
    assert len(set(draws())) == 4


def test_threads_can_share_a_pipeline_that_predicts():
    trained = training(table()).run(10)
    serve = Pipeline().import_model("net", trained).predict_model("net", B.x, save_to=B.y)
    rows = np.random.default_rng(0).normal(size=(200, 1, 3))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: serve(x=row).y, rows))
    kernel, bias = trained.m("net").get_weights()
    np.testing.assert_allclose(found, rows @ kernel + bias, atol=1e-5)
