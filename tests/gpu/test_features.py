"""Graphs, drafters, the sampler and the evidence, on one GPU."""

from collections import defaultdict

import pytest
import torch

from lockstep.scheduler.reasoning import ReasoningParams, ReasoningStage
from lockstep.scheduler.request import Request, SamplingParams
from tests.gpu.gpus import DEVICE, needs_device, needs_gpu
from tests.support.checkpoints import assert_agrees
from tests.support.rig import Answer, Rig, alone, prompt, varied, workload

pytestmark = needs_device

END, OPEN, CLOSE = 0, 258, 259
A, B = 66, 67  # The tiny tokenizer's "a" and "b".
SAMPLING = {
    "filters": SamplingParams(0.9, 0.8, seed=3, top_k=40, min_p=0.01),
    "penalties": SamplingParams(presence_penalty=2, frequency_penalty=1, repetition_penalty=1.5),
    "allowed tokens": SamplingParams(1.0, allowed_token_ids=[A, B], bad_words=[[A, A]]),
    "a grammar": SamplingParams(1.0, grammar="start: /[a-f]{9}/"),
    "thinking": SamplingParams(
        1.0, reasoning=ReasoningParams(OPEN, CLOSE, ReasoningStage.THINKING, max_tokens=4)
    ),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("variation", ["batched", "chunks of 7", "cache hits", "everything"])
def test_graphs_give_the_bits_of_eager_steps_alone(tiny, dtype, variation):
    rig = varied(tiny, dtype, variation, device=DEVICE)
    assert rig.bits(workload()) == alone(str(tiny), dtype, device=DEVICE, enforce_eager=True)
    if variation == "everything" and rig.executor.runner.decoder.drafter:
        assert rig.scheduler.stats().accepted_tokens > 20


@pytest.mark.parametrize("h_dtype", ["f32", "f16-pool"])
def test_replayed_drafts_give_the_bits_of_eager_steps_alone(hybrid, h_dtype):
    options = {"device": DEVICE, "ssm_h_dtype": h_dtype}
    rig = varied(hybrid, "bfloat16", "four drafts, replayed", **options)
    assert rig.bits(workload()) == alone(str(hybrid), "bfloat16", enforce_eager=True, **options)


@pytest.mark.parametrize("method", ["self", "dflash"])
@pytest.mark.parametrize("name", ["granite", "qwen", "v3"])
def test_other_drafters_change_no_bit(request, draft, name, method):
    folder = request.getfixturevalue(name)
    options = {"speculative": method} | ({"draft_model": str(draft)} if method == "dflash" else {})
    rig = varied(folder, "bfloat16", "everything", device=DEVICE, **options)
    assert rig.bits(workload()) == alone(str(folder), "bfloat16", device=DEVICE, enforce_eager=True)
    assert rig.scheduler.stats().draft_tokens


def test_drafts_chosen_by_measured_gain_change_no_bit(glm):
    rig = varied(glm, "bfloat16", "batched", device=DEVICE, speculative="auto")
    del rig.scheduler.record_step_time  # The rig hides the times of steps from its scheduler.
    assert rig.scheduler.config.adaptive_drafts
    assert rig.bits(workload()) == alone(str(glm), "bfloat16", device=DEVICE, enforce_eager=True)


@pytest.mark.parametrize("name", SAMPLING)
def test_the_sampler_gives_the_tokens_of_plain_torch_on_a_cpu(thinker, name):
    requests = [Request("r", prompt(9), 12, frozenset({END}), SAMPLING[name])]
    rig = Rig(thinker, device=DEVICE, speculative="mtp", num_drafts=2)
    found, wanted = rig.run(requests)["r"], Rig(thinker, kernels="torch").run(requests)["r"]
    assert (found.failure, found.tokens) == (None, wanted.tokens)


def test_prompt_logprobs_ignore_graphs_and_chunks(tiny):
    request = Request("r", prompt(150), 3, sampling=SamplingParams(logprobs=2, prompt_logprobs=2))
    settings = ({"enforce_eager": True}, {}, {"max_prefill_tokens": 7})
    answers = [Rig(tiny, device=DEVICE, **options).run([request])["r"] for options in settings]
    assert len(answers[0].prompt_logprobs) == 149
    for answer in answers[1:]:
        assert (answer.prompt_logprobs, answer.logprobs) == (
            answers[0].prompt_logprobs,
            answers[0].logprobs,
        )


@pytest.mark.parametrize("part", ["an expert", "the LM head"])
def test_a_damaged_weight_fails_the_request_and_is_named(glm, part):
    rig, requests = Rig(glm, device=DEVICE, dtype="bfloat16"), [Request("r", prompt(30), 4)]
    assert rig.run(requests)["r"].failure is None
    decoder = rig.executor.runner.decoder
    weight = decoder.moes[0].experts.down if part == "an expert" else decoder.lm_head.weight
    with torch.inference_mode():
        weight.data.view(torch.uint8)[..., 0, 1] ^= 1
    assert part in rig.run([Request("r", prompt(30, seed=1), 4)])["r"].failure.message


def test_the_plain_torch_back_end_agrees_with_transformers(tiny):
    requests = [Request("r", prompt(220), 20)]
    answers = Rig(tiny, device=DEVICE, kernels="torch", max_prefill_tokens=200).run(requests)
    assert_agrees(tiny, requests, answers, tolerance=5e-4)


@needs_gpu
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(1, 0.9, presence_penalty=1, logprobs=2)]
)
def test_a_step_that_runs_ahead_never_synchronises(glm, eager, sampling):
    rig = Rig(glm, device="cuda", speculative="mtp", num_drafts=2, enforce_eager=eager)
    rig.add(Request("r", prompt(9), 20, sampling=sampling))
    rig.step(defaultdict(Answer))
    executor, before = rig.executor, rig.engine._in_flight.proposed
    plan = executor.announce(rig.scheduler.schedule().plan)
    del executor.runner.verify  # The rig's own copies the logits to the host.
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = executor.launch(plan, before)
        executor.finish(before)
        proposed = executor.propose(launched)
        with pytest.raises(RuntimeError, match="synchronizing"):
            proposed.in_flight.results.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert plan.entry(0).num_drafts
