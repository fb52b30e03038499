"""Works out who may use a server, and refuses to start one that is open by accident."""

import argparse
import ipaddress
import os
import re
import socket
import tomllib
from pathlib import Path

import msgspec
import structlog

from lockstep.config import ADMIN_KEY_VARIABLE, ADMIN_LABEL, API_KEY_VARIABLES, ApiKey, Keys
from lockstep.model.errors import ModelError

log = structlog.get_logger()

LABEL = re.compile(r"[A-Za-z0-9_-]{1,64}")


def read_keys(arguments: argparse.Namespace) -> Keys:
    """Return the keys of the flags, or else of the environment. Raises ModelError."""
    admin = arguments.admin_key or _from_environment(ADMIN_KEY_VARIABLE)
    if arguments.api_key_file:
        if arguments.api_key:
            raise ModelError("Give --api-key or --api-key-file, and not both.")
        return Keys(_read_key_file(arguments.api_key_file), admin)
    api = arguments.api_key or [*filter(None, [_from_environment(*API_KEY_VARIABLES)])]
    return Keys.numbered(api, admin)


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


def _read_key_file(path: Path) -> dict[str, ApiKey]:
    """No message may quote a key. A label is safe to quote once it has been checked."""
    try:
        tables = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read --api-key-file {path} as TOML: {error}") from None
    if not tables:
        raise ModelError(f"--api-key-file {path} has no keys.")
    keys: dict[str, ApiKey] = {}
    labels: dict[str, str] = {}
    for number, (label, table) in enumerate(tables.items(), 1):
        if not (LABEL.fullmatch(label) and isinstance(table, dict)) or label == ADMIN_LABEL:
            raise ModelError(
                f'Entry {number} of {path} must be a [label] with key = "..." under it. A label '
                f"has 1 to 64 letters, digits, _ or -, and is not {ADMIN_LABEL}."
            )
        try:
            entry = msgspec.convert(table, ApiKey)
        except msgspec.ValidationError as error:
            raise ModelError(f"[{label}] in {path} is not valid: {error}") from None
        if not (key := entry.key.strip()):
            raise ModelError(f"[{label}] in {path} has an empty key.")
        if labels.setdefault(key, label) != label:
            raise ModelError(f"[{labels[key]}] and [{label}] in {path} have the same key.")
        keys[label] = msgspec.structs.replace(entry, key=key)
    return keys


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
