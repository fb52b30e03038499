"""Serving from several hosts: their rendezvous, equal results, and a broken link."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import torch

from lockstep.launch.hosts import HostsConfig, Start, gather_hosts
from lockstep.layout import Layout
from lockstep.model.errors import ModelError
from lockstep.scheduler.request import Request, SamplingParams
from tests.support.faults import expect_loud_end
from tests.support.hosts import ADDRESSES, LEADER, two_hosts
from tests.support.processes import (
    LOCKSTEP,
    MONITOR,
    Command,
    Server,
    alive,
    free_port,
    torchrun,
    wait_for,
)
from tests.support.rig import Rig, prompt

pytestmark = pytest.mark.slow


def test_two_hosts_give_one_hosts_bits_until_their_link_is_cut(glm):
    request = Request("r", prompt(50), 30, sampling=SamplingParams(logprobs=0))
    expected = Rig(glm).run([request])["r"]
    options = f"--nnodes 2 --master-addr {LEADER} --step-timeout 2"
    with two_hosts() as hosts, ExitStack() as stack:
        worker = Server(glm, f"{options} --node-rank 1", python=hosts.python(1))
        stack.push(worker)
        wait_for(lambda: f"host 0 is missing at {LEADER}" in worker.log)
        leader = Server(glm, options, python=hosts.python(0))
        stack.push(leader)
        wait_for(lambda: "host 1 is missing" in leader.log)
        hosts.publish_name()
        leader.wait_until_serving()
        assert worker.events("rank ready")[0]["transport"] == "gloo"

        listening = {
            each.laddr.ip
            for process in leader.processes
            if alive(process)
            for each in process.net_connections()
            if each.status == psutil.CONN_LISTEN
        }
        assert listening == {ADDRESSES[0], "127.0.0.1"}
        keys = torch.distributed.TCPStore(ADDRESSES[0], 29500).list_keys()
        assert keys and not [key for key in keys if "present" in key]  # Rank 0's has the secret.

        (choice,) = leader.complete(prompt(50), 30, logprobs=0).choices
        assert choice.token_ids == expected.tokens
        assert choice.logprobs.token_logprobs == [
            logprobs.logprob for logprobs in expected.logprobs
        ]

        expect_loud_end(leader, hosts.cut, "rank 1 was cut off", 2, [worker])
        assert "rank 0 was cut off from rank 1 in " in worker.log
        assert [len(list(host.flight_dir.iterdir())) for host in (leader, worker)] == [1, 1]


def rendezvous_errors(*hosts):
    """Return each host's error from one rendezvous. A host is (node rank, --nnodes, timeout)."""

    def call(node_rank, nnodes, timeout):
        try:
            listener, *_ = gather_hosts(
                HostsConfig(nnodes, node_rank, "127.0.0.1", port),
                nnodes,
                timeout,
                Start(0, Layout.whole(nnodes, nnodes, 1)),
            )
        except ModelError as error:
            return str(error)
        return listener and listener.close()

    port = free_port()
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(call, *zip(*hosts, strict=True), timeout=30))


def test_every_host_that_came_names_those_that_did_not():
    worker, leader = rendezvous_errors((2, 4, 4), (0, 4, 3))
    assert leader == "The hosts did not join within 3 s: hosts 1 and 3 are missing."
    assert "hosts 1 and 3 are missing" in worker


def test_a_host_that_was_started_differently_is_refused_and_not_counted():
    refused, leader = rendezvous_errors((1, 5, 9), (0, 2, 3))
    assert "host 1 is missing" in leader
    assert "Host 0 has --nnodes 2 and --ranks 2, but host 1 has 5 and 5" in refused


def test_under_torchrun_the_rendezvous_names_a_rank_that_never_came(granite):
    script = '[ "$RANK" = 1 ] && exec sleep 100; exec "$@"'
    ranks = [*torchrun(2), "--no-python", "--", "sh", "-c", script, "sh", sys.executable]
    options = ["--join-timeout", 3, "--log-format", "json"]
    with Command([*ranks, "-m", "lockstep", "serve", granite, "--port", 0, *options]) as run:
        assert run.finish() == 1
        assert "stopping: rank 1 did not join within 3 s" in json.dumps(run.events())


def test_strays_do_no_harm_while_the_monitor_waits_for_a_rank_and_then_it_stops_listening(
    granite, tmp_path
):
    def listening():
        children = (each for each in run.process.children(recursive=True) if alive(each))
        monitors = (each for each in children if each.cmdline()[-1:] == [MONITOR])
        connections = (each for monitor in monitors for each in monitor.net_connections())
        return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]

    script = f'while [ "$RANK" = 1 ] && [ ! -e {tmp_path}/go ]; do sleep 0.1; done; exec "$@"'
    ranks = [*torchrun(2), "--no-python", "--", "sh", "-c", script, "sh", *LOCKSTEP]
    with Command([*ranks, "serve", granite, "--port", 0, "--log-format", "json"]) as run:
        (address,) = wait_for(listening, 100)
        for data in (b"", b"GET / HTTP/1.1\r\n\r\n", b'{"type": "Stop"}\n'):
            with socket.create_connection(address, 5) as connection:
                connection.sendall(data)
        (tmp_path / "go").touch()
        wait_for(lambda: run.events("serving"), 100)
        assert not listening() and {event["level"] for event in run.events()} == {"info"}
