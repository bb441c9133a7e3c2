import importlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from batchflow_lite import B, Dataset, NumpySampler, Pipeline
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.research import Domain, Research
from tests.support import ROOT

pytestmark = pytest.mark.timeout(120)


def draw(config):
    return {"own": np.random.default_rng(config["seed"]).random(), "global": np.random.random()}  # noqa: NPY002


def test_results_depend_on_the_config_alone():
    columns = ["a", "b", "seed", "own", "global"]
    serial = Research(draw, Domain(a=[1, 2], b=["x", "y"])).run()[columns]
    other = Research(draw, Domain(b=["y", "x"], a=[2, 1, 3])).run(workers=2)
    assert serial.equals(other[other.a < 3].sort_values(["a", "b"]).reset_index()[columns])
    assert serial.own.nunique() == serial["global"].nunique() == 4
    assert not set(Research(draw, Domain(a=1, b="x"), seed=1).run().seed) & set(serial.seed)


def test_a_trial_that_raises_hangs_or_dies_is_recorded_and_the_rest_go_on(tmp_path):
    def trial(config):
        if config["does"] == "hang":
            time.sleep(600)
        if config["does"] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return {"count": 1 // (config["does"] != "raise"), "good": True, "curve": np.arange(3), "all": {"of": 0.5}}

    research = Research(trial, Domain(does=["hang", "work", "die", "raise", "rest"]), tmp_path)
    with pytest.warns(UserWarning, match="3 of 5 trials failed"):
        results = research.run(workers=2, time_limit=2)
    assert [str(each).partition(":")[0] for each in results.error[[0, 2, 3]]] == [
        "TimeoutError",
        "WorkerError",
        "ZeroDivisionError",
    ]
    assert results.error[[1, 4]].isna().all()
    assert [str(results[name].dtype) for name in ("count", "good", "all/of")] == ["Int64", "boolean", "float64"]
    assert results.curve[1].tolist() == [0, 1, 2]
    assert "in trial" in research.failures[3]


def test_a_rerun_skips_what_succeeded(tmp_path):
    calls = []

    def trial(config):
        calls.append(config["a"])
        return {"b": 1 / (tmp_path / str(config["a"])).exists()}

    (tmp_path / "1").touch()
    with pytest.warns(UserWarning, match="1 of 2"):
        Research(trial, Domain(a=[1, 2]), tmp_path).run()
    (tmp_path / "2").touch(), (tmp_path / "3").touch()
    assert Research(trial, Domain(a=[3, 2, 1]), tmp_path).run().b.tolist() == [1, 1, 1]
    assert calls == [1, 2, 3, 2]


def test_a_changed_trial_is_refused_unless_it_is_given_the_old_version(tmp_path):
    first, second = (lambda config: {"b": 1}), (lambda config: {"b": 2})
    Research(first, Domain(a=1), tmp_path).run()
    with pytest.raises(ValueError, match=f"different trial function.*version='{fingerprint(first)}'"):
        Research(second, Domain(a=[1, 2]), tmp_path).run()
    assert Research(second, Domain(a=[1, 2]), tmp_path, version=fingerprint(first)).run().b.tolist() == [1, 2]


def fingerprint_of(source):
    names = {"__name__": "__main__", "np": np, "B": B, "Dataset": Dataset, "Pipeline": Pipeline}
    exec(source, names)
    return fingerprint(names["trial"])


SOURCE = """
EPOCHS, LOG = 3, []
SETTINGS = {"rate": 0.1}
DATA = Dataset.from_arrays(x=np.arange(5))
TEMPLATE = Pipeline().update(B.x, B.x * 7)
class Helper:
    def value(self):
        return 11
def helper():
    return Helper().value() + 13
def trial(config):
    LOG.append(1)
    return {"a": helper() * EPOCHS * SETTINGS["rate"] * len((DATA >> TEMPLATE).collect(B.x))}
"""


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("def trial", "# a remark\n\n\ndef trial", False),
        ("[]", "[1]", False),
        *[(old, "4", True) for old in ("3", "0.1", "5", "7", "11", "13")],
    ],
)
def test_the_fingerprint_covers_what_the_trial_uses(old, new, differs):
    assert (fingerprint_of(SOURCE) != fingerprint_of(SOURCE.replace(old, new, 1))) == differs


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("S = Dataset(10).split(0.@)", "len(S.train)"),
        ("S = Dataset(10).cv_split(n_splits=@)", "len(S.cv(0).test)"),
        ("S = {'k': @}", "config.update(S)"),
        ("S = {'k': @}", "config['s'] = S['k']"),
        ("S = [@]", "for each in S: config.add(each)"),
        ("import argparse; S = argparse.Namespace(k=@)", "S.k"),
        ("import functools; S = functools.cache(lambda: @)", "S()"),
        ("from batchflow_lite import NumpySampler; S = NumpySampler('uniform', high=@)", "S.sample(1)"),
        ("from sklearn.linear_model import Ridge; S = Ridge(@)", "S.alpha"),
        ("import datetime; S = datetime.date(2000, @, 1)", "S.month"),
        ("S = np.random.default_rng(@)", "S.random()"),
        ("class S: _k = @", "S._k"),
        ("class S: _k = staticmethod(lambda: @)", "S._k()"),
        ("S = @", "class Inner: k = S"),
    ],
)
def test_the_fingerprint_follows_settings_of_every_kind(given, used):
    source = f"{given}\ndef trial(config):\n    {used}"
    first, same, other = (fingerprint_of(source.replace("@", each)) for each in "223")
    assert first == same != other


def defined(source):
    names = {"__name__": "__main__", "np": np}
    exec(source, names)
    return names["trial"]


@pytest.mark.parametrize(
    "source",
    [
        "S = @\ndef trial(config):\n global S\n S = S + 0\n return {'r': S}",
        "S = [@]\ndef trial(config):\n S.append(0)\n return {'r': S[0]}",
        "import collections\nS = collections.deque([@])\ndef trial(config): return {'r': S[0]}",
        "class S: _held = {'k': @}\ndef trial(config): return {'r': S._held['k']}",
        "import pandas\nS = pandas.Series([0], [@])\ndef trial(config): return {'r': S.index[0]}",
        "S = np.ma.masked_equal([2, 3], 5 - @)\ndef trial(config): return {'r': S.sum()}",
        "import tensorflow as tf\nS = tf.Variable(@)\ndef trial(config): return {'r': S.numpy()}",
        "def trial(config):\n import inner_settings\n return {'r': inner_settings.VALUE}",
        "import importlib\ndef trial(config): return {'r': importlib.import_module('inner_settings').VALUE}",
        "def trial(config): return {'r': np.load('value' + '.npy')}",
        "import pyarrow.parquet as pq\ndef trial(config): return {'r': pq.read_table('v.parquet')[0][0].as_py()}",
        "import os\ndef trial(config): return {'r': len(os.listdir('folder'))}",
    ],
)
def test_results_from_before_an_edit_are_refused_and_others_are_kept(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(value, keys):
        (tmp_path / "inner_settings.py").write_text(f"VALUE = {value}")
        sys.modules.pop("inner_settings", None)
        np.save("value.npy", value)
        pd.DataFrame({"v": [value]}).to_parquet("v.parquet")
        for number in range(value):
            (tmp_path / "folder" / str(number)).mkdir(parents=True, exist_ok=True)
        return Research(defined(source.replace("@", str(value))), Domain(k=keys), "sweep").run().r.tolist()

    assert run(2, [1]) == [2]
    assert run(2, [1, 2]) == [2, 2]
    with pytest.raises(ValueError, match="pass version="):
        run(3, [1, 2, 3])


def test_a_trials_own_cache_and_output_files_are_no_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = defined(
        "CACHE = {}\ndef trial(config):\n np.save('last.npy', config['a'])\n"
        " return {'r': CACHE.setdefault(config['a'], 2 * np.load('last.npy'))}"
    )
    for count in (2, 3, 3):
        assert Research(trial, Domain(a=range(count)), "sweep").run().r.tolist() == [0, 2, 4][:count]


def test_what_cannot_be_compared_counts_as_changed(tmp_path):
    trial = defined(
        "import sqlite3\nDB = sqlite3.connect(':memory:')\ndef trial(config): return {'r': DB.total_changes}"
    )
    Research(trial, Domain(a=1), tmp_path).run()
    with pytest.raises(ValueError, match="a Connection, which cannot be compared.*version="):
        Research(trial, Domain(a=1), tmp_path).run()


def test_what_has_no_seed_takes_one_from_the_trial():
    def trial(config):
        order = Dataset(50).p.next_batch(50, shuffle=True).indices
        return {"order": str(order), "point": NumpySampler("uniform").sample(1).item()}

    first, second = (Research(trial, Domain(a=[1, 2])).run()[["order", "point"]] for _ in range(2))
    assert first.equals(second)
    assert first.nunique().tolist() == [2, 2]


def test_a_trial_cannot_change_the_lists_of_another():
    def trial(config):
        config["units"].append(1)
        return {"count": len(config["units"])}

    results = Research(trial, Domain(units=[[8]], a=[1, 2])).run()
    assert results[["units", "count"]].to_numpy().tolist() == [[[8], 2]] * 2


def test_workers_see_a_setting_changed_in_a_module(tmp_path, monkeypatch):
    (tmp_path / "scaled_helper.py").write_text("SCALE = 1\ndef scale(): return SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("scaled_helper")
    helper.SCALE = 5
    assert Research(lambda _: {"s": helper.scale()}, Domain(a=[1, 2])).run(workers=2).s.tolist() == [5, 5]


KILLED = """
import os, signal, sys, time
from batchflow_lite.research import Domain, Research
def trial(config):
    if config["a"] == 4 and not os.path.exists("killed"):
        time.sleep(1)
        open("killed", "w").close()
        os.kill(os.getppid(), signal.SIGKILL)
    if config["a"] >= 4 and not os.path.exists("again"):
        time.sleep(60)
    print(config["a"], file=open("done", "a"), flush=True)
    return {"b": config["a"] ** 2}
print(Research(trial, Domain(a=range(8)), "sweep").run(workers=2).b.tolist())
"""


def test_a_sweep_killed_halfway_finishes_without_repeating_a_trial(tmp_path):
    def run():
        return subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, capture_output=True, text=True, check=False)

    assert run().returncode == -signal.SIGKILL
    (tmp_path / "again").touch()
    assert run().stdout == f"{[a**2 for a in range(8)]}\n"
    assert sorted((tmp_path / "done").read_text().split()) == list("01234567")


@pytest.mark.parametrize(
    ("results", "message"),
    [(0.5, "must return a dict"), ({"a": 2}, "cannot be called 'a'"), ({"m": len}, "'m' holds")],
)
def test_bad_results(results, message):
    with pytest.warns(UserWarning, match=message):
        Research(lambda config: results, Domain(a=1)).run()


def test_the_plot_has_a_line_of_means_for_each_value():
    research = Research(lambda c: {"score": c["a"] * c["b"] + c["fold"]}, Domain(a=[1, 2], b=[1, 3], fold=[0, 2]))
    research.run()
    (axes,) = research.plot().axes
    assert {line.get_label(): line.get_ydata().tolist() for line in axes.lines} == {"b = 1": [2, 3], "b = 3": [4, 7]}


def test_results_of_version_1_load(tmp_path):
    folder = shutil.copytree(ROOT / "tests/files/version_1_research", tmp_path / "sweep")
    results = Research(print, Domain(units=8, rate=0.5), folder, version="1").run()
    assert (results.score[0], results.curve[0].tolist()) == (4.0, [0, 1])


def test_a_file_that_a_library_in_c_opens_by_a_computed_path_counts(tmp_path):
    def write(score):
        with h5py.File(tmp_path / "1.h5", "w") as file:
            file["score"] = score

    def trial(config):
        with h5py.File(f"{config['folder']}/{config['a']}.h5") as file:
            return {"score": file["score"][()]}

    def run():
        return Research(trial, Domain(folder=[str(tmp_path)], a=[1]), path=tmp_path / "sweep").run()

    write(5)
    assert [list(run().score) for _ in range(3)] == [[5]] * 3
    write(6)
    with pytest.raises(ValueError, match=r"1\.h5"):
        run()


def test_a_file_that_a_trial_looked_for_counts_once_it_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def trial(config):
        return {"score": config["a"] + Path("extra.txt").exists()}

    for _ in range(2):
        assert list(Research(trial, Domain(a=[1]), path="sweep").run().score) == [1]
    Path("extra.txt").write_text("more")
    with pytest.raises(ValueError, match=r"extra\.txt"):
        Research(trial, Domain(a=[1]), path="sweep").run()
