"""Tenants: a request belongs to its API key, as do its cached prompt and its stored response."""

import hashlib
import hmac
from typing import NamedTuple

from lockstep.config import Keys


class Tenant(NamedTuple):
    label: str  # What the log calls it. It tells nothing of the key.
    is_admin: bool = False  # Whether it may use the routes that affect or describe all tenants.


# The one tenant of a server without keys, of a batch job, and of an `LLM`.
ANONYMOUS = Tenant("anonymous", is_admin=True)


class Tenants:
    def __init__(self, keys: Keys) -> None:
        # Without an admin key, a server that has only one tenant is that tenant's.
        admin = keys.admin or (keys.api[0] if len(keys.api) == 1 else None)
        by_key = {key: Tenant(f"key-{n}", key == admin) for n, key in enumerate(keys.api, 1)}
        if admin:
            by_key.setdefault(admin, Tenant("admin", is_admin=True))
        # Digests all have the same length, so the time of a comparison reveals no key's length.
        self._by_digest = [(hashlib.sha256(key.encode()).digest(), t) for key, t in by_key.items()]
        # That of a request without a valid key, or None if it must have one.
        self.keyless = None if keys.api else ANONYMOUS._replace(is_admin=not admin)

    def find(self, key: bytes) -> Tenant | None:
        digest = hashlib.sha256(key).digest()
        found = [tenant for known, tenant in self._by_digest if hmac.compare_digest(digest, known)]
        return found[0] if found else None
