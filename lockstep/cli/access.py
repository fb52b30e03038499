"""Works out who may use a server, and refuses to start one that is open by accident."""

import argparse
import ipaddress
import os
import socket

import structlog

from lockstep.config import ADMIN_KEY_VARIABLE, API_KEY_VARIABLES, Keys
from lockstep.model.errors import ModelError

log = structlog.get_logger()


def read_keys(arguments: argparse.Namespace) -> Keys:
    """Return the keys of the flags, or else of the environment. Raises ModelError."""
    api = arguments.api_key or [*filter(None, [_from_environment(*API_KEY_VARIABLES)])]
    admin = arguments.admin_key or _from_environment(ADMIN_KEY_VARIABLE)
    return Keys(list(dict.fromkeys(api)), admin)


def check_access(keys: Keys, host: str, has_controls: bool) -> None:
    """Raises ModelError unless the control routes, if any, are for one party alone."""
    is_open = not keys.api and not _is_loopback(host)
    if has_controls and not keys.admin and (is_open or len(keys.api) > 1):
        who = f"anyone who can reach {host}" if is_open else f"each of the {len(keys.api)} API keys"
        raise ModelError(
            f"With --enable-weight-updates, {who} could pause the server and load any folder. "
            f"Give --admin-key, or set {ADMIN_KEY_VARIABLE}."
        )
    if is_open:
        log.warning(
            f"there is no API key, so anyone who can reach {host} can use the server, and all "
            f"share its cache: set {API_KEY_VARIABLES[0]}"
        )


def _from_environment(*names: str) -> str | None:
    """An empty variable is what an empty Secret gives, so it does not count as absent."""
    name = next((name for name in names if name in os.environ), None)
    if name and not os.environ[name].strip():
        raise ModelError(f"{name} is set, but empty. Put the key in it, or unset it.")
    return name and os.environ[name].strip()


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        return True  # Nothing can listen there, and the attempt will say why.
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in addresses)
