"""The server's state, as a table of what has happened and what follows from it."""

import asyncio

import pytest

from lockstep.frontend.errors import ApiError
from lockstep.frontend.state import SHUTTING_DOWN, Gate, ServerState

EVENTS = {
    "start": lambda state: (state.ranks_connected(), state.ranks_ready()),
    "ready": ServerState.ranks_ready,
    "crash": ServerState.ranks_lost,
    "pause": lambda state: state.set_paused(True),
    "resume": lambda state: state.set_paused(False),
    "sleep": lambda state: state.sleep(1),
    "wake-weights": lambda state: state.wake(["weights"]),
    "wake": lambda state: state.wake([]),
    "finish": lambda state: state.set_control_gate(Gate.FINISHING),
    "drain": ServerState.drain,
    "close": lambda state: state.close(SHUTTING_DOWN),
}


@pytest.mark.parametrize(
    ("events", "gate", "refusal"),
    [
        ("", Gate.CLOSED, "loading"),
        ("start", Gate.OPEN, None),
        ("start finish", Gate.FINISHING, None),
        ("start crash", Gate.CLOSED, None),
        ("start crash ready", Gate.CLOSED, None),  # Those ranks have gone.
        ("start pause crash start", Gate.CLOSED, None),
        ("start pause crash start resume", Gate.OPEN, None),
        ("start sleep pause wake", Gate.CLOSED, None),
        ("start sleep wake-weights", Gate.CLOSED, None),
        ("start sleep wake-weights wake", Gate.OPEN, None),
        ("start drain", Gate.OPEN, "draining"),
        ("start close drain", Gate.OPEN, "shutting down"),
    ],
)
def test_what_goes_to_the_ranks_and_what_is_refused(events, gate, refusal):
    state = ServerState()
    for event in events.split():
        EVENTS[event](state)
    assert state.gate is gate
    if refusal:
        with pytest.raises(ApiError, match=refusal):
            state.check_available()
    else:
        state.check_available()


@pytest.mark.parametrize(("event", "is_there"), [("start", True), ("close", False)])
def test_a_wait_for_the_ranks_ends_when_they_are_ready_or_never_will_be(event, is_there):
    async def main():
        waiting = asyncio.create_task((state := ServerState()).until_ready())
        for each in ("drain", event):
            await asyncio.sleep(0.01)
            assert not waiting.done()
            EVENTS[each](state)
        return await asyncio.wait_for(waiting, 10)

    assert asyncio.run(main()) == is_there
