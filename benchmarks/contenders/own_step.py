import keras
import numpy as np
import tensorflow as tf

import batchflow_lite.models.tf  # noqa: F401  # so that no contender's time includes its imports
from batchflow_lite import B, Dataset
from benchmarks.own_step import BATCH_SIZE

FEATURES, CODE = 8, 2


def _network(inputs, outputs):
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(outputs)])


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = _network(CODE, FEATURES), _network(FEATURES, 1)
        self.g_optimizer, self.d_optimizer = keras.optimizers.Adam(), keras.optimizers.Adam()
        self.seeds = keras.random.SeedGenerator(0)

    def train_step(self, real):
        noise = keras.random.normal((tf.shape(real)[0], CODE), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            fake = self.discriminator(self.generator(noise))
            d_loss = tf.reduce_mean(tf.nn.softplus(fake) + tf.nn.softplus(-self.discriminator(real)))
            g_loss = tf.reduce_mean(tf.nn.softplus(-fake))
        d_weights, g_weights = self.discriminator.trainable_weights, self.generator.trainable_weights
        d_gradients, g_gradients = tape.gradient(d_loss, d_weights), tape.gradient(g_loss, g_weights)
        self.d_optimizer.apply(d_gradients, d_weights)
        self.g_optimizer.apply(g_gradients, g_weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = _network(FEATURES, 2 * CODE), _network(CODE, FEATURES)
        self.tracker, self.seeds = keras.metrics.Mean(name="total_loss"), keras.random.SeedGenerator(0)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
            code = mean + tf.exp(log_variance / 2) * keras.random.normal(tf.shape(mean), seed=self.seeds)
            kl = tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
            loss = tf.reduce_mean((self.decoder(code) - x) ** 2) + kl
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"total_loss": self.tracker.result()}


def _set_up(name, items, **settings):
    model = {"GAN": GAN, "VAE": VAE}[name]()
    model.compile("adam", **settings)
    return model, np.random.default_rng(0).normal(size=(items, FEATURES)).astype("float32")


def ours(name, items):
    model, x = _set_up(name, items)
    pipeline = Dataset.from_arrays(x=x).p.init_model("net", model, "static").train_model("net", inputs=B.x)
    return lambda epochs: pipeline.run(BATCH_SIZE, shuffle=True, n_epochs=epochs)


def fit(name, items, settings):
    model, x = _set_up(name, items, **settings)
    return lambda epochs: model.fit(x, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)
