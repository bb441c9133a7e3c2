"""Kur's `text` supplier."""

from pathlib import Path

import numpy as np
import pytest

from batchflow_lite import SpecError
from batchflow_lite.spec import Job

JOB = """
model: [input: question, recurrent: {size: 4}, parallel: {apply: [dense: 3]}, activation: softmax, output: answer]
loss: [{target: answer, name: categorical_crossentropy}]
train:
  epochs: 2
  provider: {sort_by: question_length}
  data:
    - text:
        path: lines.jsonl
        seq_len: 3
        vocabs: {question: [0, 1], answer: [a, A, end]}
        padding: {question: left}
        pad_with: {answer: end}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yml").write_text(JOB)
    Path("lines.jsonl").write_text('{"question": "10", "answer": ["A"]}\n\n{"question": "", "answer": "aA"}\n')


def test_sequences_become_padded_one_hot_rows_that_train():
    job = Job("job.yml", seed=0, quiet=True)
    data = job.datasets("train")["default"]
    assert data.question.tolist() == [[[0, 0]] * 3, [[0, 0], [0, 1], [1, 0]]]
    assert data.answer.tolist() == np.eye(3)[[[0, 1, 2], [1, 2, 2]]].tolist()
    first, second = job.train()["training_loss_total"]
    assert second < first


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("lines.jsonl", '"aA"', '"ab"', "line 3: The vocabulary of 'answer' lacks 'b'"),
        ("lines.jsonl", '"10"', '"1010"', "line 1: 'question' has 4 symbols"),
        ("lines.jsonl", '"10"', "null", "line 1: Expected a string or a list"),
        ("lines.jsonl", "\n\n", "\n[\n", "line 2: Expected a JSON object"),
        ("job.yml", "answer: end", "answer: stop", "line 13: Expected a symbol"),
        ("job.yml", "[0, 1]", "[0, 0]", "line 11: Expected a list of different symbols"),
    ],
)
def test_mistakes_are_given_with_their_line(file, old, new, message):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(SpecError, match=message):
        Job("job.yml", quiet=True).datasets("train")
