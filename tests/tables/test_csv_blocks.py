"""The fast ways through a CSV file give what the careful ones give, errors included."""

import numpy as np
import pytest

from batchflow_lite import Dataset, TableError
from batchflow_lite.tables import chunks, csv_blocks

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
ODD_TEXTS = [' "a,b"', '"two\nlines"', '5" disk', '"open', "a\rb", "a,b", '"a" b', "x\n", "x,1\n,,\n2,y"]


def outcome(path):
    try:
        dataset = Dataset.from_table(path)
    except TableError as error:
        return str(error)
    table = dataset.table
    values = {name: repr(getattr(dataset, name).tolist()) for name in table.columns if name not in table.errors}
    return [table.locate(row) for row in range(len(dataset))], table.errors, values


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
    monkeypatch.setattr(csv_blocks, "block_bytes", lambda *args: 128)
    fast = outcome(path)
    monkeypatch.setattr(chunks, "read_blocks", lambda path, dialect, names, line, cast: [line])
    monkeypatch.setattr(chunks, "cast_if_plain", lambda column, form: column)
    assert fast == outcome(path)
