"""Padding sequences of different lengths into one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from batchflow_lite.tables.values import flatten_sequences

Side: TypeAlias = Literal["pre", "post"]


def pad_sequences(
    values: np.ndarray,
    name: str,
    *,
    minlen: int,
    maxlen: int | None,
    padding: Side,
    truncating: Side,
    value: float,
    keep: Sequence[int] = (),
) -> tuple[np.ndarray, np.ndarray]:
    """The padded items, and a mask that is false for the padding.

    Their length is `minlen`, doubled until the longest item fits, and at most `maxlen`. An item that has the ids
    `keep` at the end where it is truncated still has them there afterwards.
    """
    flat, lengths = flatten_sequences(values, name)
    length = minlen << (max(int(lengths.max(initial=0)) - 1, 0) // minlen).bit_length()
    length = min(length, maxlen or length)
    if (lengths > length).any():
        flat = _truncate(flat, lengths, length, truncating, keep)
    steps = np.arange(length)
    mask = (steps if padding == "post" else steps[::-1]) < lengths[:, None]
    dtype = flat.dtype if value == 0 else np.result_type(flat.dtype, value)
    padded = np.full((*mask.shape, *flat.shape[1:]), value, dtype)
    padded[mask] = flat
    return padded, mask


def _truncate(flat: np.ndarray, lengths: np.ndarray, length: int, side: Side, keep: Sequence[int]) -> np.ndarray:
    if side == "pre":
        return _truncate(flat[::-1], lengths[::-1], length, "post", keep[::-1])[::-1]
    ends = np.cumsum(lengths)
    cuts = ends - lengths + length
    places = np.arange(len(flat))
    if keep and flat.ndim == 1:
        is_long, back = lengths > length, np.arange(-len(keep), 0)
        tails = ends[is_long, None] + back
        has_ids = (flat[tails] == keep).all(1)
        flat = flat.copy()
        flat[cuts[is_long][has_ids, None] + back] = keep
    return np.asarray(flat[places < np.repeat(cuts, lengths)])
