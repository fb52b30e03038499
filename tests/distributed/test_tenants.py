"""A real server that two API keys share, and that idle connections cannot shut."""

import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.processes import Server, status_of, wait_for
from tests.support.rig import prompt

pytestmark = pytest.mark.slow

KEYS = "anns-key", "bobs-key"


@pytest.fixture(scope="module")
def server(granite, tmp_path_factory):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", sys.executable]
    keys = tmp_path_factory.mktemp("keys") / "keys.toml"
    text = f'[ann]\r\nkey = "{KEYS[0]}"\r\n[bob]\r\nkey = "{KEYS[1]}"\r\nweight = 2\r\n'
    keys.write_text(text, "utf-8-sig")
    options = f"--api-key-file {keys} --max-num-seqs 2 --max-queue-size 4"
    with Server(granite, options, 1, python=limited) as server:
        yield server


def cached_tokens(server, key):
    body = {"prompt": prompt(70), "max_tokens": 1}
    reply = server.http.post("/v1/completions", json=body, headers={"x-api-key": key})
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_key_learns_nothing_of_anothers_prompt(server):
    assert [cached_tokens(server, key) for key in KEYS * 2] == [0, 0, 64, 64]
    assert [line["tenant"] for line in server.events("request ended")] == ["ann", "bob"] * 2
    assert not any(key in server.log for key in KEYS)
    assert "lockstep:expert_rows" not in server.http.get("/metrics").text


def test_a_key_that_fills_the_batch_and_the_queue_gives_way_to_another(server):
    def post(key, tokens):
        body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        return server.http.post("/v1/completions", json=body, headers={"x-api-key": key})

    with ThreadPoolExecutor(6) as pool:
        anns = [pool.submit(post, KEYS[0], 1500) for _ in range(6)]
        wait_for(lambda: server.metric("num_requests_waiting") == 4)
        assert post(KEYS[1], 4).status_code == 200
    replies = sorted((each.result() for each in anns), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [200] * 5 + [429]
    assert len({reply.json()["choices"][0]["text"] for reply in replies[:5]}) == 1
    assert server.metric("num_preemptions_total") == 1


def test_more_idle_connections_than_files_shut_nobody_out(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with ExitStack() as stack:
        for number in range(1100):
            idle = socket.create_connection(("127.0.0.1", server.http.base_url.port), 20)
            stack.enter_context(idle).sendall(b"GET /health HTTP/1.1\r\nho" * (number % 2))
        assert status_of(f"{server.url}/health") == 200
        assert idle.recv(1) == b""  # The newest goes at its deadline.
