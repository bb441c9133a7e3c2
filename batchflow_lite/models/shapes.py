"""Matching the shape of targets to that of an output, which are never broadcast against each other."""

from __future__ import annotations

from typing import Any

STATE_THE_SHAPE = "If your loss expects that, state the shape at 'inputs/targets/shape'."


def shapes_match(targets: Any, output: Any, without_axis: int | None = None) -> bool:
    """Whether two tensors' shapes differ only by axes of length one. A length of `None` matches any."""
    wanted = [size for axis, size in enumerate(output.shape) if axis != without_axis]
    first, second = ([size for size in shape[1:] if size != 1] for shape in (list(targets.shape), wanted))
    return len(first) == len(second) and all(
        None in pair or pair[0] == pair[1] for pair in zip(first, second, strict=True)
    )


def shape_error(targets: Any, output: Any, advice: str = "") -> ValueError:
    shapes = f"Targets of shape {tuple(targets.shape)} do not match predictions of shape {tuple(output.shape)}."
    return ValueError(f"{shapes} {advice}".strip())
