import glob
import os
import re
import signal
import subprocess
import sys
import time

import h5py
import keras
import numpy as np
import pytest

from batchflow_lite import B, Batch, C, Dataset, F, FileFormatError, I, M, R, UntrustedFileError, V
from batchflow_lite import action as action_decorator
from batchflow_lite.fingerprint import Fingerprint
from batchflow_lite.opened_files import paths_in
from batchflow_lite.storage import archive
from tests.support import ROOT, assert_same, dense, edit_document, linear, noisy, state_of, table, training


def job(network=noisy, dataset=None, event=None, **config):
    """Dropout, batch normalization, a random step and validation."""
    dataset = dataset or table(43)
    pipeline = dataset.p.update(B.x, B.x + R("normal", 0, 0.1, size=B.x.shape))
    pipeline = pipeline.call(event, I()) if event else pipeline
    return (
        (pipeline + training(dataset, network, config))
        .init_variables("scores", "metrics")
        .gather_metrics("regression", B.y, B.x[:, 0], save_to=V("metrics"))
        .validate_model("net", table(9, seed=1), V("scores", "a"))
    )


def outcome(pipeline):
    return [
        state_of(pipeline.m("net")),
        pipeline.v("loss"),
        pipeline.v("scores"),
        pipeline.v("metrics").evaluate("mse"),
    ]


@pytest.fixture(scope="module")
def left_alone():
    return outcome(job().run(10, shuffle=0, n_epochs=6))


def test_a_larger_n_epochs_trains_on_and_a_finished_run_trains_no_more(tmp_path, left_alone):
    job().run(10, shuffle=0, n_iters=12, checkpoint=tmp_path)
    assert_same(outcome(job().run(10, shuffle=True, n_epochs=6, checkpoint=tmp_path)), left_alone)
    steps = []
    assert_same(outcome(job(event=steps.append).run(10, shuffle=0, n_epochs=6, checkpoint=tmp_path)), left_alone)
    assert steps == []
    assert len(list(tmp_path.glob("*.checkpoint"))) == 2


def test_ctrl_c_saves_and_leaves_the_pipeline_usable(tmp_path, left_alone):
    def interrupt(step):
        if step == 13:
            os.kill(os.getpid(), signal.SIGINT)

    pipeline = job(event=interrupt)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(10, shuffle=0, n_epochs=6, checkpoint=tmp_path)
    assert max(tmp_path.glob("*.checkpoint")).stem.endswith("013")
    assert len(pipeline.v("loss")) == 13
    assert_same(outcome(pipeline.run(10, shuffle=0, n_epochs=6, checkpoint=tmp_path)), left_alone)


def test_a_run_killed_at_any_moment_ends_bit_for_bit_like_one_left_alone(tmp_path):
    code = """
import os, signal, sys
from tests.pipeline.callbacks.test_checkpoint import job
if sys.argv[2] == "saving":
    flush, calls = os.fsync, []
    os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if calls.append(1) or len(calls) == 3 else flush(file)
job().run(10, shuffle=0, n_epochs=400, checkpoint=sys.argv[1], checkpoint_every=7)
"""
    random = np.random.default_rng(0)
    for moment in ("any", "saving", "any"):
        earlier = max(tmp_path.glob("*.checkpoint"), default=None)
        process = subprocess.Popen([sys.executable, "-c", code, tmp_path, moment], cwd=ROOT)
        if moment == "any":
            while max(tmp_path.glob("*.checkpoint"), default=None) == earlier and process.poll() is None:
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.2))
            process.kill()
        assert process.wait(120) == -signal.SIGKILL
    resumed = job().run(10, shuffle=0, n_epochs=400, checkpoint=tmp_path)
    assert_same(outcome(resumed), outcome(job().run(10, shuffle=0, n_epochs=400)))
    assert not list(tmp_path.glob(".writing*"))


def test_after_resuming_a_worse_score_leaves_the_earlier_best_weights(tmp_path):
    worse = Dataset.from_arrays(x=np.ones((2, 3)), y=[-50, -50])
    template = training(table(), config={"optimizer/lr": 0.05}).validate_model("net", worse, patience=5)
    first = (template << {}).run(10, seed=0, n_epochs=2, checkpoint=tmp_path)
    for _ in range(2):  # the second time it has stopped early already
        resumed = (template << {}).run(10, n_epochs=50, checkpoint=tmp_path)
        assert_same(resumed.m("net").get_weights(), first.m("net").get_weights())
        assert len(resumed.v("loss")) == 6 * 5


def regularized():
    return keras.Sequential([keras.layers.Dense(1, kernel_regularizer="l2")])


def test_the_rate_of_a_compiled_model_is_compared_too(tmp_path):
    def run(rate):
        network = linear()
        network.compile(keras.optimizers.SGD(rate), "mse")
        return training(table(), network, mode="static").run(10, checkpoint=tmp_path)

    run(0.25)
    with pytest.raises(ValueError, match="learning_rate is 0.25 there and 0.5 here"):
        run(0.5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints")
    job(linear).run(10, shuffle=0, n_epochs=2, checkpoint=path)
    return path


@pytest.mark.parametrize(
    ("changed_job", "options", "message"),
    [
        ({"dataset": table(44)}, {}, "size is 43 there and 44 here"),
        ({"dataset": table(50).create_subset(range(1, 44))}, {}, "digest of its rows"),
        ({}, {"batch_size": 5}, "batch_size is 10 there and 5 here"),
        ({}, {"shuffle": False}, "shuffle is True there and False here"),
        ({}, {"shuffle": 1}, "seed is 0 there and 1 here"),
        ({}, {"n_epochs": 1}, "at step 10, past this run's 5 steps"),
        ({"network": lambda: dense(2)}, {}, "model 'net': layer 0/units is 1 there and 2 here"),
        ({"network": regularized}, {}, "kernel_regularizer is None there and 'set' here"),
        ({"loss": "mae"}, {}, "loss is 'mse' there and 'mae' here"),
        ({"optimizer": "SGD"}, {}, "'Adam' there and 'SGD' here"),
    ],
)
def test_a_checkpoint_of_another_job_is_refused_with_the_difference(folder, changed_job, options, message):
    files = sorted(folder.iterdir())
    with pytest.raises(ValueError, match=message):
        job(**{"network": linear} | changed_job).run(
            **{"batch_size": 10, "shuffle": 0, "n_epochs": 3} | options, checkpoint=folder
        )
    assert sorted(folder.iterdir()) == files


def test_an_option_that_a_later_keras_adds_does_not_make_another_model(tmp_path, monkeypatch):
    job(linear).run(10, shuffle=0, checkpoint=tmp_path)
    get_config = keras.layers.Dense.get_config
    monkeypatch.setattr(keras.layers.Dense, "get_config", lambda layer: get_config(layer) | {"new_option": 1})
    assert len(job(linear).run(10, shuffle=0, n_epochs=2, checkpoint=tmp_path).v("loss")) == 10


def test_two_runs_cannot_write_one_folder(tmp_path):
    with pytest.raises(RuntimeError, match="Another run is writing"):
        Dataset(2).p.call(lambda: Dataset(2).p.run(1, checkpoint=tmp_path)).run(1, checkpoint=tmp_path)


def test_saves_come_at_the_ends_of_epochs_and_slow_ones_come_seldom(tmp_path, monkeypatch):
    clock, saved, write = [0.0], [], archive.write

    def timed_write(path, *args):
        clock[0] += 1
        saved.append(int(path.stem[5:]))
        write(path, *args)

    monkeypatch.setattr(archive, "write", timed_write)
    monkeypatch.setattr("batchflow_lite.pipeline.callbacks.checkpoint.perf_counter", lambda: clock[0])
    for seconds, expected in [(10, [3, 6, 9, 12, 15, 18]), (2.5, [3, 12, 18])]:
        saved.clear()
        tick = Dataset(3).p.call(lambda step: clock.__setitem__(0, clock[0] + step), seconds)
        tick.run(1, n_epochs=6, checkpoint=tmp_path / str(seconds))
        assert saved == expected


def test_config_values_that_steps_store_are_resumed(tmp_path):
    template = Dataset(2).pipeline({"n": 0}).update(C.n, C.n + 1)
    (template << {}).run(1, checkpoint=tmp_path)
    assert (template << {}).run(1, n_epochs=3, checkpoint=tmp_path).config["n"] == 6


def test_users_own_objects_are_resumed_only_with_trust(tmp_path):
    template = Dataset(2).p.init_variable("v", 1j).update(V.v, V.v * 2)
    (template << {}).run(1, checkpoint=tmp_path)
    with pytest.raises(UntrustedFileError):
        (template << {}).run(1, n_epochs=2, checkpoint=tmp_path)
    assert (template << {}).run(1, n_epochs=2, checkpoint=tmp_path, trust=True).v("v") == 16j


def test_only_run_takes_a_checkpoint(tmp_path):
    with pytest.raises(TypeError, match="Checkpoints need"):
        Dataset(2).p.gen_batch(1, checkpoint=tmp_path)


class Scaled(keras.layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, inputs):
        return inputs * self.factor


def edited(folder, y=0, action=1, layer=1, loss=1, swap=False, weights=1, default=1, config=1, **options):
    class Shifting(Batch):
        @action_decorator
        def shift(self):
            self.x = self.x + action
            return self

    def network():
        inputs = keras.Input((3,))
        sides = [keras.layers.Dense(1)(inputs), Scaled(layer)(keras.layers.Dense(1)(inputs))]
        return keras.Model(inputs, keras.layers.Subtract()(sides[::-1] if swap else sides))

    dataset = Dataset.from_arrays(batch_class=Shifting, x=np.ones((8, 3)), y=np.arange(8) + y)
    pipeline = dataset.pipeline({"k": config, "unread": np.random.default_rng().random()}).init_variable("v", default)
    pipeline = pipeline.shift().update(B.x, B.x * V.v * C.k)
    pipeline = pipeline.init_model("net", network, config={"loss": lambda y, p: (y - p) ** 2 * loss})
    return pipeline.train_model("net", B.x, B.y, sample_weight=B.y * weights).run(4, checkpoint=folder, **options)


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    edited(path := tmp_path_factory.mktemp("unedited"))
    return path


@pytest.mark.parametrize("edit", ["y", "action", "layer", "loss", "swap", "weights", "default", "config"])
def test_any_edit_that_decides_the_results_is_refused(unedited, edit):
    edited(unedited)
    with pytest.raises(ValueError, match="of another run"):
        edited(unedited, **{edit: 2})


def test_a_harmless_edit_resumes_with_the_version_that_the_error_gives(tmp_path):
    edited(tmp_path)
    with pytest.raises(ValueError, match="differs in the batch class") as caught:
        edited(tmp_path, action=1.0)
    version = re.search(r"checkpoint_version='(\w+)'", str(caught.value))[1]
    for epochs in (2, 3):
        resumed = edited(tmp_path, action=1.0, n_epochs=epochs, checkpoint_version=version)
        assert int(resumed.m("net").optimizer.iterations) == 2 * epochs


def test_a_changed_file_or_imported_model_is_refused(tmp_path):
    def run(value, teacher):
        np.save(tmp_path / "x.npy", np.full((4, 3), value))
        pipeline = Dataset(4).p.load(tmp_path / "x.npy", dst="x").import_model("teacher", teacher.m("net"))
        pipeline = pipeline.predict_model("teacher", B.x, save_to=B.y) + training(pipeline.dataset)
        pipeline.run(2, checkpoint=tmp_path / "run")

    teacher, other = (training(table()).run(50, seed=seed) for seed in (0, 1))
    run(1, teacher), run(1, teacher)
    for edit, message in [((2, teacher), "the file .*x.npy"), ((1, other), "the model 'teacher'")]:
        with pytest.raises(ValueError, match=f"differs in {message}"):
            run(*edit)


def recurrent():
    return keras.Sequential([keras.Input((None, 3), 5), keras.layers.LSTM(2, stateful=True), keras.layers.Dense(1)])


def pooled():
    return keras.Sequential([keras.Input((None, 3)), keras.layers.GaussianNoise(1), keras.layers.GRU(1)])


def freezing(pipeline):
    return pipeline.every(lambda step, net: setattr(net.model.layers[0], "trainable", step % 16 != 8), I(), M("net"))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: p.update(B.x, B.x[:, None]) + training(p.dataset, recurrent),
        lambda p: p.update(B.x, F(np.repeat)(B.x[:, None], R("integers", 1, 14), 1)) + training(p.dataset, pooled),
        lambda p: freezing(training(p.dataset, noisy)),
    ],
    ids=["stateful", "many shapes", "frozen midway"],
)
def test_all_state_is_resumed(tmp_path, make):
    for epochs in (1, 3):
        resumed = make(table(40).p).run(5, shuffle=0, n_epochs=epochs, checkpoint=tmp_path)
    assert_same(state_of(resumed.m("net")), state_of(make(table(40).p).run(5, shuffle=0, n_epochs=3).m("net")))


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-900] + bytes(100) + content[-800:]])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, left_alone, damage):
    job().run(10, shuffle=0, n_epochs=4, checkpoint=tmp_path, checkpoint_every=5)
    latest = max(tmp_path.glob("*.checkpoint"))
    latest.write_bytes(damage(latest.read_bytes()))
    with pytest.warns(UserWarning, match=f"{latest.name}.*goes on from"):
        assert_same(outcome(job().run(10, shuffle=0, n_epochs=6, checkpoint=tmp_path)), left_alone)
    for each in tmp_path.glob("*.checkpoint"):
        each.write_bytes(b"")
    with pytest.raises(FileFormatError, match="empty"):
        job().run(10, shuffle=0, n_epochs=6, checkpoint=tmp_path)


def test_a_file_that_a_step_reads_counts_and_one_that_it_writes_does_not(tmp_path):
    scale, log = tmp_path / "scale.txt", tmp_path / "log.txt"
    scale.write_text("2")
    log.write_text("start")

    def scaled(x):
        log.write_text(str(time.time()))
        return x * np.loadtxt(scale, np.float32)

    def run(n_epochs):
        dataset = table(20)
        pipeline = dataset.p.call(scaled, B.x, save_to=B.x) + training(dataset, linear, {})
        return pipeline.run(10, n_epochs=n_epochs, checkpoint=tmp_path / "run")

    run(1)
    log.write_text("stopped")
    assert len(run(2).v("loss")) == 4
    scale.write_text("3")
    with pytest.raises(ValueError, match=r"the file .*scale\.txt"):
        run(3)


@pytest.mark.parametrize("change", ["edited", "added"])
def test_a_file_whose_path_is_computed_counts(tmp_path, change):
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text("2")

    def scaled(x, step):
        return x * np.loadtxt(tmp_path / f"{min(step, 2)}.txt", np.float32) * len(glob.glob(f"{tmp_path}/*.txt"))  # noqa: PTH207

    def run(n_epochs):
        dataset = table(20)
        pipeline = dataset.p.call(scaled, B.x, I(), save_to=B.x) + training(dataset, linear, {})
        return pipeline.run(10, n_epochs=n_epochs, checkpoint=tmp_path / "run")

    run(1)
    (tmp_path / "notes.md").write_text("unrelated")
    assert len(run(2).v("loss")) == 4
    (tmp_path / ("1.txt" if change == "edited" else "3.txt")).write_text("3")
    with pytest.raises(ValueError, match=r"the file .*1\.txt" if change == "edited" else r"the file .*\*\.txt"):
        run(3)


@pytest.mark.parametrize("reader", ["a library in C", "a worker"])
def test_a_computed_path_counts_where_python_cannot_see_it_opened(tmp_path, reader):
    def write(number, factor):
        (tmp_path / f"part_{number}.txt").write_text(str(factor))
        with h5py.File(tmp_path / f"part_{number}.h5", "w") as file:
            file["factor"] = np.float32(factor)

    prefix = f"{tmp_path}/part_"

    def in_c(x):
        with h5py.File(f"{prefix}{len(x) % 2}.h5") as file:
            return x * file["factor"][()]

    def in_python(x):
        return x * np.loadtxt(f"{prefix}{len(x) % 2}.txt", np.float32)

    def run(n_epochs):
        dataset = table(20)
        read, options = (in_python, {"prefetch": 1, "target": "processes"}) if reader == "a worker" else (in_c, {})
        pipeline = dataset.p.call(read, B.x, save_to=B.x) + training(dataset, linear, {})
        return pipeline.run(10, n_epochs=n_epochs, checkpoint=tmp_path / "run", **options)

    write(0, 2)
    run(1)
    (tmp_path / "notes.md").write_text("unrelated")
    assert len(run(2).v("loss")) == 4
    write(0, 3)
    with pytest.raises(ValueError, match=r"the file .*part_0"):
        run(3)


def test_one_whole_path_does_not_bring_in_its_neighbours(tmp_path):
    for name in ("a.h5", "b.h5"):
        (tmp_path / name).write_text("data")

    def files_of(path):
        found = paths_in([Fingerprint(lambda: h5py.File(path))])
        return sorted(os.path.basename(each) for each in filter(os.path.isfile, found))  # noqa: PTH119

    assert files_of(f"{tmp_path}/a.h5") == ["a.h5"]
    assert files_of(f"{tmp_path}/{{}}.h5") == files_of(tmp_path) == ["a.h5", "b.h5"]


@pytest.mark.parametrize("name", [lambda n: f"{n}.h5", lambda n: f"scan_{n}.h5", "{}.h5".format])
def test_a_computed_name_in_the_working_folder_counts(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for each in (name(1), "notes.md"):
        (tmp_path / each).write_text("data")
    found = paths_in([Fingerprint(lambda n: h5py.File(name(n)))])
    assert list(filter(os.path.isfile, found)) == [str(tmp_path / name(1))]


class Shaped(keras.layers.Layer):
    def __init__(self, factor=1.0, function=keras.ops.sin):
        super().__init__()
        self._factor, self.function = factor, function

    def call(self, x):
        return self.function(x) * self._factor


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Shaped, lambda: Shaped(factor=2.0)),
        (Shaped, lambda: Shaped(function=keras.ops.cos)),
        (lambda: keras.layers.Lambda(keras.ops.abs), lambda: keras.layers.Lambda(keras.ops.square)),
    ],
)
def test_what_a_layer_holds_is_compared(tmp_path, before, after):
    def run(layer, n_epochs):
        return training(table(20), lambda: dense(1, layer()), {}).run(10, n_epochs=n_epochs, checkpoint=tmp_path)

    run(before, 1)
    assert len(run(before, 2).v("loss")) == 4
    with pytest.raises(ValueError, match="another run"):
        run(after, 3)


def test_a_checkpoint_whose_dice_loss_was_given_logits_is_refused(tmp_path):
    def run(n_epochs):
        dataset = Dataset.from_arrays(x=np.ones((4, 3)), y=np.ones(4))
        return training(dataset, linear, {"loss": "dice"}).run(2, n_epochs=n_epochs, checkpoint=tmp_path)

    run(1)
    assert len(run(2).v("loss")) == 4
    edit_document(max(tmp_path.glob("*.checkpoint")), "the turning of logits into", "as in version 1/")
    with pytest.raises(ValueError, match="logits into probabilities"):
        run(3)
