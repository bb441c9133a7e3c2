"""The private API of Ray is what `ray_internals` takes it for. No test here starts Ray."""

import inspect
import ipaddress
import os
import signal

import pytest

from batchflow_lite.parallel.ray_internals import staying_local, training
from tests.support import run_python

node = pytest.importorskip("ray._private.node")
services = pytest.importorskip("ray._private.services")


def test_a_local_node_takes_the_loopback_address(monkeypatch):
    monkeypatch.setattr("ray._private.worker._global_node", None)
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *args: "outer")
    with staying_local():
        assert ipaddress.ip_address(services.get_node_ip_address()).is_loopback
    assert services.get_node_ip_address() == "outer"


def test_child_processes_read_the_settings():
    before = dict(os.environ)
    with staying_local():
        printed = run_python(
            "from ray._common.usage.usage_lib import usage_stats_enabled\n"
            "from ray._private.ray_constants import ENABLE_RAY_CLUSTER\n"
            "print(ENABLE_RAY_CLUSTER, usage_stats_enabled())"
        )
    assert printed == "False False\n"
    assert dict(os.environ) == before


def test_the_api_server_starts_only_through_the_method_that_is_replaced():
    original, call = node.Node.start_api_server, "services.start_api_server("
    assert inspect.getsource(node).count(call) == inspect.getsource(original).count(call) == 1
    with staying_local():
        assert node.Node.start_api_server is not original
    assert node.Node.start_api_server is original


def test_a_missing_name_is_an_error(monkeypatch):
    monkeypatch.delattr(node.Node, "start_api_server")
    with pytest.raises(RuntimeError, match="has no ray._private.node.Node.start_api_server"), staying_local():
        pass


@pytest.mark.parametrize("is_local", [True, False])
def test_only_local_training_loses_its_cleaner_and_ctrl_c_is_restored(is_local):
    trainer = pytest.importorskip("ray.train.v2.api.data_parallel_trainer")
    assert "PlacementGroupCleanerCallback()" in inspect.getsource(trainer.DataParallelTrainer)
    handler = signal.getsignal(signal.SIGINT)
    with training(is_local):
        assert (trainer.PlacementGroupCleanerCallback is object) is is_local
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is handler
