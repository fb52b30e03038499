"""Faults that one rank can find by itself."""

from collections import defaultdict

import pytest
import torch
from msgspec.structs import replace
from structlog.testing import capture_logs

from ranks.startup.consensus import StartupError
from scheduler.request import ErrorCode, Request, SamplingParams
from tests.support.rig import Answer, Rig, prompt

GOOD = Request("good", prompt(9), 8)


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(1.0)])
def test_a_row_that_is_not_finite_fails_only_its_own_sequence(glm, sampling):
    rig = Rig(glm, speculative="mtp", num_drafts=2, max_prefill_tokens=16)
    wanted = rig.bits([GOOD])["good"]
    rig.executor.runner.decoder.embedding.table[1] = torch.nan
    answers = rig.run([Request("bad", [4, 1, 5], 8, sampling=sampling), GOOD])
    assert (answers["bad"].tokens, answers["bad"].failure.code) == ([], ErrorCode.NOT_FINITE)
    assert answers["good"].bits() == wanted


def test_a_failed_draft_is_dropped_and_decoding_goes_on(glm):
    rig = Rig(glm, speculative="mtp", num_drafts=1)
    rig.executor.runner.decoder.drafter.hidden_norm.weight.fill_(torch.nan)
    with capture_logs() as logs:
        assert rig.bits([GOOD]) == Rig(glm).bits([GOOD])
    assert rig.scheduler.stats().draft_tokens == 0
    assert "draft dropped" in [record["event"] for record in logs]


def test_a_plan_that_departs_from_the_ranks_own_verdict_fails_to_commit(granite):
    rig = Rig(granite)
    rig.add(GOOD)
    rig.step(defaultdict(Answer))
    plan = rig.scheduler.schedule()
    wrong = replace(plan.entries[0], tokens=[plan.entries[0].tokens[0] ^ 1])
    _, (result,) = rig.executor.step(replace(plan, entries=[wrong]))
    assert result.failure.code is ErrorCode.COMMIT_FAILED


def test_the_host_checks_the_device_verdict(granite, monkeypatch):
    rig = Rig(granite)
    ops = rig.executor.runner.decoder.stack.ops
    accept_drafts = ops.accept_drafts
    monkeypatch.setattr(
        ops, "accept_drafts", lambda tokens, batch: accept_drafts(tokens ^ 1, batch)
    )
    assert rig.run([GOOD])["good"].failure.code is ErrorCode.VERDICT_MISMATCH


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(granite):
    token_bytes = 3 * 2 * 2 * 16 * 4
    assert Rig(granite, kv_cache_memory_bytes=100 * token_bytes).scheduler.config.max_seq_len == 96
    with pytest.raises(StartupError, match=f"needs {112 * token_bytes} bytes"):
        Rig(granite, kv_cache_memory_bytes=100 * token_bytes, max_seq_len=100)
    with pytest.raises(StartupError, match="over the model's 4096"):
        Rig(granite, max_seq_len=4097)
