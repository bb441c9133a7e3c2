"""Taking and restoring the state of any model. One without methods for it has its attributes copied."""

from __future__ import annotations

import copy
from typing import Any


def state_of(model: Any) -> Any:
    """All that training changes."""
    return model.get_state() if hasattr(model, "get_state") else dict(vars(model))


def restore_state(model: Any, state: Any) -> None:
    if hasattr(model, "set_state"):
        model.set_state(state)
    else:
        model.__dict__ = copy.deepcopy(state)


def weights_of(model: Any) -> Any:
    """A copy of all that predictions depend on."""
    return model.get_weights() if hasattr(model, "get_weights") else copy.deepcopy(state_of(model))


def restore_weights(model: Any, weights: Any) -> None:
    if hasattr(model, "set_weights"):
        model.set_weights(weights)
    else:
        restore_state(model, weights)


def fingerprint_of(model: Any, state: Any) -> dict[str, Any]:
    """What must be the same for `state` to be this model's. A model that is not built yet is built for it."""
    if hasattr(model, "build_for"):
        model.build_for(state)
    return dict(model.fingerprint()) if hasattr(model, "fingerprint") else {"class": type(model).__name__}
