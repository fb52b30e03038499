"""Opens listening sockets, with a clear error when the port cannot be bound."""

import socket

from lockstep.model.errors import ModelError

BACKLOG = 2048


def all_interfaces() -> str:
    """Return the address that listens on every interface, including IPv6 where possible."""
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Return a listening socket. On failure, the ModelError tells the user to change `flag`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    dual_stack = host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual_stack
        )
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ModelError(
            f"Cannot listen on {host} port {port}: {reason}. Change --host or {flag}."
        ) from None
