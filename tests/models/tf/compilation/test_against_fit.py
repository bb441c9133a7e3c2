"""Generated models train and score as under Keras's `fit` and `evaluate`, or are refused."""

import keras
import numpy as np
import pytest
from keras import layers, losses, optimizers

from batchflow_lite import B, Dataset, V
from tests.support import assert_close

ITEMS, STEPS, SIZE = 22, 4, 8


class Case:
    """Each call of a `make_` method makes the same choices, and new objects."""

    def __init__(self, seed):
        self.seed = seed
        random = np.random.default_rng(seed)
        self.is_sequence = seed % 3 == 0
        self.x = random.integers(5, size=(ITEMS, STEPS)) if self.is_sequence else random.normal(size=(ITEMS, 3))
        rows = (ITEMS, STEPS) if self.is_sequence else (ITEMS,)
        labels = random.integers(3, size=rows)
        self.activation, self.make_loss, self.y = self.choose(
            "task",
            (None, losses.MeanSquaredError, random.normal(size=(*rows, 3))),
            (None, lambda: losses.Huber(0.3, reduction="sum"), random.normal(size=(*rows, 3))),
            (None, lambda: losses.LogCosh(reduction="mean_with_sample_weight"), random.normal(size=(*rows, 3))),
            (None, lambda: lambda y, p: keras.ops.mean(abs(y - p), -1), random.normal(size=(*rows, 3))),
            (None, lambda: losses.SparseCategoricalCrossentropy(True, ignore_class=0), labels),
            ("softmax", lambda: "sparse_categorical_crossentropy", labels),
            ("softmax", lambda: losses.CategoricalCrossentropy(label_smoothing=0.1), np.eye(3)[labels]),
            ("sigmoid", losses.BinaryFocalCrossentropy, random.integers(2, size=(*rows, 3))),
            (None, lambda: losses.MeanAbsoluteError(reduction=None), random.normal(size=(*rows, 3))),
        )
        self.is_unreduced = getattr(self.make_loss(), "reduction", "") is None
        self.weights = self.choose("weights", None, random.random(rows) + 0.5)
        self.freezes, self.microbatch = self.choose("freeze", False, True), self.choose("pieces", None, None, None, 3)

    def choose(self, what, *choices):
        return choices[np.random.default_rng([self.seed, *what.encode()]).integers(len(choices))]

    def make_network(self):
        rules = self.choose("rules", {}, {"kernel_regularizer": "l2"}, {"activity_regularizer": "l1"})
        rules = self.choose("constraint", {}, {"kernel_constraint": "non_neg"}) | ({} if self.is_unreduced else rules)
        if self.is_sequence:
            start = [
                keras.Input((STEPS,), dtype="int32"),
                layers.Embedding(5, 3, mask_zero=self.choose("mask", True, False)),
            ]
            middle = self.choose("middle", layers.GRU, layers.LSTM, layers.SimpleRNN)(3, return_sequences=True)
        else:
            start = [keras.Input((3,))]
            middle = self.choose("middle", layers.BatchNormalization, layers.LayerNormalization, layers.PReLU)()
        base = layers.Dense(4, "tanh", name="base", **rules)
        return keras.Sequential([*start, base, middle, layers.Dense(3, self.activation)])

    def make_optimizer(self):
        kind = self.choose(
            "optimizer", optimizers.SGD, optimizers.Adam, optimizers.AdamW, optimizers.RMSprop, optimizers.Adagrad
        )
        rate = self.choose("rate", 0.02, optimizers.schedules.ExponentialDecay(0.03, 2, 0.5))
        options = self.choose("clip", {}, {"clipnorm": 0.1}, {"global_clipnorm": 0.2}, {"clipvalue": 0.02})
        options |= self.choose("state", {}, {"use_ema": True, "ema_momentum": 0.6}, {"gradient_accumulation_steps": 2})
        optimizer = kind(rate, weight_decay=0.5, **options)
        optimizer.exclude_from_weight_decay(var_names=self.choose("excluded", [], ["bias"], ["kernel"]))
        return optimizer


@pytest.mark.parametrize("seed", range(20))
def test_generated_models_agree_with_keras(seed):
    case = Case(seed)
    keras.utils.set_random_seed(seed)
    ours, theirs = case.make_network(), case.make_network()
    theirs.set_weights(ours.get_weights())
    feeds = {} if case.weights is None else {"sample_weight": B.weights}
    dataset = Dataset.from_arrays(x=case.x, y=case.y, weights=np.ones(ITEMS) if case.weights is None else case.weights)
    config = {"loss": case.make_loss(), "optimizer": case.make_optimizer(), "microbatch": case.microbatch}
    pipeline = dataset.p.init_variable("score").init_model("static", ours, "net", config)
    pipeline = pipeline.train_model("net", B.x, B.y, **feeds).validate_model(
        "net", dataset, V.score, restore_best=False
    )

    for stage in range(1 + case.freezes):
        for network in (ours, theirs):
            network.get_layer("base").trainable = stage == 0
        theirs.compile(case.make_optimizer(), case.make_loss())
        if stage:  # as Keras needs, after freezing
            ours.compile(case.make_optimizer(), case.make_loss())
        try:
            pipeline.run(SIZE, n_epochs=2)
        except ValueError as error:
            if case.microbatch and "microbatch" in str(error):
                return
            raise
        theirs.fit(case.x, case.y, SIZE, 2, 0, shuffle=False, sample_weight=case.weights)
    assert_close(ours.get_weights(), theirs.get_weights(), 5e-4)
    expected = theirs.evaluate(case.x, case.y, SIZE, 0, case.weights)
    assert pipeline.v("score") == pytest.approx(expected, 1e-3)
