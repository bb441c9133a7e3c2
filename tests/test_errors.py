import pytest

from batchflow_lite.errors import import_extra


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(ModuleNotFoundError, match=r'pip install "batchflow_lite\[plot\]"'):
        import_extra("no_such_plotting_library", "plot")
