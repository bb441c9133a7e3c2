"""Sharing each batch among the devices of a `tf.distribute` strategy.

Only the forward and backward passes run on the replicas. The optimizer takes their summed gradients once, outside
them, since Keras would clip each replica's gradients before summing them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.tf.losses import keep_activation, mask_of
from batchflow_lite.models.tf.quiet import quietly

#: A batch's loss, output and gradients.
Learnt = tuple[tf.Tensor, Any, list[Any]]

_ALONE = SimpleNamespace(num_replicas_in_sync=1)
_across_machines: list[Any] = []


def join_machines() -> None:
    """Train every model of this process together with the other workers in `TF_CONFIG`. Call it before any."""
    tf.get_logger().setLevel("WARNING")
    _across_machines[:] = [tf.distribute.MultiWorkerMirroredStrategy()]


def strategy_for(device: Any) -> Any:
    """The strategy for a `device` config, or `None` where TensorFlow's own placement serves."""
    if _across_machines or device is None:
        return next(iter(_across_machines), None)
    known = [each.name.removeprefix("/device:").lower() for each in tf.config.list_logical_devices()]
    devices: list[str] = []
    for given in device if isinstance(device, list | tuple) else [device]:
        name = str(given).lower().strip("/").removeprefix("device:")
        name = name if ":" in name or name.isdigit() else f"{name}:0"
        matching = [each for each in known if name.endswith(":*") and each.startswith(name[:-1])]
        check_names("device", matching or [name], known)
        devices += matching or [name]
    return _mirrored(tuple(dict.fromkeys(devices)))


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> Any:
    with quietly():
        return tf.distribute.MirroredStrategy([f"/{each}" for each in devices])


def spans_machines(strategy: Any) -> bool:
    return strategy in _across_machines


def copy_from_first(strategy: Any, variables: Sequence[Any]) -> None:
    """Give all machines the first one's values, however each has made its own."""
    for variable in variables:
        if variable.value.dtype.is_floating:
            own = functools.partial(_if_first, variable.value)
            variable.assign(strategy.reduce("SUM", strategy.experimental_distribute_values_from_function(own), None))


def _if_first(value: Any, place: Any) -> tf.Tensor:
    return tf.zeros_like(value) if place.replica_id_in_sync_group else tf.identity(value)


def learn_on_replicas(
    strategy: Any, learn: Callable[..., Learnt], tensors: Sequence[tf.Tensor], layers: Sequence[Any], gathers: bool
) -> Learnt:
    """What `learn(tensors, share)` gives for the whole batch, from a part of it on each replica."""
    size, count = tensors[0].shape[0], strategy.num_replicas_in_sync
    places: list[tuple[slice, float]] = []

    def place_of(context: Any) -> int:
        number = context.replica_id_in_sync_group
        rows = slice(size * number // count, size * (number + 1) // count)
        # With too few items to go round each replica takes them all, since padding would enter batch normalization.
        places.append((rows, (rows.stop - rows.start) / size) if size >= count else (slice(None), 1 / count))
        return len(places) - 1

    def on_replica(local: int) -> Learnt:
        rows, share = places[local]
        loss, output, gradients = learn([each[rows] for each in tensors], share)
        if any(mask_of(each) is not None for each in tf.nest.flatten(output)):
            raise ValueError("Replicas cannot weigh the parts of a masked output. Train this model on one device.")
        return loss, output, [None if each is None else tf.convert_to_tensor(each) for each in gradients]

    with ExitStack() as changes:
        for each in layers:
            if isinstance(each, keras.layers.BatchNormalization):  # all replicas then store the same statistics
                changes.enter_context(mock.patch.object(each, "synchronized", True))
        numbers = strategy.experimental_distribute_values_from_function(place_of)
        losses, outputs, gradients = strategy.run(tf.autograph.experimental.do_not_convert(on_replica), (numbers,))

    def total(parts: Any) -> Any:
        return None if parts is None else strategy.reduce("SUM", parts, None)

    def whole(parts: Any) -> Any:
        first = strategy.experimental_local_results(parts)[0]
        return keep_activation(tf.ensure_shape(strategy.gather(parts, 0)[:size], (size, *first.shape[1:])), first)

    return total(losses), tf.nest.map_structure(whole, outputs) if gathers else None, list(map(total, gradients))


@contextmanager
def as_one_replica(strategy: Any) -> Iterator[None]:
    """Keras's losses divide by the number of replicas, and users' functions do not. In this block neither does."""
    with ExitStack() as changes:
        if strategy is not None:
            changes.enter_context(mock.patch.object(tf.distribute, "get_strategy", return_value=_ALONE))
        yield
