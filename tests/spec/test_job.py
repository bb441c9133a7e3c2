import json
import pickle
import signal
import struct
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import B, SpecError, load, save
from batchflow_lite.cli.command import main
from batchflow_lite.spec import Job, load_column
from batchflow_lite.spec.weights import Weights
from batchflow_lite.storage.idx import encode_idx
from tests.support import ROOT, assert_close, assert_same

BRANCHED = """
model:
  - input: x
  - dense: 4
    name: shared
  - dense: 1
    name: y
  - dense: 3
    inputs: shared
  - activation: softmax
    name: labels
train:
  data: [pickle: data.pkl, numpy_dict: labels.npy]
  provider: {batch_size: 16, randomize: no}
  optimizer: {name: sgd, learning_rate: 0.1, momentum: 0.5, decay: 0.1, clip: {norm: 1}}
  stop_when: {epochs: 2}
  log: {path: log}
  weights: {last: last.w}
test:
  data: [pickle: data.pkl, numpy_dict: labels.npy]
loss:
  - {target: y, name: mean_squared_error, weight: 0.25}
  - {target: labels, name: categorical_crossentropy}
"""


def test_a_branched_model_with_two_outputs_trains_as_keras_does(write, data):
    labels = np.eye(3)[data["x"].argmax(1)]
    np.save("labels.npy", {"labels": labels})
    job = Job(write(text=BRANCHED), seed=0, quiet=True)
    job.pipeline("train")
    twin = keras.models.clone_model(job.model.model)
    twin.set_weights(job.model.get_weights())
    rate = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.1)
    losses, weights = {"y": "mse", "labels": "categorical_crossentropy"}, {"y": 0.25, "labels": 1.0}
    twin.compile(keras.optimizers.SGD(rate, 0.5, global_clipnorm=1), losses, weights)
    feeds = {"x": data["x"]}, {"y": data["y"], "labels": labels}
    history = twin.fit(*feeds, batch_size=16, epochs=2, shuffle=False, verbose=0).history

    job.train()
    assert_close(job.model.get_weights(), twin.get_weights())
    total, y, classes = (load_column("log", f"training_loss_{name}") for name in ("total", "y", "labels"))
    assert_close(total, history["loss"])
    assert_close(total, 0.25 * y + classes)
    assert Job("job.yml", quiet=True).test()["total"] == pytest.approx(twin.evaluate(*feeds, verbose=0)[0], rel=1e-5)


CONVOLUTIONAL = """
settings:
  cnn: {kernels: [4, 6], size: [3, 3]}
  digits: &digits {mnist: {images: images.idx, labels: {path: labels.idx}}}
model:
  - input: images
  - for:
      range: "{{ cnn.kernels | length }}"
      iterate:
        - convolution: {kernels: "{{ cnn.kernels[index] }}", size: "{{ cnn.size }}"}
        - activation: relu
        - pool: {size: [2, 2], strides: 2}
  - flatten
  - dense: 10
  - activation: softmax
    name: labels
train:
  data: [*digits]
  epochs: 25
  optimizer: {learning_rate: 1e-2}
  weights: digits.w
evaluate: {data: [*digits], weights: digits.w, hooks: [mnist], destination: out.csv}
loss: [{target: labels, name: categorical_crossentropy}]
"""


def test_a_convolutional_model_with_for_and_settings(write, capsys):
    from sklearn.datasets import load_digits

    digits = load_digits()
    Path("images.idx").write_bytes(encode_idx((digits.images[:320] * 15).astype(np.uint8)))
    Path("labels.idx").write_bytes(encode_idx(digits.target[:320].astype(np.uint8)))
    write(text=CONVOLUTIONAL)
    assert [main([command, "job.yml", "--seed", "0"]) for command in ("build", "train", "evaluate")] == [0, 0, 0]
    output, messages = capsys.readouterr()
    assert "(None, 4, 4, 6)" in output
    assert float(output.split()[-1].rstrip("%")) > 90
    assert "Epoch 25/25: 100%" in messages
    assert "loss=" in messages
    assert len(Path("out.csv").read_text().splitlines()) == 321


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (
            [4],
            "embedding: {vocab_size: 9, size: 3}, recurrent: {size: 2, sequence: no}",
            lambda: [layers.Embedding(9, 3), layers.GRU(2, "relu")],
        ),
        (
            [4, 2],
            "recurrent: {size: 3, type: lstm, bidirectional: yes}",
            lambda: [layers.Bidirectional(layers.LSTM(3, "relu", return_sequences=True), "ave")],
        ),
        (
            [4],
            "expand: -1, convolution: {kernels: 2, size: 3, border: valid, activation: tanh}",
            lambda: [layers.Reshape((4, 1)), layers.Conv1D(2, 3, activation="tanh")],
        ),
        (
            [4, 2],
            "pool: {size: 2, type: average}, transpose: [1, 0]",
            lambda: [layers.AveragePooling1D(2, 1), layers.Permute((2, 1))],
        ),
        (
            [1, 3],
            "squeeze: 0, repeat: 2, parallel: {apply: [dense: 5]}",
            lambda: [layers.Flatten(), layers.RepeatVector(2), layers.Dense(5)],
        ),
        (
            [3],
            "dense: [4, 2], batch_normalization, dropout: 0.5",
            lambda: [layers.Dense(4), layers.Dense(2), layers.BatchNormalization()],
        ),
        ([3], "{dense: 3, name: d}, reuse: d", lambda: [shared := layers.Dense(3), shared]),
    ],
)
def test_layers_equal_their_keras_forms(write, shape, text, expected):
    ours = Job(write(text=f"model: [{{input: {{shape: {shape}}}, name: x}}, {text}, output: y]")).model.model
    outputs = inputs = keras.Input(shape)
    for layer in expected():
        outputs = layer(outputs)
    theirs = keras.Model(inputs, outputs)
    theirs.set_weights(ours.get_weights())
    x = np.random.default_rng(0).integers(9, size=(2, *shape)).astype("float32")
    assert_close(ours({"x": x})["y"], theirs(x))


def test_every_supplier_gives_the_same_data(write, data):
    x, y = data["x"][:, 0], data["y"].astype(float)
    np.savez("a.npz", x=x, y=y)
    Path("a.csv").write_text("x;note;y\n" + "".join(f"{a};hi;{b}\n" for a, b in zip(x, y, strict=True)))
    Path("bare.csv").write_text("".join(f"{a},{b}\n" for a, b in zip(x, y, strict=True)))
    Path("a.jsonl").write_text("".join(json.dumps({"x": [a], "y": b}) + "\n" for a, b in zip(x, y, strict=True)))
    suppliers = ["numpy_dict: a.npz", "csv: a.csv", "csv: {path: a.csv, format: {delimiter: ;}}", "jsonl: a.jsonl"]
    dataset = Job(write("pickle: data.pkl", "\n    - ".join(suppliers))).datasets("train")["default"]
    assert_same(tuple(dataset.data), (np.tile(x, 4)[:, None], np.tile(y, 4)[:, None]))
    bare = write(
        "pickle: data.pkl",
        "csv: {path: bare.csv, header: no}",
        "input: x",
        "input: column_0",
        "name: y",
        "name: column_1",
        "target: y",
        "target: column_1",
    )
    assert_same(Job(bare).datasets("train")["default"].column_1[:, 0], y)


def test_evaluate_keeps_the_order_and_has_truth_only_if_the_data_does(write, data):
    Job(write(), quiet=True).train()
    assert sorted(each.name for each in Path("log").glob("[!.]*")) == [
        f"{part}_loss_{name}" for part in ("training", "validation") for name in ("total", "y")
    ]
    values = load_column("log", "training_loss_total")
    assert Path("log/training_loss_total").read_bytes() == struct.pack(">II2f", 0x0D01, 2, *values)
    assert main(["evaluate", "job.yml"]) == 0
    written, (kernel, bias) = pickle.loads(Path("out.pkl").read_bytes()), Weights.read(Path("best.w")).layers["y"]
    assert_same(written["truth"], {"y": data["y"][:, None]})
    assert_close(written["result"]["y"], data["x"] @ kernel + bias)

    save(Job("job.yml").pipeline("evaluate"), "p.bfl")
    assert_close(load("p.bfl")(x=data["x"]).result["y"], written["result"]["y"])
    Path("data.pkl").write_bytes(pickle.dumps({"x": data["x"]}))
    assert list(Job("job.yml").evaluate()) == ["result"]


def test_a_second_train_goes_on_exactly(write, capsys):
    changes = "weights: best.w", "weights: {initial: last.w, last: last.w}\n  provider: {randomize: no}"
    for _ in range(2):
        Job(write(*changes), seed=0).train()
    assert "Loaded the weights at last.w, from epoch 2." in capsys.readouterr().err
    changes += "last.w, last: last.w", "other.w", "epochs: 2", "epochs: 4", "log: log", "log:"
    at_once = Job(write(*changes), seed=0).train()
    assert_same(load_column("log", "training_loss_total"), at_once["training_loss_total"])
    assert Job(write("epochs: 2", "epochs: {number: 4, mode: total}")).train()["training_loss_total"].shape == (4,)


@pytest.mark.parametrize("validates", [True, False])
def test_worse_weights_never_replace_the_best_even_without_the_log(write, validates):
    changes = ["log: log", "log:", *(() if validates else ("  weights: best.w\nevaluate", "evaluate"))]
    Job(write(*changes, "epochs: 2", "epochs: 9\n  optimizer: {name: sgd, learning_rate: 0.2}"), seed=0).train()
    best = Path("best.w").read_bytes()
    Job(write(*changes, "weights: best.w", "weights:" if validates else "weights: {best: best.w}"), seed=1).train()
    with pytest.raises(SpecError, match="to another model, and would be overwritten"):
        Job(write(*changes, "  - dense: 1", "  - dense: 2\n  - dense: 1")).train()
    assert Path("best.w").read_bytes() == best


def test_new_data_gets_new_best_weights_and_divergence_costs_none(write, data):
    changes = (
        "  weights: best.w\nevaluate",
        "evaluate",
        "weights: best.w",
        "weights: {initial: last.w, last: last.w, best: best.w}",
    )
    sgd = "epochs: 2", "epochs: 9\n  optimizer: {name: sgd, learning_rate: 0.2}"
    Job(write(*changes, *sgd)).train()
    Path("data.pkl").write_bytes(pickle.dumps({"x": data["x"], "y": np.sin(np.arange(70)) - data["y"]}))
    Job("job.yml").train()
    assert (Weights.read(Path("best.w")).layers["y"][0] < 0).all()
    last = Path("last.w").read_bytes()
    assert main(["train", write(*changes, *sgd, "0.2", "1e12")]) == 1
    assert Path("last.w").read_bytes() == last


def test_a_reused_template_shares_its_layers(write):
    text = """
templates: {tower: [dense: 4, activation: tanh]}
model:
  - [{input: {shape: [2]}, name: a}, {tower: , name: left}]
  - [{input: {shape: [2]}, name: b}, {reuse: left, name: right}]
"""
    outputs = Job(write(text=text)).model.model({"a": np.ones((1, 2)), "b": np.ones((1, 2))})
    assert outputs["right"].shape == (1, 4)
    assert_same(*map(np.array, outputs.values()))


def test_any_column_may_be_an_output_and_a_table_of_results_is_replaced(write):
    Path("a.csv").write_text("x,km/h\n1,2\n2,4\n")
    Path("b.csv").write_text("x,km/h\n3,\n4,\n")
    changes = "name: y", "name: km/h", "target: y", "target: km/h", "out.pkl", "out.csv"
    write(*changes, *["pickle: data.pkl", "csv: a.csv"] * 2, "pickle: data.pkl", "csv: b.csv")
    assert [main([command, "job.yml"]) for command in ("train", "evaluate", "evaluate")] == [0, 0, 0]
    assert len(load_column("log", "training_loss_km/h")) == 2
    Path("out.csv").write_text("name,salary\na,1\n")
    assert main(["evaluate", "job.yml"]) == 2


def test_initial_weights_go_by_name_and_frozen_layers_keep_them(write, capsys):
    base = "  - dense: 1", "  - {dense: 4, name: base}\n  - dense: 1"
    Job(write(*base)).train()
    changes = "name: base}", "name: base, freeze: yes}\n  - dense: 2", "weights: best.w", "weights: {initial: best.w}"
    Job(write(*base, *changes, "weights: best.w\nevaluate", "weights: new.w\nevaluate")).train()
    assert "but for these layers, which differ: __dense_0, y" in capsys.readouterr().err
    assert_same(*(Weights.read(Path(name)).layers["base"] for name in ("best.w", "new.w")))


def test_provider_checkpoint_and_hooks(write):
    Path("hooks.py").write_text("""
def note(epoch, losses, to):
    open(to, "a").write(f"{epoch} {'validation_loss_total' in losses};")
def sign(result, truth):
    return {"y": result["y"] > 0}
""")
    options = """epochs: 3
  provider: {batch_size: 8, num_batches: 4, sortagrad: y}
  checkpoint: {path: saved.w, samples: 80}
  hooks: [plot: {loss_per_batch: a.png, throughput_per_time: b.png}, python: {function: "hooks.py:note", to: notes}]"""
    job = Job(write("epochs: 2", options, "destination", "hooks: [python: 'hooks.py:sign']\n  destination"), trust=True)
    assert (np.diff(job.pipeline("train").dataset.y[:, 0]) >= 0).all()
    assert job.train()["training_batches"].tolist() == [4, 8, 12]
    assert Weights.read(Path("saved.w")).state["optimizer"][0] == 10
    assert Path("notes").read_text() == "1 True;2 True;3 True;"
    assert Path("a.png").read_bytes()[:4] == Path("b.png").read_bytes()[:4] == b"\x89PNG"
    assert job.evaluate()["result"]["y"].dtype == bool


def test_endless_training_stops_at_the_elapsed_time(write):
    assert len(Job(write("epochs: 2", "stop_when: {elapsed: {minutes: 0.01}}"), quiet=True).train()["training_loss_y"])


def test_ctrl_c_exits_130_with_the_work_saved_and_no_noise(write, monkeypatch):
    write("epochs: 2", "epochs:", "weights: best.w", "weights: {last: last.w}")
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    command = [sys.executable, "-m", "batchflow_lite", "train", "job.yml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        shown = ""
        while "Epoch 5" not in shown:
            shown += process.stderr.readline() or "Epoch 5, never reached"
        process.send_signal(signal.SIGINT)
        shown += process.stderr.read()
    assert process.returncode == 130
    assert [
        line for line in shown.splitlines() if not line.startswith(("Epoch", "Validating", "Stopped")) and line
    ] == []
    assert Weights.read(Path("last.w")).epoch >= len(load_column("log", "training_loss_total")) >= 4


def test_a_pipeline_is_an_ordinary_one(write):
    pipeline = Job(write(), quiet=True).pipeline("train")
    assert "many batches are read at once" in pipeline.explain()
    assert len(pipeline.run(n_epochs=2).v("losses")) == 6
    assert pipeline.dataset.p.collect(B.y).shape == (70, 1)


def test_weights_of_version_1_load(write, data):
    job = Job(
        write("weights: best.w\n  destination", f"weights: {ROOT / 'tests/files/version_1.weights'}\n  destination")
    )
    assert_close(job.evaluate()["result"]["y"][:, 0], data["y"], 1e-3)


def test_the_last_weights_of_another_model_are_kept(write):
    only_last = (
        "weights: best.w\n  log: log\nvalidate:\n  data:\n    - pickle: data.pkl\n  weights: best.w",
        "weights: {last: last.w}",
    )
    Job(write(*only_last), quiet=True).train()
    kept = Path("last.w").read_bytes()
    with pytest.raises(SpecError, match="last weights at last.w belong to another model"):
        Job(write(*only_last, "dense: 1", "dense: [4, 1]"), quiet=True).train()
    assert Path("last.w").read_bytes() == kept


def test_a_json_destination_holds_json_and_can_be_written_again(write):
    job = Job(write("out.pkl", "out.json"), quiet=True)
    job.train()
    job.evaluate()
    result = job.evaluate()["result"]["y"]
    assert json.loads(Path("out.json").read_text())["result"]["y"] == result.tolist()


def test_concatenated_directions_share_the_size_and_train_on_nested_json(write):
    rows = np.eye(3, dtype=int)[np.random.default_rng(0).integers(3, size=(20, 4))]
    Path("a.jsonl").write_text("".join(json.dumps({"x": row, "y": row[0] * 2}) + "\n" for row in rows.tolist()))
    text = """
    model: [input: x, recurrent: {size: 6, sequence: no, bidirectional: yes, merge: concat}, output: y]
    loss: [{target: y, name: mean_squared_error}]
    train: {data: [jsonl: a.jsonl], epochs: 2}
    """
    job = Job(write(text=text), seed=0, quiet=True)
    first, second = job.train()["training_loss_total"]
    assert second < first
    assert job.model.model.output["y"].shape == (None, 6)


@pytest.mark.parametrize("name", ["name", "y/classes"])
def test_each_loss_reaches_its_output_whatever_that_is_called(write, data, name):
    labels = np.eye(3)[data["x"].argmax(1)]
    np.save("labels.npy", {name: labels})
    job = Job(write(text=BRANCHED.replace("labels\n", f"{name}\n").replace("labels,", f"{name},")), quiet=True)
    job.train()
    losses, outputs = job.test(), job.model.model({"x": data["x"]})
    assert losses[name] == pytest.approx(np.mean(keras.losses.categorical_crossentropy(labels, outputs[name])), 1e-5)
    assert losses["total"] == pytest.approx(losses[name] + 0.25 * losses["y"], 1e-5)
