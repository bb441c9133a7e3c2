"""Keeping the best of a series of scores."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class BestScore:
    #: The lowest value so far. A score for which higher is better is negated.
    loss: float = math.inf
    #: How many values in a row have not been better.
    waited: int = 0

    def update(self, loss: float, min_delta: float = 0.0) -> bool:
        """Take a new value, and say whether it is the best so far."""
        is_better = loss < self.loss - min_delta
        self.loss, self.waited = (loss, 0) if is_better else (self.loss, self.waited + 1)
        return is_better
