"""The fast ways through a CSV file give what the careful ones give, errors included."""

import numpy as np
import pytest

from batchflow_lite import Dataset, TableError
from batchflow_lite.tables import blocks, chunks, survey

NUMBERS = ["0", "7", "-12", "950", "0.5", "-0.250", "3.25", "1e-3", "+4", "", "10", "1000"]
ODDITIES = [
    "007",
    "12.990",
    "1234567890123456789",
    "nan",
    "inf",
    "-",
    "n/a",
    " 5",
    ".5",
    "5.",
    "0x10",
    "1,5",
    "2020-01-02",
]
TEXTS = ["Ely", '"a,b"', '"say ""hi"""', "é", ""]
ODD_TEXTS = [' "a,b"', '"two\nlines"', '5" disk', '"open', "a\rb", "a,b"]


def outcome(path):
    try:
        table = Dataset.from_table(path).table
    except TableError as error:
        return str(error)
    return table.places.tolist(), {name: (each.dtype, list(map(str, each))) for name, each in table.columns.items()}


@pytest.mark.parametrize("seed", range(120))
def test_generated_files(seed, tmp_path, monkeypatch):
    random, path = np.random.default_rng(seed), tmp_path / "a.csv"
    numbers = [random.choice(NUMBERS, 3) for _ in range(2)]
    rows = [[random.choice(numbers[0]), random.choice(TEXTS), random.choice(numbers[1])] for _ in range(40)]
    for column, odd in ((0, ODDITIES), (1, ODD_TEXTS)):
        if random.random() < 0.4:
            rows[random.integers(40)][column] = random.choice(odd)
    lines = ["a,b,c", *map(",".join, rows), *[""] * random.integers(3)]
    path.write_bytes(random.choice(["\n", "\r\n"]).join(lines).encode())
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 128)
    fast = outcome(path)
    monkeypatch.setattr(chunks, "plain_blocks", lambda *args: [None])
    monkeypatch.setattr(survey, "plain_numbers", lambda *args: None)
    assert fast == outcome(path)
