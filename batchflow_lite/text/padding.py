"""Padding sequences of different lengths into one array."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from batchflow_lite.tables.values import flatten_sequences

Side: TypeAlias = Literal["pre", "post"]


def pad_sequences(
    values: np.ndarray, name: str, *, minlen: int, maxlen: int | None, padding: Side, truncating: Side, value: float
) -> tuple[np.ndarray, np.ndarray]:
    """The padded items, and a mask that is false for the padding.

    Their length is `minlen`, doubled until the longest item fits, and at most `maxlen`.
    """
    flat, lengths = flatten_sequences(values, name)
    length = minlen << (max(int(lengths.max(initial=0)) - 1, 0) // minlen).bit_length()
    length = min(length, maxlen or length)
    if (lengths > length).any():
        ends = np.cumsum(lengths)
        places = np.arange(len(flat))
        if truncating == "post":
            flat = flat[places < np.repeat(ends - lengths + length, lengths)]
        else:
            flat = flat[places >= np.repeat(ends - length, lengths)]
    steps = np.arange(length)
    mask = (steps if padding == "post" else steps[::-1]) < lengths[:, None]
    dtype = flat.dtype if value == 0 else np.result_type(flat.dtype, value)
    padded = np.full((*mask.shape, *flat.shape[1:]), value, dtype)
    padded[mask] = flat
    return padded, mask
