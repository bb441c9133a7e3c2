"""A worker process gives the caller's result, or the run is refused with the name of what differs."""

import importlib
import sys

import numpy as np
import pytest

from batchflow_lite import B, Dataset
from batchflow_lite.research import Domain, Research

ACTIONS = """
import os
import numpy as np
import worker_settings
from batchflow_lite import Batch, action

_OFFSETS = np.zeros(2)

class Adding(Batch):
    table = {"amount": 0}

    @action
    def add(self):
        self.x = self.x + _OFFSETS[1] + self.table["amount"] + worker_settings.total()
        return self
"""
SETTINGS = """
import threading, types
OPTIONS, LOCK = types.SimpleNamespace(amount=0), threading.Lock()
def extra():
    return 0
def total():
    with LOCK:
        return OPTIONS.amount + extra()
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in {"worker_actions": ACTIONS, "worker_settings": SETTINGS}.items():
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module("worker_actions"), importlib.import_module("worker_settings")


def adding(actions):
    return Dataset.from_arrays(batch_class=actions.Adding, x=np.zeros(3)).p.add()


def test_workers_get_whatever_the_code_reads_in_the_users_modules(modules):
    actions, settings = modules
    actions._OFFSETS[1], actions.Adding.table["amount"], settings.OPTIONS.amount = 1, 20, 300
    settings.extra = lambda: 4000
    assert adding(actions).collect(B.x, 1, target="processes").tolist() == [4321] * 3


@pytest.mark.parametrize("target", ["threads", "processes"])
def test_a_setting_that_changes_between_epochs_is_followed(modules, target):
    actions, settings = modules
    pipeline = adding(actions).every(lambda: setattr(settings.OPTIONS, "amount", settings.OPTIONS.amount + 1))
    assert [each.x[0] for each in pipeline.gen_batch(3, n_epochs=3, prefetch=2, target=target)] == [0, 1, 2]


def test_what_cannot_be_sent_is_named(modules):
    actions, settings = modules
    settings.OPTIONS = (each for each in ())
    with pytest.raises(TypeError, match="uses worker_settings.OPTIONS, which cannot be sent"):
        adding(actions).run(1, target="processes")


def test_a_file_that_was_edited_since_its_import_is_named(modules, tmp_path):
    (tmp_path / "worker_settings.py").write_text(SETTINGS.replace("return 0", "return 10"))
    with pytest.raises(RuntimeError, match="extra has been edited"):
        adding(modules[0]).run(1, target="processes")


def test_workers_get_the_global_settings_of_keras():
    import keras

    def trial(config):
        import keras

        return {"dtype": keras.layers.Dense(1).compute_dtype}

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert Research(trial, Domain(a=1)).run(target="processes").dtype[0] == "bfloat16"
    finally:
        keras.config.set_dtype_policy("float32")
