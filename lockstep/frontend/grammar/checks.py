"""Decides which parts of a finished answer must still be checked against their schemas.

A grammar enforces most of a schema, but not all, and a stop string can end an answer half way.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from lockstep.frontend.grammar.schema import Schema
from lockstep.frontend.protocol.events import CallArguments, CallStart, Event, Finish, Text


class WholeSchema(NamedTuple):
    text: str  # Its JSON, as the client gave it.
    is_enforced: bool  # Whether the grammar allows nothing that it forbids.

    @classmethod
    def of(cls, schema: Schema) -> "WholeSchema":
        return cls(msgspec.json.encode(schema.source).decode(), schema.is_enforced)


class Check(NamedTuple):
    what: str  # How an error names the text.
    text: str
    schema: str


class SchemaChecks(NamedTuple):
    answer: WholeSchema | None
    tools: Mapping[str, WholeSchema]  # Of the tools whose calls must fit.

    def due(self, events: list[Event]) -> list[Check]:
        """Return the checks for all the events of a choice, of which the last is its finish."""
        finish = events[-1]
        assert isinstance(finish, Finish)
        if finish.reason not in ("stop", "tool_calls"):
            return []
        calls: list[tuple[str, list[str]]] = []
        for event in events:
            if isinstance(event, CallStart):
                calls.append((event.name, []))
            elif isinstance(event, CallArguments):
                calls[-1][1].append(event.text)
        texts = [(f"The call to `{name}`", parts, self.tools.get(name)) for name, parts in calls]
        if not calls:
            parts = [event.text for event in events if isinstance(event, Text)]
            texts.append(("The answer", parts, self.answer))
        was_cut = finish.stop_reason is not None
        return [
            Check(what, "".join(parts), schema.text)
            for what, parts, schema in texts
            if schema and (was_cut or not schema.is_enforced)
        ]
