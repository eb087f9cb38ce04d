import fcntl
import os
import random
import socket

from tests.support.servers.install import get_cache_directory

# Below the ephemeral port range, so that no client socket takes the port of a restarting server.
_PORT_RANGE = range(15_000, 30_000)


def find_free_port(host="127.0.0.1"):
    """Return an unused port, and reserve it against other tests until this process exits."""
    for port in random.SystemRandom().sample(_PORT_RANGE, 200):
        if port not in _reserved_ports and _reserve_port(port) and _can_bind(host, port):
            return port
    raise OSError(f"found no free port on {host}")


def get_address_family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def get_address(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


_reserved_ports = set()
_lock_descriptor = os.open(get_cache_directory() / "ports.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _reserve_port(port):
    try:
        fcntl.lockf(_lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
    except OSError:
        return False
    _reserved_ports.add(port)
    return True


def _can_bind(host, port):
    with socket.socket(get_address_family(host)) as test_socket:
        try:
            test_socket.bind((host, port))
        except OSError:
            return False
    return True
