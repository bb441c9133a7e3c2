import keras
import numpy as np
import pytest
from keras import layers, ops

from batchflow_lite import B, Dataset, V
from tests.support import FlushLog, assert_close, assert_same, state_of

SIZE, ITEMS = 4, 11


class Block(layers.Layer):
    """Attention as users write it by hand."""

    def build(self, shape):
        self.project, self.norm = layers.Dense(3 * shape[-1]), layers.LayerNormalization()

    def call(self, x):
        query, key, value = ops.split(self.project(x), 3, -1)
        return self.norm(x + ops.softmax(query @ ops.transpose(key, (0, 2, 1))) @ value)


class Centered(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, 0)


def trained(middle, masks):
    """Our pipeline and Keras's model, after the same steps on sequences as long as a batch."""
    random = np.random.default_rng(0)
    x, y, weights = random.integers(3, size=(ITEMS, SIZE)), random.normal(size=(ITEMS, SIZE, 1)), random.random(ITEMS)
    ours, theirs = (
        keras.Sequential([keras.Input((SIZE,)), layers.Embedding(3, SIZE, mask_zero=masks), middle(), layers.Dense(1)])
        for _ in "ab"
    )
    theirs.set_weights(ours.get_weights())
    data = Dataset.from_arrays(x=x, y=y, weights=weights).p.init_variable("losses")
    pipeline = data.init_model("static", ours, "net", {"loss": "mse", "optimizer": ("SGD", {"lr": 0.1})})
    pipeline = pipeline.train_model("net", B.x, B.y, sample_weight=B.weights, save_to=V("losses", "a")).run(SIZE)
    theirs.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    losses = []
    for rows in np.split(np.arange(ITEMS), [SIZE, 2 * SIZE]):
        theirs.reset_metrics()
        losses.append(theirs.train_on_batch(x[rows], y[rows], weights[rows, None]))
    assert_close(pipeline.v("losses"), losses, 1e-4)
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-4)
    predict = data.import_model("net", pipeline).predict_model("net", B.x, save_to=B.guess)
    expected = np.concatenate([theirs(each) for each in np.split(x, [SIZE, 2 * SIZE])])
    assert_close(predict.collect(B.guess, batch_size=SIZE), expected, 1e-4)
    return pipeline


@pytest.mark.parametrize(
    ("middle", "masks", "bodies"),
    [
        (Block, False, 1),
        (layers.BatchNormalization, False, 1),
        (lambda: layers.GRU(2, return_sequences=True), True, 1),
        (Centered, False, 2),
        (lambda: layers.Dense(2, activity_regularizer="l2"), False, 2),
    ],
)
def test_a_short_batch_counts_as_in_keras_and_is_compiled_only_if_it_must_be(middle, masks, bodies):
    assert len(trained(middle, masks=masks).m("net")._compiler.latest["train"]._traces) == bodies


def test_sequences_of_changing_length_compile_once_and_agree_fused_unfused_and_resumed(tmp_path):
    random = np.random.default_rng(0)
    ids = [random.integers(1, 9, length) for length in random.integers(1, 40, 50)]
    dataset = Dataset.from_arrays(ids=ids, y=random.random(50))

    def network():
        return keras.Sequential([layers.Embedding(9, 3, mask_zero=True), layers.LSTM(3), layers.Dense(1)])

    def run(n_epochs, **options):
        pipeline = dataset.p.pad_sequences("ids", minlen=2).init_model("net", network, config={"loss": "mse"})
        return pipeline.train_model("net", B.ids, B.y).run(
            4, True, n_epochs=n_epochs, seed=0, bucket_by="ids", **options
        )

    with FlushLog() as calls:
        fused = run(2)
    assert len(fused.m("net")._compiler._programs) == 1
    assert max(calls) > 5
    run(1, checkpoint=tmp_path)
    for other in (run(2, fuse=False), run(2, checkpoint=tmp_path)):
        assert_same(state_of(other.m("net")), state_of(fused.m("net")))


def test_a_bad_id_among_waiting_batches_of_changing_length_is_named():
    ids = [np.arange(1, length) for length in [3, 3, 4, 4, 6, 6, 3, 3, 4, 11, 3, 3]]
    network = keras.Sequential([layers.Embedding(9, 3, mask_zero=True), layers.GRU(3), layers.Dense(1)])
    pipeline = Dataset.from_arrays(ids=ids, y=np.ones(12)).p.pad_sequences("ids", minlen=2)
    pipeline = pipeline.init_model("static", network, "net", {"loss": "mse"}).train_model("net", B.ids, B.y)
    with pytest.raises(ValueError, match="id 9"):
        pipeline.run(2)
    assert int(pipeline.m("net").optimizer.iterations) == 4
