"""`--drill` causes real faults on a running server, which the cross-check must catch."""

import itertools

import openai
import pytest

from lockstep.cli.explain import explain
from tests.support.processes import Server, wait_for
from tests.support.rig import plain_tokens, prompt

pytestmark = pytest.mark.slow

CASES = list(itertools.product(["token", "accept", "state"], [1, 0], [False, True]))
CORRUPTED_FIELD = {"token": "next_token", "accept": "accepted", "state": "fingerprint"}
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
    with Server(glm, " ".join([MTP, *drills])) as server:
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
                mismatch = mismatches[0]
                assert (mismatch["request"], mismatch["dissenting_rank"]) == (fired["request"], 1)
                differing = {
                    k for k, value in mismatch["rank0"].items() if mismatch["dissenter"][k] != value
                }
                assert CORRUPTED_FIELD[kind] in differing
                assert kind != "token" or differing == {"next_token"}
                assert "fault" not in mismatch["rank0"] | mismatch["dissenter"]

                name = f"*step{fired['step']:09}-rank*.json"
                wait_for(lambda name=name: len(list(server.flight_dir.glob(name))) == 2)
                assert explain(list(server.flight_dir.glob(name))) == 0
                last_line = capsys.readouterr().out.strip().splitlines()[-1]
                assert f"step {fired['step']}: rank 1 differs from rank 0 in " in last_line
                assert all(field in last_line for field in [*differing, fired["request"]])
    undisturbed = plain_tokens(glm, prompt(5), max(map(len, bystander_tokens)))
    assert all(tokens == undisturbed[: len(tokens)] for tokens in bystander_tokens)


def test_five_disagreements_in_a_row_take_the_server_down(granite):
    drills = [f"--drill token:2:{n}" for n in (1, 2, 3, 4, 6, 7, 8, 9, 10)]
    with Server(granite, " ".join(drills), ranks=3) as server:
        for number in range(1, 11):
            assert server.http.get("/health").status_code == 200
            if number == 5:
                assert len(server.tokens([3], 4)) == 4
                continue
            with pytest.raises(openai.InternalServerError, match="Rank 2 disagreed"):
                server.tokens([3], 4, temperature=number % 2)
        assert server.finish(30) == 1
        assert wait_for(lambda: "rank 2 disagreed on 5 requests in a row" in server.log)
