"""Taking a port, or saying why it cannot be had."""

import socket

from model.errors import ModelError

BACKLOG = 2048


def everywhere() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ModelError(
            f"Cannot listen on {host} port {port}: {reason}. Change --host or {flag}."
        ) from None
