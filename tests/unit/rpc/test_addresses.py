import socket

import pytest

from rollmesh.rpc.addresses import reserved_port


def test_a_reserved_port_is_taken_but_lets_its_server_listen():
    with reserved_port() as port:
        address = "127.0.0.1", port
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address) as server, socket.create_connection(address):
            server.accept()[0].close()
