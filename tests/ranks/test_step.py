"""Faults that one rank can find by itself."""

import dataclasses
from collections import defaultdict

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from structlog.testing import capture_logs

from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.rig import Answer, Rig, prompt

GOOD = Request("good", prompt(9), 8)


def embed_as_nan(rig, token):
    """As if it had been loaded so: no rank is at fault."""
    decoder = rig.executor.runner.decoder
    decoder.embedding.table[token] = torch.nan
    decoder.check_stored._embedding.hashes[token] = 0


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(1.0)])
def test_a_row_that_is_not_finite_fails_only_its_own_sequence(glm, sampling):
    rig = Rig(glm, speculative="mtp", num_drafts=2, max_prefill_tokens=16)
    wanted = rig.bits([GOOD])["good"]
    embed_as_nan(rig, 1)
    answers = rig.run([Request("bad", [4, 1, 5], 8, sampling=sampling), GOOD])
    assert (answers["bad"].tokens, answers["bad"].failure.code) == ([], ErrorCode.NOT_FINITE)
    assert answers["good"].bits() == wanted


def test_a_prompt_fails_in_the_first_chunk_that_is_not_finite(granite):
    """That step samples nothing, so only its fingerprints can show the fault."""
    rig, answers = Rig(granite, max_prefill_tokens=16), defaultdict(Answer)
    embed_as_nan(rig, 1)
    rig.add(Request("bad", [1, *prompt(40)], 8))
    for _ in range(2):  # Its verdict comes when the second has been launched.
        rig.step(answers)
    assert answers["bad"].failure.code is ErrorCode.NOT_FINITE


def test_a_failed_draft_is_dropped_and_decoding_goes_on(glm):
    rig = Rig(glm, speculative="mtp", num_drafts=1)
    rig.executor.runner.decoder.drafter.hidden_norm.weight.fill_(torch.nan)
    with capture_logs() as logs:
        assert rig.bits([GOOD]) == Rig(glm).bits([GOOD])
    assert rig.scheduler.stats().draft_tokens == 0
    assert "draft dropped" in [record["event"] for record in logs]


@pytest.mark.parametrize(("column", "change"), [("admission", 1), ("start", -1), ("capacity", -16)])
def test_a_plan_that_departs_from_the_ranks_own_verdict_fails_to_commit(granite, column, change):
    rig = Rig(granite, async_scheduling=False)
    rig.add(GOOD)
    rig.step(defaultdict(Answer))
    plan = rig.scheduler.schedule().plan
    wrong = plan.entries._replace(**{column: getattr(plan.entries, column) + change})
    results = rig.executor.step(replace(plan, columns=np.array(wrong, np.int32).tobytes()))
    assert results.failures[0].code is ErrorCode.COMMIT_FAILED


def test_the_host_checks_the_device_verdict(granite, monkeypatch):
    rig = Rig(granite)
    ops = rig.executor.runner.decoder.stack.ops
    accept_drafts = ops.accept_drafts
    monkeypatch.setattr(
        ops, "accept_drafts", lambda tokens, batch: accept_drafts(tokens ^ 1, batch)
    )
    assert rig.run([GOOD])["good"].failure.code is ErrorCode.VERDICT_MISMATCH


def test_the_host_checks_the_devices_position(granite, monkeypatch):
    rig = Rig(granite)
    ops = rig.executor.runner.ops
    accept_drafts = ops.accept_drafts

    def one_too_far(tokens, batch):
        verdicts = accept_drafts(tokens, batch)
        return verdicts._replace(position=verdicts.position + 1)

    monkeypatch.setattr(ops, "accept_drafts", one_too_far)
    answer = rig.run([GOOD])["good"]
    assert (answer.tokens, answer.failure.code) == ([], ErrorCode.VERDICT_MISMATCH)


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(granite):
    token_bytes = 3 * 2 * (2 * 16 * 4 + 4)
    assert Rig(granite, kv_cache_memory_bytes=100 * token_bytes).scheduler.config.max_seq_len == 96
    with pytest.raises(StartupError, match=f"needs {112 * token_bytes} bytes"):
        Rig(granite, kv_cache_memory_bytes=100 * token_bytes, max_seq_len=100)
    with pytest.raises(StartupError, match="over the model's 4096"):
        Rig(granite, max_seq_len=4097)


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(1.0, logprobs=1)])
@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_rejected_draft_that_is_not_finite_fails_nothing(tiny, kernels, sampling):
    request = replace(GOOD, sampling=sampling)
    rig = Rig(tiny, kernels=kernels, speculative="lookup", num_drafts=2)
    expected = rig.run([request])["good"].tokens
    unused = min(set(range(2, 99)) - {*expected, *GOOD.prompt})
    embed_as_nan(rig, unused)
    rig.scheduler._new_proposer = lambda: lambda tokens, pending: [unused, unused]
    before = rig.scheduler.stats().draft_tokens
    answer = rig.run([request])["good"]
    assert (answer.failure, answer.tokens) == (None, expected)
    assert rig.scheduler.stats().draft_tokens >= before + 8


def test_logits_that_scaling_rounds_to_one_give_one_token(granite):
    """Two logits differ in their last bit, and the later token has the larger one."""
    rig = Rig(granite)
    lm_head = rig.executor.runner.decoder.lm_head
    low = torch.linspace(1.6, 1.9, 99)
    high = low.nextafter(torch.tensor(9.0))
    pair = int((low * lm_head.scale == high * lm_head.scale).nonzero()[0])
    linear = lm_head.ops.linear

    def with_a_near_tie(x, weight, *name):
        out = linear(x, weight, *name)
        if weight is lm_head.weight:
            lm_head.ops.guards.release(out)
            out.zero_()[:, 5], out[:, 6] = low[pair], high[pair]
        return out

    lm_head.ops.linear = with_a_near_tie
    for sampling in (SamplingParams(), SamplingParams(logprobs=0)):
        assert rig.run([Request("r", [3], 1, sampling=sampling)])["r"].tokens == [5]


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(1.0)])
def test_a_logit_that_is_not_finite_fails_the_request(granite, sampling):
    rig = Rig(granite)
    lm_head = rig.executor.runner.decoder.lm_head
    bias = torch.zeros(lm_head.vocab_size)
    bias[9] = -torch.inf  # The sampler would simply pass over it.
    lm_head.weight = dataclasses.replace(lm_head.weight, bias=bias, known=None)
    assert rig.run([replace(GOOD, sampling=sampling)])["good"].failure.code is ErrorCode.NOT_FINITE
