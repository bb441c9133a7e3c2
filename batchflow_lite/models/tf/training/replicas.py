"""Sharing each batch among the devices of a `tf.distribute` strategy.

Only the forward and backward passes run on the replicas. The optimizer takes their summed gradients once, outside
them, since Keras would clip each replica's gradients before summing them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.tf.internals import layers_in
from batchflow_lite.models.tf.quiet import quietly
from batchflow_lite.models.tf.training.microbatch import BackwardPass
from batchflow_lite.patching import replaced

_ALONE = SimpleNamespace(num_replicas_in_sync=1)
_across_machines: list[Any] = []


def join_machines() -> None:
    """Train every model of this process together with the other workers in `TF_CONFIG`. Call it before any."""
    tf.get_logger().setLevel("WARNING")
    _across_machines[:] = [tf.distribute.MultiWorkerMirroredStrategy()]


def read_devices(device: Any) -> tuple[str, ...]:
    """The names of the devices in a `device` config."""
    if device is None:
        return ()
    known = [each.name.removeprefix("/device:").lower() for each in tf.config.list_logical_devices()]
    devices: list[str] = []
    for given in device if isinstance(device, list | tuple) else [device]:
        name = str(given).lower().strip("/").removeprefix("device:")
        name = name if ":" in name or name.isdigit() else f"{name}:0"
        matching = [each for each in known if name.endswith(":*") and each.startswith(name[:-1])]
        check_names("device", matching or [name], known)
        devices += matching or [name]
    return tuple(f"/{each}" for each in dict.fromkeys(devices))


def strategy_for(devices: tuple[str, ...]) -> Any:
    """The strategy that shares a batch among these devices or the machines, or `None` for one device."""
    return _across_machines[0] if _across_machines else _mirrored(devices) if len(devices) > 1 else None


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> Any:
    with quietly():
        return tf.distribute.MirroredStrategy(list(devices))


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


def backward_on_replicas(
    strategy: Any,
    backward: Callable[..., BackwardPass],
    tensors: Sequence[tf.Tensor],
    model: keras.Model,
    needs_output: Callable[[], bool],
) -> BackwardPass:
    """What `backward(tensors, share)` gives for the whole batch, from a part of it on each replica."""
    size, count = tensors[0].shape[0], strategy.num_replicas_in_sync
    places: list[tuple[slice, float]] = []

    def place_of(context: Any) -> int:
        number = context.replica_id_in_sync_group
        rows = slice(size * number // count, size * (number + 1) // count)
        # With too few items to go round each replica takes them all, since padding would enter batch normalization.
        places.append((rows, (rows.stop - rows.start) / size) if size >= count else (slice(None), 1 / count))
        return len(places) - 1

    def on_replica(local: int) -> tuple[Any, ...]:
        rows, share = places[local]
        loss, output, gradients = backward([each[rows] for each in tensors], share)
        return (
            loss,
            output,
            [(each.values, each.indices) if isinstance(each, tf.IndexedSlices) else each for each in gradients],
        )

    with ExitStack() as changes:
        for each in layers_in(model):
            if isinstance(each, keras.layers.BatchNormalization):  # all replicas then store the same statistics
                changes.enter_context(replaced(each, "synchronized", True))
        numbers = strategy.experimental_distribute_values_from_function(place_of)
        losses, outputs, gradients = strategy.run(tf.autograph.experimental.do_not_convert(on_replica), (numbers,))

    def total(parts: Any, weight: Any = None) -> Any:
        if isinstance(parts, tuple):  # an embedding's gradient stays sparse
            return tf.IndexedSlices(*(strategy.gather(each, 0) for each in parts), tf.shape(weight.value))
        return None if parts is None else strategy.reduce("SUM", parts, None)

    def whole(parts: Any) -> Any:
        first = strategy.experimental_local_results(parts)[0]
        return tf.ensure_shape(strategy.gather(parts, 0)[:size], (size, *first.shape[1:]))

    output = tf.nest.map_structure(whole, outputs) if needs_output() else None
    return BackwardPass(total(losses), output, list(map(total, gradients, model.trainable_weights)))


def as_one_replica(strategy: Any) -> AbstractContextManager[None]:
    """Keras's losses divide by the number of replicas, and users' functions do not. In this block neither does."""
    return nullcontext() if strategy is None else replaced(tf.distribute, "get_strategy", lambda: _ALONE)
