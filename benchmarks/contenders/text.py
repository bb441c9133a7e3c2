"""The whole job for a text classifier: read, learn a vocabulary, train, and save a file that takes raw text."""

from pathlib import Path

import keras
import pandas as pd
import tensorflow as tf

import batchflow_lite as bf
import batchflow_lite.models.tf  # so that no contender's time includes its imports
from batchflow_lite import B, Dataset, Pipeline

VOCABULARY_SIZE, BATCH_SIZE = 4000, 32


def network():
    layers = keras.layers
    embedding = layers.Embedding(VOCABULARY_SIZE, 16, mask_zero=True)
    return keras.Sequential([embedding, layers.GlobalAveragePooling1D(), layers.Dense(2)])


def ours(path):
    messages = Dataset.from_table(path)
    features = messages.p.tokenize("text", dst="ids", vocabulary_size=VOCABULARY_SIZE).pad_sequences("ids").fit()
    target = Pipeline().encode("kind", method="ordinal", dst="labels").fit(messages)
    train = (features + target).init_model("net", network, config={"loss": "ce"})
    train = train.train_model("net", inputs=B.ids, targets=B.labels)

    def do(epochs):
        train.run(BATCH_SIZE, shuffle=True, n_epochs=epochs, bucket_by="text")
        predict = Pipeline().import_model("net", train).predict_model("net", inputs=B.ids, save_to=B.labels)
        bf.save(features + predict + target.inverse(), Path(path).with_suffix(".bfl"))

    do.is_cold_only = True
    return do


def keras_fit(path, steps_per_execution):
    """The text is vectorized once, ahead of training."""
    table = pd.read_csv(path, sep="\t")
    texts = tf.constant(table.text.tolist())
    vectorize = keras.layers.TextVectorization(VOCABULARY_SIZE)
    vectorize.adapt(tf.data.Dataset.from_tensor_slices(texts).batch(4096))
    ids, labels, model = vectorize(texts).numpy(), pd.factorize(table.kind)[0], network()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, steps_per_execution=steps_per_execution)

    def do(epochs):
        model.fit(ids, labels, BATCH_SIZE, epochs, verbose=0)
        keras.Sequential([keras.Input((), dtype="string"), vectorize, model]).save(Path(path).with_suffix(".keras"))

    do.is_cold_only = True
    return do
