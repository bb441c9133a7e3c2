"""Train a small network on scikit-learn's handwritten digits, and score it on digits that it has not seen."""

from sklearn.datasets import load_digits

import batchflow_lite.models.tf  # starts TensorFlow without its notices
from batchflow_lite import B, Dataset

import keras


def network():
    layers = keras.layers
    return keras.Sequential([layers.Dense(128, activation="relu"), layers.Dropout(0.2), layers.Dense(10)])


pixels, digit = load_digits(return_X_y=True)
digits = Dataset.from_arrays(pixels=pixels / 16, digit=digit).split(0.8, stratify="digit")

train = (
    digits.train.p.init_model("net", network, config={"loss": "ce", "optimizer": "Adam"})
    .train_model("net", inputs=B.pixels, targets=B.digit)
    .run(32, shuffle=True, seed=0, n_epochs=100, bar=True)
)

scores = train.evaluate_model("net", digits.test.p, ["accuracy", "f1_score"])
print(f"On {len(digits.test)} unseen digits: accuracy {scores['accuracy']:.3f}, macro F1 {scores['f1_score']:.3f}")
