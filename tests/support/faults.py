"""Real faults, and the checks of how a server must end after one, for the tests and the soak."""

import itertools
import re
import resource
import time
from contextlib import suppress

import httpx
import openai
import pytest
import torch

from tests.support.processes import FRONT_END, MONITOR, status_of

GRACE_SECONDS = 2
# Prompts are not cut up, so that `exhaust_memory` causes a step that needs more than any before it.
OPTIONS = "--step-timeout 2 --max-prefill-tokens 32000 --no-adaptive-prefill"
PROGRESS = r"in (announce|verify|propose|verdict) of step \d+"


def exhaust_memory(server, rank):
    """Forbid a rank any more memory, and then send a request that needs some."""
    process = server.rank(rank)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data,) * 2)
    body = {"prompt": [[5 + n] * 4000 for n in range(8)], "max_tokens": 1}
    with suppress(httpx.TimeoutException):
        server.http.post("/v1/completions", json=body, timeout=0.2)


def freeze_with_monitor(server, rank):
    for process in (server.child(MONITOR, rank), server.rank(rank)):
        process.suspend()


# Each fault has a function that causes it, and a pattern for the cause that the log must give.
# In the pattern, {} stands for the faulty rank.
FAULTS = {
    "killed": (lambda s, rank: s.rank(rank).kill(), "rank {} exited"),
    "frozen": (lambda s, rank: s.rank(rank).suspend(), "rank {} froze"),
    "out of memory": (exhaust_memory, "rank {} (ran out of memory|exited)"),
    "monitor killed": (lambda s, rank: s.child(MONITOR, rank).kill(), "rank {} (was cut|lost its)"),
    "frozen with its monitor": (freeze_with_monitor, "rank {}( was cut off|'s monitor froze)"),
    "torchrun killed": (lambda s, rank: s.process.kill(), "lost its torchrun"),
    "front end killed": (lambda s, rank: s.child(FRONT_END).kill(), "the front end exited"),
    "front end frozen": (lambda s, rank: s.child(FRONT_END).suspend(), "the front end froze"),
}


def open_stream(server):
    """Start a stream that lasts far longer than any fault takes to be detected."""
    return server.complete([3], 4000, stream=True, n=24)


def expect_loud_end(server, make_fault, cause, timeout, others=(), stream=True, delay=0):
    """Cause a fault, and check that every host stops in time and that the cause is reported.

    Returns the seconds from the fault to the client's error, and to the last process's exit.
    """
    hosts = [server, *others]
    for host in hosts:
        host.track_descendants()
    chunks = open_stream(server) if stream else None
    time.sleep(delay)
    began = time.monotonic()
    make_fault()
    if chunks:
        with pytest.raises((openai.APIError, httpx.TransportError, OSError)) as caught:
            for _ in chunks:
                pass
        if "front end" not in cause:
            assert caught.value.code == "unavailable"
            assert re.search(f"{cause}|(monitor|launcher) has gone", caught.value.message), (
                caught.value
            )
    while (
        status_of(f"{server.url}/health") == 200
        and time.monotonic() - began < timeout + GRACE_SECONDS
    ):
        time.sleep(0.02)
    noticed = time.monotonic() - began
    assert noticed < timeout + GRACE_SECONDS
    assert all(host.finish(timeout + 15) != 0 for host in hosts)
    ended = time.monotonic() - began
    assert re.search(f"stopping: .*{cause}", server.log)
    assert re.search(f"stopping: .*({PROGRESS}|monitor froze)", server.log)
    return noticed, ended


def damage_collective(cluster, rank, kind, as_sent, nth=0, byte=0, step=2):
    """Flip a bit in that rank's nth collective of a kind in one step of a `Cluster`.

    As received, it is in the part from rank 0.
    """
    transport, calls = cluster.rigs[rank].executor.group.tensors, itertools.count(-nth)
    all_gather = transport.all_gather

    def damaging(tag, tensor):
        is_due = (tag.kind, tag.step) == (kind, step) and next(calls) == 0
        if is_due and as_sent:
            tensor.view(-1).view(torch.uint8)[byte] ^= 64
        gathered = all_gather(tag, tensor)
        if is_due and not as_sent:
            gathered[0].view(-1).view(torch.uint8)[byte] ^= 64
        return gathered

    transport.all_gather = damaging
