"""Train a small network on scikit-learn's handwritten digits, and score it on digits that it has not seen."""

import keras
from sklearn.datasets import load_digits

from batchflow_lite import B, Dataset, V
from batchflow_lite.models.metrics import ClassificationMetrics


def network():
    layers = keras.layers
    return keras.Sequential([layers.Dense(128, activation="relu"), layers.Dropout(0.2), layers.Dense(10)])


pixels, digit = load_digits(return_X_y=True)
digits = Dataset.from_arrays(pixels=pixels / 16, digit=digit).split(0.8, stratify="digit")

train = (
    digits.train.p.init_model("dynamic", network, "net", config={"loss": "ce", "optimizer": "Adam"})
    .train_model("net", inputs=B.pixels, targets=B.digit)
    .run(32, shuffle=True, seed=0, n_epochs=100, bar=True)
)
test = (
    digits.test.p.import_model("net", train)
    .init_variable("metrics")
    .predict_model("net", inputs=B.pixels, save_to=B.logits)
    .gather_metrics(ClassificationMetrics, B.digit, B.logits, fmt="logits", axis=-1, save_to=V("metrics", mode="a"))
    .run(120)
)

scores = test.v("metrics").evaluate(["accuracy", "f1_score"])
print(f"On {len(digits.test)} unseen digits: accuracy {scores['accuracy']:.3f}, macro F1 {scores['f1_score']:.3f}")
