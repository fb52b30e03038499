"""One tool, and what a scripted model says to call it, for the tests of each protocol."""

import json

from lockstep.frontend.tools import TOOL_FORMATS
from lockstep.frontend.tools.base import Call
from lockstep.scheduler.request import ErrorCode, Failure

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The weather now.", "parameters": SCHEMA}
ARGUMENTS = [{"city": "Oslo, Norway"}, {"city": "Bern"}]
FAULT = Failure(ErrorCode.VERDICT_MISMATCH, "Rank 1 went wrong.")


def calls(*arguments, name="weather"):
    return TOOL_FORMATS["qwen3_coder"].render([Call(name, each) for each in arguments])


CALLING = f"<think>Two cities.</think>\n\nOne moment.{calls(*ARGUMENTS)}"


def server_sent_events(response):
    """Return a stream's events, after checking that each is named after its type."""
    *events, rest = response.text.split("\n\n")
    chunks = [json.loads(event.partition("\ndata: ")[2]) for event in events]
    assert [event.partition("\n")[0] for event in events] == [f"event: {c['type']}" for c in chunks]
    assert (rest, response.headers["content-type"]) == ("", "text/event-stream")
    return chunks


def without_ids(value):
    """Return JSON without the fields that differ from one reply to the next, and without nulls."""
    if isinstance(value, list):
        return [without_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_ids(item)
        for key, item in value.items()
        if key not in ("id", "call_id", "created", "created_at") and item is not None
    }
