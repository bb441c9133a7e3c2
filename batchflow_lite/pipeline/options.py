"""The options of `run` and the methods like it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from batchflow_lite.data.schedule import SCHEDULE_OPTIONS
from batchflow_lite.errors import unknown
from batchflow_lite.pipeline.compat import SYNONYMS
from batchflow_lite.pipeline.types import Count, Names, Value

_BY_POSITION = SCHEDULE_OPTIONS[:5]


class RunOptions(TypedDict, total=False):
    """How to go through the dataset. The first five may be given by position, in this order."""

    batch_size: Value[int]
    #: `True` for a new random order in each epoch; an integer is also the `seed`.
    shuffle: Value[bool | int]
    #: The most batches.
    n_iters: Count
    #: The most epochs. `None` is endless.
    n_epochs: Count
    #: Leave out an epoch's last batch if it is short.
    drop_last: bool
    #: Fixes the order, `R`, `batch.random`, initial weights and dropout.
    seed: Value[int] | np.random.Generator | None
    #: Draw each batch at random, with replacement.
    replace: bool
    #: Draw items, with replacement, in proportion to this component; or `'balanced'` to draw each class equally often.
    weights: Value[str] | None
    #: Put items in a batch with others whose length in this component is alike.
    bucket_by: Value[str] | None
    #: Show a progress bar.
    bar: bool
    #: The same as `bar`.
    notifier: bool
    #: In a notebook, draw the histories, or the variables with these names, as the run goes.
    plot: bool | Names
    #: `False` runs model steps a batch at a time. The results are the same.
    fuse: bool
    #: How many batches to prepare prefetched in workers. The results are the same.
    prefetch: int
    #: The workers: `'threads'`, `'processes'` or `'ray'`.
    target: str
    #: Share each training step among this many Ray workers. For `run` alone.
    replicas: int
    #: Time each step, for `profile_info`.
    profile: bool
    #: What to `reset` first.
    reset: bool | Names
    #: Keras's callbacks, called as `fit` calls them. For `run` alone.
    callbacks: Sequence[object]
    #: A folder to save the run in as it goes, and to resume from. For `run` alone.
    checkpoint: str | os.PathLike[str]
    #: Steps between checkpoints. By default each epoch, but never so often that saving takes 5% of the time.
    checkpoint_every: int
    #: Resume although the steps, the code or the data have changed. The error for such a change gives its value.
    checkpoint_version: str
    #: Let a checkpoint that holds users' own objects run the code that restores them.
    trust: bool


def read_options(args: tuple[Any, ...], given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a call, over those that `run(lazy=True)` stored."""
    for name in given:
        if name not in RunOptions.__annotations__:
            raise TypeError(unknown("option", name, [*RunOptions.__annotations__, "lazy"]))
    if len(args) > len(_BY_POSITION):
        raise TypeError(f"Only {', '.join(_BY_POSITION)} can be given by position.")
    named = {SYNONYMS.get(name, name): each for name, each in given.items()}
    options = dict(**dict(zip(_BY_POSITION, args, strict=False)), **named)
    for related in (("n_iters", "n_epochs"), ("seed",)):
        if any(name in options for name in related):
            stored = {name: value for name, value in stored.items() if name not in related}
    return {**stored, **options}
