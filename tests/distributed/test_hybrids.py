import openai
import pytest
from transformers import AutoTokenizer

from lockstep.scheduler.loop_detector import loop_period
from tests.support.processes import Server
from tests.support.rig import looping, plain_tokens, prompt

pytestmark = pytest.mark.slow


def first_loop(tokens):
    return next((n for n in range(1, len(tokens) + 1) if loop_period(tokens[:n], n)), None)


def test_on_two_ranks_a_drill_is_caught_a_turn_is_cached_and_a_loop_is_left(looper, subtests):
    options = "--speculative lookup --content-loop-watchdog --drill state:1:1"
    with Server(looper, options) as server:
        with subtests.test("a fault in recurrent state"):
            with pytest.raises(openai.InternalServerError) as caught:
                server.tokens(prompt(37), 9)
            assert caught.value.code == "verdict_mismatch"
            again = server.complete(prompt(37), 9)
            assert again.usage.prompt_tokens_details.cached_tokens == 0
            assert again.choices[0].token_ids == plain_tokens(looper, prompt(37), 9)

        with subtests.test("the next turn"):
            turn = server.complete(prompt(37) + prompt(5, seed=1), 9)
            assert turn.usage.prompt_tokens_details.cached_tokens == 32
            assert turn.choices[0].token_ids == plain_tokens(looper, prompt(37) + prompt(5, 1), 9)

        request, answer = looping(looper)[0]
        unwatched = plain_tokens(looper, request.prompt, 150)
        with subtests.test("a loop"):
            assert first_loop(unwatched)
            reply = server.complete(request.prompt, 150, logprobs=1)
            (choice,) = reply.choices
            assert choice.token_ids == answer.tokens
            assert (first_loop(choice.token_ids), reply.usage.completion_tokens) == (None, 150)
            assert len(choice.logprobs.token_logprobs) == 150
            decode = AutoTokenizer.from_pretrained(looper).decode
            assert choice.text == decode(answer.tokens, skip_special_tokens=True)
            assert server.metric("content_loops_total", outcome="rewound") == len(answer.undone)

        with subtests.test("a loop on a stream"):
            chunks = [c.choices[0] for c in server.complete(request.prompt, 150, stream=True)]
            tokens = [token for chunk in chunks for token in chunk.token_ids]
            assert tokens == unwatched[: first_loop(unwatched)]
            assert chunks[-1].finish_reason == "length"
            assert server.metric("content_loops_total", outcome="streamed") == 1

        assert server.metric("verdict_mismatches_total") == 1
        assert len(server.events("memory plan")) == len(server.events("memory after loading")) == 2
        (decision,) = [e for e in server.events() if "decode ring" in e["event"]]
        assert (decision["level"], decision["event"].split()[2]) == ("info", "8")
