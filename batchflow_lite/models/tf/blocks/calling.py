"""Calling the `initial_block`, `body` and `head` of a `TFModel` subclass with their configs."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from batchflow_lite.errors import check_names

_KERAS_3_FORMS = {
    "variable_scope": "Remove it, and name the layers: keras.layers.Dense(units, name=name)(inputs).",
    "layers": "Write tf.layers.dense(inputs, units) as keras.layers.Dense(units)(inputs).",
    "add_loss": "Remove it: a loss function returns its value.",
    "get_variable": "Create weights in a keras.layers.Layer, with self.add_weight(shape=...).",
    "placeholder": "Remove it: describe inputs in the `inputs` config, or with keras.Input(shape).",
    "contrib": "Use keras.layers, as in keras.layers.Dense(units)(inputs).",
    "log": "Write keras.ops.log(x), or tf.math.log(x) in a loss.",
}
_KERAS_3_FORMS |= dict.fromkeys(("dense", "conv2d", "dropout", "batch_normalization"), _KERAS_3_FORMS["layers"])


def call_block(name: str, block: Callable[..., Any], inputs: Any, options: Mapping[str, Any]) -> Any:
    """Apply one block. An option that it would ignore is an error."""
    parameters = list(inspect.signature(block).parameters.values())[1:]
    if not any(each.kind is each.VAR_KEYWORD and _is_used(each.name, block) for each in parameters):
        known = [f"{name}/{each.name}" for each in parameters if each.kind is not each.VAR_KEYWORD]
        check_names("model config key", (f"{name}/{key}" for key in options), known)
    outputs = block(inputs, **options)
    if outputs is None:
        raise TypeError(f"`{name}` returned None. It must return its output tensor.")
    return outputs


def _is_used(variable: str, function: Callable[..., Any]) -> bool:
    """Whether a function's code mentions a variable. BatchFlow's blocks take `**kwargs` and often drop them."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    operands = (step.argval for step in dis.get_instructions(code))
    return any(variable in (each if isinstance(each, tuple) else (each,)) for each in operands)


@contextmanager
def explaining_tensorflow_1() -> Iterator[None]:
    """Turn the error from a TensorFlow 1 call into one that shows the Keras 3 form."""
    try:
        yield
    except AttributeError as error:
        owner = getattr(error.obj, "__name__", str(error))
        if error.name in _KERAS_3_FORMS and ("tensorflow" in owner or "keras" in owner.lower()):
            raise AttributeError(f"`{error.name}` is TensorFlow 1. {_KERAS_3_FORMS[error.name]}") from error
        raise
