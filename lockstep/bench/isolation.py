"""The `isolation` suite: what heavy requests cost another client, and the front end."""

import http.client
import json
import socket
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import psutil
from tqdm import tqdm

from lockstep.bench.client import TIMEOUT_SECONDS, BenchError
from lockstep.bench.context import BenchContext
from lockstep.bench.report import Row, Table
from lockstep.bench.server import Server
from lockstep.frontend.http.app import FAIRNESS_HEADER
from lockstep.ranks.preflight.available import FRONT_END_BYTES
from lockstep.ranks.preflight.units import MIB

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CROWD = 48
HEAVY = "heavy"  # The fairness id of the client that sends them.
# Heavy requests that are still open after this long lose their client.
WATCH_SECONDS = 8
NUM_QUIET_RUNS = 5
SHORT = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}

# Each one's route and body, by its name.
HeavyRequests = dict[str, tuple[str, dict[str, object]]]


def isolation_suite(context: BenchContext) -> list[Table]:
    server, requests = context.server(""), _heavy_requests()
    address = urlsplit(server.url).netloc
    quiet = statistics.median(_time_short(address)[0] for _ in range(NUM_QUIET_RUNS))
    cases = [(name, count) for name in requests for count in (1, CROWD)]
    rows: list[Row] = []
    for name, count in tqdm(cases, desc="Measuring", unit="trial", disable=None):
        figures = _measure(server, *requests[name], count, quiet)
        rows.append({"Heavy request": name, "At once": count, **figures})
    title = (
        "A short request beside another client's heavy ones. Alone it takes "
        f"{quiet:.2f} s. The plan gives the front end's processes {FRONT_END_BYTES // MIB} MiB."
    )
    return [Table(title, rows)]


def _heavy_requests() -> HeavyRequests:
    hello, empty = {"role": "user", "content": "Hi"}, {"role": "user", "content": ""}
    ambiguous = "start: e\ne: e e e e | e e e | e e | /[a-z0-9]/"
    many_tokens = {"prompt": "a", "ignore_eos": True}
    special = many_tokens | {"logit_bias": {"0": 100}, "max_tokens": 4000}
    return {
        "n 128": (COMPLETIONS, many_tokens | {"n": 128, "max_tokens": 200}),
        "A prompt of 4,000 tokens": (COMPLETIONS, {"prompt": [*range(100, 500)] * 10}),
        "4,000 special tokens": (COMPLETIONS, special),
        "An ambiguous grammar, n 31": (
            COMPLETIONS,
            many_tokens | {"guided_grammar": ambiguous, "n": 31, "max_tokens": 200},
        ),
        "The regex a{100000}, n 30": (
            COMPLETIONS,
            many_tokens | {"guided_regex": "a{100000}", "n": 30},
        ),
        "A regex too large to compile": (
            COMPLETIONS,
            many_tokens | {"guided_regex": "a?b*" * 30000},
        ),
        "4 MiB of empty lists": (CHAT, {"messages": [hello], "metadata": {"a": [[]] * 1_398_000}}),
        "260,000 empty lists": (
            CHAT,
            {"messages": [hello], "metadata": {"a": [[]] * 260_000}, "max_tokens": 10**6},
        ),
        "140,000 messages": (CHAT, {"messages": [empty] * 140_000}),
        "20,000 messages": (CHAT, {"messages": [empty] * 20_000, "max_tokens": 10**6}),
        "2 million token ids": (COMPLETIONS, {"prompt": [1] * 2_000_000}),
        "4 MiB of text": (COMPLETIONS, {"prompt": "Many words. " * 349_000}),
        "4 MiB without a space": (COMPLETIONS, {"prompt": "x" * (4 * MIB - 100)}),
        "4 MiB of text to /tokenize": ("/tokenize", {"prompt": "Many words. " * 349_000}),
    }


def _measure(server: Server, route: str, body: dict[str, object], count: int, quiet: float) -> Row:
    """Send `count` of a request at once, and short ones one after another while any is open."""
    address, data = urlsplit(server.url).netloc, json.dumps(body, separators=(",", ":")).encode()
    connections = [_connect(address) for _ in range(count)]
    shorts, healths, peak = list[tuple[float, str]](), list[str](), 0
    with ThreadPoolExecutor(count + 1) as pool:
        heavy = [pool.submit(_status, connection, route, data, HEAVY) for connection in connections]
        deadline = time.monotonic() + WATCH_SECONDS
        while not shorts or (time.monotonic() < deadline and not all(h.done() for h in heavy)):
            short = pool.submit(_time_short, address)
            while not short.done():
                healths.append(_status(_connect(address), "/health"))
                peak = max(peak, _front_end_bytes(server))
                time.sleep(0.05)
            shorts.append(short.result())
        for connection in connections:
            with suppress(OSError, AttributeError):  # It has been closed.
                connection.sock.shutdown(socket.SHUT_RDWR)
    _wait_until_quiet(address, quiet)
    return {
        "Their statuses": _summary([future.result() for future in heavy]),
        "Longest delay, s": max(seconds for seconds, _ in shorts) - quiet,
        "Short requests": _summary([status for _, status in shorts]),
        "/health": _summary(healths),
        "Front end, MiB": peak // MIB,
    }


def _connect(address: str) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)
    connection.connect()
    return connection


def _status(
    connection: http.client.HTTPConnection, route: str, data: bytes | None = None, flow: str = ""
) -> str:
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("POST" if data else "GET", route, data, {FAIRNESS_HEADER: flow})
        response = connection.getresponse()
        response.read()
        return str(response.status)
    return "still open"


def _time_short(address: str) -> tuple[float, str]:
    began = time.monotonic()
    status = _status(_connect(address), COMPLETIONS, json.dumps(SHORT).encode())
    return time.monotonic() - began, status


def _wait_until_quiet(address: str, quiet: float) -> None:
    for _ in range(100):
        seconds, status = _time_short(address)
        if status == "200" and seconds < 1.5 * quiet + 0.05:
            return
    raise BenchError("the server stayed slow after the heavy requests had gone")


def _front_end_bytes(server: Server) -> int:
    """Return the resident bytes of the front end and of its grammar validators."""
    total = 0
    for process in server.process.children(recursive=True):
        with suppress(psutil.Error):
            if any(word.startswith("lockstep.frontend") for word in process.cmdline()):
                total += process.memory_info().rss
    return total


def _summary(statuses: list[str]) -> str:
    return ", ".join(f"{count} of {status}" for status, count in sorted(Counter(statuses).items()))
