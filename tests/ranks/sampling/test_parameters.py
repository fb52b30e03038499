"""Every sampling parameter: with and without drafts, armed or not, and against transformers."""

import random

import pytest
import torch
from msgspec.structs import replace

from lockstep.ranks.sampling.grammar import Grammar
from lockstep.scheduler import entry_planner
from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.checkpoints import oracle
from tests.support.rig import Rig, plain_tokens, prompt
from tests.support.selection import quick_if


def any_request(rig, seed):
    """Markers and stops are tokens that the model is about to write, so that drafts meet them."""
    rng, ids = random.Random(seed), prompt(8, seed=seed) * 2
    likely = rig.run([Request("likely", ids, 14)])["likely"].tokens
    thinking = ReasoningParams(
        likely[rng.randrange(6)],
        rng.choice([300, *likely[6:]]),
        rng.choice([ReasoningStage.BEFORE, ReasoningStage.BEFORE, ReasoningStage.THINKING]),
        min_tokens=rng.choice([0, 3]),
        max_tokens=rng.choice([None, 3, 4, 5, 6]),
    )
    options = {
        "temperature": rng.choice([0.2, 1.0]),
        "top_p": 0.9,
        "top_k": 5,
        "min_p": 0.05,
        "presence_penalty": 0.5,
        "frequency_penalty": rng.choice([-0.3, 0.3]),
        "repetition_penalty": 1.2,
        "logit_bias": {likely[2]: -5.0, 77: 3.0},
        "min_tokens": rng.randrange(12),
        "logprobs": 2,
        "prompt_logprobs": 1,
        "grammar": "start: /(w[0-9]{3}){3,9}x?/",
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.15}
    if rng.random() < 0.5:
        chosen["reasoning"] = replace(thinking, only_as_first_token="grammar" in chosen)
    stops = frozenset({0, rng.choice([0, *likely])})
    return Request(str(seed), ids, 24, stops, SamplingParams(seed=seed, **chosen))


def summary(answers):
    return {name: (a.bits(), a.logprobs, a.prompt_logprobs) for name, a in answers.items()}


@pytest.fixture(scope="module")
def mixed(glm):
    rig = Rig(glm)
    requests = [any_request(rig, seed) for seed in range(120)]
    return requests, summary(rig.run(requests))


@pytest.mark.parametrize(
    "options",
    [
        quick_if(False, {"speculative": "mtp", "num_drafts": 1}),
        quick_if(False, {"speculative": "mtp", "num_drafts": 4}),
        {"speculative": "lookup", "num_drafts": 3, "max_prefill_tokens": 7},
        {"speculative": "mtp", "num_drafts": 2, "kv_cache_memory_bytes": 200_000, "block_size": 4},
    ],
)
def test_any_mix_of_parameters_gives_the_same_with_drafts(glm, mixed, options):
    rig = Rig(glm, **options)
    assert summary(rig.run(mixed[0])) == mixed[1]
    stats = rig.scheduler.stats()
    assert min(stats.device_verdicts, stats.host_verdicts) > 100
    assert stats.accepted_tokens > 0
    assert bool(stats.preemptions) == ("block_size" in options)


def test_an_armed_sequence_gets_the_tokens_that_the_sampler_would_give(glm, mixed, monkeypatch):
    monkeypatch.setattr(entry_planner, "is_armed", lambda *facts: False)
    rig = Rig(glm)
    assert summary(rig.run(mixed[0])) == mixed[1]
    assert rig.scheduler.stats().device_verdicts == 0


@pytest.mark.parametrize("ahead", [False, True])
def test_a_sequence_is_armed_again_after_min_tokens_and_thinking(glm, ahead):
    """A step ahead, the scheduler learns of that one token later."""

    def paths(sampling):
        rig = Rig(glm, async_scheduling=ahead)
        rig.run([Request("r", prompt(5), 12, sampling=sampling)])
        return rig.scheduler.stats().host_verdicts, rig.scheduler.stats().device_verdicts

    assert paths(SamplingParams(min_tokens=4)) == (4 + ahead, 8 - ahead)
    start_token = plain_tokens(glm, prompt(5), 1)[0]
    # Three tokens of reasoning, its forced end token, and the answer's first token.
    assert paths(
        SamplingParams(reasoning=ReasoningParams(start_token, 300, min_tokens=3, max_tokens=3))
    ) == (5 + ahead, 7 - ahead)


@torch.no_grad()
def test_log_probabilities_agree_with_transformers(tiny):
    sampling = SamplingParams(0.7, seed=1, logprobs=3, prompt_logprobs=3, presence_penalty=1)
    rig = Rig(tiny, max_prefill_tokens=100)
    rig.run([Request("cached", prompt(150), 1)])
    answer = rig.run([Request("r", prompt(150), 10, sampling=sampling)])["r"]
    tokens = prompt(150) + answer.tokens
    rows = oracle(tiny)(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    scores = answer.prompt_logprobs + answer.logprobs
    for row, token, score in zip(rows, tokens[1:], scores, strict=True):
        assert score.logprob == pytest.approx(row[token].item(), abs=3e-4)
        assert abs(score.rank - 1 - (row > row[token]).sum()) <= 1
        assert [logprob for _, logprob in score.top] == pytest.approx(row.topk(3).values, abs=3e-4)
        assert score.top[0][0] == row.argmax()


def test_a_grammar_that_fails_midway_ends_only_its_own_request(glm, monkeypatch):
    rig = Rig(glm)
    monkeypatch.setattr(Grammar, "push", lambda self, token: self._tokens.append(9))
    bad = Request("bad", [5], 9, sampling=SamplingParams(grammar="start: /a+/"))
    answers = rig.run([bad, Request("good", [5], 9)])
    assert len(answers["bad"].tokens) == 1
    assert answers["bad"].failure.code is ErrorCode.INVALID_GRAMMAR
    assert answers["good"].tokens == plain_tokens(glm, [5], 9)


def test_a_grammar_that_fails_leaves_its_prompt_in_the_prefix_cache(glm, monkeypatch):
    rig = Rig(glm)
    monkeypatch.setattr(Grammar, "push", lambda self, token: self._tokens.append(9))
    rig.run([Request("bad", prompt(40), 9, sampling=SamplingParams(grammar="start: /a+/"))])
    rig.run([Request("next", prompt(40), 1)])
    assert rig.scheduler.stats().prefix_hits == 32


def test_a_grammar_that_fails_only_on_a_rejected_draft_goes_on(glm, monkeypatch):
    a, b = 66, 67
    sampling = SamplingParams(grammar="start: /[ab]{5}/", logit_bias={a: 50.0})
    push = Grammar.push

    def failing_on_b(grammar, token):
        push(grammar, 9 if token == b else token)

    monkeypatch.setattr(Grammar, "push", failing_on_b)
    rig = Rig(glm, speculative="lookup", num_drafts=2)
    rig.scheduler._new_proposer = lambda: lambda tokens, pending: [b]
    answer = rig.run([Request("r", [5], 9, frozenset({0}), sampling)])["r"]
    assert (answer.failure, answer.tokens) == (None, [a] * 5 + [0])
    assert rig.scheduler.stats().draft_tokens > 3


def test_penalties_still_count_the_answer_after_a_preemption(granite):
    sampling = SamplingParams(frequency_penalty=2.0, logit_bias={7: 20.0})
    requests = [Request(str(n), prompt(8, n), 40, sampling=sampling) for n in range(3)]
    rig = Rig(granite, kv_cache_memory_bytes=50_000, block_size=4)
    assert rig.bits(requests) == Rig(granite).bits(requests)
    assert rig.scheduler.stats().preemptions
