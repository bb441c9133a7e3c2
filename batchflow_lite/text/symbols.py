"""Sequences of symbols in JSON Lines as one-hot rows of one length, for Kur's `text` supplier."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.errors import FileFormatError, ItemError
from batchflow_lite.rows import as_objects
from batchflow_lite.text.padding import Side, pad_sequences


@dataclass(frozen=True)
class SymbolSource:
    """How to read one key of the file's objects."""

    name: str
    #: The number of each symbol.
    vocabulary: dict[str, int]
    length: int
    side: Side
    #: The number of the symbol to pad with, or -1 for a row of zeros.
    pad_with: int

    def read(self, records: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        ids = as_objects([self._numbers(each.get(self.name), row) for row, each in enumerate(records)])
        size, side = self.length, self.side
        padded, mask = pad_sequences(
            ids, self.name, minlen=size, maxlen=size, padding=side, truncating=side, value=self.pad_with
        )
        one_hot = padded[..., None] == np.arange(len(self.vocabulary))
        return {self.name: one_hot.view(np.uint8), f"{self.name}_length": mask.sum(1)}

    def _numbers(self, symbols: Any, row: int) -> np.ndarray:
        if not isinstance(symbols, str | list):
            raise ItemError(f"Expected a string or a list as {self.name!r}, found {symbols!r:.50}.", row)
        if len(symbols) > self.length:
            raise ItemError(f"{self.name!r} has {len(symbols)} symbols, and seq_len is {self.length}.", row)
        try:
            return np.array([self.vocabulary[str(each)] for each in symbols], np.int32)
        except KeyError as error:
            raise ItemError(f"The vocabulary of {self.name!r} lacks {error}.", row) from None


def read_symbols(sources: Sequence[SymbolSource], path: Path) -> dict[str, np.ndarray]:
    """The arrays of those sources that the file has."""
    records = dict(_read_lines(path))
    present = [each for each in sources if any(each.name in record for record in records.values())]
    try:
        return {name: array for each in present for name, array in each.read(list(records.values())).items()}
    except ItemError as error:
        raise FileFormatError(f"{path}, line {list(records)[error.row]}: {error.problem}") from None


def _read_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its line. The reader of tables would make numbers of strings of digits."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in ((number, line) for number, line in enumerate(file, 1) if line.strip()):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise FileFormatError(f"{path}, line {number}: Expected a JSON object, found {line.strip()!r:.50}.")
            yield number, record
