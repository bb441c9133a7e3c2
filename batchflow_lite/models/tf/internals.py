"""Every patch of TensorFlow and Keras, and every use of their private API. Tests hold each to the installed version."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras.src.random import seed_generator
from keras.src.saving.serialization_lib import SafeModeScope
from keras.src.trainers.trainer import model_supports_jit
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.autograph.impl.api import convert
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import kernels, op_def_registry, ops
from tensorflow.python.ops import control_flow_util, gen_random_ops, gradients_util, resource_variable_ops
from tensorflow.python.util import _pywrap_util_port

from batchflow_lite.patching import replaced

_ONEDNN_PREFIX, _ONEDNN_LABEL = "_MklNative", "MklNameChangeOp"
_without_xla: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def layers_in(model: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """The layers of a model at any depth, each before those inside it."""
    return [each for each in model._flatten_layers(False, recursive) if not isinstance(each, keras.layers.InputLayer)]


def calls_in(model: keras.Function) -> Iterator[tuple[keras.Operation, Any, Any, list[keras.KerasTensor]]]:
    """Each call in a functional model, in order: the operation, its arguments and keywords, and its outputs."""
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """Which positions of a layer's output are not padding, if its layers say."""
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    tensor._keras_mask = mask
    return tensor


def has_logits(tensor: tf.Tensor) -> bool:
    """Whether Keras's losses can go back from these probabilities to their logits."""
    return hasattr(tensor, "_keras_logits")


def with_logits(tensor: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """Give a copy of some probabilities the logits that the original has, if any."""
    if has_logits(original):
        tensor._keras_logits = original._keras_logits
    return tensor


def with_batch_moments(stand_in: Callable[..., Any]) -> AbstractContextManager[None]:
    """In this block batch normalization gets its mean and variance from `stand_in(original, layer, inputs, mask)`."""
    return replaced_while_tracing(keras.layers.BatchNormalization, "_moments", stand_in)


def lambda_output_shape(layer: keras.layers.Lambda) -> Any:
    return layer._output_shape


def count_added_losses(layer: keras.Layer) -> int:
    """How many times the layer's last call used `add_loss`."""
    return len(layer._losses)


def last_compile(model: keras.Model) -> Any:
    """An object that each call of `compile` replaces."""
    return vars(model).get("_compile_config")


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What Keras's `compile` was given, without the choice that depends on the machine."""
    arguments = {key: value for key, value in last_compile(model).config.items() if key != "jit_compile"}
    return arguments | {"optimizer": model.optimizer, "run_eagerly": model.run_eagerly}


def compiled_loss_weights(model: keras.Model) -> Any:
    return last_compile(model).config["loss_weights"]


def with_compiled_loss(model: keras.Model, loss: Callable[[Any, Any, Any], tf.Tensor]) -> Any:
    """In this block Keras's `compute_loss` calls `loss(targets, output, weights)` in place of that of `compile`."""
    stand_in: Any = functools.partial(loss)
    stand_in.metrics = []
    return replaced(model, "_compile_loss", stand_in)


def as_frozen(layer: keras.Layer) -> Any:
    """In this block the layer behaves as if it were not trainable, and its weights' flags stay as they are."""
    return replaced(layer, "_trainable", False)


def users_attributes(layer: keras.Layer) -> dict[str, Any]:
    """A layer's attributes, without those that Keras keeps on every model."""
    own = _attributes_of_keras()
    return {name: value for name, value in vars(layer).items() if name not in own and not name.startswith("_self_")}


@functools.cache
def _attributes_of_keras() -> set[str]:
    of_compile = {"_compile_config", "_compiled_trainable_state", "stop_training"}
    of_runs = {"history", "stop_evaluating", "stop_predicting", "_eval_epoch_iterator"}
    return {*vars(keras.Model(name="plain")), *of_compile, *of_runs}


def as_global_seed_generator(generator: keras.random.SeedGenerator) -> Any:
    """In this block, what `keras.random` traces with no seed draws from this generator."""
    stand_in = SimpleNamespace(next=lambda ordered: generator.next())
    return replaced_while_tracing(seed_generator, "global_seed_generator", lambda original: stand_in)


def replaced_random_operation(name: str, stand_in: Callable[..., Any]) -> Any:
    """`replaced_while_tracing` for one of the stateful operations behind `tf.random` and `tf.image`."""
    return replaced_while_tracing(gen_random_ops, name, stand_in)


def inlining_functions() -> Any:
    """In this block a user's `tf.function` is traced in place at each call, and neither uses nor keeps a trace."""

    def call(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        code = function.python_function
        if (getattr(code, "__module__", None) or "").startswith(("keras.", "tensorflow.")):
            return original(function, *args, **kwargs)
        with ControlStatusCtx(Status.ENABLED if function._autograph else Status.DISABLED):
            return convert(recursive=True, user_requested=True)(code)(*args, **kwargs)

    return replaced_while_tracing(Function, "__call__", call)


def keras_allows_xla(model: keras.Model) -> bool:
    """Keras turns it off on Apple Metal, under op determinism, and for some layers."""
    return bool(model_supports_jit(model))


def is_compiled_without_xla(model: keras.Model) -> bool:
    """On a CPU, Keras stores its default as `jit_compile=False` too, so only the call tells what the user said."""
    has_accelerator = any(each.device_type != "CPU" for each in tf.config.list_physical_devices())
    return bool(model in _without_xla or (has_accelerator and model.compiled and not model.jit_compile))


def _recording_jit_compile(compile_model: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(compile_model)
    def record(model: keras.Model, *args: Any, **kwargs: Any) -> None:
        compile_model(model, *args, **kwargs)
        is_loading = sys._getframe(1).f_code.co_name == "compile_from_config"
        (_without_xla.add if kwargs.get("jit_compile") is False and not is_loading else _without_xla.discard)(model)

    return record


# On the base class: Keras loads a model without its loss and optimizer if its `compile` is not the base's.
_trainer = next(each for each in keras.Model.__mro__ if "compile" in vars(each))
_trainer.compile = _recording_jit_compile(_trainer.compile)


#: The private attributes in which Keras's callbacks count batches.
BATCH_COUNTERS = {
    keras.callbacks.ModelCheckpoint: ("_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.TensorBoard: ("_global_train_batch", "_global_test_batch"),
}


def is_profiling(callback: keras.callbacks.TensorBoard) -> bool:
    return bool(callback._should_trace)


def safe_mode(is_safe: bool) -> Any:
    """In this block Keras loads code, or does not, whatever its global switch says."""
    return SafeModeScope(is_safe)


def optimized_weights(optimizer: Any) -> list[Any]:
    """The weights that a built optimizer has slots for."""
    return list(optimizer._trainable_variables)


def rate_of(optimizer: Any) -> Any:
    """A variable, a schedule or a function."""
    return optimizer._learning_rate


def is_excluded_from_weight_decay(optimizer: Any, weight: Any) -> bool:
    return bool(optimizer._is_excluded_from_weight_decay(weight))


#: The class that defines the methods of a `tf.Variable`.
ResourceVariable = resource_variable_ops.BaseResourceVariable


def is_in_xla() -> bool:
    """Whether XLA will compile the graph that is being traced."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def materialized(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The same values, which XLA does not fuse with the operations that use them."""
    if not is_in_xla():
        return list(tensors)
    # Only XLA has the operation, and a user's `tf.function` may keep this trace for use outside XLA.
    return list(tf.function(lambda *each: xla.optimization_barrier(*each), jit_compile=True, autograph=False)(*tensors))


def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Call a concrete function on its arguments and its captures. It skips 70 µs of argument matching."""
    return function.inference_fn.call_flat(*tensors)  # type: ignore[no-any-return]


def adam_slots(optimizer: Any, variable: Any) -> list[tf.Variable]:
    """A weight's first and second moments, which the graph being traced will list among its variables."""
    number = optimizer._get_variable_index(variable)
    slots = [each[number].value for each in (optimizer._momentums, optimizer._velocities)]
    for each in slots:
        resource_variable_ops.variable_accessed(each)
    return slots


def gradient_order(tensors: Sequence[tf.Tensor]) -> int:
    """0 if no tape watches these tensors, 1 if one does, and 2 if a gradient's own gradient may be taken."""
    return int(gradients_util.PossibleTapeGradientTypes(tensors))


def uses_onednn() -> bool:
    """Whether plain graphs get oneDNN's kernels, which depends on the CPU and on `TF_ENABLE_ONEDNN_OPTS`."""
    return bool(_pywrap_util_port.IsMklEnabled())


def register_onednn_operation(name: str) -> bool:
    """Whether this build has oneDNN's form of an operation. If so, give that the operation's own gradient."""
    found = kernels.get_registered_kernels_for_op(_ONEDNN_PREFIX + name).kernel
    if not any(each.label == _ONEDNN_LABEL for each in found):
        return False
    with suppress(LookupError):  # it has no gradient
        tf.RegisterGradient(_ONEDNN_PREFIX + name)(ops._gradient_registry.lookup(name))
    return True


def with_onednn_operations(names: Collection[str], accepts: Callable[..., bool]) -> AbstractContextManager[None]:
    """In this block, trace oneDNN's forms of operations with these names, if `accepts(name, inputs, attrs)`."""
    left = set(names)

    def create(original: Callable[..., Any], graph: tf.Graph, op_type: str, *args: Any, **kwargs: Any) -> Any:
        if op_type in left and control_flow_util.GraphOrParentsInXlaContext(graph):
            left.clear()  # XLA lacks them, and the gradient of its function is traced with no sign of it
        if op_type in left and "attrs" in kwargs and accepts(op_type, args[0], kwargs["attrs"]):
            op_type = _ONEDNN_PREFIX + op_type
            kwargs["attrs"] = {**kwargs["attrs"], "_kernel": AttrValue(s=_ONEDNN_LABEL.encode())}
            kwargs["op_def"] = op_def_registry.get(op_type)
        return original(graph, op_type, *args, **kwargs)

    return replaced_while_tracing(tf.__internal__.FuncGraph, "_create_op_internal", create)


def replaced_while_tracing(module: Any, name: str, stand_in: Callable[..., Any]) -> AbstractContextManager[None]:
    """In this block, and in this thread's graphs alone, call `stand_in(original, ...)` in place of a function."""
    original, thread = getattr(module, name), threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and not tf.executing_eagerly()
        return stand_in(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

    return replaced(module, name, choose)
