import os
import sys

import pytest

from batchflow_lite.models.tf.quiet import quietly


@pytest.mark.parametrize(("owner", "name", "value"), [(sys, "stderr", None), (os, "name", "nt")])
def test_standard_error_is_left_alone_where_it_cannot_be_redirected(monkeypatch, owner, name, value):
    before = os.fstat(2)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        with quietly():
            inside = os.fstat(2)
    assert os.path.samestat(before, inside)
