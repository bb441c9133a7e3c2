"""Keras's learning rate schedules, with its names and options, as plain functions of the step."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence


def exponential(
    step: int, initial_learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> float:
    return initial_learning_rate * math.pow(decay_rate, step // decay_steps if staircase else step / decay_steps)


def inverse_time(
    step: int, initial_learning_rate: float, decay_steps: int, decay_rate: float, staircase: bool = False
) -> float:
    return initial_learning_rate / (1 + decay_rate * (step // decay_steps if staircase else step / decay_steps))


def piecewise_constant(step: int, boundaries: Sequence[int], values: Sequence[float]) -> float:
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"Expected {len(boundaries) + 1} `values` for these `boundaries`, found {len(values)}.")
    return values[bisect.bisect_left(boundaries, step)]


def polynomial(
    step: int,
    initial_learning_rate: float,
    decay_steps: int,
    end_learning_rate: float = 1e-4,
    power: float = 1.0,
    cycle: bool = False,
) -> float:
    length = decay_steps * max(1, math.ceil(step / decay_steps)) if cycle else decay_steps
    return end_learning_rate + (initial_learning_rate - end_learning_rate) * math.pow(max(0, 1 - step / length), power)


def cosine(
    step: int,
    initial_learning_rate: float,
    decay_steps: int,
    alpha: float = 0.0,
    warmup_target: float | None = None,
    warmup_steps: int = 0,
) -> float:
    if warmup_target is None:
        return initial_learning_rate * _half_wave(min(1, step / decay_steps), alpha)
    if step < warmup_steps:
        return initial_learning_rate + (warmup_target - initial_learning_rate) * step / warmup_steps
    return warmup_target * _half_wave(min(1, (step - warmup_steps) / decay_steps), alpha)


def _half_wave(share: float, alpha: float) -> float:
    return alpha + (1 - alpha) * (1 + math.cos(math.pi * share)) / 2


SCHEDULES: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("exp", "ExponentialDecay"), exponential),
    **dict.fromkeys(("invtime", "InverseTimeDecay"), inverse_time),
    **dict.fromkeys(("const", "PiecewiseConstantDecay"), piecewise_constant),
    **dict.fromkeys(("poly", "PolynomialDecay"), polynomial),
    **dict.fromkeys(("cos", "cosine", "CosineDecay"), cosine),
}
