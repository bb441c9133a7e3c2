"""On a real cluster of two nodes on this machine."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

from batchflow_lite import B, Batch, Dataset, Pipeline, R, V, WorkerError, action
from batchflow_lite.parallel.ray_internals import staying_local
from batchflow_lite.research import Domain, Research
from tests.support import ROOT, assert_close, assert_same, run_python, state_of, table, training

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def cluster():
    import ray
    from ray.cluster_utils import Cluster

    with staying_local():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        nodes.add_node(num_cpus=1)
        ray.init(nodes.address, runtime_env={"env_vars": {"PYTHONPATH": str(ROOT)}})
    yield nodes
    ray.shutdown()
    nodes.shutdown()


def classes():
    """Local, so that they travel by value as a notebook's do."""

    class Fragile(Batch):
        @action
        def locate(self):
            import ray

            self.add_components("node", [ray.get_runtime_context().get_node_id()] * len(self))
            return self

        @action
        def die(self, iteration, once=None):
            if self.iteration == iteration:
                try:
                    os.close(os.open(once, os.O_CREAT | os.O_EXCL)) if once else None
                except FileExistsError:
                    return self
                os.kill(os.getpid(), signal.SIGKILL)
            return self

        @action
        def log(self, path):
            with Path(path).open("a") as file:
                print(self.iteration, file=file)
            return self

    return Fragile


def fragile(items):
    return Dataset.from_dataset(table(items), range(items), classes())


def test_prediction_runs_on_both_nodes_and_outlives_a_killed_worker(cluster, tmp_path):
    trained = training(table()).run(10, seed=0)
    template = Pipeline().update(B.x, B.x + R("normal", size=3)).import_model("net", trained).init_variables("m", "y")
    template = template.predict_model("net", B.x, save_to=B.predicted)
    template += Pipeline().gather_metrics("regression", B.y, B.predicted, save_to=V("m", "a"))
    template = template.update(V("y", "e"), B.predicted)
    here = (fragile(205) >> template).run(10, shuffle=0)
    there = fragile(205).p.die(6, tmp_path / "died").locate() + template.init_variable("nodes").update(
        V("nodes", "e"), B.node
    )
    there.run(10, shuffle=0, prefetch=4, target="ray", profile=True)
    assert (tmp_path / "died").exists()
    assert len(set(there.v("nodes"))) == 2
    assert [row.in_workers for row in there.profile_info.rows if "predict_model" in row.step] == [True]
    assert_same(*([each.v("y"), each.v("m").evaluate(["mse", "r2"])] for each in (here, there)))


def test_a_batch_that_always_kills_its_worker_is_an_error(cluster):
    with pytest.raises(WorkerError, match=r"ids \[2, 3\]"):
        fragile(4).p.die(2).run(2, target="ray")


def test_a_sweep_gives_the_same_results_and_records_a_death(cluster):
    def trial(config):
        if config["a"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"b": np.random.default_rng(config["seed"]).random()}

    with pytest.warns(UserWarning, match="1 of 4 trials failed"):
        results = Research(trial, Domain(a=range(4))).run(target="ray")
    assert results.b[[0, 1, 3]].tolist() == Research(trial, Domain(a=[0, 1, 3])).run().b.tolist()


def test_two_replicas_train_as_one_does_and_resume_after_a_death(cluster, tmp_path, monkeypatch):
    def network():
        import keras

        return keras.Sequential(
            [keras.layers.Dense(4, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        )

    template = training(table(), network, {"optimizer": "momentum", "clip_norm": 0.5})
    template = Pipeline()._with_plan(template._plan)
    options = {"batch_size": 8, "shuffle": 0, "n_epochs": 4}
    one = (fragile(19) >> template).run(**options)
    monkeypatch.chdir(tmp_path)  # the replicas keep the caller's folder
    handler = signal.getsignal(signal.SIGINT)
    two = fragile(19).p.die(8, "died").log("log") + template.save_model("net", "net.bfl")
    two.run(**options, replicas=2, checkpoint=tmp_path / "run", checkpoint_every=3)
    assert_close([two.v("loss"), *state_of(two.m("net"))], [one.v("loss"), *state_of(one.m("net"))], 1e-4)
    steps = (tmp_path / "log").read_text().split()
    assert (steps.count("6"), steps.count("7"), steps.count("12")) == (2, 4, 2)
    assert (tmp_path / "net.bfl").exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_an_error_on_the_replicas_reaches_the_caller(cluster):
    with pytest.raises(AttributeError, match="Did you mean 'label'"):
        training(table(), target="labl").run(8, replicas=2)


LOCAL = """
import psutil
from batchflow_lite import B, Dataset
batch = (pipeline := Dataset.from_arrays(x=[1, 2]).p.update(B.x, B.x * 2)).next_batch(2, prefetch=1, target="ray")
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
ends = [end for each in family for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
has_dashboard = any("dashboard.py" in " ".join(each.cmdline()) for each in family[1:])
print(batch.x, {end.ip.removeprefix("::ffff:") for end in ends}, has_dashboard)
"""


def test_with_no_cluster_ray_starts_on_loopback_with_no_dashboard(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert run_python(LOCAL).endswith("[2 4] {'127.0.0.1'} False\n")
