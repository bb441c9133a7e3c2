"""A stream trains, fits and validates as the same items in arrays do."""

import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest

from batchflow_lite import B, Batch, Dataset, I, Pipeline, V, action
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.pipeline.serialization.fingerprints import dataset_content
from tests.numpy_model import NumpyModel
from tests.support import FlushLog, assert_same, linear, state_of, table, training

DATA = table(203)
X, Y = DATA.x, DATA.y


def batches(size=8):
    return ({"x": X[start : start + size], "y": Y[start : start + size]} for start in range(0, len(X), size))


def validated(dataset, validation, **options):
    pipeline = training(dataset, NumpyModel).init_variable("scores")
    return pipeline.validate_model("net", validation, save_to=V("scores", mode="a"), metric="mae", **options)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"fuse": False, "prefetch": 3}])
@pytest.mark.parametrize(
    "length",
    [{"n_epochs": 3}, {"n_iters": 60}, {"batch_size": 5, "n_epochs": 2}, {"batch_size": 20, "drop_last": True}],
)
@pytest.mark.parametrize("every", [None, 7])
def test_training_and_validation_equal_those_on_arrays(length, options, every):
    stream = Dataset.from_batches(batches)
    expected = validated(DATA, DATA, every=every).run(**{"batch_size": 8, **length}, seed=0)
    found = validated(stream, stream, every=every).run(**length, **options, seed=0)
    assert_same([found.v("loss"), found.v("scores")], [expected.v("loss"), expected.v("scores")])
    assert_same(state_of(found.m("net")), state_of(expected.m("net")))


def test_a_keras_model_trains_fused_from_tf_data():
    import tensorflow as tf

    stream = Dataset.from_batches(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8), ["x", "y"])
    with FlushLog() as flushes:
        fused = training(stream, linear).run(n_epochs=3, seed=0)
    assert max(flushes) > 4
    assert_same(fused.v("loss"), training(stream, linear).run(n_epochs=3, seed=0, fuse=False).v("loss"))
    np.testing.assert_allclose(fused.v("loss"), training(DATA, linear).run(8, n_epochs=3, seed=0).v("loss"), rtol=1e-4)


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_tf_data_gives_its_own_batches_and_shuffles_anew(drop_remainder):
    import tensorflow as tf

    items = tf.data.Dataset.from_tensor_slices(({"x": X, "word": Y.astype(str), "flag": Y > 0}, Y))
    source = items.batch(3, drop_remainder)
    found = [tuple(batch.data) for batch in Dataset.from_batches(source, "y").gen_batch()]
    assert_same(found, [(y, *inputs.values()) for inputs, y in source.as_numpy_iterator()])
    shuffled = Dataset.from_batches(items.shuffle(300).batch(7), "y")
    first, second = (shuffled.p.collect(B.y) for _ in range(2))
    assert sorted(first) == sorted(Y)
    assert first.tolist() != second.tolist()
    padded = tf.data.Dataset.range(4).map(tf.range).padded_batch(2)
    assert [batch.x.shape for batch in Dataset.from_batches(padded, "x").gen_batch()] == [(2, 1), (2, 3)]


def test_a_data_loader_gives_its_length():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 50)
    stream = Dataset.from_batches(loader, ["x", "y"])
    assert_same(stream.p.collect((B.x, B.y)), (X, Y))
    assert stream.p.update(B.total, I("total")).next_batch(n_epochs=2).total == 10


def test_fitting_and_metrics():
    stream = Dataset.from_batches(batches)
    scale = Pipeline().standardize("y", dst="scaled").fit(stream)
    np.testing.assert_allclose((stream >> scale).collect(B.scaled), (Y - Y.mean()) / Y.std(), atol=1e-5)
    scored = stream.p.init_variable("m").gather_metrics("regression", B.y, B.x[:, 0], save_to=V("m", mode="a")).run()
    assert scored.v("m").evaluate("mae") == pytest.approx(np.abs(Y - X[:, 0]).mean())


@pytest.mark.parametrize(
    ("batch", "names", "expected"),
    [
        ((X, Y), None, ["data_0", "data_1"]),
        ([X, Y], ["a", "b"], ["a", "b"]),
        (X, "a", ["a"]),
        (({"a": X, "b": X}, Y), "y", ["y", "a", "b"]),
        ({"a": X, "b": None}, "a", ["a"]),
        (pd.DataFrame({"a": Y, "size": Y}), None, ["a", "size"]),
    ],
)
def test_the_forms_of_a_batch(batch, names, expected):
    found = Dataset.from_batches(lambda: [batch], names).next_batch()
    assert (list(found.components), len(found)) == (expected, 203)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([(X[0], Y[0])], "found one value"),
        ([(X, Y[:5])], "one length"),
        ([{"x": X}, {"y": Y}], "first batch has"),
        ([], "no items"),
        (lambda: None, "Expected an iterator"),
        (X, "found ndarray"),
    ],
)
def test_bad_streams_are_named(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset.from_batches(source).p.run()


@pytest.mark.parametrize("wrap", [lambda it: it, lambda it: lambda: it, lambda it: lambda: (each for each in it)])
def test_a_used_iterator_is_an_error(wrap):
    pipeline = training(Dataset.from_batches(wrap(batches())), NumpyModel)
    with pytest.raises(ValueError, match="makes a new iterator"):
        pipeline.run(n_epochs=2)
    assert len(pipeline.v("loss")) == 26


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("split", lambda stream: stream.split()),
        ("cv_split", lambda stream: stream.cv_split()),
        ("windows", lambda stream: stream.windows(3)),
        ("len", len),
        ("shuffle", lambda stream: stream.p.run(shuffle=0)),
        ("replace", lambda stream: stream.p.run(8, replace=True)),
        ("checkpoint", lambda stream: stream.p.run(checkpoint="folder")),
        ("replicas", lambda stream: stream.p.run(8, replicas=2)),
        ("load", lambda stream: stream.p.load(src=X, dst="z").run()),
        ("next_batch", lambda stream: (stream.next_batch(2), stream.next_batch(3))),
    ],
)
def test_what_needs_an_index_is_refused_by_name(name, use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TypeError, match=f"`{name}`.* needs an index"):
        use(Dataset.from_batches(batches))


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"fuse": False, "prefetch": 4}])
def test_the_batches_before_an_error_of_the_source_are_trained_on(options):
    def failing():
        yield from itertools.islice(batches(), 20)
        raise OSError("lost")

    pipeline = training(Dataset.from_batches(failing), NumpyModel)
    with pytest.raises(OSError, match="lost"):
        pipeline.run(**options)
    assert len(pipeline.v("loss")) == 20


@pytest.mark.parametrize("row", [100, 199])
def test_a_bad_item_is_found_among_batches_that_were_read_as_one(row):
    words = np.where(np.arange(200) == row, "many", "1").astype(object)
    stream = Dataset.from_batches([{"n": words[n : n + 8], "y": Y[n : n + 8]} for n in range(0, 200, 8)])
    pipeline = stream.p.stack(["n"], dst="x") + training(stream, NumpyModel)
    with pytest.raises(ValueError, match=f"id {row} has 'many'"):
        pipeline.run()
    assert len(pipeline.v("loss")) == row // 8


def test_batches_are_copies_even_of_a_reused_buffer():
    class Doubling(Batch):
        @action
        def double(self):
            self.x *= 2
            return self

    buffer = np.zeros(2)

    def refill():
        for number in range(4):
            buffer[:] = number
            yield {"x": buffer}

    found = Dataset.from_batches(refill, batch_class=Doubling).p.double().collect(B.x, 3)
    assert (found.tolist(), buffer.tolist()) == ([0, 0, 2, 2, 4, 4, 6, 6], [3, 3])


def test_items_of_different_shapes_are_not_joined():
    stream = Dataset.from_batches([{"x": np.ones((2, width))} for width in (3, 3, 3, 5)])
    assert [batch.x.shape for batch in stream.gen_batch(4)] == [(4, 3), (2, 3), (2, 5)]


def test_processes_prefetch_from_a_source_that_cannot_be_pickled():
    pipeline = Dataset.from_batches(batches()).p.update(B.z, B.y * 2)
    assert_same(pipeline.collect(B.z, 50, prefetch=1, target="processes"), Y * 2)


def test_an_endless_stream_and_a_model_that_reads_its_first_batch():
    stream = Dataset.from_batches(itertools.cycle(batches()))
    pipeline = training(stream, NumpyModel, {"width": B.x.shape[1]}).run(n_iters=40)
    assert (len(pipeline.v("loss")), pipeline.m("net").config["width"]) == (40, 3)
    assert "on a stream" in pipeline._repr_html_()
    assert "<StreamDataset: x, y>" in pipeline.explain()


def test_the_fingerprint_follows_the_source():
    def digest(source):
        return fingerprint(dataset_content(Dataset.from_batches(source)))

    assert digest(partial(batches, 4)) == digest(partial(batches, 4)) != digest(partial(batches, 5))
    assert digest(batches()) != digest(batches())
