"""A real server that two API keys share, and that idle connections cannot shut."""

import resource
import socket
import sys
from contextlib import ExitStack

import pytest

from tests.support.processes import Server, status_of
from tests.support.rig import prompt

pytestmark = pytest.mark.slow

KEYS = "anns-key", "bobs-key"


@pytest.fixture(scope="module")
def server(granite):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable]
    with Server(granite, f"--api-key {' '.join(KEYS)}", 1, python=limited) as server:
        yield server


def cached_tokens(server, key):
    body = {"prompt": prompt(70), "max_tokens": 1}
    reply = server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_key_learns_nothing_of_anothers_prompt(server):
    assert [cached_tokens(server, key) for key in KEYS * 2] == [0, 0, 64, 64]
    assert [line["tenant"] for line in server.events("request ended")] == ["key-1", "key-2"] * 2
    assert not any(key in server.log for key in KEYS)
    assert "lockstep:expert_rows" not in server.http.get("/metrics").text


def test_more_idle_connections_than_files_shut_nobody_out(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with ExitStack() as stack:
        for number in range(1100):
            idle = socket.create_connection(("127.0.0.1", server.http.base_url.port), 20)
            stack.enter_context(idle).sendall(b"GET /health HTTP/1.1\r\nho" * (number % 2))
        assert status_of(f"{server.url}/health") == 200
        assert idle.recv(1) == b""  # The newest goes at its deadline.
