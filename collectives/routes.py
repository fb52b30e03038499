"""Finds the way by which this host reaches another.

Gloo needs to be told. By default it uses the address of this host's name, which other hosts often
cannot reach.
"""

import socket

import psutil


def address_towards(host: str) -> str:
    """Return this host's own address on the route to `host`. Raises OSError if there is none."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This only finds the route. Nothing is sent.
        return str(probe.getsockname()[0])


def interface_towards(host: str) -> str | None:
    """Return the network interface that leads to `host`, or None if there is no route."""
    try:
        mine = address_towards(host)
    except OSError:
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(a.address == mine for a in own)), None)


def is_own_address(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
