import keras
import numpy as np
import pytest

import batchflow_lite as bf
from batchflow_lite import B, Dataset, Pipeline
from tests.support import assert_close, assert_same, state_of

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("padding", ["pre", "post"])
@pytest.mark.parametrize("truncating", ["pre", "post"])
@pytest.mark.parametrize("step_shape", [(), (2,)])
def test_padding_equals_that_of_keras(padding, truncating, step_shape):
    items = [RANDOM.integers(1, 9, (length, *step_shape)) for length in (3, 0, 12, 10, 25)]
    sides = {"padding": padding, "truncating": truncating}
    for maxlen, length in (10, 10), (None, 32), (100, 32):
        batch = Pipeline().pad_sequences("x", maxlen, value=-1, mask="mask", **sides)(x=items)
        assert_same(batch.x, keras.utils.pad_sequences(items, length, value=-1, **sides))
        assert_same(batch.mask, (batch.x > 0).reshape(5, length, -1)[..., 0])


def test_lengths_double_from_the_least():
    pad = Pipeline().pad_sequences("x", 20, minlen=3)
    assert [pad(x=[[1] * length]).x.shape[1] for length in (0, 3, 4, 6, 7, 13, 30)] == [3, 3, 6, 6, 12, 20, 20]


def test_empty_and_missing_items_do_not_change_the_type():
    padded = Pipeline().pad_sequences("x", 2)(x=[[], None, [4]]).x
    assert (padded.tolist(), padded.dtype.kind) == ([[0, 0], [0, 0], [4, 0]], "i")


def test_text_is_refused():
    with pytest.raises(ValueError, match=r"tokenize\('x'\) first"):
        Pipeline().pad_sequences("x")(x=["some text"])


def test_sequences_are_standardized_before_padding_and_stacked_after_it():
    data = Dataset.from_arrays(x=[[1.0], [], [3.0, 1.0, 3.0]], y=[[5], [], [6, 7, 8]])
    steps = data.p.standardize("x").pad_sequences(["x", "y"], 2).stack(["x", "y"]).fit(batch_size=1)
    assert steps.collect(B.features).tolist() == [[[-1, 5], [0, 0]], [[0, 0], [0, 0]], [[1, 6], [-1, 7]]]
    with pytest.raises(ValueError, match="would include the padding"):
        data.p.pad_sequences("x").stack("x").standardize("features").fit()


def test_fused_training_equals_unfused_and_a_prediction_does_not_depend_on_its_batch():
    def network():
        layers = keras.layers
        embedding = layers.Embedding(5, 2, mask_zero=True)
        return keras.Sequential([embedding, layers.GlobalAveragePooling1D(), layers.Dense(1)])

    data = Dataset.from_arrays(text=["a b", "", "c " * 12, "b c"] * 4, y=RANDOM.random(16))
    features = data.p.tokenize("text", dst="ids").pad_sequences("ids").fit()
    template = features.init_model("net", network, config={"loss": "mse"}).train_model("net", B.ids, B.y)
    fused, unfused = ((template << data).run(4, 1, n_epochs=2, bucket_by="ids", fuse=each) for each in (True, False))
    assert_same(state_of(fused.m("net")), state_of(unfused.m("net")))
    predict = features.import_model("net", fused).predict_model("net", B.ids, save_to=B.guess)
    assert_close(predict.collect(B.guess, 4), predict.collect(B.guess, 4, bucket_by="text"))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_layers_after_a_recurrent_one_do_not_read_the_padding(tmp_path):
    def network():
        layers = keras.layers
        recurrent = [layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.LSTM(2, return_sequences=True)]
        start, end = layers.Embedding(5, 3, mask_zero=True), [layers.GlobalAveragePooling1D(), layers.Dense(1)]
        return keras.Sequential([keras.Input((None,)), start, *recurrent, *end])

    padding = Pipeline().pad_sequences("ids", minlen=2)
    train = (Dataset.from_arrays(ids=[[1, 2, 3], [4]], y=[0, 1]) >> padding).init_model(
        "net", network, config={"loss": "mse"}
    )
    train = train.train_model("net", B.ids, B.y).run(2)
    bf.save(padding.import_model("net", train).predict_model("net", B.ids, save_to=B.y), tmp_path / "saved.bfl")
    predict = bf.load(tmp_path / "saved.bfl")
    np.testing.assert_allclose(predict(ids=[[1, 2]]).y[0], predict(ids=[[1, 2], [3] * 30]).y[0], atol=1e-6)
    with pytest.raises(ValueError, match="masks"):
        train.save_model_now("net", tmp_path / "net.keras")
