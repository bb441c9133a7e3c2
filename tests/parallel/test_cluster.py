import socket
import sys

import pytest

from batchflow_lite.parallel.cluster import tying_to_loopback


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a socket to a device")
def test_a_server_on_all_addresses_is_tied_to_loopback():
    with socket.socket() as server:
        server.bind(("0.0.0.0", 0))
        with tying_to_loopback(server.getsockname()[1]):
            assert server.getsockname()[0] == "0.0.0.0"
        assert server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0") == b"lo"
