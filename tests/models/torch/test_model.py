"""`TorchModel` against plain PyTorch loops."""

import copy
import functools
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import batchflow_lite as bf
from batchflow_lite import B, Dataset, DivergenceError, I, Pipeline, V
from batchflow_lite.models.torch import TorchModel
from tests.support import ROOT, FlushLog, assert_close, assert_same, run_python, table, training, values


def noisy(outputs=1):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, outputs))


def linear():
    return nn.Linear(3, 1)


def outcome(pipeline):
    return pipeline.v("loss"), pipeline.m("net").get_state()


@pytest.mark.parametrize(
    ("config", "make"),
    [
        ({}, torch.optim.Adam),
        ({"optimizer": ("sgd", {"learning_rate": 0.1}), "clip_norm": 0.5}, functools.partial(torch.optim.SGD, lr=0.1)),
        ({"optimizer": "Momentum", "clip_value": 0.1}, functools.partial(torch.optim.SGD, momentum=0.9)),
        ({"optimizer": lambda module: torch.optim.RMSprop(module.parameters())}, torch.optim.RMSprop),
        (
            {"optimizer": ("LBFGS", {"max_iter": 2, "lr": 0.1})},
            functools.partial(torch.optim.LBFGS, max_iter=2, lr=0.1),
        ),
    ],
)
def test_training_equals_a_plain_loop(config, make):
    dataset, ours = table(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    theirs = copy.deepcopy(ours)
    training(dataset, ours, config, mode="static").run(16, n_epochs=2)
    optimizer = make(theirs.parameters())
    x, y = (torch.tensor(values(dataset, name)).float() for name in "xy")
    for rows in torch.arange(50).split(16) * 2:

        def closure(rows=rows):
            optimizer.zero_grad()
            (loss := functional.mse_loss(theirs(x[rows])[:, 0], y[rows])).backward()
            nn.utils.clip_grad_value_(theirs.parameters(), config.get("clip_value", 1e9))
            nn.utils.clip_grad_norm_(theirs.parameters(), config.get("clip_norm", 1e9))
            return loss

        optimizer.step(closure)
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()), 1e-4)


@pytest.mark.parametrize(
    "optimizer", [("Adam", {"weight_decay": 0.1, "amsgrad": True}), ("AdamW", {"betas": (0.5, 0.6), "maximize": True})]
)
def test_adam_is_the_same_once_the_user_holds_it_and_then_calls_its_hooks(optimizer):
    private, held = (training(table(), noisy, {"optimizer": optimizer}).run(10, seed=0) for _ in range(2))
    calls = []
    held.m("net").optimizer.register_step_post_hook(lambda *args: calls.append(1))
    assert_same(outcome(private.run(10)), outcome(held.run(10)))
    assert len(calls) == 5


def test_a_seed_fixes_the_run_fused_unfused_and_prefetched_and_leaves_torch_alone():
    before = torch.get_rng_state()
    with FlushLog() as flushes:
        fused = outcome(training(table(), noisy).run(8, shuffle=0, n_epochs=4))
    assert max(flushes) > 1
    assert torch.equal(before, torch.get_rng_state())
    assert_same(fused, outcome(training(table(), noisy).run(8, shuffle=0, n_epochs=4, fuse=False)))
    assert_same(fused, outcome(training(table(), noisy).run(8, shuffle=0, n_epochs=4, prefetch=2)))
    assert fused[0] != training(table(), noisy).run(8, seed=1, n_epochs=4).v("loss")


def channels_last():
    layers = nn.Conv2d(2, 3, 2), nn.Flatten(), nn.LazyLinear(1)
    layers[0].to(memory_format=torch.channels_last)
    return nn.Sequential(*layers)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(5, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.arange(3).expand(2, -1), persistent=False)

    def forward(self, ids):
        self.last = self.lstm(self.embedding(ids))[0][:, -1]
        return self.head(self.last)[:, 0]


def parametrized():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("network", "x", "config"),
    [
        (parametrized, np.random.default_rng(0).random((20, 3)), {}),
        (
            noisy,
            np.random.default_rng(0).random((20, 3)),
            {"decay": ("OneCycleLR", {"max_lr": 0.1, "total_steps": 50})},
        ),
        (channels_last, np.random.default_rng(0).random((20, 2, 3, 3)), {"decay": ("cosine", {"decay_steps": 9})}),
        (Tied, np.random.default_rng(0).integers(5, size=(20, 3)), {}),
        (lambda: noisy().bfloat16(), np.random.default_rng(0).random((20, 3)), {"optimizer": "NAdam"}),
    ],
)
def test_a_checkpoint_and_a_saved_model_go_on_exactly(tmp_path, network, x, config):
    dataset = Dataset.from_arrays(x=x, y=np.arange(20.0) / 20)
    whole = training(dataset, network, config).run(8, seed=0, n_epochs=4)
    training(dataset, network, config).run(8, seed=0, n_epochs=2, checkpoint=tmp_path).save_model_now(
        "net", tmp_path / "m"
    )
    assert_same(outcome(training(dataset, network, config).run(8, n_epochs=4, checkpoint=tmp_path)), outcome(whole))
    loaded = dataset.p.load_model("net", tmp_path / "m", trust=True).train_model("net", B.x, B.y).run(8, n_epochs=2)
    assert_same(loaded.m("net").get_state(), whole.m("net").get_state())


def sized(config):
    return nn.Sequential(nn.Linear(3, 1), nn.Dropout(config["rate"]))


@pytest.mark.parametrize("change", [{"rate": 0.2}, {"loss": "mae"}, {"optimizer/lr": 0.5}, {"frozen": "0.bias"}])
def test_a_checkpoint_of_another_model_is_refused(tmp_path, change):
    training(table(), sized, {"rate": 0.1}).run(10, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="of another run"):
        training(table(), sized, {"rate": 0.1} | change).run(10, n_epochs=2, checkpoint=tmp_path)


def test_weights_are_saved_as_arrays_and_an_optimizer_object_follows_them(tmp_path):
    module = nn.Sequential(nn.Linear(3, 20_000), nn.Linear(20_000, 1))
    pipeline = training(table(), module, {"optimizer": torch.optim.Adam(module.parameters())}, "static").run(25)
    pipeline.save_model_now("net", tmp_path / "m")
    assert zipfile.ZipFile(tmp_path / "m").getinfo("objects.dill").file_size < 10_000
    with pytest.raises(bf.UntrustedFileError):
        Pipeline().load_model_now("net", tmp_path / "m")
    loaded = table().p.load_model("net", tmp_path / "m", trust=True).train_model("net", B.x, B.y).run(25)
    assert_same(loaded.m("net").get_weights(), pipeline.run(25).m("net").get_weights())
    with pytest.raises(TypeError, match="Only a Keras model"):
        pipeline.save_model_now("net", tmp_path / "m.keras")


def test_a_frozen_layer_keeps_its_weights_and_statistics():
    module = noisy()
    before = copy.deepcopy(module.state_dict())
    training(table(), module, {"frozen": ["0", "1"]}, "static").run(10)
    assert [name for name, each in module.state_dict().items() if not each.equal(before[name])] == [
        "3.weight",
        "3.bias",
    ]


def test_a_new_head_is_trained():
    module = noisy()
    pipeline = training(table(), module, mode="static").run(10)
    module[3] = nn.Linear(4, 1)
    before = module[3].weight.clone()
    pipeline.run(10)
    assert not module[3].weight.equal(before)


def test_the_learning_rate_can_be_set_and_keeps_the_ratios_of_groups():
    def optimizer(module):
        return torch.optim.SGD([{"params": module.weight, "lr": 0.5}, {"params": module.bias, "lr": 0.05}])

    model = TorchModel({"loss": "mse", "optimizer": optimizer, "decay": ("plateau", {"patience": 1})}, linear)
    assert model.learning_rate == 0.5
    model.learning_rate = 0.25
    assert [group["lr"] for group in model.optimizer.param_groups] == [0.25, 0.025]
    with pytest.raises(ValueError, match="follows the config's `decay`"):
        TorchModel({"decay": ("StepLR", {"step_size": 1})}, linear).learning_rate = 0.1
    followed = training(table(), linear, {"optimizer/lr": I() / 8}, fetches="learning_rate").run(25)
    assert np.diff(followed.v("loss")).tolist() == [0.125]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ExponentialDecay", {"decay_steps": 2, "decay_rate": 0.5, "staircase": True}),
        ("InverseTimeDecay", {"decay_steps": 2, "decay_rate": 0.5}),
        ("PiecewiseConstantDecay", {"boundaries": [2, 5], "values": [0.1, 0.01, 0.001]}),
        ("PolynomialDecay", {"decay_steps": 4, "power": 2, "cycle": True}),
        ("CosineDecay", {"decay_steps": 4, "alpha": 0.1, "warmup_target": 0.2, "warmup_steps": 3}),
    ],
)
def test_a_decay_gives_the_rates_of_keras(name, options):
    import keras

    schedule = getattr(keras.optimizers.schedules, name)(*[0.1] * ("values" not in options), **options)
    pipeline = training(table(), linear, {"optimizer/lr": 0.1, "decay": (name, options)}, fetches="learning_rate")
    assert_close(pipeline.run(5).v("loss"), [float(schedule(step)) for step in range(1, 11)], 1e-6)


@pytest.mark.parametrize(("column", "value", "error"), [("x", np.nan, "id 27"), ("y", 1e30, "training step 6")])
def test_a_step_that_fails_is_undone(column, value, error):
    columns = {name: values(table(), name) for name in "xy"}
    columns[column][27] = value
    failing = training(Dataset.from_arrays(**columns), noisy)
    with pytest.raises(DivergenceError, match=error):
        failing.run(5, seed=0)
    assert_same(outcome(failing), outcome(training(table(), noisy).run(5, seed=0, n_iters=5)))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.relu = nn.Linear(3, 4), nn.ReLU(inplace=True)

    def forward(self, x, shift):
        hidden = self.relu(self.hidden(x + shift))
        return {"y": hidden[:, 0], "label": hidden[:, 1:]}


def test_several_inputs_and_outputs_and_the_output_of_a_layer():
    x, y, label = (values(table(), name) for name in ("x", "y", "label"))
    model = TorchModel({"loss": {"y": "mse", "label": "ce"}, "loss_weights": {"y": 2}}, TwoHeads)
    fetches = ["loss", "loss/label", "y", "hidden"]
    total, entropy, guess, hidden = model.predict(x=x, shift=0 * x, targets={"y": y, "label": label}, fetches=fetches)
    assert total == pytest.approx(entropy + 2 * np.mean((guess - y) ** 2))
    assert_close(hidden, model.model.hidden(torch.tensor(x).float()).detach())
    assert_same(model.predict([x, 0 * x])["y"], guess)


class WithPredict(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def predict(self, x):
        return self(x)


def test_a_module_is_recognized_however_it_is_made_and_tensorflow_is_not_imported():
    assert isinstance(training(table(), WithPredict).run(10).m("net"), TorchModel)
    code = """
import importlib, sys
from tests.support import table, training
hidden = lambda: importlib.import_module("torch.nn").Linear(3, 1)
print(type(training(table(), hidden).run(10).m("net")).__name__, "tensorflow" in sys.modules)
"""
    assert run_python(code, cwd=ROOT) == "TorchModel False\n"


@pytest.mark.parametrize(
    ("network", "config", "error"),
    [
        (linear(), {}, "is built already"),
        (linear, {"clipnorm": 1}, "Did you mean 'clip_norm'"),
        (linear, {"microbatch": 2}, "Nothing reads"),
        (linear, {"optimizer": ("Adam", {"beta": 0.5})}, "Did you mean 'betas'"),
        (linear, {"optimizer": torch.optim.SGD(linear().parameters())}, "not the module's"),
        (linear, {"decay": ("exp", {"decay_step": 1})}, "Did you mean 'decay_steps'"),
        (linear, {"frozen": "wieght"}, "Did you mean 'weight'"),
        (linear, {"frozen": ["weight", "bias"]}, "no trainable weights"),
        (linear, {"device": "gpu:99"}, "finds no device"),
        (linear, {"loss": None}, "has no loss"),
    ],
)
def test_a_bad_config_is_refused(network, config, error):
    with pytest.raises((TypeError, ValueError), match=error):
        training(table(), network, config).run(10)


def test_a_last_batch_of_one_item_says_how_to_avoid_it():
    with pytest.raises(ValueError, match="drop_last=True"):
        training(table(), noisy).run(7)


def test_an_id_outside_the_embedding_names_its_item():
    dataset = Dataset.from_arrays(x=[0, 1, 7, 2], y=[0.0] * 4)
    with pytest.raises(ValueError, match="id 2 has the id 7"):
        training(dataset, lambda: nn.Sequential(nn.Embedding(5, 1))).run(4)


def test_validation_scores_and_restores_the_best_weights():
    dataset = table()
    pipeline = training(dataset, lambda: noisy(3), {"loss": "ce", "optimizer/lr": 1.0}, target="label")
    pipeline = pipeline.init_variable("score").validate_model("net", dataset, V("score", mode="a"), metric="accuracy")
    labels = pipeline.run(10, seed=0, n_epochs=6).m("net").predict(values(dataset, "x"), fetches="labels")
    assert np.mean(labels == values(dataset, "label")) == pytest.approx(max(pipeline.v("score")))
