"""Attention groups as a user runs them: over HTTP, in a batch job, and on two hosts."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from lockstep.scheduler.request import Request, SamplingParams
from tests.support.hosts import LEADER, two_hosts
from tests.support.processes import LOCKSTEP, Command, Server, wait_for
from tests.support.rig import Rig, prompt

pytestmark = pytest.mark.slow

PROMPTS = [prompt(40 + seed, seed) for seed in range(6)]


def on_one_rank(folder):
    sampling = SamplingParams(0.8, seed=5, logprobs=0)
    requests = [Request(str(n), each, 30, sampling=sampling) for n, each in enumerate(PROMPTS)]
    answers = Rig(folder).run(requests)
    return [
        (answer.tokens, [each.logprob for each in answer.logprobs])
        for answer in (answers[request.id] for request in requests)
    ]


def ask_all(server):
    def ask(tokens):
        (choice,) = server.complete(tokens, 30, temperature=0.8, seed=5, logprobs=0).choices
        return choice.token_ids, choice.logprobs.token_logprobs

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(ask, PROMPTS, timeout=60))


def test_a_server_in_groups_answers_as_one_rank_does_and_reports_each_group(glm, tmp_path):
    load = Rig(glm, speculative="mtp").expert_load()
    (profile := tmp_path / "profile").write_text(json.dumps({"format": 1, "rows": load}))
    options = f"-dp 2 --max-num-seqs 3 --expert-profile {profile} --num-redundant-experts 3"
    with Server(glm, f"{options} --drill expert:1:13") as server:
        assert ask_all(server) == on_one_rank(glm)
        rows = [server.metric("group_rows_total", group=str(group)) for group in range(2)]
        assert min(rows) > 60

        hits = server.metric("prefix_cache_hits_total")
        assert ask_all(server) == on_one_rank(glm)
        assert server.metric("prefix_cache_hits_total") > hits
        wait_for(lambda: server.metric("group_requests_running", group="1") == 0)
        assert server.metric("group_kv_cache_usage_perc", group="1") == 0
        wait_for(lambda: server.metric("rank_expert_rows_total", rank="1") > sum(rows) / 2)

        with pytest.raises(openai.InternalServerError, match="Rank 1 went wrong in an expert"):
            server.tokens(PROMPTS[0], 30)
        assert server.interrupt() == 130


def test_groups_on_two_hosts_answer_as_one_rank_does(glm):
    options = f"--nnodes 2 --master-addr {LEADER} -dp 2 --async-scheduling"
    with two_hosts() as hosts, ExitStack() as stack:
        hosts.publish_name()
        stack.push(Server(glm, f"{options} --node-rank 1", ranks=4, python=hosts.python(1)))
        leader = stack.enter_context(Server(glm, options, ranks=4, python=hosts.python(0)))
        assert leader.events("rank ready")[0]["transport"] == "gloo"
        assert ask_all(leader) == on_one_rank(glm)


def test_a_batch_job_in_groups_answers_as_one_rank_does(glm, tmp_path):
    body = {"max_tokens": 30, "temperature": 0.8, "seed": 5, "ignore_eos": True}
    lines = [
        {"custom_id": str(n), "method": "POST", "url": "/v1/completions"}
        | {"body": body | {"prompt": each, "return_token_ids": True}}
        for n, each in enumerate(PROMPTS)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    with Command(
        [*LOCKSTEP, "generate", "--model", glm, "-dp", 3, "--device", "cpu", *files]
    ) as run:
        assert run.finish() == 0
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    tokens = {r["custom_id"]: r["response"]["body"]["choices"][0]["token_ids"] for r in results}
    assert tokens == {str(n): each for n, (each, _) in enumerate(on_one_rank(glm))}
