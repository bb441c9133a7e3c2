"""An expression in a model's config is followed at each step, read once to build the model, or refused."""

import keras
import numpy as np
import pytest
from keras import layers

from batchflow_lite import B, Batch, C, Dataset, I, R, V, action
from tests.support import assert_close, linear, table, training


@pytest.mark.parametrize(
    "form",
    [
        lambda rate: {"optimizer": ("Adam", {"lr": rate})},
        lambda rate: {"optimizer": ["Adam", {"learning_rate": rate, "beta_1": C("beta")}]},
        lambda rate: {"optimizer": {"name": keras.optimizers.SGD(), "lr": rate}},
    ],
)
def test_a_rate_is_followed_in_every_form(form):
    template = training(table(), config=form(0.01 * I()), fetches="learning_rate") << {"beta": 0.5}
    assert_close(template.run(20).v("loss"), [0.01, 0.02, 0.03])


@pytest.mark.parametrize("weights", [[1, I()], {"second": I()}])
def test_loss_weights_are_followed_in_training_and_validation(weights):
    def network():
        inputs = keras.Input((3,))
        return keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in ("first", "second")])

    dataset, config = table(), {"loss": "mse", "loss_weights": weights, "optimizer/lr": 0.0}
    pipeline = dataset.p.init_variables("losses", "scores").init_model("net", network, config=config)
    fetches = ["loss", "loss/first", "loss/second"]
    pipeline = pipeline.train_model("net", B.x, [B.y, B.y], fetches=fetches, save_to=V("losses", "a"))
    total, first, second = np.transpose(
        (pipeline := pipeline.validate_model("net", dataset, V("scores", "a"))).run(50, n_epochs=3).v("losses")
    )
    assert_close(total, first + second * [1, 2, 3])
    assert_close(pipeline.v("scores"), total)


@pytest.mark.parametrize(
    "config",
    [
        {"clip_norm": 1 / I()},
        {"optimizer/beta_1": R("uniform")},
        {"loss": ("huber", {"delta": B.y.std()})},
        {"decay": ("cos", {"decay_steps": 9, "initial_learning_rate": I("ratio")})},
        {"dropout": 0.5 * I("ratio")},
    ],
)
def test_anything_else_that_changes_at_each_step_is_refused(config):
    with pytest.raises(ValueError, match="changes at each step"):
        training(table(), config=config).run(10)


def test_a_value_that_was_read_once_must_not_change():
    pipeline = training(table(), config={"clip_norm": V.limit}).init_variable("limit", 1.0).run(10)
    pipeline.set_variable("limit", 2.0)
    with pytest.raises(ValueError, match="built with 1.0 at 'clip_norm', but V.'limit'. is now 2.0"):
        pipeline.run(10)
    template = training(table(), linear, {"optimizer/lr": C.rate}, "static")
    (template << {"rate": 0.1}).run(10)
    with pytest.raises(ValueError, match="built with 0.1 at 'optimizer/lr'"):
        (template << {"rate": 0.2}).run(10)


def test_a_schedule_may_take_the_runs_length():
    config = {"optimizer/lr": 1.0, "decay": ("poly", {"decay_steps": I("total"), "end_learning_rate": 0.0})}
    assert_close(training(table(40), config=config, fetches="learning_rate").run(10).v("loss"), [0.75, 0.5, 0.25, 0])


def test_a_model_is_built_from_the_first_batch_as_it_reaches_the_model():
    class Images(Batch):
        @action
        def crop(self):
            self.x = self.x[:, :2]
            return self

        @property
        def image_shape(self):
            return self.x.shape[1:]

    dataset = Dataset.from_arrays(batch_class=Images, x=np.ones((6, 5)), y=np.ones(6))
    network = lambda config: keras.Sequential([keras.Input(config["shape"]), layers.Dense(1)])  # noqa: E731
    counting = dataset.p.init_variable("count", 0).update(V.count, V.count + 1).crop()
    pipeline = (counting + training(dataset, network, {"shape": B("image_shape")})).run(2)
    assert (pipeline.m("net").model.input_shape, pipeline.v("count")) == ((None, 2), 3)
