"""Rearranges a conversation's messages, for a chat template that cannot take them as they are."""

from collections.abc import Callable
from itertools import count, groupby, pairwise

from msgspec.structs import replace

from lockstep.frontend.protocol.request import Message


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place tells the model which call a result is for."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].tool_calls)}
            ordered += sorted(run, key=lambda one: places.get(one.tool_call_id or "", len(places)))
        else:
            ordered += run
    return ordered


def with_call_ids(
    messages: list[Message], call_id: Callable[[str, int], str | None]
) -> list[Message]:
    """Give each call and its result the id that the model expects, if it expects one."""
    numbers, renamed = count(), []
    unanswered: dict[str, list[str]] = {}  # A client may give several calls the same id.
    for message in messages:
        if message.tool_calls:
            calls = []
            unanswered |= {call.id: [] for call in message.tool_calls}
            for call in message.tool_calls:
                calls.append(replace(call, id=call_id(call.name, next(numbers)) or call.id))
                unanswered[call.id].append(calls[-1].id)
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and (ids := unanswered.get(message.tool_call_id or "")):
            message = replace(message, tool_call_id=ids.pop(0))
        renamed.append(message)
    return renamed


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Make a turn with several calls into one turn for each, followed by that call's result."""
    split: list[Message] = []
    waiting: list[Message] = []  # The turns of the calls after the first, with the next one last.
    ids: set[str] = set()
    for message in messages:
        if message.role != "tool":
            ids = {call.id for call in message.tool_calls}
            split += reversed(waiting)
            waiting = [Message("assistant", tool_calls=[c]) for c in message.tool_calls[:0:-1]]
            message = replace(message, tool_calls=message.tool_calls[:1])
        else:
            # Move on from a call that has its result, and pass over any that will get none.
            is_known = message.tool_call_id in ids
            while waiting and (
                split[-1].role == "tool"
                or (is_known and split[-1].tool_calls[0].id != message.tool_call_id)
            ):
                split.append(waiting.pop())
        split.append(message)
    return split + waiting[::-1]


def text_in_own_turn(messages: list[Message]) -> list[Message]:
    """Make the text that stands beside calls a turn of its own, before them."""
    split = []
    for message in messages:
        if message.tool_calls and message.content.strip():
            split.append(Message("assistant", message.content))
            message = replace(message, content="")
        split.append(message)
    return split


def text_in_result(messages: list[Message]) -> list[Message]:
    """Move the text that stands beside calls to the start of their first result."""
    moved = list(messages)
    for at, (call, result) in enumerate(pairwise(messages)):
        if call.tool_calls and call.content.strip() and result.role == "tool":
            moved[at] = replace(call, content="")
            moved[at + 1] = replace(result, content=f"(You said: {call.content})\n{result.content}")
    return moved


def results_as_user(messages: list[Message]) -> list[Message]:
    """Make the results of a turn, and any words of the user's beside them, one user's message."""
    joined: list[Message] = []
    for is_input, group in groupby(messages, lambda message: message.role in ("tool", "user")):
        run = list(group)
        if is_input and any(message.role == "tool" for message in run):
            texts = (
                f"<tool_response>\n{m.content}\n</tool_response>" if m.role == "tool" else m.content
                for m in run
            )
            run = [Message("user", "\n".join(texts))]
        joined += run
    return joined


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    first, *rest = messages
    if first.role != "system":
        return [Message("system", text), *messages]
    return [replace(first, content=f"{first.content}\n\n{text}"), *rest]


def system_in_user_message(messages: list[Message], last: bool) -> list[Message]:
    """Move the system message to the start of the user's first message, or of the last."""
    first, *rest = messages
    users = [at for at, message in enumerate(rest) if message.role == "user"]
    if first.role != "system" or not users:
        return messages
    at = users[-1 if last else 0]
    rest[at] = replace(rest[at], content=f"{first.content}\n\n{rest[at].content}")
    return rest
