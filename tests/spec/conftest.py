import pickle
from pathlib import Path

import numpy as np
import pytest

BASE = """\
model:
  - input: x
  - dense: 1
    name: y
train:
  data:
    - pickle: data.pkl
  epochs: 2
  weights: best.w
  log: log
validate:
  data:
    - pickle: data.pkl
  weights: best.w
evaluate:
  data:
    - pickle: data.pkl
  weights: best.w
  destination: out.pkl
loss:
  - target: y
    name: mean_squared_error
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The arrays of `data.pkl`, in a working folder of its own."""
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=(70, 3))
    arrays = {"x": x, "y": x.sum(1).astype(np.float32)}
    Path("data.pkl").write_bytes(pickle.dumps(arrays))
    return arrays


@pytest.fixture
def write(data):
    """Write `job.yml`: a small job, with pairs of old and new text."""

    def write(*changes, text=BASE, name="job.yml"):
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new, 1)
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        return name

    return write
