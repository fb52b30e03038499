"""Real servers with --max-restarts: their answers outlive the ranks, and the faults stay loud."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.support.faults import FAULTS
from tests.support.hosts import ADDRESSES, two_hosts
from tests.support.processes import LOCKSTEP, Command, Server, free_port, status_of, wait_for
from tests.support.rig import prompt

pytestmark = pytest.mark.slow

TOKENS = 400
DIGITS = {"type": "string", "pattern": "^[0-9]{300}$"}
SCHEMA = {"type": "object", "properties": {"n": DIGITS}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "dial", "parameters": SCHEMA, "strict": True}}
CHAT = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 2 * TOKENS, "seed": 1}
LONG = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 1, "top_k": 0}
THINKS = {"logit_bias": {"258": 100}, "min_thinking_tokens": TOKENS, "max_tokens": TOKENS + 20}
SCORED = {"logprobs": 1, "receipt": True}
BODIES = [
    (
        "/v1/completions",
        LONG | {"prompt": prompt(40), "seed": 2, "n": 2} | SCORED,
    ),
    ("/v1/completions", LONG | {"prompt": prompt(9), "temperature": 0, "stream": True}),
    ("/v1/chat/completions", CHAT | {"tools": [TOOL], "tool_choice": TOOL}),
    ("/v1/chat/completions", CHAT | THINKS | {"thinking_token_budget": TOKENS, "stream": True}),
]
UNSEEDED = "/inference/v1/generate", {"token_ids": [5], "sampling_params": LONG | {"logprobs": 0}}
# Rank 1 dies of a prompt that has this token three times over.
POISONED = """
import os, sys
if os.environ.get("RANK") == "1" and "-u" in sys.orig_argv:
    from lockstep.model.layers.embedding import Embedding
    embed = Embedding.__call__
    Embedding.__call__ = lambda self, tokens: (
        os.kill(os.getpid(), 9) if "77, 77, 77" in str(tokens.tolist()) else embed(self, tokens)
    )
"""


def answer(server, route, body):
    """Return what a reply says, without its ids or its division into chunks. And its text."""
    reply = server.http.post(route, json=body | {"return_token_ids": True})
    assert reply.status_code == 200, reply.text
    if not body.get("stream"):
        choices = reply.json()["choices"]
        for call in choices[0].get("message", {}).get("tool_calls", ()):
            del call["id"]
        return choices, reply.text
    lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
    choices = [json.loads(line)["choices"][0] for line in lines]
    texts = (each.get("delta", each) for each in choices)
    said = [(text.get("reasoning", ""), text.get("content", text.get("text"))) for text in texts]
    tokens = [token for each in choices for token in each["token_ids"]]
    return [tokens, *map("".join, zip(*said, strict=True))], reply.text


def running(server, count):
    wait_for(lambda: server.metric("num_requests_running") >= count)


def restarted(server, count):
    wait_for(lambda: server.metric("restarts_total") == count)


def test_answers_outlive_a_killed_and_a_frozen_rank(thinker):
    probes = f"http://127.0.0.1:{(port := free_port())}"
    options = f"--max-restarts 2 --step-timeout 2 --probe-port {port} --async-scheduling"
    with Server(thinker, options) as server, ThreadPoolExecutor(8) as pool:
        undisturbed = list(pool.map(lambda each: answer(server, *each)[0], BODIES))
        assert undisturbed[2][0]["finish_reason"] == "tool_calls" and undisturbed[3][1]
        for count, (fault, rank) in enumerate([("killed", 1), ("frozen", 0)], 1):
            server.track_descendants()
            replies = [pool.submit(answer, server, *each) for each in (*BODIES, UNSEEDED)]
            running(server, 6)
            FAULTS[fault][0](server, rank)
            restarted(server, count)
            urls = f"{probes}/live", f"{probes}/ready", f"{server.url}/health"
            assert list(map(status_of, urls)) == [200, 503, 503]
            late, late_text = answer(server, *BODIES[1])
            *seeded, (unseeded, _) = (reply.result(90) for reply in replies)
            assert [said for said, _ in seeded] == undisturbed and late == undisturbed[1]
            assert late_text.startswith(": keep-alive") and "\n: keep-alive\n" in seeded[1][1]
            wait_for(lambda: status_of(f"{probes}/ready") == 200)

            # No token was lost or repeated if scoring the answer gives the same figures.
            tokens, sampled = unseeded[0]["token_ids"], unseeded[0]["logprobs"]["content"]
            scored = server.complete([5, *tokens], 0, echo=True, logprobs=0).choices[0].logprobs
            assert scored.token_logprobs[1:] == [each["logprob"] for each in sampled]
            assert f"restarting the ranks: {FAULTS[fault][1].format(rank)}" in server.log
            assert len(list(server.flight_dir.iterdir())) == 2 * count
        assert server.metric("resumed_requests_total") >= 8

        stream = server.complete([3], 4000, stream=True)
        server.rank(1).kill()
        with pytest.raises(openai.APIError, match="has stopped: rank 1 exited"):
            list(stream)
        assert server.finish(30) == 1
        assert "rank 1 was killed by SIGKILL" in server.log


def test_a_request_that_crashes_the_ranks_fails_alone(granite, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(POISONED)
    with (
        Server(
            granite, "--max-restarts 5 --async-scheduling", env={"PYTHONPATH": str(tmp_path)}
        ) as server,
        ThreadPoolExecutor() as pool,
    ):
        expected = server.tokens([3], 800, logit_bias={77: -100})
        others = [pool.submit(server.tokens, [3], 800, logit_bias={77: -100}) for _ in range(3)]
        running(server, 3)
        with pytest.raises(openai.InternalServerError, match="crashed 2 times"):
            server.tokens([77] * 3, 5)
        assert [each.result(90) for each in others] == [expected] * 3
        assert server.metric("restarts_total") == 2


def test_a_blamed_rank_fails_its_sequences_and_is_then_replaced(granite):
    drills = " ".join(f"--drill expert:1:{number}" for number in range(1, 6))
    with Server(granite, f"--max-restarts 1 {drills}") as server:
        for _ in range(5):
            with pytest.raises(openai.InternalServerError, match="Rank 1 went wrong"):
                server.tokens([3], 50)
        assert len(server.tokens([3], 50)) == 50
        assert "restarting the ranks: rank 1 failed the cross-check" in server.log
        assert server.metric("verdict_mismatches_total") == 5


@pytest.mark.parametrize(
    ("fault", "rank", "ranks"),
    [
        ("killed", 0, 1),
        ("monitor killed", 0, 1),
        ("frozen with its monitor", 0, 1),
        ("monitor killed", 0, 2),
        ("frozen with its monitor", 1, 2),
    ],
)
def test_a_stream_outlives_a_fault_that_takes_a_monitor(granite, fault, rank, ranks):
    with Server(granite, "--max-restarts 1 --step-timeout 2", ranks) as server:
        expected = server.tokens([3], 800)
        stream = server.complete([3], 800, stream=True)
        FAULTS[fault][0](server, rank)
        assert [token for chunk in stream for token in chunk.choices[0].token_ids] == expected
        assert server.metric("restarts_total") == 1
        server.process.terminate()
        assert server.finish(30) == 0


def test_a_fault_during_a_restart_is_one_more_and_a_signal_ends_it(granite):
    with Server(granite, "--max-restarts 5") as server:
        stream, old = server.complete([3], 4000, stream=True), server.rank(1)
        old.kill()
        wait_for(lambda: server.rank(1) not in (old, server.process) and server.rank(1).children())
        server.rank(1).kill()
        restarted(server, 2)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.finish(30) == 0


def test_nothing_outlives_a_front_end_that_is_killed(granite):
    with Server(granite, "--max-restarts 1") as server:
        server.complete([3], 5, extra={"guided_regex": "a+"})
        (validator,) = server.child("lockstep.frontend").children()
        validator.suspend()
        server.track_descendants()
        server.child("lockstep.frontend").kill()
        assert server.finish(30) == 1
        assert "the front end exited" in server.log and "restarting" not in server.log


def test_a_batch_job_goes_on(granite, tmp_path):
    bodies = (LONG | {"prompt": prompt(9, n), "seed": n} for n in range(5))
    lines = (
        {"custom_id": str(n), "url": "/v1/completions", "body": b} for n, b in enumerate(bodies)
    )
    (source := tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))

    def run(output, kill):
        options = ["--max-batch-size", 3, "--model", granite]
        options += ["--ranks", 2, "--max-restarts", 1] * kill
        with Command([*LOCKSTEP, "generate", "-i", source, "-o", output, *options]) as job:
            wait_for(lambda: output.exists() and output.stat().st_size, 100)
            if kill:
                job.rank(0).kill()
            assert job.finish() == 0 and ("restarting" in job.log) == kill
        records = map(json.loads, output.read_text().splitlines())
        return sorted(
            (r["custom_id"], r["response"]["body"]["choices"][0]["text"]) for r in records
        )

    assert run(tmp_path / "killed", True) == run(tmp_path / "undisturbed", False)


def test_two_hosts_restart_together_and_a_lost_one_can_be_replaced(glm):
    options = f"--nnodes 2 --master-addr {ADDRESSES[0]} --step-timeout 2 --max-restarts 3"
    with two_hosts() as hosts, ExitStack() as stack:

        def start_worker():
            return stack.push(Server(glm, f"{options} --node-rank 1", python=hosts.python(1)))

        workers = [start_worker()]
        leader = stack.enter_context(Server(glm, options, python=hosts.python(0)))
        expected = leader.tokens([3], 80)
        assert survives(leader, workers[0].rank(1).kill, expected)
        assert survives(leader, leader.rank(0).kill, expected)
        assert survives(
            leader, lambda: (workers[0].process.kill(), workers.append(start_worker())), expected
        )
        workers[1].rank(1).kill()
        assert (leader.finish(30), workers[1].finish(30)) == (1, 1)


def survives(server, fault, expected):
    stream = server.complete([3], len(expected), stream=True)
    fault()
    return [token for chunk in stream for token in chunk.choices[0].token_ids] == expected


def test_a_device_that_fails_twice_is_left_out_and_its_answers_go_on(glm):
    options = "-dp 3 --max-restarts 2 --min-ranks 2"
    with Server(glm, options, ranks=3, env={"CUDA_VISIBLE_DEVICES": "7,5,3"}) as server:
        expected = server.tokens([3], 80)
        for left_out in (0, 1):
            assert survives(server, server.rank(1).kill, expected)
            assert server.metric("ranks_left_out") == left_out
        (line,) = server.events("going on without rank 1")
        assert (line["node_rank"], line["device"], line["ranks"]) == (0, 1, 2)
        assert server.rank(1).environ()["WORLD_SIZE"] == "2"
        assert {each["attention_group"] for each in server.events("rank ready")[-2:]} == {0, 1}
        assert server.interrupt() == 130


def test_hosts_go_on_with_unequal_numbers_of_ranks(glm):
    options = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --max-restarts 2"
    with ExitStack() as stack:
        worker = stack.push(Server(glm, f"{options} --node-rank 1", ranks=4))
        leader = stack.enter_context(Server(glm, f"{options} --min-ranks 3", ranks=4))
        expected = leader.tokens([3], 80)
        assert all(survives(leader, leader.rank(0).kill, expected) for _ in range(2))
        assert leader.metric("ranks_left_out") == 1
        assert worker.rank(1).environ()["LOCAL_RANK"] == "0"
        assert (leader.interrupt(), worker.finish(30)) == (130, 130)
