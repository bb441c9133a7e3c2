"""A fusable model in NumPy alone. What passes with it does not depend on TensorFlow."""

import copy

import numpy as np

from batchflow_lite.models.base import FusableModel
from batchflow_lite.models.fused.buffer import StepBuffer
from batchflow_lite.models.fused.feeds import FeedMapping, FeedSpec, unneeded_for_prediction


class NumpyModel(FusableModel):
    """Linear regression with every kind of state: weights, momentum and a generator for dropout."""

    def __init__(self, config=None):
        self.config = {"rate": 0.02} | dict(config or {})
        self.seed = 0
        #: Empty until the first batch. Steps replace it, and never change it in place.
        self.state = {}

    def reseed(self, seed):
        self.seed = seed

    def build(self, features):
        random = np.random.default_rng(self.seed)
        weights = random.normal(size=features + 1)
        self.state = {"weights": weights, "velocity": 0 * weights, "steps": 0, "seed": int(random.integers(2**31))}

    def open_buffer(self, mode, fetches, batches):
        return StepBuffer(NumpyBackend(self), mode, fetches, batches)

    def get_state(self):
        self.flush_pending()
        return copy.deepcopy(self.state)

    def set_state(self, state):
        self.flush_pending()
        self.state = copy.deepcopy(dict(state))

    def get_weights(self):
        return [self.get_state()["weights"]]

    def set_weights(self, weights):
        self.set_state(self.get_state() | {"weights": weights[0]})

    def fingerprint(self, state):
        return dict(self.config)

    def describe_compilation(self, mode):
        return "a loop in NumPy"


class NumpyBackend:
    def __init__(self, model):
        self.model = model

    def program(self, mode, fetches, layout, size, batches):
        return NumpyProgram(self.model, mode, fetches, layout, (*batches.sizes, size))

    def revision(self):
        return 0

    def unused_feeds(self, mode, fetches):
        needs_targets = mode == "train" or any(name.startswith("loss") for name in fetches)
        return () if needs_targets else unneeded_for_prediction({})

    def count_steps(self):
        return self.model.state["steps"]

    def item_losses(self, feeds, arrays):
        return None


class NumpyProgram:
    capacity = 32
    checks = errors = ()

    def __init__(self, model, mode, fetches, layout, sizes):
        self.model, self.mode, self.fetches, self.sizes = model, mode, fetches, sizes
        self.feeds = [FeedSpec(*each) for each in layout]
        self.mapping = FeedMapping(self.feeds, {}, None, None)
        self.finite_feeds = [self.mapping.inputs]
        if not model.state:
            model.build(*self.feeds[self.mapping.inputs].row_shape)

    def allocate(self, rows):
        return [np.empty((self.capacity * max(self.sizes), *each.row_shape), each.dtype) for each in self.feeds]

    def run(self, arrays, sizes):
        state, steps = self.model.state, []
        with np.errstate(all="ignore"):
            for end, size in zip(np.cumsum(sizes), sizes, strict=True):
                state, results = self.step(state, [each[end - size : end] for each in arrays])
                steps.append(results)
        if self.mode == "train" and not np.isfinite([*state["weights"], *(each["loss"] for each in steps)]).all():
            return [[np.nan] * len(sizes) for _ in self.fetches]
        self.model.state = state
        return [[each[name] for each in steps] for name in self.fetches]

    def step(self, state, arrays):
        """The state after one step, and all that can be fetched."""
        x = arrays[self.mapping.inputs]
        if self.mode == "train":
            x = x * (np.random.default_rng([state["seed"], state["steps"]]).random(x.shape) > 0.05)
        x = np.c_[x, np.ones(len(x))]
        results = {"predictions": x @ state["weights"][:, None]}
        results["predictions/scored"] = results["predictions"]
        if self.mapping.targets is None:
            return state, results
        targets = arrays[self.mapping.targets].reshape(-1, 1).copy()
        errors = results["predictions"] - targets
        results |= {"loss": np.mean(errors**2), "loss/targets": targets, "loss/mask": True, "loss/multilabel": False}
        if self.mode == "predict":
            return state, results
        velocity = 0.5 * state["velocity"] - self.model.config["rate"] * 2 * np.mean(errors * x, axis=0)
        changed = {"weights": state["weights"] + velocity, "velocity": velocity, "steps": state["steps"] + 1}
        return state | changed, results

    def snapshot(self):
        return self.model.state

    def restore(self, snapshot):
        self.model.state = snapshot
