"""Fused runs must equal runs of a batch at a time, bit for bit, whatever goes wrong."""

import os
import signal
import time

import keras
import numpy as np
import pytest

from batchflow_lite import (
    B,
    Batch,
    Dataset,
    DivergenceError,
    F,
    I,
    M,
    Pipeline,
    R,
    SkipBatchException,
    StopPipeline,
    V,
    action,
)
from batchflow_lite.models.metrics import RegressionMetrics
from batchflow_lite.models.tf import TFModel
from batchflow_lite.models.tf.compilation.programs import LoopProgram
from tests.numpy_model import NumpyModel
from tests.support import FlushLog, assert_same, linear, noisy, state_of, table, training, values

ITEMS, SIZE = 43, 5
each_framework = pytest.mark.parametrize("network", [noisy, NumpyModel], ids=["tensorflow", "numpy"])


class Busy(Batch):
    scratch = np.zeros((SIZE, 3))

    @action
    def jitter(self):
        self.x += self.random.normal(size=self.x.shape) / 10
        return self

    @action
    def reuse_buffer(self):
        view = self.scratch[: len(self)]
        view[:] = self.x
        self.x = view
        return self

    @action
    def wipe(self):
        self.x[:] = self.y[:] = 0
        return self

    @action
    def peek(self, every, look):
        if self.iteration % every == 0:
            self.pipeline.v("seen").append(look(self.pipeline))
        return self

    @action
    def at(self, iteration, event):
        if self.iteration == iteration:
            event(self)
        return self

    @action(pure=True)
    def idle(self):
        return self


def throw(error):
    def event(batch):
        raise error

    return event


def busy_table():
    source = table(ITEMS)
    return Dataset.from_arrays(batch_class=Busy, x=values(source, "x"), y=values(source, "y"))


def numpy_model():
    model = NumpyModel()
    model.train(np.ones((2, 3)), np.ones(2))
    return model


@pytest.fixture(scope="module", params=["tensorflow", "numpy"])
def rewound(request):
    """One compiled model for all cases, put back to its first state on each call."""
    if request.param == "numpy":
        return numpy_model
    model = TFModel({"loss": "mse"}, noisy)
    model.train(np.ones((2, 3)), np.ones(2))
    variables = [*model.model.variables, *model.optimizer.variables]
    first = [np.array(each) for each in variables]

    def rewind():
        for variable, value in zip(variables, first, strict=True):
            variable.assign(value)
        model.exposed = False
        return model

    return rewind


EITHER_SIDE = [
    Pipeline().jitter(),
    Pipeline().jitter() @ 0.5,
    Pipeline().update(V.count, V.count + 1),
    Pipeline().update(V("ids", "e"), B.indices),
    Pipeline().update(B.x, B.x + R("normal")),
    Pipeline().peek(7, lambda pipeline: len(pipeline.v("loss") or ())),
    Pipeline().peek(9, lambda pipeline: pipeline.m("net").get_weights()[0]),
    Pipeline().peek(11, lambda pipeline: pipeline.m("net").predict(np.ones((SIZE, 3)))),
    Pipeline().update(V("table", "u"), {I(): B.size}),
    Pipeline().peek(1, lambda pipeline: pipeline.v("nested")["steps"].append(len(pipeline.v("nested")["steps"]))),
    Pipeline().at(4, throw(SkipBatchException)),
]
BEFORE = [*EITHER_SIDE, Pipeline().reuse_buffer()]
FOLLOWERS = [
    Pipeline().update(V("doubled", "a"), V.loss[-1] * 2),
    Pipeline().gather_metrics(RegressionMetrics, B.y, V.predicted, save_to=V("metrics", "a")),
    Pipeline().update(V.last, V.loss[-1 - 30 * (I() == 27)]),  # fails at that batch
]
AFTER = [*EITHER_SIDE, Pipeline().wipe()]
FAILURES = [
    lambda batch: batch.y.fill(np.nan),
    throw(ValueError("injected")),
    throw(KeyboardInterrupt()),
    throw(StopPipeline()),
]


def generate(seed):
    random = np.random.default_rng(seed)

    def some(choices, most):
        chosen = random.choice(len(choices), random.integers(most + 1), replace=False)
        return sum((choices[number] for number in chosen), Pipeline())

    pipeline = Pipeline().init_variables("loss", "predicted", "ids", "doubled", "metrics", "last")
    pipeline = pipeline.init_variable("count", 0).init_variable("seen", []).init_variable("table", {})
    pipeline = pipeline.init_variable("nested", {"steps": []}) + some(BEFORE, 3 * (seed % 4 > 0))
    if seed % 2:
        pipeline = pipeline.at(int(random.integers(15, 30)), FAILURES[seed // 2 % 4])
    use = pipeline.train_model if seed % 5 else pipeline.predict_model
    pipeline = use("net", B.x, B.y, fetches=["loss", "predictions"], save_to=[V("loss", "a"), V.predicted])
    return pipeline + some(FOLLOWERS, 2) + some(AFTER, 2 * (seed % 4 > 0))


def observe(pipeline, model, fuse, seed):
    pipeline = busy_table() >> pipeline.import_model("net", model)
    error = None
    with FlushLog() as windows:
        try:
            pipeline.run(SIZE, shuffle=True, seed=seed, n_epochs=4, fuse=fuse)
        except (ValueError, IndexError, DivergenceError, KeyboardInterrupt) as raised:
            error = type(raised), str(raised), getattr(raised, "__notes__", [""])[-1]
    variables = {name: pipeline.v(name) for name in ("loss", "predicted", "ids", "doubled", "count", "table", "nested")}
    metrics = pipeline.v("metrics") and pipeline.v("metrics").evaluate(["mse", "r2"])
    return max(windows), [error, variables, pipeline.v("seen"), metrics, state_of(model), pipeline._state.cursor]


@pytest.mark.parametrize("seed", range(120))
def test_generated_pipelines_agree(rewound, seed):
    pipeline = generate(seed)
    longest_unfused, unfused = observe(pipeline, rewound(), False, seed)
    longest_fused, fused = observe(pipeline, rewound(), True, seed)
    assert_same(fused, unfused)
    assert longest_unfused == 1
    assert longest_fused > 1


@each_framework
def test_a_bad_item_among_many_batches_stops_at_the_same_batch(network):
    x = values(table(ITEMS), "x")
    x[37] = np.inf
    results = []
    for fuse in (True, False):
        pipeline = training(Dataset.from_arrays(x=x, y=np.ones(ITEMS)), network)
        with pytest.raises(DivergenceError, match=r"(?s)step 19\b.*feed 'inputs'.*ids \[36, 37\]"):
            pipeline.run(2, seed=0, fuse=fuse)
        results.append([pipeline.v("loss"), state_of(pipeline.m("net"))])
    assert_same(*results)
    assert len(results[0][0]) == 18


@each_framework
def test_two_models_fuse_side_by_side(network):
    both = training(table(ITEMS)).init_model("other", network, config={"loss": "mae"}).train_model("other", B.x, B.y)
    with FlushLog() as windows:
        fused = (both << {}).run(SIZE, seed=0, n_epochs=9)
    unfused = (both << {}).run(SIZE, seed=0, n_epochs=9, fuse=False)
    assert len(windows) < 40
    for name in ("net", "other"):
        assert_same(state_of(fused.m(name)), state_of(unfused.m(name)))


def test_evaluation_stays_fused_through_the_batch_or_a_variable(rewound):
    model, dataset = rewound(), table(400)
    expected = np.mean((model.predict(values(dataset, "x"))[:, 0] - values(dataset, "y")) ** 2)
    for place in (B.predicted, V.predicted):
        pipeline = (
            dataset.p.import_model("net", model)
            .init_variables("predicted", "metrics")
            .predict_model("net", B.x, save_to=place)
            .gather_metrics("regression", B.y, place, save_to=V("metrics", "u"))
        )
        with FlushLog() as windows:
            pipeline.run(SIZE)
        assert len(windows) < 20
        assert pipeline.v("metrics").evaluate("mse") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("hold", ["passed", "closure", "handed out"])
def test_a_keras_model_that_the_user_holds_is_current_in_their_code(hold):
    network, steps = linear(), []
    source = {"passed": network, "closure": lambda: network, "handed out": linear}[hold]
    pipeline = training(busy_table(), source, mode="static").call(lambda: steps.append(network.get_weights()[1][0]))
    if hold == "handed out":
        network = pipeline.m("net").model
    pipeline.run(SIZE, n_epochs=3)
    assert len(set(steps)) == 27
    assert "could read your Keras model" in pipeline.explain()


def test_a_pure_action_keeps_a_held_model_fused():
    with FlushLog() as windows:
        training(busy_table(), linear(), mode="static").idle().run(SIZE, n_epochs=9)
    assert len(windows) < 20


def test_an_expression_on_the_model_sees_every_step():
    read = F(lambda model: int(model.optimizer.iterations))(M("net"))
    pipeline = training(table()).init_variable("steps").update(V("steps", "a"), read).run(10, n_epochs=2)
    assert pipeline.v("steps") == list(range(1, 11))


def test_ctrl_c_during_a_window_keeps_weights_and_losses_in_step(monkeypatch):
    pipeline, run = training(table()), LoopProgram.run

    def interrupted(loop, buffers, sizes):
        results = run(loop, buffers, sizes)
        if len(sizes) > 1:
            os.kill(os.getpid(), signal.SIGINT)
        return results

    monkeypatch.setattr(LoopProgram, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(10, n_epochs=None)
    assert len(pipeline.v("loss")) == int(pipeline.m("net").optimizer.iterations) > 1


def test_slow_batches_do_not_wait_long():
    with FlushLog() as windows:
        training(table()).call(lambda step: time.sleep(0.26 * (step > 20)), I()).run(10, n_iters=28)
    assert windows[-1] <= 3


def test_models_that_share_a_layer_see_each_others_steps():
    inputs = keras.Input((3,))
    code = keras.layers.Dense(2)(inputs)
    whole, encoder = keras.Model(inputs, keras.layers.Dense(1)(code)), keras.Model(inputs, code)
    first, codes = whole.get_weights(), []
    for fuse in (True, False):
        whole.set_weights(first)
        pipeline = training(table(), whole, {"optimizer": "SGD"}, "static").import_model("encoder", encoder)
        codes.append(pipeline.predict_model("encoder", B.x, save_to=B.code).collect(B.code, 2, fuse=fuse))
    assert_same(*codes)


@each_framework
@pytest.mark.parametrize("seed", range(12))
def test_two_models_are_left_as_unfused_whichever_fails(seed, network):
    random = np.random.default_rng(seed)
    columns = {"x": values(table(ITEMS), "x"), "a": np.ones(ITEMS), "b": np.ones(ITEMS)}
    spoil = lambda batch: getattr(batch, "ab"[seed % 2]).fill(np.nan)  # noqa: E731
    template = Dataset.from_arrays(batch_class=Busy, **columns).p.at(int(random.integers(20, 70)), spoil)
    for name in "ab":
        template = template.init_variable(name).init_model(name, network, config={"loss": "mse"})
        step = Pipeline().train_model(name, B.x, B(name), save_to=V(name, "a"))
        template += step @ 1 if seed > 9 and name == "b" else step  # under `@` it is not fused
    found = []
    for fuse in (True, False):
        with pytest.raises(DivergenceError):
            (pipeline := template << {}).run(SIZE, seed=seed, n_epochs=9, fuse=fuse)
        found.append([[pipeline.v(name), state_of(pipeline.m(name))] for name in "ab"])
    assert_same(*found)


def test_a_result_that_the_user_holds_is_current_in_their_code():
    counts, dataset = [], busy_table()
    pipeline = (dataset.p.init_variable("loss", []) + training(dataset)).call(lambda: counts.append(len(held)))
    held = pipeline.v("loss")
    pipeline.run(SIZE, n_epochs=9)
    assert counts == list(range(1, 82))


def test_a_layer_that_the_models_function_puts_away_is_current_too():
    kept, biases = {}, []

    def network():
        kept["layer"] = keras.layers.Dense(1)
        return keras.Sequential([kept["layer"]])

    training(busy_table(), network).call(lambda: biases.append(float(kept["layer"].bias[0]))).run(SIZE, n_epochs=9)
    assert len(set(biases)) == 81


def test_models_that_come_to_share_a_layer_in_any_way_agree():
    def run(fuse):
        made = []

        def network():
            made.append(made[0] if made else keras.layers.Dense(2))
            return keras.Sequential([made[-1], keras.layers.Dense(1)])

        both = training(table(), network).init_model("other", network, config={"loss": "mae"})
        return state_of(both.train_model("other", B.x, -B.y).run(SIZE, seed=0, n_epochs=20, fuse=fuse).m("net"))

    assert_same(run(True), run(False))
