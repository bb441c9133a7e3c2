"""The metrics that a Keras model was compiled with, computed over all the items at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np


def compiled_metrics(model: keras.Model) -> Callable[..., dict[str, float]] | None:
    """A function from targets, predictions and weights to the scores by their names in `fit`, if there are any."""
    # A model's own methods may give the metrics other values than its predictions.
    metrics = next((each for each in model.metrics if each.name == "compile_metrics"), None)
    if metrics is None or overrides(model, "test_step", "predict_step", "compute_metrics"):
        return None

    def score(targets: Any, predictions: Any, weights: Any = None) -> dict[str, float]:
        metrics.reset_state()
        metrics.update_state(*keras.tree.map_structure(_as_tensor, (targets, predictions, weights)))
        return {name: float(np.mean(each)) for name, each in metrics.result().items()}

    return score


def overrides(model: keras.Model, *methods: str) -> bool:
    """Whether the model has its own form of any of these methods."""
    return any(getattr(type(model), each) is not getattr(keras.Model, each) for each in methods)


def _as_tensor(array: np.ndarray | None) -> Any:
    if array is None:
        return None
    return keras.ops.convert_to_tensor(array, keras.config.floatx() if array.dtype.kind in "fb" else None)
