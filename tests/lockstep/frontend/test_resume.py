"""Requests that go on in a new engine, and the order in which they do after a crash."""

import random

import pytest

from lockstep.frontend.grammar.validator_process import grammar_source
from lockstep.frontend.open_request import OpenRequest
from lockstep.frontend.outbox import MAX_ROUNDS, Outbox
from lockstep.frontend.state import Gate
from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support import checkpoints
from tests.support.rig import Rig, looping, prompt, varied, workload


def opened(request):
    return OpenRequest(request, None, 0, was_held=False)


def received(engines, requests, rng):
    """Return what clients get, token by token, if `engines` take over from each other at random."""
    running, got = {each.id: opened(each) for each in requests}, {each.id: [] for each in requests}
    while running:
        engine = (engines := [*engines[1:], engines[0]])[0]
        engine.abort_all()
        for request in running.values():
            engine.add_request(request.to_send(engine.scheduler.config.max_seq_len))
        for _ in range(rng.randint(1, 12) if rng else 10**4):
            for output in engine.step().outputs if running else ():
                if output := running[output.request_id].take(output):
                    got[output.request_id] += parts(output)
                    if output.finish_reason or output.failure:
                        del running[output.request_id]
    return got


def parts(output):
    for index, token in enumerate(output.tokens):
        yield token, output.logprobs[index : index + 1], output.routed_experts[index : index + 1]
    once = output.prompt_logprobs, output.prompt_routed_experts, output.rewound_to
    yield from filter(None, (*once, output.finish_reason, output.failure))


def test_every_kind_of_request_goes_on_with_the_same_tokens(thinker):
    thinking = ReasoningParams(258, 259, ReasoningStage.THINKING, min_tokens=9, max_tokens=14)
    samplings = [
        SamplingParams(1.0, seed=3, logprobs=2, prompt_logprobs=1, min_tokens=20),
        SamplingParams(0.9, presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.3),
        SamplingParams(1.0, grammar=grammar_source("start: /([a-f]{3}-){9}/", None)),
        SamplingParams(1.0, grammar=grammar_source("start: /[0-9]{12}/", None), reasoning=thinking),
        SamplingParams(1.0, allowed_token_ids=[7, 8, 9], bad_words=[[7, 8], [9, 9, 9]]),
    ]
    requests = workload() + [
        Request(str(n), prompt(11, n), 40, frozenset([0]), each) for n, each in enumerate(samplings)
    ]
    options = {"enable_return_routed_experts": True, "max_batch_size": 12}
    plain, other = (
        varied(thinker, "bfloat16", name, **options).engine for name in ("batched", "four drafts")
    )
    expected = received([plain], requests, None)
    found = received([plain, other], requests, random.Random(0))
    for name in expected:  # A step's extras follow all its tokens, however many those are.
        assert [x for x in found[name] if isinstance(x, tuple)] == [
            x for x in expected[name] if isinstance(x, tuple)
        ]
        assert [x for x in found[name] if not isinstance(x, tuple)] == [
            x for x in expected[name] if not isinstance(x, tuple)
        ]


def test_an_answer_that_loops_is_rewound_in_the_same_places(looper):
    engine, requests = Rig(looper, detect_loops=True).engine, [r for r, _ in looping(looper)[:3]]
    assert received([engine], requests, random.Random(1)) == received([engine], requests, None)


def test_ranks_with_other_weights_fail_the_request_at_the_repeated_token(granite, tmp_path):
    request = opened(Request("r", prompt(9), 20, sampling=SamplingParams(top_k=1)))
    first = Rig(granite).engine
    first.add_request(request.to_send(64))
    for output in [output for _ in range(5) for output in first.step().outputs]:
        request.take(output)
    other = checkpoints.retrained(granite, tmp_path / "other")
    checkpoints.edit(other, lambda tensors: tensors["model.norm.weight"].neg_())
    second = Rig(other).engine
    second.add_request(request.to_send(64))
    (output,) = [output for _ in range(2) for output in second.step().outputs]
    assert request.take(output).failure.code is ErrorCode.RESUME_MISMATCH


def test_a_request_that_resumes_fits_a_shorter_context(granite):
    rig = Rig(granite, max_seq_len=32, max_batch_size=1)
    requests = [OpenRequest(Request(name, prompt(20), 100), None, 0, True) for name in "abc"]
    answers = rig.run([request.to_send(32) for request in requests])
    assert [len(answers[name].tokens) for name in "abc"] == [12] * 3


def send(outbox, gate=Gate.OPEN):
    due = outbox.due(gate)
    for request in due:
        request.was_sent = request.is_running = True
    return due


def crashed(count):
    outbox, requests = Outbox(), [opened(Request(str(n), [1])) for n in range(count)]
    outbox.add(requests)
    send(outbox)
    assert outbox.count_crash(requests) == []
    return outbox, requests


def test_a_request_that_crashes_the_ranks_again_fails_alone():
    outbox, (first, guilty, last) = crashed(3)
    outbox.add([new := opened(Request("new", [1]))])
    assert (send(outbox), send(outbox)) == ([first], [])
    assert outbox.clear_of_suspicion(first) and send(outbox) == [guilty]
    assert outbox.count_crash([first, guilty, last, new]) == [guilty]
    outbox.remove(guilty)
    assert send(outbox) == [last]
    assert outbox.remove(last) and send(outbox) == [first, new]


def test_a_second_crash_without_a_suspect_fails_those_that_ran_in_both():
    outbox, (old,) = crashed(1)
    outbox.add([new := opened(Request("new", [1]))])
    outbox.clear_of_suspicion(*send(outbox))
    send(outbox)
    assert outbox.count_crash([old, new]) == [old]


@pytest.mark.parametrize("count", [MAX_ROUNDS, 1000])
def test_many_suspects_take_a_bounded_number_of_rounds(count):
    outbox, requests = crashed(count)
    for _ in range(MAX_ROUNDS):
        for request in send(outbox):
            outbox.clear_of_suspicion(request)
    assert all(request.is_running for request in requests)


def test_while_finishing_only_requests_that_have_begun_are_sent():
    outbox, (begun,) = crashed(1)
    outbox.add([opened(Request("new", [1]))])
    assert send(outbox, Gate.FINISHING) == [begun]
    assert outbox.remove(begun) and send(outbox, Gate.FINISHING) == []
