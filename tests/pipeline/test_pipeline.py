import numpy as np
import pytest

from batchflow_lite import B, Batch, C, Dataset, I, Pipeline, SkipBatchException, StopPipeline, V, action


class Numbers(Batch):
    components = ("x",)

    @action
    def add(self, amount=1):
        self.x += amount
        return self

    @action
    def forget(self):
        self.x += 1

    @action
    def raise_at(self, item, error):
        if item in self.indices:
            raise error
        return self

    @action
    def keep_first(self):
        return Numbers(self.index.create_subset(self.indices[:1]), preloaded={"x": np.arange(6) * 100})

    def helper(self):
        return self


@pytest.fixture
def dataset():
    return Dataset(6, Numbers, np.arange(6))


def result(pipeline, **options):
    return pipeline.collect(B.x, batch_size=2, **options).tolist()


def test_nothing_happens_until_a_run_and_no_operator_changes_its_operands(dataset):
    base = dataset.p.add()
    assert result(base.add(10)) == [11, 12, 13, 14, 15, 16]
    assert result(base * 3) == result(base + Pipeline().add(2)) == [3, 4, 5, 6, 7, 8]
    assert result(base @ 0) == result(base * 0) == [0, 1, 2, 3, 4, 5]
    assert result(base) == [1, 2, 3, 4, 5, 6]


def test_a_template_binds_to_a_dataset_and_a_config_from_either_side(dataset):
    template = Pipeline(config={"by": 1}).add(C("by")) * C("times", default=1)
    assert result(dataset >> template) == [1, 2, 3, 4, 5, 6]
    assert result(template << dataset << {"by": 2}) == result({"times": 2} >> (dataset >> template))
    assert template.config == {"by": 1}
    with pytest.raises(ValueError, match="no dataset"):
        template.run(2)


def test_a_probability_is_drawn_for_each_batch_and_covers_the_whole_group():
    pipeline = Dataset(1000, Numbers, np.zeros(1000)) >> Pipeline().add().add() @ 0.3
    found = pipeline.collect(B.x, batch_size=1, seed=0)
    assert set(found) == {0, 2}
    assert 0.25 < found.mean() / 2 < 0.35


def test_pipelines_of_two_datasets_do_not_add(dataset):
    with pytest.raises(ValueError, match="different datasets"):
        dataset.p + Dataset(2).p


def test_a_bound_template_starts_with_fresh_variables(dataset):
    first = (dataset >> Pipeline().init_variable("ids", []).update(V("ids", mode="e"), B.indices)).run(6)
    assert (first << dataset.create_subset([3])).run(6).v("ids") == [3]
    assert first.v("ids") == list(range(6))


def test_before_and_after_run_once_for_each_run(dataset):
    log = []
    pipeline = dataset.p.call(log.append, I())
    pipeline.before.init_variable("n", 7).call(log.append, "start")
    pipeline.after.call(log.append, V.n)
    pipeline.run(3)
    list(pipeline.gen_batch(6))
    assert log == ["start", 1, 2, 7, "start", 1, 7]


def test_lazy_options_serve_later_calls(dataset):
    pipeline = dataset.p.add().run(4, n_epochs=1, lazy=True)
    assert [len(batch) for batch in pipeline.gen_batch()] == [4, 2]
    assert [len(pipeline.next_batch()), len(pipeline.next_batch())] == [4, 2]
    with pytest.raises(StopIteration):
        pipeline.next_batch()
    assert pipeline.reset("iter").next_batch().x.tolist() == [1, 2, 3, 4]


def test_options_may_come_from_the_config(dataset):
    assert len((dataset.p << {"size": 5}).next_batch(C("size"))) == 5


def test_a_skipped_batch_is_left_out_and_a_stop_ends_the_run_normally(dataset):
    assert result(dataset.p.raise_at(2, SkipBatchException)) == [0, 1, 4, 5]
    log = []
    pipeline = dataset.p.raise_at(4, StopPipeline).call(log.append, I())
    pipeline.after.call(log.append, "end")
    pipeline.run(2, n_epochs=None)
    assert log == [1, 2, "end"]


@pytest.mark.parametrize("kind", [ValueError, IndexError, StopIteration])
def test_an_actions_error_reaches_the_caller_with_its_step_and_ids(dataset, kind):
    with pytest.raises(kind) as caught:
        (dataset.p.add() + Pipeline().raise_at(3, kind) * 2).run(2)
    (note,) = caught.value.__notes__
    assert "raise_at(3" in note
    assert f"{__file__}:" in note
    assert "batch 2 with ids [2, 3]" in note


def test_a_stray_stop_iteration_never_ends_a_loop_quietly(dataset):
    pipeline = dataset.p.raise_at(0, StopIteration)
    with pytest.raises(RuntimeError, match="raise_at"):
        list(pipeline.gen_batch(2))
    with pytest.raises(RuntimeError, match="raise_at"):
        pipeline.next_batch(2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p: p.run(2, shufle=True), "Did you mean 'shuffle'"),
        (lambda p: p.gen_batch(2, n_epoch=3), "Did you mean 'n_epochs'"),
        (lambda p: p.addd(), "Did you mean 'add'"),
        (lambda p: (p + Pipeline().addd()).run(2), "Did you mean 'add'"),
        (lambda p: (p + Pipeline().trian_model("net")).run(2), "Did you mean 'train_model'"),
        (lambda p: p.helper(), "Put @action above it"),
        (lambda p: p.forget().run(2), "'forget' returned None.*return self"),
        (lambda p: p.reset("variable"), "Did you mean 'variables'"),
        (lambda p: p @ 1.5, "probability from 0 to 1"),
        (lambda p: p * 1.5, "whole number"),
        (lambda p: p.init_model("dinamic", object, "net"), "Did you mean 'dynamic'"),
    ],
)
def test_mistakes_are_explained(dataset, mistake, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        mistake(dataset.p)


def test_an_action_may_return_a_new_batch(dataset):
    pipeline = dataset.p.init_variable("seen").keep_first().update(V("seen", "a"), (I(), B().pipeline))
    assert result(pipeline) == [0, 200, 400]
    assert pipeline.v("seen")[-1] == (3, pipeline)


def test_namespaces_call_and_print(dataset, capsys):
    pipeline = dataset.p.add_namespace("numpy").init_variables("low", "high").median(B.x, save_to=V.low)
    pipeline.call(divmod, V.low, 2, save_to=[V.high, None]).print(V.low, V.high, sep="|").run(3)
    assert capsys.readouterr().out == "1.0|0.0\n4.0|2.0\n"


def test_loops_over_one_pipeline_nest(dataset):
    pipeline = dataset.p
    assert sum(1 for _ in pipeline.gen_batch(2) for _ in pipeline.gen_batch(3)) == 6


def test_a_template_takes_an_action_over_a_built_in_step_only_from_its_own_batch_class():
    class Own(Batch):
        @action
        def stack(self, names):
            self.add_components("features", [names] * len(self))
            return self

    template = Pipeline().stack("x")
    for batch_class, expected in [(Batch, [[1], [2]]), (Own, ["x", "x"])]:
        dataset = Dataset.from_arrays(batch_class=batch_class, x=[1, 2])
        assert (dataset >> template).collect(B.features).tolist() == expected


def test_an_action_may_be_spelt_like_a_method():
    class Own(Batch):
        @action
        def rebatched(self):
            self.x += 1
            return self

    assert (Dataset.from_arrays(batch_class=Own, x=[1]) >> Pipeline().rebatched()).collect(B.x) == [2]


def test_a_note_lists_only_a_few_ids():
    with pytest.raises(ZeroDivisionError, match=r"ids \[0, 1, 2, \.\.\., 97, 98, 99\]"):
        Dataset(100).p.call(lambda: 1 / 0).run(100)
