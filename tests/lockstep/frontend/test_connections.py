"""Connections that send nothing or read nothing must not use the server up."""

import json
import socket
from contextlib import ExitStack

import pytest

from lockstep.frontend.http import connections, streaming
from tests.support.processes import status_of, wait_for
from tests.support.scripted import ScriptedServer, text_model

HALF = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\nx-"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A function that starts a server with other limits, and returns it and a way to connect."""

    def connect(port, data=b""):
        connection = stack.enter_context(socket.socket())
        connection.settimeout(20)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", port))
        connection.sendall(data)
        return connection

    def with_limits(**limits):
        for name, value in limits.items():
            monkeypatch.setattr(connections, name, value)
        server = stack.enter_context(ScriptedServer(*text_model(tmp_path)))
        wait_for(lambda: status_of(f"{server.url}/health") == 200)
        wait_for(lambda: server.num_connections == 0)
        return server, lambda data=b"": connect(server.http.base_url.port, data)

    with ExitStack() as stack:
        yield with_limits


def post(route, body):
    data = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(data)}"
    return f"{head}\r\n\r\n{data}".encode()


def test_headers_have_a_deadline_that_more_bytes_do_not_lift(start):
    server, connect = start(HEADER_TIMEOUT_SECONDS=0.5)
    silent, half, trickling = connect(), connect(HALF), connect(post("/tokenize", {"prompt": "a"}))
    assert trickling.recv(4096).startswith(b"HTTP/1.1 200")
    trickling.sendall(HALF)
    with pytest.raises(ConnectionError):
        wait_for(lambda: trickling.sendall(b"a"), 10)
    assert (silent.recv(1), half.recv(1), server.num_connections) == (b"", b"", 0)


def test_headers_have_a_size(start):
    _, connect = start()
    assert b"headers are over 65536 bytes" in connect(HALF + b"a" * 70_000).makefile("rb").read()


def test_at_the_limit_an_idle_connection_makes_room_and_a_busy_one_does_not(start):
    server, connect = start(MAX_CONNECTIONS=4)
    idle = [connect(HALF) for _ in range(9)]
    assert server.http.get("/health").status_code == 200
    assert idle[0].recv(1) == b"" and server.num_connections == 4

    request = post("/tokenize", {"prompt": "a"})
    busy = []
    for _ in range(4):
        busy.append(connect(request[:-1].replace(b"host", b"expect: 100-continue\r\nhost")))
        assert busy[-1].recv(4096).startswith(b"HTTP/1.1 100")
    assert connect().recv(4096).startswith(b"HTTP/1.1 503")
    for connection in busy:
        connection.sendall(request[-1:])
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_a_whole_reply_that_is_never_read_is_dropped(start):
    server, connect = start(UNREAD_TIMEOUT_SECONDS=1)
    body = {"prompt": "a " * 9000, "n": 128, "return_token_ids": True}  # Some 8 MB come back.
    reader = connect(post("/v1/completions", body))
    assert reader.recv(12) == b"HTTP/1.1 200" and server.num_connections == 1
    wait_for(lambda: server.num_connections == 0, 20)


def test_so_is_a_stream_that_is_stuck_in_one_send(start, monkeypatch):
    monkeypatch.setattr(streaming, "SEND_TIMEOUT_SECONDS", 0.5)
    server, connect = start()
    body = {"prompt": "a " * 9000, "n": 128, "return_token_ids": True, "stream": True}
    reader = connect(post("/v1/completions", body))
    assert reader.recv(12) == b"HTTP/1.1 200" and server.num_open_replies == 1
    wait_for(lambda: server.num_open_replies == 0, 20)
