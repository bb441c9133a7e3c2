"""The `loss` config as a function of targets and outputs, which never broadcasts one against the other."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from batchflow_lite.errors import check_names
from batchflow_lite.fingerprint import is_from_keras
from batchflow_lite.models.config import look_up, name_and_options, names_one_loss
from batchflow_lite.models.fused.feeds import InputConfig
from batchflow_lite.models.shapes import STATE_THE_SHAPE, shape_error, shapes_match
from batchflow_lite.models.tf.internals import mask_of, with_mask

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
_SPARSE = _losses.SparseCategoricalCrossentropy
_OVERLAPS = (_losses.Dice, _losses.Tversky)
_REGRESSION = (
    _losses.MeanSquaredError, _losses.MeanAbsoluteError, _losses.MeanAbsolutePercentageError, _losses.Huber,
    _losses.MeanSquaredLogarithmicError, _losses.LogCosh, _losses.Poisson,
)  # fmt: skip
_OWN_SHAPES = (_losses.CTC, _losses.Circle)
#: Each item's value depends on that item alone.
_PER_ITEM = (
    *_BINARY, *_ONE_HOT, *_REGRESSION, _SPARSE, _losses.KLDivergence, _losses.CosineSimilarity, _losses.CTC,
    _losses.Hinge, _losses.SquaredHinge, _losses.CategoricalHinge, _losses.CategoricalGeneralizedCrossEntropy,
)  # fmt: skip


class LabelRange(NamedTuple):
    """The values that a loss can take as targets."""

    highest: int
    whole: bool
    ignored: int | None = None


def read_losses(config: Any) -> list[OutputLoss]:
    """The terms of one output's loss. A list is a sum, whose terms may have the option `weight`."""
    if config is None or names_one_loss(config) or isinstance(config, Mapping):
        return [] if config is None else [OutputLoss(*name_and_options(config, "loss"))]
    terms = []
    for kind, options in (name_and_options(each, "loss") for each in config if each is not None):
        weight = options.pop("weight", 1)
        terms.append(OutputLoss(kind, options, weight))
    is_mixed = any(each.is_binary for each in terms) and any(each.is_categorical for each in terms)
    if is_mixed or {True, False} <= {each.from_logits for each in terms}:
        names = ", ".join(each.name for each in terms)
        raise ValueError(f"The losses {names} cannot be added, since they disagree on what the output holds.")
    return terms


def needs_probabilities(part: Any) -> bool:
    """Whether this part of a `loss` config is a loss that cannot take logits."""
    try:
        return OutputLoss(part, {}).needs_probabilities
    except (TypeError, ValueError):  # it is an option
        return False


class OutputLoss:
    """A term of one output's loss, and what it says about that output."""

    def __init__(self, kind: Any, options: dict[str, Any], weight: float = 1) -> None:
        self.weight = weight
        if inspect.isfunction(kind) and is_from_keras(kind) and not options:
            kind = kind.__name__
        if isinstance(kind, str):
            kind = look_up("loss", kind, _KERAS_NAMES | _SHORT_NAMES)
        if inspect.isclass(kind):
            kind, options = _construct(kind, options), {}
        if not callable(kind) and not isinstance(kind, str):
            raise TypeError(f"Expected a name, a Keras loss or a function as 'loss', found {kind!r}.")
        self._kind, self._options = kind, options
        self._is_keras = type(kind) in _KERAS_NAMES.values()
        settings = options if isinstance(kind, str) else kind.get_config() if self._is_keras else {}
        if isinstance(kind, (*_BINARY, *_ONE_HOT, _SPARSE)) and not self._is_keras:
            base: Any = next(each for each in type(kind).__mro__ if each in _KERAS_NAMES.values())
            settings = base.get_config(kind)
        self._reduction = settings.get("reduction", getattr(kind, "reduction", "mean"))
        self._axis = settings.get("axis")

        #: What the user said of the output, if anything.
        self.from_logits: bool | None = settings.get("from_logits")
        self.ignored: int | None = settings.get("ignore_class")
        self.is_binary = kind == "bce" or isinstance(kind, _BINARY)
        self.is_categorical = kind == "ce" or isinstance(kind, (*_ONE_HOT, _SPARSE, _losses.KLDivergence))
        self.is_regression = isinstance(kind, _REGRESSION)
        self.needs_probabilities = self._is_keras and isinstance(kind, (*_OVERLAPS, _losses.KLDivergence))
        self.compares_probabilities = self.is_binary or self.is_categorical or self.needs_probabilities
        self.class_axis = self._axis if self.is_categorical and self._axis is not None else -1

    @property
    def name(self) -> str:
        return self._kind if isinstance(self._kind, str) else getattr(self._kind, "__name__", type(self._kind).__name__)

    @property
    def is_mean_over_items(self) -> bool | None:
        """Whether a batch's loss is the mean of its pieces' losses. `None` for the user's own, which may be."""
        if self._reduction not in ("mean", "sum_over_batch_size") or self.ignored is not None:
            return False
        if self._is_keras and isinstance(self._kind, _OVERLAPS):
            axes = keras.tree.flatten(self._axis)
            return None not in axes and 0 not in axes
        return isinstance(self._kind, (str, *_PER_ITEM)) if self._is_keras or isinstance(self._kind, str) else None

    def __call__(
        self, targets: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None, config: InputConfig, from_logits: bool
    ) -> tuple[tf.Tensor, LabelRange | None]:
        """The loss, and the limit that it sets on the targets."""
        if targets.dtype == tf.string:
            raise TypeError("The targets are text, and a loss needs numbers. Encode them as class numbers first.")
        loss = self._cross_entropy(targets, output, from_logits) if isinstance(self._kind, str) else self._kind
        is_keras, limit = type(loss) in _KERAS_NAMES.values(), None
        is_overlap = is_keras and isinstance(loss, _OVERLAPS)
        has_labels = is_overlap and output.shape.rank > 1 and output.shape[-1] > 1 and not shapes_match(targets, output)
        if isinstance(loss, _SPARSE) or has_labels:
            axis = self.class_axis % output.shape.rank
            if config.classes not in (None, output.shape[axis]):
                found = output.shape[axis]
                raise ValueError(f"The targets have {config.classes} classes, but the model has {found} outputs.")
            limit = LabelRange(output.shape[axis] - 1, whole=True, ignored=self.ignored)
            targets = align(targets, output, without_axis=axis)
            targets = tf.one_hot(tf.cast(targets, tf.int32), output.shape[axis]) if has_labels else targets
        elif not is_keras and not shapes_match(targets, output):
            targets = _check_own_shape(targets, output, config)
        elif not isinstance(loss, _OWN_SHAPES):
            targets = align(targets, output)
            limit = LabelRange(1, whole=False) if isinstance(loss, _BINARY + _ONE_HOT + _OVERLAPS) else None
        if output.shape.rank == 1 and is_keras:  # Keras would average items before weighing
            targets, output = targets[:, None], output[:, None]
        if is_overlap and (mask := mask_of(output)) is not None:
            # These sum over positions, so Keras's weighing afterwards cannot leave out the padding.
            kept = broadcast_to_rank(mask, output)
            targets, output = tf.cast(targets, output.dtype) * kept, with_mask(output * kept, None)
        if isinstance(loss, _PER_ITEM) and weights is not None and weights.shape.rank < output.shape.rank - 1:
            weights = weights[(..., *[None] * (output.shape.rank - 1 - weights.shape.rank))]  # or Keras aligns its end
        if isinstance(loss, _losses.Loss):
            return loss(targets, output, sample_weight=weights), limit
        return self._call_function(targets, output, weights), limit

    def _cross_entropy(self, targets: tf.Tensor, output: tf.Tensor, from_logits: bool) -> Any:
        if self.is_binary or output.shape.rank == 1 or output.shape[self.class_axis] == 1:
            kind = _losses.BinaryCrossentropy
        else:
            kind = _losses.CategoricalCrossentropy if shapes_match(targets, output) else _SPARSE
        return _construct(kind, {"from_logits": from_logits} | self._options)

    def _call_function(self, targets: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        """A user's `function(targets, predictions)`, which returns the batch's loss or each item's."""
        if targets.shape.is_compatible_with(output.shape):
            targets = tf.cast(targets, output.dtype)
        values = self._kind(targets, output, **self._options)
        if not tf.is_tensor(values):
            raise TypeError(f"A loss function must return a tensor, but {self._kind!r} returned {values!r}.")
        if weights is not None and not values.shape.rank:
            raise ValueError("With sample weights, a loss function must return a loss for each item, not their mean.")
        return masked_mean(values if weights is None else values * broadcast_to_rank(weights, values), mask_of(output))


def _construct(kind: Any, options: Mapping[str, Any]) -> Any:
    if kind in _KERAS_NAMES.values():
        check_names("loss option", options, inspect.signature(kind).parameters)
    return kind(**options)


def masked_mean(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """The mean of the values at the positions that count."""
    if mask is None or values.shape.rank < mask.shape.rank:
        return tf.reduce_mean(values)
    counts = broadcast_to_rank(mask, values) * tf.ones_like(values)
    return tf.math.divide_no_nan(tf.reduce_sum(values * counts), tf.reduce_sum(counts))


def broadcast_to_rank(factors: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`factors` in a shape that multiplies the leading axes of `values`."""
    factors = factors if factors.shape.rank <= values.shape.rank else tf.squeeze(factors, -1)
    return tf.cast(factors, values.dtype)[(..., *(None,) * (values.shape.rank - factors.shape.rank))]


def align(targets: tf.Tensor, output: tf.Tensor, without_axis: int | None = None) -> tf.Tensor:
    """The targets in the shape of the output, perhaps without its axis of classes."""
    if not shapes_match(targets, output, without_axis):
        raise shape_error(targets, output)
    sizes = [size for axis, size in enumerate(keras.ops.shape(output)) if axis != without_axis]
    return tf.reshape(targets, sizes)


def _check_own_shape(targets: tf.Tensor, output: tf.Tensor, config: InputConfig) -> tf.Tensor:
    """Users' functions may take class labels, or targets of a shape that the config states."""
    if config.shape is not None:
        return tf.cast(targets, output.dtype) if config.classes is None else targets
    if (config.classes or targets.dtype.is_integer) and shapes_match(
        targets, output, without_axis=output.shape.rank - 1
    ):
        return tf.cast(align(targets, output, without_axis=output.shape.rank - 1), tf.int32)
    raise shape_error(targets, output, STATE_THE_SHAPE)
