"""Digests of logits, and replays that draw a whole answer again from the rows of a prompt."""

from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.ranks.sampling import mask_jobs
from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage
from lockstep.scheduler.request import Request, SamplingParams
from tests.support.rig import Rig, prompt, varied

THINKS = ReasoningParams(5, 6, ReasoningStage.THINKING, min_tokens=3, max_tokens=7)
SAMPLINGS = {
    "greedy": SamplingParams(),
    "sampled": SamplingParams(0.9, 0.9, seed=3, top_k=40, logprobs=2),
    "penalised": SamplingParams(
        0.5, seed=-4, presence_penalty=0.3, frequency_penalty=0.4, repetition_penalty=1.4,
        logit_bias=dict.fromkeys(prompt(6, 1), 8),
    ),
    "limited": SamplingParams(
        1.0, allowed_token_ids=[0, 7, 8, 9], bad_words=[[7, 8]], min_tokens=36
    ),
    "grammar": SamplingParams(1.0, seed=1, grammar="start: /([a-c][x-z]){40}/"),
    "thinking": SamplingParams(1.0, seed=2, grammar="start: /[a-f]{60}/", reasoning=THINKS),
}  # fmt: skip
REQUESTS = [
    Request(name, prompt(3 + 7 * n, 1), 70, frozenset({0}), replace(sampling, digests=True))
    for n, (name, sampling) in enumerate(SAMPLINGS.items())
]


@cache
def generated(folder):
    return varied(folder, "float32", "batched").run(REQUESTS)


def replay_of(request, tokens):
    sampling = replace(request.sampling, answer_start=len(request.prompt), digests=False)
    return replace(request, prompt=request.prompt + tokens[:-1], max_tokens=1, sampling=sampling)


def assert_replays(rig, answers):
    replays = rig.run([replay_of(each, answers[each.id].tokens) for each in REQUESTS])
    for name, answer in answers.items():
        assert replays[name].replayed == list(zip(answer.tokens, answer.digests, strict=True)), name


def test_a_digest_is_the_sum_of_the_logits_bits_times_odd_factors(granite):
    for answer in generated(granite).values():
        words = np.stack(answer.logits).view(np.uint32).astype(object)
        factors = [(2 * token + 1) * 0x9E3779B1 for token in range(words.shape[1])]
        assert answer.digests == list(words @ factors % 2**32)


@pytest.mark.parametrize("variation", ["batched", "everything"])
def test_digests_change_no_token_and_do_not_depend_on_drafts_or_preemption(granite, variation):
    rig, wanted = varied(granite, "float32", variation), generated(granite)
    plain = rig.run([replace(each, sampling=SAMPLINGS[each.id]) for each in REQUESTS])
    for name, answer in rig.run(REQUESTS).items():
        assert (plain[name].tokens, answer.digests) == (wanted[name].tokens, wanted[name].digests)
        assert plain[name].digests == []


@pytest.mark.parametrize("variation", ["batched", "chunks of 1", "chunks of 7", "everything"])
@pytest.mark.parametrize("model", ["granite", "looper"])
def test_a_replay_draws_every_token_again(request, model, variation):
    folder = request.getfixturevalue(model)
    assert_replays(varied(folder, "float32", variation), generated(folder))


def test_a_replay_takes_one_step_and_nothing_from_the_cache(granite):
    rig, answer = Rig(granite, dtype="float32", block_size=4), generated(granite)["penalised"]
    for steps in (1, 2):
        rig.run([replay_of(REQUESTS[2], answer.tokens)])
        assert (rig.scheduler.stats().steps, rig.scheduler.stats().prefix_hits) == (steps, 0)


@pytest.mark.parametrize("variation", ["batched", "chunks of 7"])
def test_a_changed_token_is_not_drawn_even_if_its_grammar_cannot_go_on(granite, variation):
    answers, changed = generated(granite), []
    for each in REQUESTS:
        tokens = answers[each.id].tokens
        changed.append(replay_of(each, [*tokens[:9], 2, *tokens[10:]]))
    for name, replay in varied(granite, "float32", variation).run(changed).items():
        assert [token for token, _ in replay.replayed[:10]] == answers[name].tokens[:10]
        assert replay.replayed[10][1] != answers[name].digests[10]


def test_a_replay_whose_masks_are_put_off_goes_on_in_smaller_chunks(granite, monkeypatch):
    answers, rig = generated(granite), varied(granite, "float32", "batched")
    fill = mask_jobs.MaskJob.fill

    def out_of_time_after_ten(job, check_time=lambda: None):
        def check():
            if len(job.masks) > 10:
                raise mask_jobs.PutOff

        return fill(job, check)

    monkeypatch.setattr(mask_jobs.MaskJob, "fill", out_of_time_after_ten)
    assert_replays(rig, answers)
    assert rig.scheduler.stats().preemptions >= 3
