"""`--drill` causes real faults on a running server, which the cross-check must catch."""

import itertools

import openai
import pytest

from lockstep.cli.explain import explain
from tests.support.processes import Server, wait_for
from tests.support.rig import plain_tokens, prompt

pytestmark = pytest.mark.slow

CASES = list(itertools.product(["token", "accept", "state"], [1], [False]))
CASES += itertools.product(["token", "accept", "state"], [0], [True])
CORRUPTED_FIELD = {"token": "next_token", "accept": "accepted", "state": "fault"}
PART = {"token": "sampler", "accept": "sampler", "state": "attention"}
MTP = "--speculative mtp --num-drafts 1"
BYSTANDER_TOKENS = 4000


def tokens_before_mismatch(server, victim, stream):
    """Send a request that must fail with a mismatch, and return the tokens that came first."""
    tokens = []
    with pytest.raises(openai.APIError) as caught:
        for chunk in server.complete(victim, 30, stream=stream):
            tokens += chunk.choices[0].token_ids
    assert caught.value.code == "verdict_mismatch"
    assert stream or caught.value.status_code == 500
    return tokens


def test_each_drill_fails_one_request_and_nothing_else(glm, subtests, capsys):
    # Each case admits three requests: a bystander in the same batch, the victim, and its retry.
    drills = [f"--drill {kind}:{rank}:{3 * n + 2}" for n, (kind, rank, _) in enumerate(CASES)]
    bystander_tokens = []
    with Server(glm, " ".join([MTP, "--async-scheduling", *drills])) as server:
        for number, (kind, rank, stream) in enumerate(CASES):
            with subtests.test(kind=kind, rank=rank, stream=stream):
                victim = prompt(37, seed=number)
                expected = plain_tokens(glm, victim, 30)
                before = server.metric("generation_tokens_total")
                with server.complete(prompt(5), BYSTANDER_TOKENS, stream=True) as bystander:
                    # The fault is in the first step after the prefill's token.
                    assert tokens_before_mismatch(server, victim, stream) == expected[: int(stream)]
                    assert server.metric("num_requests_running") == 1
                    count = int(server.metric("generation_tokens_total") - before) + 10
                    tokens = (token for chunk in bystander for token in chunk.choices[0].token_ids)
                    bystander_tokens.append(list(itertools.islice(tokens, count)))

                again = server.complete(victim, 30)
                assert again.choices[0].token_ids == expected
                assert again.usage.prompt_tokens_details.cached_tokens == 0
                assert server.metric("verdict_mismatches_total") == number + 1

                fired = server.events("drill fired")[number]
                assert (fired["kind"], fired["rank"]) == (kind, rank)
                mismatches = [
                    e for e in server.events("verdict mismatch") if e["step"] == fired["step"]
                ]
                assert sorted(mismatch["rank"] for mismatch in mismatches) == [0, 1]
                assert {(e["request"], e["part"]) for e in mismatches} == {
                    (fired["request"], PART[kind])
                }
                assert all(e["faulty_ranks"] == [rank] for e in mismatches)
                one, other = (e["mine"] for e in mismatches)
                differing = {key for key in one | other if one.get(key) != other.get(key)}
                assert CORRUPTED_FIELD[kind] in differing
                assert kind != "token" or differing - {"fault"} == {"next_token"}
                assert (one | other)["fault"] == PART[kind]

                name = f"*step{fired['step']:09}-rank*.json"
                wait_for(lambda name=name: len(list(server.flight_dir.glob(name))) == 2)
                assert explain(list(server.flight_dir.glob(name))) == 0
                last_line = capsys.readouterr().out.strip().splitlines()[-1]
                assert f"step {fired['step']}: rank {rank} differs from rank " in last_line
                assert all(field in last_line for field in [*differing, fired["request"]])
                assert f"Rank {rank} went wrong" in last_line
    undisturbed = plain_tokens(glm, prompt(5), max(map(len, bystander_tokens)))
    assert all(tokens == undisturbed[: len(tokens)] for tokens in bystander_tokens)


def test_the_client_the_log_and_the_metrics_name_a_rank_until_it_takes_the_server_down(granite):
    kinds = {1: "router", 2: "norm", 3: "expert", 4: "head", 6: "sum", 7: "sampler", 8: "nan"}
    kinds |= {9: "token", 10: "state"}
    parts = {"nan": "attention", "token": "sampler", "state": "attention"}
    drills = [f"--drill {kind}:0:{number}" for number, kind in kinds.items()]
    with Server(granite, " ".join(drills), ranks=3) as server:
        for number in range(1, 11):
            assert server.http.get("/health").status_code == 200
            if number == 5:
                assert len(server.tokens([3], 4)) == 4
                metrics = server.http.get("/metrics").text
                assert 'lockstep:rank_faults_total{part="expert",rank="0"} 1.0' in metrics
                continue
            with pytest.raises(openai.InternalServerError) as caught:
                server.tokens([3], 12, temperature=number % 2)
            event = server.events("verdict mismatch")[-1]
            assert (event["faulty_ranks"], event["part"]) == (
                [0],
                parts.get(kinds[number], kinds[number]),
            )
            assert event["blame"].startswith("Rank 0 went wrong in ")
            assert caught.value.body["message"].startswith(event["blame"])
        assert server.finish(30) == 1
        stop = (
            "stopping: rank 0 failed the cross-check in 5 steps with no request answered in between"
        )
        assert wait_for(lambda: server.events(stop))[0]["culprit"] == 0
