import json
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from batchflow_lite import Config, FileFormatError, UntrustedFileError
from batchflow_lite.storage import archive
from batchflow_lite.storage.codec import Registry
from tests.support import edit_document

EMPTY = Registry()


@pytest.fixture
def path(tmp_path):
    archive.write(tmp_path / "file.bfl", "thing", {"a": np.arange(1000)}, EMPTY)
    return tmp_path / "file.bfl"


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, "é\ud800", float("inf"), b"\0\1", Path("a/b"), slice(1, None)],
        {1: (2, {3}), (4, 5): frozenset(), "is": "dict", "array": 0},
        Config({"a/b": [1]}),
        Counter({(0, 1): 2}),
        [np.float32(1.5), np.int8(2), np.str_("a"), np.datetime64("2020-01-01")],
        [np.float32(n) for n in range(20)],
        [n / 3 for n in range(20)],
        [np.ones((n % 3, 2), "f") for n in range(20)],
        np.array([["a", None], [1, 2.5]], object),
        np.zeros((0, 3), "u1"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_values_come_back_with_their_types_and_need_no_trust(tmp_path, value):
    archive.write(tmp_path / "file", "thing", value, EMPTY)
    assert repr(archive.read(tmp_path / "file", "thing", EMPTY, trust=False)) == repr(value)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_runs_only_with_trust(tmp_path):
    archive.write(tmp_path / "file", "thing", Trap(tmp_path / "ran"), EMPTY)
    (tmp_path / "ran").unlink()
    with pytest.raises(UntrustedFileError, match=r"\(Trap\).*trust=True"):
        archive.read(tmp_path / "file", "thing", EMPTY, trust=False)
    assert not (tmp_path / "ran").exists()
    archive.read(tmp_path / "file", "thing", EMPTY, trust=True)
    assert (tmp_path / "ran").exists()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def other_zip(path):
    with zipfile.ZipFile(path, "w") as other:
        other.writestr("config.json", "{}")


def compress(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as other:
        other.writestr("document.json", "{}")


def nest(path):
    with zipfile.ZipFile(path) as old:
        document = json.dumps(json.loads(old.read("document.json")) | {"value": "here"})
    with zipfile.ZipFile(path, "w") as new:
        new.writestr("document.json", document.replace('"here"', "[" * 100_000 + "]" * 100_000))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "is truncated"),
        (flip_a_byte, "is truncated or damaged"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_text("a,b\n1,2\n"), "is not a batchflow_lite file"),
        (other_zip, "is not a batchflow_lite file"),
        (compress, "has been compressed"),
        (nest, "cannot be read"),
        (lambda path: edit_document(path, '"version": 2', '"version": 3'), "is in version 3.*newer"),
        (lambda path: edit_document(path, '"thing"', '"model"'), "holds a model, not a thing"),
    ],
)
def test_a_bad_file_is_refused_by_name(path, spoil, message):
    spoil(path)
    with pytest.raises(FileFormatError, match=f"file.bfl {message}"):
        archive.read(path, "thing", EMPTY, trust=False)


def test_what_cannot_be_saved_is_named_and_the_earlier_file_stays(path):
    earlier = path.read_bytes()
    with pytest.raises(TypeError, match="Cannot save <genexpr>"):
        archive.write(path, "thing", [len, (n for n in [1])], EMPTY)
    assert path.read_bytes() == earlier
