import pytest
from keras import callbacks

from batchflow_lite.models.tf import internals
from batchflow_lite.models.tf.callbacks import CallbackGroup


class OwnCheckpoint(callbacks.ModelCheckpoint):
    def on_train_batch_end(self, batch, logs=None):
        self.last = batch


@pytest.mark.parametrize(
    ("callback", "acts"),
    [
        (callbacks.ModelCheckpoint("model.keras"), False),
        (callbacks.ModelCheckpoint("model.keras", save_freq=5), True),
        (OwnCheckpoint("model.keras"), True),
        (callbacks.TensorBoard(), False),
        (callbacks.TensorBoard(update_freq="batch"), True),
        (callbacks.TensorBoard(profile_batch=(0, 2)), True),
        (callbacks.LambdaCallback(on_epoch_end=print), False),
        (callbacks.LambdaCallback(on_batch_end=print), True),
    ],
)
def test_which_callbacks_act_on_each_batch(callback, acts):
    assert bool(CallbackGroup([callback]).acting_on_batches("train")) == acts


@pytest.mark.parametrize("callback", [callbacks.ModelCheckpoint("model.keras", save_freq=5), callbacks.TensorBoard()])
def test_the_private_counters_are_where_keras_counts_batches(callback):
    before = dict(vars(callback))
    for hook in ("on_train_batch_begin", "on_train_batch_end", "on_test_batch_begin"):
        getattr(callback, hook)(0)
    changed = {name for name, value in vars(callback).items() if value != before[name]}
    assert changed == set(internals.BATCH_COUNTERS[type(callback)])
