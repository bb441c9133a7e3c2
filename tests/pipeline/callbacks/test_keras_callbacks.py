import keras
import numpy as np
import pytest
from keras import callbacks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from batchflow_lite import B, Batch, Dataset, I, V, action
from tests.numpy_model import NumpyModel
from tests.support import FlushLog, assert_close, assert_same, linear, state_of, table, training, values

TRAIN, HELD_OUT = table(25), table(12, seed=1)
DATA, VALIDATION = ((values(each, "x"), values(each, "y")) for each in (TRAIN, HELD_OUT))


def unbuilt():
    return keras.Sequential([keras.layers.Dense(1)])


def validated(network=linear, dataset=TRAIN, **options):
    pipeline = training(dataset, network, {"optimizer": ("SGD", {"lr": 0.1})}).init_variable("scores")
    return pipeline.validate_model("net", HELD_OUT, V("scores", "a"), restore_best=False, **options)


def both(make_callbacks, epochs):
    """Train one model here and one with `fit`, and give each with its callbacks."""
    found = []
    for _ in "ab":
        network = linear()
        network.set_weights([np.ones((3, 1)) / 2, np.zeros(1)])
        network.compile(keras.optimizers.SGD(0.05), "mse", metrics=["mean_absolute_error"])
        found.append((network, make_callbacks()))
    (ours, our_callbacks), (theirs, their_callbacks) = found
    pipeline = TRAIN.p.init_model("net", ours, "static").train_model("net", B.x, B.y)
    pipeline = pipeline.validate_model("net", HELD_OUT, restore_best=False)
    pipeline.run(10, n_epochs=epochs, callbacks=our_callbacks)
    theirs.fit(*DATA, 10, epochs, 0, their_callbacks, validation_data=VALIDATION, shuffle=False)
    return pipeline, *found


def test_rates_logs_and_stopping_are_those_of_fit():
    def make():
        return [
            callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=0.05, cooldown=1),
            callbacks.EarlyStopping("val_mean_absolute_error", 0.05, 5, restore_best_weights=True),
            callbacks.History(),
        ]

    with FlushLog() as windows:
        _, (ours, (*_, our_history)), (theirs, (*_, their_history)) = both(make, 50)
    assert our_history.history["learning_rate"] == their_history.history["learning_rate"]
    assert len(set(our_history.history["learning_rate"])) > 2
    assert len(our_history.epoch) < 50
    for name in ("loss", "val_loss", "val_mean_absolute_error"):
        assert_close(our_history.history[name], their_history.history[name])
    assert_close(ours.get_weights(), theirs.get_weights())
    assert 3 in windows[-6:], "an epoch is one call"


class Trace(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls, self.losses = [], []
        for name in dir(callbacks.Callback):
            if name.startswith(("on_train", "on_test", "on_epoch")):
                setattr(self, name, lambda *args, name=name, logs=None: self.note(name, *args, logs))

    def note(self, name, *args):
        self.calls.append((name, *(each for each in args if isinstance(each, int))))
        self.losses += [each["loss"] for each in args if isinstance(each, dict) and "loss" in each]


def test_a_callback_of_each_batch_is_called_as_by_fit_and_is_named_as_the_cost():
    pipeline, (_, [ours]), (_, [theirs]) = both(lambda: [Trace()], 2)
    assert ours.calls == theirs.calls
    assert_close(ours.losses, theirs.losses)
    assert ours.params == theirs.params
    assert "not fused: the callback Trace acts on each batch" in pipeline.explain()


def test_stopping_within_an_epoch_ends_that_epoch():
    history, stopping = callbacks.History(), callbacks.LambdaCallback()
    stopping.on_train_batch_end = lambda batch, logs: setattr(stopping.model, "stop_training", batch == 1)
    pipeline = validated().run(10, n_epochs=5, callbacks=[stopping, history])
    assert len(pipeline.v("loss")) == 2
    assert history.history["val_loss"] == pipeline.v("scores")


def test_a_schedule_reaches_the_first_step_of_a_model_that_its_first_batch_builds():
    pipeline = TRAIN.p.init_variable("rates").init_model("net", unbuilt, config={"loss": "mse"})
    pipeline = pipeline.train_model("net", B.x, B.y, fetches="learning_rate", save_to=V("rates", "a"))
    pipeline.run(10, n_epochs=2, callbacks=[callbacks.LearningRateScheduler(lambda epoch, rate: 0.5 / (epoch + 1))])
    assert pipeline.v("rates") == [0.5] * 3 + [0.25] * 3


def test_tensorboard_and_model_checkpoint_write_their_files_and_steps_stay_fused(tmp_path):
    class Own(Batch):
        @action
        def nothing(self):
            return self

    dataset = Dataset.from_arrays(x=DATA[0], y=DATA[1], batch_class=Own)
    pipeline = dataset.p.nothing() + validated(dataset=dataset, metric=["r2", "mae"])
    best = callbacks.ModelCheckpoint(tmp_path / "best.keras", "val_r2", save_best_only=True)
    pipeline.run(10, seed=0, n_epochs=3, callbacks=[callbacks.TensorBoard(tmp_path, histogram_freq=1), best])
    assert "not fused" not in pipeline.explain()
    assert "TensorBoard, between epochs" in pipeline.explain()

    def scalars(part, tag):
        return [
            make_ndarray(each.tensor_proto) for each in EventAccumulator(str(tmp_path / part)).Reload().Tensors(tag)
        ]

    assert_close(scalars("validation", "epoch_mae"), [each["mae"] for each in pipeline.v("scores")])
    assert_close(scalars("train", "epoch_loss"), np.average(np.reshape(pipeline.v("loss"), (3, 3)), 1, [10, 10, 5]))
    assert_close(scalars("train", "epoch_learning_rate"), [0.1] * 3)
    assert_same(keras.saving.load_model(tmp_path / "best.keras").get_weights(), pipeline.m("net").get_weights())


class Counting(callbacks.Callback):
    """It can be made to fail at the start of an epoch."""

    epochs, fails_at = 0, None

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.fails_at:
            raise InterruptedError
        self.epochs += 1

    def get_state(self):
        return self.epochs

    def set_state(self, state):
        self.epochs = state


@pytest.mark.parametrize("checkpoint_every", [3, 7])
def test_a_resumed_run_restores_the_counters_and_the_log(tmp_path, checkpoint_every):
    def trained(log, fails_at=None, **options):
        counting, history = Counting(), callbacks.History()
        counting.fails_at = fails_at
        given = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(patience=2, min_delta=10),
            callbacks.EarlyStopping(patience=6, min_delta=10, restore_best_weights=True),
            callbacks.ModelCheckpoint(tmp_path / "best.weights.h5", save_best_only=True, save_weights_only=True),
            callbacks.CSVLogger(tmp_path / log),
        ]
        pipeline = validated(unbuilt, metric="mae")
        pipeline.run(10, shuffle=0, n_epochs=20, callbacks=[*given, counting, history], **options)
        return state_of(pipeline.m("net")), (tmp_path / log).read_text(), counting.epochs, history.history

    options = {"checkpoint": tmp_path / "run", "checkpoint_every": checkpoint_every}
    with pytest.raises(InterruptedError):
        trained("resumed.csv", fails_at=4, **options)
    whole = trained("whole.csv", fuse=False)
    assert whole[2] == 7
    assert_same(trained("resumed.csv", **options), whole)
    assert_same(trained("resumed.csv", **options), whole)


def test_a_checkpoint_of_other_callbacks_is_refused(tmp_path):
    given = [callbacks.EarlyStopping(patience=3, min_delta=0.1)]
    validated().run(10, seed=0, callbacks=given, checkpoint=tmp_path)
    validated().run(10, seed=0, n_epochs=2, callbacks=given, checkpoint=tmp_path)
    for other in ([callbacks.EarlyStopping(patience=4, min_delta=0.1)], []):
        with pytest.raises(ValueError, match="EarlyStopping, number 1"):
            validated().run(10, seed=0, n_epochs=3, callbacks=other, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("pipeline", "callback", "options", "message"),
    [
        (validated(), print, {}, "use `every`"),
        (validated(), callbacks.EarlyStopping("val_los"), {}, "Did you mean 'val_loss'"),
        (training(TRAIN), callbacks.ReduceLROnPlateau(), {}, "Unknown monitor of ReduceLROnPlateau 'val_loss'"),
        (validated(), Trace(), {"checkpoint": "run"}, "get_state"),
        (validated(), callbacks.BackupAndRestore("backup"), {}, "checkpoint=folder"),
        (validated(), callbacks.History(), {"replicas": 2}, "`replicas`"),
        (training(TRAIN, NumpyModel), callbacks.History(), {}, "one Keras model"),
        (training(TRAIN, learning_rate=I()), callbacks.ReduceLROnPlateau("loss"), {}, "both an expression"),
    ],
)
def test_mistakes_are_refused(pipeline, callback, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        pipeline.run(10, callbacks=[callback], **options)
