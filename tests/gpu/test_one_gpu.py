from collections import defaultdict

import pytest
import torch

from model.kernels.selector import choose_kernels
from ranks.runner.cuda_graphs import CudaGraphRunner
from scheduler.request import Request, SamplingParams
from tests.gpu.gpus import needs_gpu
from tests.support.checkpoints import assert_agrees
from tests.support.hub import quantised
from tests.support.kernel_contract import KernelContract
from tests.support.rig import Answer, Rig, alone, prompt, varied, workload

pytestmark = needs_gpu


class TestKernels(KernelContract):
    sums_bytes = False

    @pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
    def ops(self, request):
        return choose_kernels("triton", torch.device("cuda", 0), request.param, 1)


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_logits_and_tokens_agree_with_transformers(tiny, kernels):
    requests = [Request(str(length), prompt(length, seed=length), 20) for length in (1, 18, 520)]
    answers = Rig(tiny, device="cuda", kernels=kernels, max_prefill_tokens=200).run(requests)
    assert_agrees(tiny, requests, answers, tolerance=5e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("variation", ["batched", "chunks of 7", "cache hits", "everything"])
def test_graphs_give_the_bits_of_eager_steps_alone(tiny, dtype, variation):
    rig = varied(tiny, dtype, variation, device="cuda")
    assert isinstance(rig.executor.runner, CudaGraphRunner)
    assert rig.bits(workload()) == alone(str(tiny), dtype, device="cuda", enforce_eager=True)
    if variation == "everything" and rig.executor.runner.decoder.drafter:
        assert rig.scheduler.stats().accepted_tokens > 20


@pytest.mark.parametrize("h_dtype", ["f32", "f16-pool"])
def test_replayed_drafts_give_the_bits_of_eager_steps_alone(hybrid, h_dtype):
    options = {"device": "cuda", "ssm_h_dtype": h_dtype}
    rig = varied(hybrid, "bfloat16", "four drafts, replayed", **options)
    assert rig.bits(workload()) == alone(str(hybrid), "bfloat16", enforce_eager=True, **options)


@pytest.mark.parametrize("name", ["v3", "v4"])
def test_quantised_weights_give_the_logits_of_their_dequantised_form(request, name, tmp_path):
    hub, plain = quantised(request.getfixturevalue(name), tmp_path, 32)
    requests = [Request("r", prompt(135), 10)]
    assert_agrees(plain, requests, Rig(hub, device="cuda").run(requests), tolerance=1e-3)


def test_prompt_logprobs_ignore_graphs_and_chunks(tiny):
    request = Request("r", prompt(150), 3, sampling=SamplingParams(logprobs=2, prompt_logprobs=2))
    settings = ({"enforce_eager": True}, {}, {"max_prefill_tokens": 7})
    answers = [Rig(tiny, device="cuda", **options).run([request])["r"] for options in settings]
    assert len(answers[0].prompt_logprobs) == 149
    for answer in answers[1:]:
        assert (answer.prompt_logprobs, answer.logprobs) == (
            answers[0].prompt_logprobs,
            answers[0].logprobs,
        )


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(1, 0.9, presence_penalty=1, logprobs=2)]
)
def test_a_step_synchronises_only_for_the_exchange(glm, eager, sampling):
    rig = Rig(glm, device="cuda", speculative="mtp", num_drafts=2, enforce_eager=eager)
    rig.add(Request("r", prompt(9), 20, sampling=sampling))
    rig.step(defaultdict(Answer))
    runner, plan = rig.executor.runner, rig.scheduler.schedule()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            batch = runner.prepare_batch(plan)
            verified = type(runner).verify(runner, batch)
            rig.executor.sampler.sample(plan, batch, verified)
            results = runner.propose(batch, verified)
            with pytest.raises(RuntimeError, match="synchronizing"):
                results.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert plan.entries[0].drafts
