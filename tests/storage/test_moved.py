import importlib

import pytest

from batchflow_lite.storage.moved import _MODULES, _NAMES, current_name


@pytest.mark.parametrize("old", _MODULES)
def test_a_moved_module_imports(old):
    module, _ = current_name(f"batchflow_lite.{old}", "")
    assert importlib.import_module(module).__name__ == f"batchflow_lite.{_MODULES[old]}"


@pytest.mark.parametrize(("old_module", "old_name"), _NAMES)
def test_a_renamed_class_exists(old_module, old_name):
    module, name = current_name(f"batchflow_lite.{old_module}", old_name)
    assert isinstance(getattr(importlib.import_module(module), name), type)
