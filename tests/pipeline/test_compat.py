"""Programs in the style of BatchFlow's documentation."""

import threading

import numpy as np

from batchflow_lite import (
    IF,
    B,
    Batch,
    C,
    Config,
    Dataset,
    DatasetIndex,
    I,
    L,
    P,
    Pipeline,
    R,
    V,
    action,
    eval_expr,
    make_rng,
)


class Pairs(Batch):
    components = "x", "y"


def pairs():
    return Dataset(4, Pairs, preloaded=(np.arange(4), np.arange(4) * 10))


def test_an_index_makes_batches():
    index = DatasetIndex.from_index(list("abcde"))
    assert [each.indices.tolist() for each in index.gen_batch(2, n_epochs=1)] == [["a", "b"], ["c", "d"], ["e"]]
    assert index.next_batch(3).indices.tolist() == ["a", "b", "c"]
    assert index.create_batch([4, 0], as_array=True).tolist() == index.subset_by_pos([4, 0]).tolist() == ["e", "a"]
    assert sorted(index.shuffle(1)) == list(range(5))
    assert (index.is_split, index.split(0.6).is_split) == (False, True)


def test_data_by_name():
    part = Dataset.from_dataset(pairs(), [3, 1])
    assert part.y.tolist() == part.data.y.tolist() == part.next_batch(2).data.y.tolist() == [30, 10]
    assert part.next_batch(2).as_dataset().create_batch([1]).x.tolist() == [1]
    merged, rest = Pairs.merge([Pairs.from_data(data=([1], [2])), Pairs.from_data(data=([3, 5], [4, 6]))], 2)
    assert (merged.y.tolist(), rest.x.tolist()) == ([2, 4], [5])


def test_a_load_of_your_own():
    class Own(Pairs):
        @action
        def load(self, src):
            self._data = src[0][self.indices], src[1][self.indices]
            return self

    batch = Dataset(4, Own).p.load(np.arange(8).reshape(2, 4)).do_nothing().next_batch(2)
    assert (batch.data[0].tolist(), batch.y.tolist()) == ([0, 1], [4, 5])


def test_a_pipeline():
    with Pipeline() as p:
        template = p.init_variable("lock", threading.Lock()).init_variable("seen", {}) + p.save_to(
            V("seen", "a"), {I.current: C("a/b")}
        )
    pipeline = (Config({"a/b": 1}) >> template << pairs()).run_later(2).set_config({"a/b": 2}).run_now()
    assert (pipeline.v("seen"), len(pipeline), pipeline.create_batch([2]).y[0]) == ({1: 2, 2: 2}, 4, 20)
    assert list(pipeline.config.items(flatten=True)) == [("a/b", 2)]
    pipeline.delete_all_variables()
    assert not pipeline.has_variable("seen")


def test_expressions():
    batch = Dataset.from_arrays(rows=[{"a": "x"}, {"a": "y"}]).p.update(L("rows")["b"], P(R([7]))).next_batch(2)
    assert eval_expr([L("rows")["a"].upper(), L.rows["b"]], batch=batch) == [["X", "Y"], [7, 7]]
    assert eval_expr([IF(B.size > 1, B.size.format("{:.1f}"), B.missing), B.size.str()], batch=batch) == ["2.0", "2"]


def test_no_eval():
    class Own(Batch):
        @action(no_eval="dst")
        def count(self, dst):
            dst.set(len(self), batch=self)
            return self

    assert Dataset(3, Own).p.init_variable("n").count(dst=V("n")).run(3).v("n") == 3


def test_make_rng():
    own = np.random.default_rng(0)
    assert (make_rng(False), make_rng(own)) == (None, own)
    assert make_rng(5).random() == np.random.Generator(np.random.SFC64(5)).random()
