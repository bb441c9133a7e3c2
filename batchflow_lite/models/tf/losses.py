"""The `loss` config as a function of targets and outputs, which never broadcasts one against the other."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.models.tf.settings import InputSpec, look_up, name_and_options

_losses = keras.losses
_KERAS_NAMES = {
    name: each
    for name, each in inspect.getmembers(_losses, inspect.isclass)
    if issubclass(each, _losses.Loss) and each is not _losses.Loss
}
_SHORT_NAMES = {
    **dict.fromkeys(("mse", "l2"), _losses.MeanSquaredError),
    **dict.fromkeys(("mae", "l1", "absolutedifference"), _losses.MeanAbsoluteError),
    **dict.fromkeys(("cos", "cosine"), _losses.CosineSimilarity),
    "logloss": _losses.BinaryCrossentropy,
    "mape": _losses.MeanAbsolutePercentageError,
    "msle": _losses.MeanSquaredLogarithmicError,
    "kld": _losses.KLDivergence,
    # These take logits or probabilities, labels or one-hot rows, so the Keras loss depends on the model.
    **dict.fromkeys(("ce", "crossentropy"), "ce"),
    "bce": "bce",
}
_BINARY = (_losses.BinaryCrossentropy, _losses.BinaryFocalCrossentropy)
_ONE_HOT = (_losses.CategoricalCrossentropy, _losses.CategoricalFocalCrossentropy)
_MOVES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "Slice", "EnsureShape")
_JOINS = ("Pack", "ConcatV2")
_OWN_SHAPES = (_losses.CTC, _losses.Circle)


class LabelRange(NamedTuple):
    """The values that a loss can take as targets."""

    highest: int
    whole: bool
    ignored: int | None = None


def names_one_loss(value: Any) -> bool:
    """Whether a `loss` config is one loss, perhaps with options, and not a loss for each output."""
    if isinstance(value, Mapping):
        return "name" in value
    if isinstance(value, list | tuple):
        return len(value) == 2 and isinstance(value[1], Mapping) and "name" not in value[1]
    return True


def compute_loss(
    config: Any, targets: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None, spec: InputSpec
) -> tuple[tf.Tensor, LabelRange | None]:
    """One output's loss, and the limit that it sets on the targets."""
    if targets.dtype == tf.string:
        raise TypeError("The targets are text, and a loss needs numbers. Encode them as class numbers first.")
    loss = _choose(config, targets, output)
    limit = None
    if isinstance(loss, _losses.SparseCategoricalCrossentropy):
        axis = loss.get_config().get("axis", -1) % output.shape.rank
        if spec.classes not in (None, output.shape[axis]):
            raise ValueError(
                f"The targets have {spec.classes} classes, but the model has {output.shape[axis]} outputs."
            )
        limit = LabelRange(output.shape[axis] - 1, whole=True, ignored=loss.get_config().get("ignore_class"))
        targets = align(targets, output, without_axis=axis)
    elif isinstance(loss, _FunctionLoss) and not fits(targets, output):
        targets = _check_own_shape(targets, output, spec)
    elif not isinstance(loss, _OWN_SHAPES):
        targets = align(targets, output)
        limit = LabelRange(1, whole=False) if isinstance(loss, _BINARY + _ONE_HOT) else None
    if output.shape.rank == 1 and not isinstance(loss, _FunctionLoss):  # Keras would average items before weighing
        targets, output = targets[:, None], output[:, None]
    if isinstance(loss, _FunctionLoss):
        return loss.apply(targets, output, weights), limit
    return loss(targets, output, sample_weight=weights), limit


def activation_of(output: tf.Tensor) -> str | None:
    """`'Softmax'` or `'Sigmoid'` if that made every value of a model's output, however it was moved since."""
    kinds, sources = set(), [output]
    while sources:
        tensor = sources.pop()
        kind = getattr(tensor, "activation", tensor.op.type)
        if kind in _JOINS:
            sources += [each for each in tensor.op.inputs if each.dtype == tensor.dtype]
        elif kind in _MOVES:
            sources.append(tensor.op.inputs[0])
        else:
            kinds.add(kind)
    return kinds.pop() if kinds in ({"Softmax"}, {"Sigmoid"}) else None


def mask_of(output: tf.Tensor) -> tf.Tensor | None:
    """Which positions of an output are not padding, if its layers say."""
    return getattr(output, "_keras_mask", None)


def masked_mean(values: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """The mean of values for the positions of an output, without those that are padding."""
    mask = mask_of(output)
    if mask is None or values.shape.rank < mask.shape.rank:
        return tf.reduce_mean(values)
    counts = _along_rows(mask, values) * tf.ones_like(values)
    return tf.math.divide_no_nan(tf.reduce_sum(values * counts), tf.reduce_sum(counts))


def _along_rows(factors: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`factors` in a shape that multiplies the leading axes of `values`."""
    factors = factors if factors.shape.rank <= values.shape.rank else tf.squeeze(factors, -1)
    return tf.cast(factors, values.dtype)[(..., *(None,) * (values.shape.rank - factors.shape.rank))]


def is_binary_loss(config: Any) -> bool:
    """Whether a `loss` config takes each output unit for a yes or a no of its own."""
    kind = _kind_of(config)[0] if config is not None and names_one_loss(config) else None
    return bool(kind == "bce" or kind in _BINARY or isinstance(kind, _BINARY))


def is_summed(config: Any) -> bool:
    """Whether any loss is known to be a sum over items, and not their mean."""
    if not names_one_loss(config):
        return any(map(is_summed, config.values() if isinstance(config, Mapping) else config))
    kind, options = name_and_options(config, "loss") if config is not None else (None, {})
    return bool(options.get("reduction", getattr(kind, "reduction", None)) == "sum")


def keep_activation(joined: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
    """Let `activation_of` see through the joining of an output's pieces."""
    joined.activation = activation_of(piece)
    return joined


def fits(targets: tf.Tensor, output: tf.Tensor, without_axis: int | None = None) -> bool:
    """Whether the shapes differ only by axes of length one."""
    wanted = [size for axis, size in enumerate(output.shape) if axis != without_axis]
    long_axes = [[size for size in shape[1:] if size != 1] for shape in (list(targets.shape), wanted)]
    return bool(tf.TensorShape(long_axes[0]).is_compatible_with(long_axes[1]))


def align(targets: tf.Tensor, output: tf.Tensor, without_axis: int | None = None) -> tf.Tensor:
    """The targets in the shape of the output, perhaps without its axis of classes."""
    if not fits(targets, output, without_axis):
        raise _mismatch(targets, output)
    sizes = [size for axis, size in enumerate(keras.ops.shape(output)) if axis != without_axis]
    return tf.reshape(targets, sizes)


def _mismatch(targets: tf.Tensor, output: tf.Tensor, advice: str = "") -> ValueError:
    shapes = f"Targets of shape {tuple(targets.shape)} do not match predictions of shape {tuple(output.shape)}."
    return ValueError(f"{shapes} {advice}".strip())


def _check_own_shape(targets: tf.Tensor, output: tf.Tensor, spec: InputSpec) -> tf.Tensor:
    """Users' functions may take class labels, or targets of a shape that the config states."""
    if spec.shape is not None:
        return tf.cast(targets, output.dtype) if spec.classes is None else targets
    if (spec.classes or targets.dtype.is_integer) and fits(targets, output, without_axis=output.shape.rank - 1):
        return tf.cast(align(targets, output, without_axis=output.shape.rank - 1), tf.int32)
    raise _mismatch(targets, output, "If your loss expects that, state the shape at 'inputs/targets/shape'.")


def _kind_of(config: Any) -> tuple[Any, dict[str, Any]]:
    kind, options = name_and_options(config, "loss")
    if inspect.isfunction(kind) and kind.__module__.startswith("keras.") and not options:
        kind = kind.__name__
    if isinstance(kind, str):
        kind = look_up("loss", kind, _KERAS_NAMES | _SHORT_NAMES)
    return kind, options


def _choose(config: Any, targets: tf.Tensor, output: tf.Tensor) -> Any:
    kind, options = _kind_of(config)
    if isinstance(kind, str):
        options = {"from_logits": activation_of(output) is None} | options
        if kind == "bce" or output.shape.rank == 1 or output.shape[-1] == 1:
            kind = _losses.BinaryCrossentropy
        else:
            kind = _losses.CategoricalCrossentropy if fits(targets, output) else _losses.SparseCategoricalCrossentropy
    if kind in _KERAS_NAMES.values():
        check_names("loss option", options, inspect.signature(kind).parameters)
    if inspect.isclass(kind):
        kind, options = kind(**options), {}
    if not callable(kind):
        raise TypeError(f"Expected a name, a Keras loss or a function as 'loss', found {config!r}.")
    return kind if type(kind) in _KERAS_NAMES.values() else _FunctionLoss(kind, options)


class _FunctionLoss:
    """A user's `function(targets, predictions)`, which returns the batch's loss or each item's."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function = function
        self._options = options

    def apply(self, targets: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        if isinstance(self._function, _losses.Loss):
            return self._function(targets, output, sample_weight=weights)
        if targets.shape.is_compatible_with(output.shape):
            targets = tf.cast(targets, output.dtype)
        values = self._function(targets, output, **self._options)
        if not tf.is_tensor(values):
            raise TypeError(f"A loss function must return a tensor, but {self._function!r} returned {values!r}.")
        if weights is not None and not values.shape.rank:
            raise ValueError("With sample weights, a loss function must return a loss for each item, not their mean.")
        return masked_mean(values if weights is None else values * _along_rows(weights, values), output)
