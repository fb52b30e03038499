"""Tenants: a request belongs to its API key, as do its cached prompt and its stored response."""

import hashlib
import hmac
from typing import NamedTuple

from lockstep.config import ADMIN_LABEL, Keys


class Tenant(NamedTuple):
    label: str  # What the log calls it. It tells nothing of the key.
    is_admin: bool = False  # Whether it may use the routes that affect or describe all tenants.
    weight: float = 1.0
    highest_priority: int | None = None  # A request that asks for a lower value gets this one.


# The one tenant of a server without keys, of a batch job, and of an `LLM`.
ANONYMOUS = Tenant("anonymous", is_admin=True)


class Tenants:
    def __init__(self, keys: Keys) -> None:
        # Without an admin key, a server that has only one tenant is that tenant's.
        admin = keys.admin or (next(iter(keys.api.values())).key if len(keys.api) == 1 else None)
        by_key = {
            each.key: Tenant(label, each.key == admin, each.weight, each.highest_priority)
            for label, each in keys.api.items()
        }
        if admin:
            by_key.setdefault(admin, Tenant(ADMIN_LABEL, is_admin=True))
        # Digests all have the same length, so the time of a comparison reveals no key's length.
        self._by_digest = [(hashlib.sha256(key.encode()).digest(), t) for key, t in by_key.items()]
        # That of a request without a valid key, or None if it must have one.
        self.keyless = None if keys.api else ANONYMOUS._replace(is_admin=not admin)

    def find(self, key: bytes) -> Tenant | None:
        digest = hashlib.sha256(key).digest()
        found = [tenant for known, tenant in self._by_digest if hmac.compare_digest(digest, known)]
        return found[0] if found else None
