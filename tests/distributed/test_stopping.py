"""How a real server stops: on signals, after a drain, and after each kind of fault."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import openai
import pytest

from lockstep.cli.explain import explain
from tests.support.faults import FAULTS, OPTIONS, expect_loud_end
from tests.support.processes import (
    LOCKSTEP,
    Command,
    Server,
    free_port,
    status_of,
    wait_for,
)
from tests.support.rig import prompt

pytestmark = pytest.mark.slow


def test_idling_load_and_pauses_are_no_fault_and_ctrl_c_cleans_up(granite):
    shared_before = set(Path("/dev/shm").iterdir())
    with Server(granite, "--step-timeout 1") as server:
        ports = [c.laddr for p in server.processes if p.is_running() for c in p.net_connections()]
        assert {port.ip for port in ports} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        time.sleep(2.5)
        for action in ("suspend", "resume"):  # As when a laptop sleeps.
            for process in filter(lambda p: p.is_running(), server.processes):
                getattr(process, action)()
            time.sleep(1.5)
        assert len(server.complete([prompt(4000, seed) for seed in range(6)], 9).choices) == 6

        stream = server.complete([3], 4000, stream=True, n=8)
        assert server.interrupt() == 130
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert {event["level"] for event in server.events()} == {"info"}
        assert not server.flight_dir.exists()
    assert set(Path("/dev/shm").iterdir()) <= shared_before


def test_a_drain_that_runs_out_of_time_ends_its_requests(granite):
    probes = f"http://127.0.0.1:{(port := free_port())}"
    with Server(granite, f"--shutdown-timeout 1 --probe-port {port}", ranks=1) as server:
        wait_for(lambda: status_of(f"{probes}/ready") == 200)
        assert status_of(f"{probes}/nothing") == 404
        stream = server.complete([3], 4000, stream=True, n=32)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.finish(30) == 0


def test_sigterm_while_loading_is_no_failure(granite):
    with Command([*LOCKSTEP, "serve", granite, "--port", 0]) as server:
        wait_for(server.process.children)
        time.sleep(0.2)
        server.track_descendants()
        os.kill(server.process.pid, signal.SIGTERM)
        assert (server.finish(10), server.log) == (0, "")


@pytest.mark.parametrize(
    ("fault", "rank", "ranks", "options"),
    [
        ("killed", 1, 2, "--no-shared-memory"),
        ("killed", 0, 2, ""),
        ("frozen", 1, 2, ""),
        pytest.param("frozen", 0, 1, "", marks=pytest.mark.slow),
        pytest.param("out of memory", 1, 2, "", marks=pytest.mark.slow),
        ("torchrun killed", 0, 2, "--no-shared-memory"),
        ("front end killed", 0, 1, ""),
        pytest.param("front end frozen", 0, 1, "", marks=pytest.mark.slow),
        ("frozen with its monitor", 0, 1, ""),
    ],
)
def test_a_fault_ends_loudly_and_in_time(granite, capsys, fault, rank, ranks, options):
    make_fault, cause = FAULTS[fault]
    with Server(granite, f"{OPTIONS} {options}", ranks) as server:
        expect_loud_end(server, partial(make_fault, server, rank), cause.format(rank), 2)
        assert all(json.loads(line)["level"] for line in server.log.splitlines())
        if "monitor" not in fault:
            assert len(list(server.flight_dir.iterdir())) == ranks
            assert explain([server.flight_dir]) == 0
            assert f"Rank {rank} was in " in capsys.readouterr().out
