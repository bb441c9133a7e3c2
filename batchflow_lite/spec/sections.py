"""The `train`, `validate`, `test`, `evaluate` and `loss` sections, checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from batchflow_lite.spec.hooks import Hook, read_destination, read_hooks
from batchflow_lite.spec.nodes import Node
from batchflow_lite.spec.suppliers import Supplier, read_suppliers

_ENDLESS = ("inf", "all", "infinite", "infinity")
_LOSSES = {
    "mean_squared_error": "mse", "mean_absolute_error": "mae", "categorical_crossentropy": "ce",
    "binary_crossentropy": "bce",
}  # fmt: skip
#: Kur's options for each optimizer, with its defaults.
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adam": {"learning_rate": 0.001},
    "sgd": {"learning_rate": 0.01, "momentum": 0.0, "nesterov": False},
    "rmsprop": {"learning_rate": 0.001, "rho": 0.9, "epsilon": 1e-8},
    "adadelta": {"learning_rate": 1.0, "rho": 0.95},
}
_KEYS = {
    "train": ("log", "epochs", "stop_when", "optimizer", "checkpoint"),
    "validate": (),
    # Files often make these two from `validate`, or one from the other, with an alias.
    "test": ("destination",),
    "evaluate": ("destination",),
}


class Provider(NamedTuple):
    batch_size: int
    #: The most batches in an epoch.
    num_batches: int | None
    drop_last: bool
    #: After how many epochs to start shuffling.
    shuffle_after: float
    sort_by: str | None

    @classmethod
    def of(cls, node: Node) -> Provider:
        order = "randomize", "shuffle_after", "sort_by", "sortagrad"
        node = node.with_keys("name", "batch_size", "num_batches", "force_batch_size", *order)
        node.get("name").choice(["batch_provider"], None)
        sortagrad = node.get("sortagrad").string(None)
        after = node.get("shuffle_after").integer(int(sortagrad is not None), minimum=0)
        return cls(
            node.get("batch_size").integer(32, maximum=2**24),
            node.get("num_batches").integer(None),
            node.get("force_batch_size").flag(False),
            after if node.get("randomize").flag(True) else math.inf,
            node.get("sort_by").string(sortagrad),
        )


class Section(NamedTuple):
    node: Node
    #: The suppliers of each set of data, by its name. `validate` and `test` may have several.
    sets: dict[str, list[Supplier]]
    provider: Provider
    hooks: list[Hook]
    #: The node of each of `initial`, `best` and `last` that is named.
    weights: dict[str, Node]
    needs_weights: bool

    @classmethod
    def of(cls, name: str, node: Node) -> Section:
        node = node.with_keys("data", "provider", "weights", "hooks", *_KEYS[name])
        data = node.get("data")
        is_named = isinstance(data.value, dict) and all(isinstance(each.value, list) for each in data.value.values())
        sets = {key: read_suppliers(each) for key, each in (data.entries() if is_named else {"default": data}).items()}
        if len(sets) != 1 and (not sets or name in ("train", "evaluate")):
            raise data.expected("one list of suppliers")
        hooks = [*read_hooks(node.get("hooks"), name == "train"), *read_destination(node.get("destination"))]
        role = "best" if name == "validate" else "initial"
        weights = node.get("weights").with_keys("initial", "best", "last", "must_exist", short=role)
        named = {key: each for key, each in weights.entries().items() if key != "must_exist" and each.path(None)}
        if name != "train" and len(named) == 1:  # whichever the aliased section called it
            named = {role: next(iter(named.values()))}
        provider = Provider.of(node.get("provider"))
        return cls(node, sets, provider, hooks, named, weights.get("must_exist").flag(name != "train"))


class Limits(NamedTuple):
    """When training stops."""

    epochs: float
    seconds: float
    #: Whether `epochs` includes those of earlier runs.
    is_total: bool

    @classmethod
    def of(cls, train: Node) -> Limits:
        old = train.get("epochs").with_keys("number", "mode", short="number")
        new = train.get("stop_when").with_keys("epochs", "mode", "elapsed")
        count = new.get("epochs") if "epochs" in new.entries() else old.get("number")
        mode = (new if "mode" in new.entries() else old).get("mode")
        epochs = math.inf if count.value in _ENDLESS else count.integer(math.inf, minimum=0)
        is_total = mode.choice(("additional", "total"), "additional") == "total"
        if is_total and train.get("log").value is None:
            raise mode.error("The mode 'total' counts the epochs in the log, so it needs a `log`.")
        elapsed = new.get("elapsed").with_keys("minutes", "hours", "days", "clock", short="minutes")
        elapsed.get("clock").choice(("all", "train", "validate", "batch"), None)
        units = {"minutes": 60, "hours": 3600, "days": 86400}
        seconds = sum(elapsed.get(unit).number(0) * each for unit, each in units.items())
        return cls(epochs, seconds or math.inf, is_total)


class CheckpointOptions(NamedTuple):
    path: Node
    epochs: int | None
    batches: int | None
    seconds: float | None
    validates: bool

    @classmethod
    def of(cls, node: Node, batch_size: int) -> CheckpointOptions | None:
        if node.value is None:
            return None
        node = node.with_keys("path", "epochs", "batches", "samples", "minutes", "validation", short="path")
        samples, minutes = node.get("samples").integer(None), node.get("minutes").number(None)
        counts = [each for each in (node.get("batches").integer(None), samples and -(-samples // batch_size)) if each]
        epochs = node.get("epochs").integer(None if counts or minutes else 1)
        path = node.get("path") if "path" in node.entries() else node.holding("checkpoint")
        return cls(path, epochs, min(counts, default=None), minutes and minutes * 60, node.get("validation").is_true())


def read_log_path(node: Node) -> Node:
    node = node.with_keys("path", "name", "keep_batch", "rate", short="path")
    node.get("name").choice(["binary"], None)
    return node.get("path")


def read_optimizer(node: Node) -> dict[str, Any]:
    """As keys of a model's config."""
    node = node if isinstance(node.value, dict) else node.with_keys(short="name")
    name = node.get("name").choice(_OPTIMIZERS, "adam")
    node.with_keys("name", "clip", "decay", *_OPTIMIZERS[name])
    options = {
        key: node.get(key).flag(default)
        if isinstance(default, bool)
        else node.get(key).number(default, below=math.inf if key == "learning_rate" else 1)
        for key, default in _OPTIMIZERS[name].items()
    }
    clip, decay = node.get("clip").with_keys("norm", "abs"), node.get("decay").number(0)
    if len(clip.entries()) > 1:
        raise clip.error("Give 'clip' either a `norm` or an `abs`.")
    config = {
        "optimizer": {"name": name, **options},
        "clip_norm": clip.get("norm").number(None),
        "clip_value": clip.get("abs").number(None),
        "decay": decay and {"name": "invtime", "decay_steps": 1, "decay_rate": decay},
    }
    return {key: each for key, each in config.items() if each}


def read_losses(node: Node, outputs: Sequence[str]) -> dict[str, Any]:
    """As keys of a model's config."""
    losses, weights = {}, {}
    for entry in node.items():
        name = entry.get("name").choice(_LOSSES)
        target = entry.with_keys("target", "name", "weight").get("target")
        target.check_name("output", target.string(), outputs)
        losses[target.string()], weights[target.string()] = _LOSSES[name], entry.get("weight").number(1.0)
    if losses and (missing := [name for name in outputs if name not in losses]):
        raise node.error(f"The output {missing[0]!r} has no loss.")
    # Lists, sorted by the outputs' names, since a config would split a name at its slashes.
    names = sorted(losses)
    config = {"loss": [losses[name] for name in names], "loss_weights": [weights[name] for name in names]}
    return config if losses else {}
