import signal
import time
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.processes import Server, wait_for


def healthy(server):
    try:
        return server.http.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def test_idleness_is_no_fault_and_ctrl_c_leaves_nothing_behind(granite):
    shared_before = set(Path("/dev/shm").iterdir())
    with Server(granite, "--step-timeout 1") as server:
        time.sleep(4)
        stream = server.complete([3], 4000, stream=True)
        assert server.interrupt() == 130
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert "Traceback" not in server.log
    assert set(Path("/dev/shm").iterdir()) <= shared_before


def test_sigterm_lets_open_requests_finish(granite):
    with Server(granite, "--speculative off") as server:
        stream = server.complete([3], 3000, stream=True)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: not healthy(server))
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 3000
        assert server.finish(30) == 0


@pytest.mark.parametrize(
    ("rank", "options", "cause"),
    [
        (1, "", "rank 1 exited"),
        (1, "--no-shared-memory", "a rank has gone"),
        (0, "", "rank 0 exited"),
    ],
)
def test_a_killed_rank_ends_streams_and_the_server(granite, rank, options, cause):
    with Server(granite, options) as server:
        victim = server.rank(rank)
        stream = server.complete([3], 4000, stream=True)
        victim.kill()
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert not healthy(server)
        assert server.finish(20) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_frozen_rank_ends_streams_and_the_server(granite, ranks):
    with Server(granite, "--step-timeout 2", ranks=ranks) as server:
        victim = server.rank(1) if ranks == 2 else server.process
        stream = server.complete([3], 4000, stream=True)
        victim.suspend()
        with pytest.raises(openai.APIError, match=f"rank {ranks - 1} (did not reach|has made no)"):
            list(stream)
        assert not healthy(server)
        if ranks == 2:
            victim.resume()  # Or torchrun would wait its 30 seconds to kill it.
        assert server.finish(20) != 0
