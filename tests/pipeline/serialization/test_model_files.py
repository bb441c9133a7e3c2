import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from batchflow_lite import B, F, I, Pipeline, UntrustedFileError, V
from batchflow_lite.models.tf import TFModel
from tests.support import assert_close, assert_same, dense, linear, noisy, state_of, table, training, values

DATA = table(30)
X, Y = values(DATA, "x"), values(DATA, "y")


def reloaded(path, **options):
    return Pipeline().load_model_now("net", path, **options).m("net")


def compiled():
    network = noisy()
    network.compile(keras.optimizers.RMSprop(0.02), keras.losses.Huber(0.3))
    return network


@pytest.mark.parametrize(
    ("network", "config"),
    [
        (noisy, {"decay": keras.optimizers.schedules.CosineDecay(0.1, 20), "clip_norm": 1.0}),
        (compiled, {"loss": None}),
        (lambda: dense(1, layers.Dense(2, name="base")), {"frozen": "base", "mixed_precision": "float16"}),
    ],
)
def test_a_reloaded_model_trains_on_exactly(tmp_path, network, config):
    first = training(DATA, network, config).save_model("net", tmp_path / "net.bfl").run(10, seed=0)
    second = DATA.p.load_model("net", tmp_path / "net.bfl").train_model("net", B.x, B.y).run(10)
    assert_same(state_of(second.m("net")), state_of(first.run(10).m("net")))


def test_save_model_writes_once_at_the_end_unless_its_path_changes(tmp_path):
    pipeline = training(DATA).save_model("net", tmp_path / "last")
    assert "fused: many batches" in pipeline.explain()
    pipeline = pipeline.save_model("net", F(lambda step: tmp_path / f"step{step}")(I())).run(10)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["last", "step1", "step2", "step3"]
    assert [int(reloaded(tmp_path / name).optimizer.iterations) for name in ("step2", "last")] == [2, 3]


def test_a_lazy_save_on_a_trained_pipeline_names_the_way_to_save_now(tmp_path):
    with pytest.raises(RuntimeError, match=r"save_model_now\('net', path\)"):
        training(DATA).run(30).save_model("net", tmp_path / "net")


def test_batchflows_forms_of_load_model_and_loading_in_place(tmp_path):
    pipeline = training(DATA).run(30)
    pipeline.save_model_now("net", path=tmp_path / "net")
    saved = pipeline.m("net").get_weights()
    assert_same(Pipeline().load_model("dynamic", TFModel, "net", path=tmp_path / "net").m("net").get_weights(), saved)
    pipeline.run(30).load_model_now("net", TFModel, "dynamic", path=tmp_path / "net")
    assert_same(pipeline.m("net").get_weights(), saved)
    assert_same((DATA >> pipeline).m("net").get_weights(), saved)


def test_exports_serve_without_the_library(tmp_path):
    pipeline = training(DATA, noisy).run(10)
    expected = pipeline.m("net").predict(X)
    pipeline.save_model_now("net", tmp_path / "net.keras")
    for _ in range(2):  # the second replaces the first
        pipeline.save_model_now("net", tmp_path / "served", fmt="saved_model")
    assert_close(keras.saving.load_model(tmp_path / "net.keras")(X), expected)
    served = tf.saved_model.load(str(tmp_path / "served"))
    assert_close(served.serve(X.astype("f")), expected)
    assert reloaded(tmp_path / "net.keras", config={"loss": "mae"}).train(X, Y, fetches="loss") > 0
    with pytest.raises(FileExistsError, match="other files"):
        pipeline.save_model_now("net", tmp_path, fmt="saved_model")


class Scale(layers.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, inputs):
        return inputs * self.factor


class Forgetful(Scale):
    def get_config(self):
        return {}


class Wrapper(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = [layers.Dense(2, name="base"), Scale(3.0), layers.Dense(1)]

    def call(self, inputs):
        for part in self.parts:
            inputs = part(inputs)
        return inputs


def cube(values):
    return values**3


@pytest.mark.parametrize(
    "network",
    [
        lambda: dense(1, Scale(2.0)),
        lambda: dense(1, layers.Lambda(lambda x: tf.sin(x) * np.pi), layers.Lambda(lambda x: x + 1)),
        lambda: dense(1, layers.Dense(2, activation=cube), layers.Activation(tf.nn.relu)),
        Wrapper,
    ],
)
def test_users_own_layers_load_with_trust(tmp_path, network):
    pipeline = training(DATA, network).run(30)
    pipeline.save_model_now("net", tmp_path / "net")
    with pytest.raises(UntrustedFileError):
        reloaded(tmp_path / "net")
    model = reloaded(tmp_path / "net", trust=True)
    assert_same(model.train(X, Y, fetches="predictions"), pipeline.m("net").train(X, Y, fetches="predictions"))


def test_a_model_that_would_load_differently_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match=r"(?s)Forgetful.*get_config.*predicts other values"):
        training(DATA, lambda: dense(1, Forgetful(2.0))).run(30).save_model_now("net", tmp_path / "net")
    assert not list(tmp_path.iterdir())


def test_adapted_layers_keep_their_state(tmp_path):
    scaler = layers.Normalization()
    scaler.adapt(X * 9 + 5)
    pipeline = Pipeline().import_model("net", dense(1, scaler))
    pipeline.save_model_now("net", tmp_path / "net")
    assert_same(reloaded(tmp_path / "net").predict(X), pipeline.m("net").predict(X))


@pytest.mark.parametrize(("fmt", "message"), [("savedmodel", "Did you mean 'saved_model'"), (None, "is a folder")])
def test_a_bad_target_is_refused_before_training(tmp_path, fmt, message):
    pipeline = training(DATA, linear).save_model("net", tmp_path, fmt)
    with pytest.raises((KeyError, OSError), match=message):
        pipeline.run(10)
    assert pipeline.v("loss") is None


def test_a_subclassed_model_keeps_its_frozen_layers_and_precision(tmp_path):
    pipeline = training(DATA, Wrapper, {"frozen": "base", "mixed_precision": "bfloat16"}).run(30)
    pipeline.save_model_now("net", tmp_path / "net")
    model = reloaded(tmp_path / "net", trust=True)
    for each in (model, pipeline.m("net")):
        each.train(X, Y)
    assert_same(model.get_weights(), pipeline.m("net").get_weights())
    assert model.model.parts[0].compute_dtype == "bfloat16"


def test_a_learning_rate_expression_and_compiled_metrics_stay_with_the_model(tmp_path):
    network = linear()
    network.compile(loss="mse", metrics=["mae"])
    training(DATA, network, {"optimizer/lr": 1 - I("ratio")}, "static").save_model("net", tmp_path / "net").run(15)
    pipeline = DATA.p.load_model("net", tmp_path / "net").init_variable("rates")
    pipeline = pipeline.train_model("net", B.x, B.y, fetches="learning_rate", save_to=V("rates", "a")).run(15)
    assert pipeline.v("rates") == [0.5, 0]
    error, predictions = pipeline.m("net").predict(X, Y, fetches=["mae", "predictions"])
    assert error == pytest.approx(np.abs(predictions[:, 0] - Y).mean(), 1e-5)


def test_a_keras_file_takes_custom_objects_and_has_no_settings_that_were_overridden(tmp_path):
    network = dense(1, Scale(2.0))
    network.compile("sgd", "huber")
    training(DATA, network, mode="static").save_model("net", tmp_path / "net.keras").run(30)
    model = reloaded(tmp_path / "net.keras", custom_objects={"Scale": Scale})
    assert_close(model.predict(X), network(X))
    assert network.get_compile_config()["loss"] == "huber"
    assert not model.model.compiled


def test_kerass_global_switch_does_not_stand_in_for_trust(tmp_path):
    from keras.src.backend.common import global_state

    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: -x, (2,))]).save(tmp_path / "own.keras")
    keras.config.enable_unsafe_deserialization()
    try:
        with pytest.raises(ValueError, match="pass trust=True"):
            Pipeline().load_model_now("net", tmp_path / "own.keras")
    finally:
        global_state.set_global_attribute("safe_mode_saving", None)
