"""`SklearnModel`: an estimator with scikit-learn's interface as a pipeline's model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchflow_lite.errors import check_names
from batchflow_lite.models.base import fetch_names, is_plateau, name_feeds
from batchflow_lite.rows import Array

_METHODS = {"predictions": "predict", "labels": "predict", "proba": "predict_proba", "decision": "decision_function"}


#: Anything with the interface of scikit-learn, which is an optional dependency.
Estimator = object


class SklearnModel:
    """Trains a copy of an estimator with `partial_fit`, or predicts with one that is fitted already.

    Args:
        config: The estimator, or a dict with `'estimator'` and, to train a classifier, its `'classes'`: their number or
            their labels. A `'decay'` may be `'plateau'`.
    """

    _fed: list[tuple[str, ...]] = []  # noqa: RUF012  # it is replaced, never changed
    #: The estimator's rate before it was first set.
    _first_rate: float | None = None

    def __init__(self, config: Estimator | Mapping[str, Any]) -> None:
        config = config if isinstance(config, Mapping) else {"estimator": config}
        check_names("model config key", config, ["estimator", "classes", "decay"])
        if not hasattr(config.get("estimator"), "get_params"):
            raise TypeError(f"Expected a scikit-learn estimator as 'estimator', found {config.get('estimator')!r}.")
        self.estimator: Any = copy.deepcopy(config["estimator"])
        classes = config.get("classes")
        self.classes = np.arange(classes) if isinstance(classes, int) else classes
        self.config = {"decay": config.get("decay")}
        if config.get("decay") is not None:
            if not is_plateau(config["decay"]):
                raise ValueError(f"The only decay of an estimator is 'plateau', found {config['decay']!r}.")
            _ = self.learning_rate

    @property
    def learning_rate(self) -> float:
        """The estimator's `eta0`. It can be set."""
        options = self.estimator.get_params(deep=False)
        if "eta0" not in options or options.get("learning_rate") == "optimal":
            raise TypeError(
                f"The rate of this {type(self.estimator).__name__} cannot be changed as it trains. "
                "That needs an estimator with `eta0`, such as SGDClassifier(learning_rate='constant', eta0=0.01)."
            )
        return float(options["eta0"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._first_rate = self._first_rate or self.learning_rate
        self.estimator.set_params(eta0=rate)

    @property
    def classes_(self) -> np.ndarray:
        """The label of each column of a classifier's probabilities."""
        return np.asarray(self.estimator.classes_)

    @property
    def feature_names(self) -> list[tuple[str, ...]]:
        """The columns of the DataFrame that the estimator was fitted on, if it was."""
        return [tuple(self.estimator.feature_names_in_)] if hasattr(self.estimator, "feature_names_in_") else self._fed

    @feature_names.setter
    def feature_names(self, names: list[tuple[str, ...]]) -> None:
        self._fed = names

    @property
    def allow_nan(self) -> bool:
        """Whether the estimator says that it takes missing values, or is a pipeline that may fill them."""
        tags = getattr(self.estimator, "__sklearn_tags__", None)
        return hasattr(self.estimator, "steps") or tags is None or bool(tags().input_tags.allow_nan)

    def reseed(self, seed: int) -> None:
        """Give the estimator a seed, if it takes one and has none.

        Args:
            seed: Its `random_state`.
        """
        if self.estimator.get_params().get("random_state", 0) is None:
            self.estimator.set_params(random_state=seed)

    def fingerprint(self) -> dict[str, Any]:
        """Describe what must be the same for a checkpoint to be this model's.

        Returns:
            The estimator's class name and plain parameters.
        """
        options = self.estimator.get_params(deep=False).items()
        plain = {name: value for name, value in options if isinstance(value, str | float | int | tuple)}
        plain |= {} if self._first_rate is None else {"eta0": self._first_rate}
        return {"estimator": type(self.estimator).__name__, **plain, "random_state": None}

    def train(self, *args: Array, fetches: str | Sequence[str] | None = None, **feeds: Array) -> Any:
        """Call `partial_fit` on one batch.

        Args:
            *args: The inputs, and then any targets.
            fetches: What to predict for the batch afterwards, as for `predict`.
            **feeds: The same by name, and `sample_weight`.

        Returns:
            The fetched values, or `None`.
        """
        if not hasattr(self.estimator, "partial_fit"):
            raise TypeError(
                f"{type(self.estimator).__name__} has no partial_fit, so it cannot learn from batches. "
                "Fit it on what `collect` returns, and use the fitted estimator to predict."
            )
        inputs, targets, options = _read_feeds(args, feeds)
        takes_classes = "classes" in inspect.signature(self.estimator.partial_fit).parameters
        if takes_classes and not hasattr(self.estimator, "classes_"):
            if self.classes is None:
                raise ValueError(
                    "A classifier must know all its classes at its first batch. Add 'classes' to its config."
                )
            options["classes"] = self.classes
        self.estimator.partial_fit(inputs, targets, **options)
        return None if fetches is None else self.predict(inputs, fetches=fetches)

    def predict(self, *args: Array, fetches: str | Sequence[str] = "predictions", **feeds: Array) -> Any:
        """Predict for one batch.

        Args:
            *args: The inputs, and then any targets.
            fetches: `'predictions'` (or `'labels'`), `'proba'` or `'decision'`, or a list of them.
            **feeds: The same by name, and `sample_weight`.

        Returns:
            An array, or a list with one for each name.
        """
        check_names("fetch", fetch_names(fetches), _METHODS)
        inputs = _read_feeds(args, feeds)[0]
        values = [getattr(self.estimator, _METHODS[name])(inputs) for name in fetch_names(fetches)]
        return values[0] if isinstance(fetches, str) else values


def _read_feeds(args: tuple[Any, ...], feeds: Mapping[str, Any]) -> tuple[np.ndarray, Any, dict[str, Any]]:
    named = name_feeds(args, feeds)
    targets = named.pop("targets") if "targets" in named else named.pop("labels", None)
    options = {"sample_weight": named.pop("sample_weight")} if "sample_weight" in named else {}
    if len(named) != 1:
        raise ValueError(f"An estimator takes one array of inputs, but was fed {list(named)}.")
    inputs = np.asarray(*named.values())
    if np.ndim(targets) == 2 and np.shape(targets)[1] == 1:
        targets = np.ravel(targets)
    return inputs[:, None] if inputs.ndim == 1 else inputs, targets, options
