import errno
import os

import pytest

from batchflow_lite.storage.files import atomic_write, lock_directory
from tests.support import run_python


def test_a_write_that_runs_out_of_room_leaves_the_earlier_file_and_says_so(tmp_path):
    pytest.importorskip("resource")
    code = """
import resource, signal, sys
import numpy as np, batchflow_lite as bf
bf.save(bf.Pipeline().init_variable("v", 1), sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    bf.save(bf.Pipeline().init_variable("v", np.ones(100_000)), sys.argv[1])
except OSError as error:
    print(error)
print(bf.load(sys.argv[1]).v("v"))
"""
    message, value = run_python(code, tmp_path / "a.bfl").splitlines()
    assert message.endswith("a.bfl: File too large. The earlier file is unchanged.")
    assert value == "1"
    assert [each.name for each in tmp_path.iterdir()] == ["a.bfl"]


def test_a_full_disk_that_shows_only_at_the_flush_is_reported(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as caught, atomic_write(tmp_path / "a") as draft:
        draft.write_text("new")
    assert caught.value.errno == errno.ENOSPC
    assert (tmp_path / "a").read_text() == "old"


def test_a_replaced_file_keeps_its_permissions_and_links(tmp_path):
    (tmp_path / "a").touch(mode=0o600)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    with atomic_write(tmp_path / "link") as draft:
        draft.write_text("new")
    assert ((tmp_path / "a").read_text(), (tmp_path / "a").stat().st_mode & 0o777) == ("new", 0o600)


def test_a_folder_has_one_owner_at_a_time_in_any_process(tmp_path):
    code = """
import pathlib, sys
from batchflow_lite.storage.files import lock_directory
try:
    with lock_directory(pathlib.Path(sys.argv[1])):
        print("got it")
except RuntimeError as error:
    print(error)
"""
    with lock_directory(tmp_path):
        with pytest.raises(RuntimeError, match="Another run"), lock_directory(tmp_path):
            pass
        assert "Another run" in run_python(code, tmp_path)
    assert "got it" in run_python(code, tmp_path)
