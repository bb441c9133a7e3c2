"""Keras models with their own steps train as under `fit`, validate, resume and save."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from batchflow_lite import B, Dataset, Pipeline, V
from batchflow_lite.errors import DivergenceError
from batchflow_lite.models.tf import TFModel
from tests.support import assert_close, dense

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 3)).astype("float32")
Y, LABELS = X.sum(1, keepdims=True), np.digitize(X[:, 0], [-0.5, 0.5])
DATA = Dataset.from_arrays(x=X, y=Y, label=LABELS)


def descend(optimizer, tape, loss, network):
    optimizer.apply_gradients(
        zip(tape.gradient(loss, network.trainable_weights), network.trainable_weights, strict=True)
    )


class Gan(keras.Model):
    """It has no `call`, layers that only its step builds, its own `compile`, and TensorFlow's random numbers."""

    def __init__(self, generator, discriminator):
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.steps = tf.Variable(0.0, trainable=False)

    def compile(self, d_optimizer, g_optimizer, loss_fn, noise=1.0):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn, self.noise = d_optimizer, g_optimizer, loss_fn, noise
        self.tracker = keras.metrics.Mean(name="g_loss")

    def train_step(self, real):
        self.steps.assign_add(1)
        noise = real[::-1] + self.noise * (tf.random.normal(tf.shape(real)) + keras.random.uniform(tf.shape(real)))
        with tf.GradientTape(persistent=True) as tape:
            fake = self.discriminator(self.generator(noise / self.steps, training=True))
            ones = tf.ones_like(fake)
            d_loss = self.loss_fn(ones, self.discriminator(real)) + self.loss_fn(0 * ones, fake)
            g_loss = self.loss_fn(ones, fake)
        descend(self.d_optimizer, tape, d_loss, self.discriminator)
        descend(self.g_optimizer, tape, g_loss, self.generator)
        self.tracker.update_state(g_loss)
        return {"d_loss": d_loss, "g_loss": self.tracker.result()}

    def predict_step(self, noise):
        return self.generator(noise)


def gan(noise=1.0, rate=0.01):
    generator = keras.Sequential([layers.Dense(3), layers.BatchNormalization()])
    model = Gan(generator, keras.Sequential([layers.Dense(1)]))
    model.compile(optimizers.Adam(rate), optimizers.SGD(0.1, 0.9), keras.losses.BinaryCrossentropy(True), noise)
    return model


class Vae(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.encoder, self.decoder = layers.Dense(4, name="code"), layers.Dense(3)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("total_loss", "kl_loss")]

    def losses_for(self, x):
        mean, log_variance = tf.split(self.encoder(x), 2, -1)
        kl = tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
        total = kl + tf.reduce_mean((self.decoder(mean + tf.exp(log_variance / 2) * tf.sin(9 * x[:, :2])) - x) ** 2)
        for tracker, value in zip(self.trackers, (total, kl), strict=True):
            tracker.update_state(value, tf.shape(x)[0])
        return total, {each.name: each.result() for each in self.trackers}

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss, logs = self.losses_for(x)
        descend(self.optimizer, tape, loss, self)
        return logs

    def test_step(self, x):
        return self.losses_for(x)[1]


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = keras.losses.kl_divergence(tf.nn.softmax(self.teacher(x)), tf.nn.softmax(y_pred))
        return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(soft)


def distiller():
    teacher = dense(3)
    teacher.trainable = False
    return Distiller(dense(3), teacher)


class Functional(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            output = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=output)
        descend(self.optimizer, tape, loss, self)
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, output]))
        return {each.name: each.result() for each in self.metrics}


def functional(**options):
    model = Functional(inputs := keras.Input((3,)), layers.Dense(1)(inputs))
    model.compile(optimizers.Adam(0.1), keras.losses.huber, metrics=["mae"], **options)
    return model


def twins(make):
    keras.utils.set_random_seed(0)
    first = make()
    keras.utils.set_random_seed(0)
    return first, make()


def training(network, *feeds, config=None, mode="dynamic", fetches="loss"):
    pipeline = DATA.p.init_variable("log").init_model("net", network, mode, config)
    return pipeline.train_model("net", *feeds, fetches=fetches, save_to=V("log", mode="a"))


def assert_same_state(first, second):
    for one, other in zip(*(keras.tree.flatten(each.get_state()) for each in (first, second)), strict=True):
        assert np.array_equal(one, other)


def test_a_gan_trains_as_under_fit_and_is_fused():
    ours, theirs = twins(lambda: gan(noise=0.0))
    pipeline = training(ours, B.x, mode="static", fetches="g_loss").run(10, n_epochs=2)
    history = theirs.fit(X, batch_size=10, epochs=2, shuffle=False, verbose=0).history
    assert_close(ours.get_weights(), theirs.get_weights())
    assert np.reshape(pipeline.v("log"), (2, 3)).mean(1) == pytest.approx(history["g_loss"], 1e-4)
    assert_close([pipeline.m("net").predict(X)], [theirs.predict(X, verbose=0)])
    assert "XLA" in pipeline.m("net").describe_compilation("train")
    assert "not fused" not in pipeline.explain()


def test_a_gan_with_random_numbers_resumes_saves_and_unfuses_exactly(tmp_path):
    whole = training(gan, B.x).run(8, seed=1, n_epochs=3, fuse=False)
    training(gan, B.x).run(8, seed=1, n_epochs=1, checkpoint=tmp_path / "run")
    resumed = training(gan, B.x).run(8, seed=1, n_epochs=3, checkpoint=tmp_path / "run")
    assert resumed.v("log") == whole.v("log")
    assert_same_state(resumed.m("net"), whole.m("net"))

    whole.save_model_now("net", tmp_path / "gan.bfl")
    loaded = Pipeline().load_model("net", tmp_path / "gan.bfl", trust=True).m("net")
    assert loaded.train(X[:8], fetches=["d_loss", "g_loss"]) == whole.m("net").train(
        X[:8], fetches=["d_loss", "g_loss"]
    )
    assert_close(loaded.get_weights(), whole.m("net").get_weights())
    for changed in ({"noise": 0.5}, {"rate": 0.02}):
        state = whole.m("net").get_state()
        assert TFModel({}, gan(**changed)).fingerprint(state) != TFModel({}, gan()).fingerprint(state)


def test_a_vae_validates_with_its_test_step_and_saves(tmp_path):
    ours, theirs = twins(Vae)
    pipeline = training(ours, B.x, config={"optimizer": ("SGD", {"lr": 0.1})}, mode="static")
    pipeline = pipeline.init_variable("score").validate_model("net", DATA, save_to=V("score")).run(10)
    theirs.compile(optimizers.SGD(0.1))
    history = theirs.fit(X, batch_size=10, shuffle=False, verbose=0).history
    expected = theirs.evaluate(X, batch_size=10, verbose=0, return_dict=True)
    assert np.average(pipeline.v("log"), weights=[10, 10, 4]) == pytest.approx(history["total_loss"][0], 1e-4)
    assert pipeline.v("score") == pytest.approx(expected["total_loss"], 1e-4)

    pipeline.save_model_now("net", tmp_path / "vae.bfl")
    loaded = Pipeline().load_model("net", tmp_path / "vae.bfl", trust=True).m("net")
    kl, code = loaded.predict(X, fetches=["kl_loss", "code"])
    assert kl == pytest.approx(expected["kl_loss"], 1e-4)
    assert_close([code], [theirs.encoder(X)])


def test_a_score_that_is_not_named_a_loss_is_never_minimized():
    class Scored(keras.Sequential):
        def test_step(self, data):
            return {"closeness": -tf.reduce_mean(abs(self(data[0]) - data[1]))}

    pipeline = training(Scored([layers.Dense(1)]), B.x, B.y, config={"loss": "mse"}, mode="static")
    with pytest.raises(ValueError, match=r"`test_step` to return its loss.*closeness"):
        pipeline.validate_model("net", DATA).run(12)
    predictions, closeness = pipeline.m("net").predict(inputs=X, targets=Y, fetches=["predictions", "closeness"])
    assert closeness == pytest.approx(-abs(predictions - Y).mean(), 1e-5)


def test_compute_loss_adds_to_the_loss_of_the_config(tmp_path):
    ours, theirs = twins(distiller)
    pipeline = training(ours, B.x, B.label, config={"loss": "ce"}, mode="static", fetches="accuracy")
    pipeline = (
        pipeline.init_variable("score").validate_model("net", DATA, metric="accuracy", save_to=V("score")).run(12)
    )
    theirs.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    history = theirs.fit(X, LABELS, 12, shuffle=False, verbose=0, validation_data=(X, LABELS)).history
    assert_close(ours.get_weights(), theirs.get_weights())
    assert np.mean(pipeline.v("log")) == pytest.approx(history["accuracy"][0])
    assert pipeline.v("score") == pytest.approx(history["val_accuracy"][0])

    pipeline.save_model_now("net", tmp_path / "net.bfl")
    loaded = Pipeline().load_model("net", tmp_path / "net.bfl", trust=True).m("net")
    assert loaded.predict(X, LABELS, fetches="loss") == pytest.approx(history["val_loss"][0], 1e-4)
    with pytest.raises(ValueError, match="has the label 3"):
        loaded.predict(X, LABELS + 1, fetches="loss")


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_compiled_functional_model_returns_its_metrics(run_eagerly, tmp_path):
    ours, theirs = twins(lambda: functional(run_eagerly=run_eagerly))
    pipeline = training(ours, B.x, B.y, mode="static", fetches="mae").run(12)
    history = theirs.fit(X, Y, 12, shuffle=False, verbose=0).history
    assert np.mean(pipeline.v("log")) == pytest.approx(history["mae"][0], 1e-4)

    pipeline.save_model_now("net", tmp_path / "net.bfl")
    loaded = Pipeline().load_model("net", tmp_path / "net.bfl", trust=True).m("net")
    loaded.train(X, Y)
    theirs.fit(X, Y, len(X), verbose=0)
    assert_close(loaded.get_weights(), theirs.get_weights())


def test_a_step_that_diverges_is_undone_in_every_optimizer():
    model = TFModel({}, gan)
    model.train(X)
    before = model.get_state()
    with pytest.raises(DivergenceError, match="training step 2"):
        model.train(X * 1e38)
    assert all(map(np.array_equal, *map(keras.tree.flatten, (before, model.get_state()))))


class Decorated(Vae):
    @tf.function
    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss, logs = self.losses_for(x)
            if loss > 1:
                loss = loss / 2
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return logs


def test_a_step_that_is_a_tf_function_trains_as_under_fit():
    ours, theirs = twins(Decorated)
    for each in ours, theirs:
        each.compile(optimizers.Adam(0.1))
    for batch in X[:12], X[12:]:
        TFModel({}, ours).train(batch)
    theirs.fit(X, batch_size=12, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())


class Switching(Vae):
    traces = 0

    def train_step(self, x):
        self.traces += 1
        self.decoder.trainable = True
        logs = super().train_step(x)
        self.decoder.trainable = False
        return logs


def test_what_tracing_changes_does_not_make_another_model_of_it():
    model = TFModel({}, Switching)
    model.train(X)
    state = model.get_state()
    assert TFModel({}, Switching).fingerprint(state) == model.fingerprint(state)


class Leaky(Vae):
    outside = tf.Variable(0.0)

    def train_step(self, x):
        self.outside.assign_add(1)
        return super().train_step(x)


class Adaptive(Vae):
    def losses_for(self, x):
        loss, logs = super().losses_for(x)
        return loss * tf.stop_gradient(logs["kl_loss"]), logs


@pytest.mark.parametrize(
    ("network", "config", "message"),
    [
        (gan, {"decay": ("cosine", {"decay_steps": 5})}, "applies optimizers of its own"),
        (gan, {"microbatch": 2}, "cannot be divided"),
        (Vae, {"loss": "mse"}, "never calls Keras's `compute_loss`"),
        (Vae, {"optimizer": optimizers.LossScaleOptimizer(optimizers.SGD())}, "scale_loss"),
        (Leaky, {}, "which the model does not hold"),
        (Adaptive, {}, "depends on the result of one of its metrics"),
    ],
)
def test_what_would_be_ignored_or_lost_is_refused(network, config, message):
    with pytest.raises(ValueError, match=message):
        TFModel(config, network).train(X)
