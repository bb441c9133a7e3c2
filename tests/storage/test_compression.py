"""A compressed table is read as the plain one is."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from batchflow_lite import B, Dataset, FileFormatError, TableError
from batchflow_lite.storage.compression import decompressed_size
from tests.support import assert_same

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
TEXTS = {
    "csv": "Export\n\nn;word\n" + "".join(f'{n};"é\n{n % 7}"\n' for n in range(30_000)),
    "tsv": 'n\tword\n1\tsay "hi"\n2\tb\n',
    "jsonl": '{"n": 1, "word": "a"}\n{"n": 2}\n',
}


def write(path, content):
    if path.suffix != ".zip":
        path.write_bytes(COMPRESSORS[path.suffix[1:]](content))
        return path
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(path.stem, content)
    return path


@pytest.mark.parametrize("fmt", TEXTS)
@pytest.mark.parametrize("ending", [*COMPRESSORS, "zip"])
def test_the_columns_are_those_of_the_plain_file(fmt, ending, tmp_path):
    (plain := tmp_path / f"a.{fmt}").write_bytes(TEXTS[fmt].encode())
    path, expected = write(tmp_path / f"a.{fmt}.{ending}", plain.read_bytes()), Dataset.from_table(plain)
    assert_same(tuple(Dataset.from_table(path).data), tuple(expected.data))
    assert_same(Dataset(len(expected)).p.load(src=path, dst="n").collect(B.n, 10_000), expected.n)


@pytest.mark.parametrize("ending", [*COMPRESSORS, "zip"])
def test_a_truncated_file_is_an_error(ending, tmp_path):
    path = write(tmp_path / f"a.csv.{ending}", TEXTS["csv"].encode())
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(FileFormatError, match=f"a.csv.{ending} cannot be decompressed"):
        Dataset.from_table(path)


def test_errors_name_the_compressed_file(tmp_path):
    with pytest.raises(TableError, match="a.csv.gz, row 3"):
        Dataset.from_table(write(tmp_path / "a.csv.gz", b"a,b\n1,2\n3,4,5\n6,7\n"))
    with pytest.raises(TableError, match="a.csv.gz is empty"):
        Dataset.from_table(write(tmp_path / "a.csv.gz", b""))
    with zipfile.ZipFile(write(tmp_path / "a.csv.zip", b"a\n1\n"), "a") as archive:
        archive.writestr("b.csv", "a\n2\n")
    with pytest.raises(FileFormatError, match="2 files, not one"):
        Dataset.from_table(tmp_path / "a.csv.zip")


def test_the_size_that_decides_on_memory_mapping_is_the_decompressed_one(tmp_path):
    content = np.random.default_rng(0).integers(48, 52, 10_000_000, np.uint8).tobytes()
    assert decompressed_size(write(tmp_path / "a.csv.zst", content)) == pytest.approx(len(content), rel=0.5)
