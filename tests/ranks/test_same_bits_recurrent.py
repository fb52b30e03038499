"""Recurrent state through the real step. The rig poisons every state that is free with NaN."""

import random
from collections import defaultdict

import pytest
import torch

from lockstep.scheduler.request import Request, SamplingParams
from tests.support.checkpoints import VOCAB, assert_agrees
from tests.support.rig import REPLAYS, Answer, Rig, alone, prompt, varied, workload

MODES = ["snapshot", "replay"]


@pytest.mark.parametrize("variation", REPLAYS)
def test_replay_gives_the_bits_of_no_drafts(hybrid, variation):
    rig = varied(hybrid, "bfloat16", variation)
    assert rig.bits(workload()) == alone(str(hybrid), "bfloat16")
    assert rig.scheduler.stats().draft_tokens


@pytest.mark.parametrize("h_dtype", ["f32", "f16-pool"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_any_run_of_accepts_and_rejects_gives_the_same_bits(hybrid, mode, h_dtype, seed):
    rng, requests = random.Random(seed), workload()
    wanted = alone(str(hybrid), "float32", ssm_h_dtype=h_dtype)
    texts = [request.prompt + wanted[request.id][0] for request in requests]

    def guess(tokens, pending):
        """The true continuation, spoiled from a random place on."""
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        rest = text[len(tokens) :]
        if pending is not None:
            wrong = (n for n, draft in enumerate(pending) if [draft] != rest[n : n + 1])
            del rest[: next(wrong, len(pending)) + 1]
        drafts, right = rest[: rng.randint(0, 4)], rng.randint(0, 4)
        return drafts[:right] + [(token + 1) % VOCAB for token in drafts[right:]]

    rig = Rig(
        hybrid, speculative="lookup", num_drafts=4, ssm_rollback_mode=mode, ssm_h_dtype=h_dtype,
        max_prefill_tokens=rng.choice([1, 5, 33]), max_batch_size=4, enable_prefix_caching=False,
    )  # fmt: skip
    rig.scheduler._new_proposer = lambda: guess
    assert rig.bits(requests) == wanted
    stats = rig.scheduler.stats()
    assert 20 < stats.accepted_tokens < stats.draft_tokens - 20


@pytest.mark.parametrize("mode", MODES)
def test_the_torch_kernels_undo_drafts_too(qwen, mode):
    requests = [Request("r", prompt(20), 30)]
    rig = Rig(qwen, kernels="torch", speculative="mtp", num_drafts=3, ssm_rollback_mode=mode)
    assert_agrees(qwen, requests, rig.run(requests), tolerance=2e-4)


def test_a_float16_state_pool_is_close_but_not_equal(hybrid):
    request = Request("r", prompt(40), 12, sampling=SamplingParams(logit_bias={7: 100}))
    exact, fp16 = (
        torch.stack(Rig(hybrid, ssm_h_dtype=h_dtype).run([request])["r"].logits)
        for h_dtype in ("f32", "f16-pool")
    )
    assert exact[0].equal(fp16[0])  # A prompt is read in float32.
    assert 0 < (exact - fp16).abs().max() < 0.02


@pytest.mark.parametrize("mode", MODES)
def test_turn_two_reads_neither_turn_one_nor_its_answer(hybrid, mode):
    rig = Rig(hybrid, speculative="auto", num_drafts=2, ssm_rollback_mode=mode)
    answer = rig.run([Request("one", prompt(50), 40)])["one"].tokens
    second = Request("two", prompt(50) + answer + prompt(9, seed=1), 10)
    answers = defaultdict(Answer)
    rig.add(second)
    assert rig.step(answers).entry(0).start == 80
    while not rig.scheduler.idle:
        rig.step(answers)
    assert answers["two"].bits() == Rig(hybrid).bits([second])["two"]
