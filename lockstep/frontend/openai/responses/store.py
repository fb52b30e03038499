"""Keeps recent responses in memory, for `previous_response_id` and GET /v1/responses/{id}."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from lockstep.frontend.tenants import Tenant

MAX_STORED_BYTES = 32 << 20
ENTRY_BYTES = 400  # What an entry takes beside its JSON.
# An output item's id holds that of its response.
RESPONSE_KEY = re.compile(r"_([0-9a-f]{32})")


class StoredResponse(NamedTuple):
    """One turn of a conversation. The turns before it have entries of their own."""

    previous_id: str | None
    input: bytes  # The JSON list of this request's input items.
    response: bytes  # The JSON of the response. It is empty until the response has ended.

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.input) + len(self.response)


class ResponseStore:
    """Holds each tenant's responses. When it is full, the tenant that has the most makes room."""

    def __init__(self) -> None:
        self._by_tenant: dict[Tenant, TenantResponses] = {}
        self._lock = threading.RLock()

    def of(self, tenant: Tenant) -> "TenantResponses":
        with self._lock:
            return self._by_tenant.setdefault(tenant, TenantResponses(self._lock, self._make_room))

    def _make_room(self) -> None:
        tenants = self._by_tenant.values()
        while sum(each.size for each in tenants) > MAX_STORED_BYTES:
            max(tenants, key=lambda each: each.size).drop_oldest()


class TenantResponses:
    """The responses of one tenant, to which no other's exist. Any thread may use it."""

    def __init__(self, lock: AbstractContextManager[bool], make_room: Callable[[], None]) -> None:
        self.size = 0
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = lock
        self._make_room = make_room

    def put(self, response_id: str, entry: StoredResponse) -> None:
        with self._lock:
            self.delete(response_id)
            self._entries[response_id] = entry
            self.size += entry.size
            self._make_room()

    def drop_oldest(self) -> None:
        """Drop the response that was used longest ago."""
        self.delete(next(iter(self._entries)))

    def finish(self, response_id: str, response: bytes) -> None:
        with self._lock:
            if entry := self._entries.get(response_id):
                self.put(response_id, entry._replace(response=response))

    def get(self, response_id: str) -> StoredResponse | None:
        """Return a response that has ended, and count it as used."""
        with self._lock:
            if not (entry := self._entries.get(response_id)) or not entry.response:
                return None
            self._entries.move_to_end(response_id)
            return entry

    def delete(self, response_id: str) -> None:
        with self._lock:
            if entry := self._entries.pop(response_id, None):
                self.size -= entry.size

    def conversation(self, response_id: str | None) -> list[StoredResponse] | None:
        """Return the turns up to this response, oldest first. None if any of them has gone."""
        turns = []
        while response_id is not None:
            if (entry := self.get(response_id)) is None:
                return None
            turns.append(entry)
            response_id = entry.previous_id
        return turns[::-1]


def response_ids_in(text: str) -> list[str]:
    """Return the ids of the responses that a text names, directly or through one of their items."""
    return [f"resp_{key}" for key in RESPONSE_KEY.findall(text)]
