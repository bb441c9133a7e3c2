import argparse
import collections
import dataclasses
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from batchflow_lite.fingerprint import fingerprint

SCRIPT = """
import csv, sys
from scipy.stats import expon
from sklearn.feature_extraction.text import CountVectorizer
from batchflow_lite import B, Pipeline
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.pipeline.serialization import fingerprints

words = CountVectorizer(stop_words=["the"]).fit(["the red fox", "the hen"])
log = open(sys.argv[1], "a+")
rows = csv.writer(log)

def step(x, kept):
    rows.writerow([x])
    print(x, file=log)
    return expon.cdf(words.transform(x).sum())

print(fingerprint(Pipeline().call(step, B.x, set("abcdefgh"), save_to=B.x)))
"""


def test_an_unchanged_script_has_one_fingerprint_in_every_process(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "log.csv"]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second


@dataclasses.dataclass
class Settings:
    size: int = 1

    def doubled(self):
        return 2 * self.size


def using(value):
    return lambda: [value]


def with_attribute(owner, value):
    owner.extra = value
    return owner


def adding(value):
    return lambda x: value.add(x)


def calling(value):
    return lambda: value.doubled()


def scaling(arguments, options):
    return lambda x: x * arguments.scale + options["shift"]


@pytest.mark.parametrize(
    "make",
    [
        lambda k: adding(pd.Series([k])),
        lambda k: calling(Settings(k)),
        lambda k: using(with_attribute(Settings(), k)),
        lambda k: with_attribute(lambda: 0, k),
        lambda k: using(collections.defaultdict(lambda: k)),
        lambda k: using([np.var, pd.Series.var][k]),
        lambda k: using(np.random.RandomState(k).rand),
        lambda k: scaling(argparse.Namespace(scale=k), {"shift": 0}),
        lambda k: scaling(argparse.Namespace(scale=0), {"shift": k}),
    ],
)
def test_what_decides_the_result_counts(make):
    assert fingerprint(make(0)) == fingerprint(make(0)) != fingerprint(make(1))


@pytest.mark.parametrize(
    "make",
    [lambda k: adding({k}), lambda k: scaling(argparse.Namespace(scale=2, epochs=k), {"shift": 1, "epochs": k})],
)
def test_a_log_and_settings_that_are_not_read_do_not_count(make):
    assert fingerprint(make(0)) == fingerprint(make(1))


def test_an_environment_variable_counts_if_the_code_asks_for_it(monkeypatch):
    def rate():
        return os.getenv("TRIAL_RATE")

    before = fingerprint(rate)
    monkeypatch.setenv("JOB_NUMBER", "7")
    assert fingerprint(rate) == before
    monkeypatch.setenv("TRIAL_RATE", "0.1")
    assert fingerprint(rate) != before
