import keras
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import accuracy_score, f1_score, mean_squared_error, r2_score

from batchflow_lite import B, C, Dataset, Pipeline, R, V
from tests.support import FlushLog, assert_close, assert_same, dense, linear, noisy, state_of, table, training, values

TRAIN, HELD_OUT = table(45), table(23, seed=1)
X, Y, LABEL = (values(HELD_OUT, name) for name in ("x", "y", "label"))


class Scripted:
    """A model whose weights are its step count, and whose scores follow a script."""

    def __init__(self, config):
        self.script, self.steps = config["script"], 0

    def train(self, inputs, targets):
        self.steps += 1

    def predict(self, inputs, targets, fetches):
        return np.full(len(inputs), self.script[self.steps - 1])


def scripted(script, **options):
    dataset = Dataset.from_arrays(x=[0])
    return (
        dataset.p.init_variable("scores")
        .init_model("dynamic", Scripted, "net", {"script": script})
        .train_model("net", B.x, B.x)
        .validate_model("net", dataset, V("scores", "a"), metric="mae", **options)
    )


def validated(network=linear, config=None, other=None, target="y", **options):
    pipeline = training(TRAIN, network, config, target=target).init_variable("scores")
    return pipeline.validate_model("net", other or HELD_OUT.p, V("scores", "a"), **options)


def test_losses_early_stopping_and_best_weights_agree_with_keras():
    theirs = linear()
    ours = validated(config={"optimizer": ("SGD", {"lr": 0.02})}, patience=2, min_delta=0.05)
    ours.m("net").set_weights(theirs.get_weights())
    with FlushLog() as windows:
        ours.run(10, n_epochs=100)
    theirs.compile(keras.optimizers.SGD(0.02), "mse")
    stopping = keras.callbacks.EarlyStopping(patience=2, min_delta=0.05, restore_best_weights=True)
    data = values(TRAIN, "x"), values(TRAIN, "y")
    history = theirs.fit(*data, 10, 100, 0, [stopping], validation_data=(X, Y), shuffle=False).history
    assert_close(ours.v("scores"), history["val_loss"], 1e-4)
    assert_close(ours.m("net").get_weights(), theirs.get_weights(), 1e-4)
    assert 5 < len(history["val_loss"]) < 100
    assert windows[-3:] == [5, 1, 2], "training and validation are both fused"


def test_the_loss_is_weighted_by_items():
    network = dense()
    network.set_weights([np.zeros((3, 1)), np.zeros(1)])
    other = Dataset.from_arrays(x=np.zeros((3, 3)), y=[10, 10, 9])
    pipeline = training(TRAIN, network, {"loss": "mae", "optimizer": ("SGD", {"lr": 0.0})}, "static")
    pipeline = pipeline.init_variable("score").validate_model("net", other.p, V.score, batch_size=2)
    assert pipeline.run(45).v("score") == pytest.approx(29 / 3)


def test_validation_changes_no_training_step_and_fuses_exactly():
    other = HELD_OUT.p.update(B.x, B.x + R("normal", size=B.x.shape))
    pipelines = [training(TRAIN, noisy), *(validated(noisy, other=other, every=3, restore_best=False) for _ in "ab")]
    for pipeline, fuse in zip(pipelines, (True, True, False), strict=True):
        pipeline.run(10, shuffle=0, n_epochs=2, fuse=fuse)
        assert_same(state_of(pipeline.m("net")), state_of(pipelines[0].m("net")))
    assert pipelines[1].v("scores") == pipelines[2].v("scores")
    assert len(pipelines[1].v("scores")) == 4, "after steps 3, 6 and 9, and for the one left over"


@pytest.mark.parametrize(
    ("options", "scores", "steps"),
    [
        ({}, [5, 3, 4, 2.9, 6, 7], 4),
        ({"restore_best": False}, [5, 3, 4, 2.9, 6, 7], 6),
        ({"patience": 1}, [5, 3, 4], 2),
        ({"patience": 2, "min_delta": 0.5}, [5, 3, 4, 2.9], 2),
        ({"patience": 4, "maximize": True}, [5, 3, 4, 2.9, 6, 7], 6),
        ({"every": 4}, [2.9, 7], 4),
    ],
)
def test_stopping_and_restoring(options, scores, steps):
    pipeline = scripted([5, 3, 4, 2.9, 6, 7], **options).run(1, n_epochs=6)
    assert (pipeline.v("scores"), pipeline.m("net").steps) == (scores, steps)


def test_a_second_run_never_replaces_better_weights():
    assert scripted([2, 1, 3, 4]).run(1, n_epochs=2).run(1, n_epochs=2).m("net").steps == 2


def test_loops_over_batches_validate_and_stop_too():
    assert sum(1 for _ in scripted([5, 3, 4, 1], patience=1).gen_batch(1, n_epochs=None)) == 3


@pytest.mark.parametrize(
    ("metric", "maximize", "expected"),
    [
        ("r2", None, lambda output: r2_score(Y, output)),
        ("f1", None, lambda output: f1_score(LABEL, output.argmax(1), average="macro")),
        (r2_score, True, lambda output: r2_score(Y, output)),
    ],
)
def test_a_metric_is_watched_in_its_own_direction(metric, maximize, expected):
    config = {"optimizer/lr": 0.05, "loss": "ce" if metric == "f1" else "mse"}
    network, target = (lambda: dense(3), "label") if metric == "f1" else (linear, "y")
    pipeline = validated(network, config, target=target, metric=metric, maximize=maximize).run(10, seed=0, n_epochs=9)
    assert max(pipeline.v("scores")) == pytest.approx(expected(pipeline.m("net").predict(X)), 1e-5)
    assert max(pipeline.v("scores")) > pipeline.v("scores")[0]


def test_a_template_takes_its_validation_data_from_the_config_and_shows_it_in_the_bar(capsys):
    template = training(TRAIN).validate_model("net", C("held out"), patience=C("patience"))
    (template << {"held out": HELD_OUT, "patience": 3}).run(10, n_epochs=2, bar=True)
    assert "validation loss=" in capsys.readouterr().err.split("\r")[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"other": Pipeline()}, "with a dataset"),
        ({"other": training(HELD_OUT)}, "has a train_model step"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metric": r2_score}, "maximize"),
        ({"every": 0}, "`every` of at least 1"),
    ],
)
def test_mistakes_are_refused_before_any_training(options, message):
    pipeline = validated(**options)
    with pytest.raises((TypeError, ValueError), match=message):
        pipeline.run(10)
    assert pipeline.v("loss") is None


def test_a_missing_value_in_validation_is_an_error_with_its_ids():
    other = Dataset.from_arrays(x=X, y=np.where(np.arange(23) == 21, np.nan, Y))
    with pytest.raises(FloatingPointError, match=r"(?s)validation loss is nan.*ids \[20, 21, 22\]"):
        validated(other=other.p).run(10)


def test_a_function_gets_each_of_several_outputs_whole():
    def network():
        inputs = keras.Input((3,))
        return keras.Model(inputs, [keras.layers.Dense(1)(inputs), keras.layers.Dense(1)(inputs)])

    seen = []
    pipeline = TRAIN.p.init_model("dynamic", network, "net", {"loss": "mse"}).train_model("net", B.x, [B.y, B.label])
    pipeline = pipeline.validate_model("net", HELD_OUT, metric=lambda *pair: seen.append(pair) or 0, maximize=True).run(
        10
    )
    assert_same(seen[0][0], (Y, LABEL))
    assert_close(seen[0][1], pipeline.m("net").predict(X))


TOKENS = np.random.default_rng(0).integers(4, size=(12, 5))


@pytest.mark.parametrize(
    ("mask_zero", "loss", "targets", "metric", "score"),
    [
        (True, "ce", TOKENS % 3, "f1", lambda y, p: f1_score(y, p.argmax(-1), average="macro")),
        (True, "mse", np.eye(4)[TOKENS][..., :3], "mae", lambda y, p: abs(y - p).mean()),
        (True, "bce", np.eye(4)[TOKENS][..., :3], "accuracy", lambda y, p: accuracy_score(y, p >= 0)),
        (False, ("ce", {"ignore_class": -1}), TOKENS - 1, "accuracy", lambda y, p: accuracy_score(y, p.argmax(-1))),
        (False, "ce", np.eye(4)[TOKENS][..., 1:], "accuracy", lambda y, p: accuracy_score(y.argmax(-1), p.argmax(-1))),
        (True, "ce", TOKENS % 3, lambda y, p: len(y) + p.sum(), lambda y, p: len(y) + p.sum()),
    ],
)
def test_every_metric_counts_the_positions_that_the_loss_counts(mask_zero, loss, targets, metric, score):
    network = lambda: keras.Sequential([keras.layers.Embedding(4, 3, mask_zero=mask_zero), keras.layers.Dense(3)])  # noqa: E731
    dataset = Dataset.from_arrays(x=TOKENS, y=targets)
    pipeline = training(dataset, network, {"loss": loss}).init_variable("score")
    pipeline = pipeline.validate_model("net", dataset, V.score, metric=metric, maximize=True).run(5, seed=0)
    real = TOKENS > 0
    assert pipeline.v("score") == pytest.approx(score(targets[real], pipeline.m("net").predict(TOKENS)[real]), 1e-5)


def test_a_keras_metric_starts_afresh_and_gets_probabilities():
    dataset = Dataset.from_arrays(x=X, y=Y > 1)
    found = [
        training(dataset, config={"loss": "bce", "optimizer/lr": 0.2})
        .init_variable("scores")
        .validate_model("net", dataset, V("scores", "a"), metric=metric, maximize=True)
        .run(8, seed=0, n_epochs=4)
        .v("scores")
        for metric in (keras.metrics.Recall(), keras.metrics.Recall(thresholds=0.0), "recall")
    ]
    assert_close(found[0], found[2])
    assert_close(found[1], found[2])


def test_targets_are_scored_as_their_config_transforms_them():
    pipeline = validated(config={"inputs/targets/transform": keras.ops.negative}, metric="mae").run(45)
    assert pipeline.v("scores")[0] == pytest.approx(abs(pipeline.m("net").predict(X)[:, 0] + Y).mean(), 1e-5)


@pytest.mark.parametrize("named", [False, True])
def test_a_plain_class_gets_only_what_its_predict_takes(named):
    class Threshold:
        def train(self, first, second, answer):
            pass

        def predict(self, first, second):
            return np.stack([first, second], 1)

    feeds = {"first": B.x[:, 0], "second": B.x[:, 1], "answer": B.label % 2}
    pipeline = TRAIN.p.init_variable("score").init_model("net", Threshold)
    pipeline = pipeline.train_model("net", **feeds) if named else pipeline.train_model("net", *feeds.values())
    found = pipeline.validate_model("net", HELD_OUT, V.score, metric="accuracy").run(10).v("score")
    assert found == pytest.approx(accuracy_score(LABEL % 2, X[:, 1] > X[:, 0]))


def test_the_moving_averages_are_what_is_scored_and_kept():
    config = {"optimizer": ("SGD", {"lr": 0.05, "use_ema": True, "ema_momentum": 0.9})}
    plain, scored = training(TRAIN, config=config).run(9, seed=0, n_epochs=3), validated(config=config)
    assert_same(scored.run(9, seed=0, n_epochs=3).m("net").get_weights(), plain.m("net").get_weights())
    assert scored.v("scores")[-1] == pytest.approx(plain.m("net").predict(X, Y, fetches="loss"), 1e-5)


WEIGHTS = np.arange(23) % 4 * 0.5
BITS = (np.median(X) < X).astype(int)


def scored(network, loss, targets, metric, inputs=X, **feeds):
    """The score of a network, and its output."""
    dataset = Dataset.from_arrays(x=inputs, y=targets, **feeds)
    pipeline = dataset.p.init_variable("score").init_model("static", network, "net", {"loss": loss})
    pipeline = pipeline.train_model("net", B.x, B.y, **{name: B(name) for name in feeds})
    pipeline = pipeline.validate_model("net", dataset, V.score, metric=metric, maximize=True).run(8, seed=0)
    return pipeline.v("score"), pipeline.m("net").predict(inputs)


@pytest.mark.parametrize(
    ("units", "loss", "targets", "metric", "score"),
    [
        (1, "mse", Y, "r2", r2_score),
        (1, "mse", Y, r2_score, r2_score),
        (1, "mse", Y, keras.metrics.MeanSquaredError(), mean_squared_error),
        (1, "mse", Y, keras.metrics.mean_squared_error, mean_squared_error),
        (3, "ce", LABEL, "f1", lambda y, p, **w: f1_score(y, p.argmax(1), average="macro", **w)),
        (3, "bce", BITS, "accuracy", lambda y, p, **w: accuracy_score(y, p > 0, **w)),
        (1, "bce", BITS[:, 0], "mse", lambda y, p, **w: mean_squared_error(y, expit(p), **w)),
        (3, "ce", np.eye(3)[LABEL], "mse", lambda y, p, **w: mean_squared_error(y, softmax(p, 1), **w)),
        (3, "bce", BITS, keras.metrics.MeanSquaredError(), lambda y, p, **w: mean_squared_error(y, expit(p), **w)),
        (1, "bce", BITS[:, 0], keras.metrics.F1Score(threshold=0.5), lambda y, p, **w: f1_score(y, p > 0, **w)),
        (1, "bce", BITS[:, 0], keras.metrics.binary_accuracy, lambda y, p, **w: accuracy_score(y, p > 0, **w)),
    ],
)
@pytest.mark.parametrize("feeds", [{}, {"sample_weight": WEIGHTS}])
def test_scores_equal_scikit_learns_with_and_without_weights(units, loss, targets, metric, score, feeds):
    found, output = scored(dense(units), loss, targets, metric, **feeds)
    assert found == pytest.approx(score(targets, output, **feeds), 1e-4)


@pytest.mark.parametrize("mask_zero", [False, True])
@pytest.mark.parametrize("weights", [TOKENS[:, :1] / 2, TOKENS[::-1] / 2])
def test_weights_of_items_or_of_positions_combine_with_a_mask(mask_zero, weights):
    network = keras.Sequential([keras.layers.Embedding(4, 3, mask_zero=mask_zero), keras.layers.Dense(3)])
    targets = np.roll(TOKENS, 1) % 3
    found, output = scored(network, "ce", targets, "accuracy", TOKENS, sample_weight=weights)
    assert found == pytest.approx(np.average(output.argmax(-1) == targets, weights=weights * (mask_zero <= TOKENS)))


def test_a_function_that_takes_no_weights_gets_the_items_that_count_or_is_refused():
    assert scored(dense(), "mse", Y, lambda y, p: len(y), sample_weight=WEIGHTS > 0)[0] == 17
    with pytest.raises(TypeError, match="`sample_weight` parameter"):
        scored(dense(), "mse", Y, lambda y, p: len(y), sample_weight=WEIGHTS)


@pytest.mark.parametrize("weights", [{}, {"w": WEIGHTS}])
def test_a_plain_class_is_scored_with_the_weights_that_the_validation_data_has(weights):
    class First:
        def train(self, inputs, targets, sample_weight):
            pass

        def predict(self, inputs):
            return inputs[:, 0]

    pipeline = Dataset.from_arrays(x=X, y=Y, w=WEIGHTS).p.init_variable("score").init_model("net", First)
    pipeline = pipeline.train_model("net", B.x, B.y, sample_weight=B.w)
    pipeline = pipeline.validate_model("net", Dataset.from_arrays(x=X, y=Y, **weights), V.score, metric="mse")
    assert pipeline.run(8).v("score") == pytest.approx(mean_squared_error(Y, X[:, 0], sample_weight=weights.get("w")))
