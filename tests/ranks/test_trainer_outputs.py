"""What a trainer reads: log-probabilities that it can score again, and routed experts."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from lockstep.scheduler.request import Request, SamplingParams
from tests.support import checkpoints
from tests.support.cluster import Cluster
from tests.support.rig import Rig, prompt, varied, workload
from tests.support.selection import quick_if

SAMPLINGS = [
    SamplingParams(0.7, seed=1, logprobs=3),
    SamplingParams(1.5, 0.8, top_k=40, min_p=0.01, seed=2, logprobs=3),
    SamplingParams(logprobs=3),
]
ROUTED = {"enable_return_routed_experts": True}


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize(
    "family",
    [quick_if(f == "glm4_moe", f) for f in checkpoints.FAMILIES | checkpoints.MORE_FAMILIES],
)
def test_scoring_a_rollout_gives_the_very_log_probabilities_of_sampling(tiny_of, family, mode):
    rig = varied(tiny_of(family), "bfloat16", "everything", logprobs_mode=mode)
    requests = [Request(str(n), prompt(9) * 2, 20, sampling=s) for n, s in enumerate(SAMPLINGS)]
    answers = rig.run(requests)
    for request in requests:
        answer, sampling = answers[request.id], replace(request.sampling, prompt_logprobs=3)
        whole = Request("score", request.prompt + answer.tokens, 1, sampling=sampling)
        assert rig.run([whole])["score"].prompt_logprobs[-20:] == answer.logprobs


def test_processed_log_probabilities_are_those_that_tokens_are_drawn_by(granite):
    sampling = SamplingParams(0.6, top_k=3, logit_bias={7: 4.0}, logprobs=5, prompt_logprobs=0)
    rig = Rig(granite, logprobs_mode="processed_logprobs")
    answer = rig.run([Request("r", prompt(9), 8, sampling=sampling)])["r"]
    for logits, token, found in zip(answer.logits, answer.tokens, answer.logprobs, strict=True):
        best = ((logits + 4 * (torch.arange(len(logits)) == 7)) / 0.6).topk(3)
        expected = dict(
            zip(best.indices.tolist(), best.values.log_softmax(0).tolist(), strict=True)
        )
        assert dict(found.top) == pytest.approx(expected, abs=1e-5)
        assert found.logprob == dict(found.top)[token]
    assert min(each.logprob for each in answer.prompt_logprobs) == -9999


def routed(answers):
    return {name: b"".join(answer.routed_experts) for name, answer in answers.items()}


@torch.no_grad()
def test_routed_experts_are_transformers(glm):
    request = Request("r", prompt(21), 9)
    answers, model, chosen = Rig(glm, **ROUTED).run([request]), checkpoints.oracle(glm), {}
    for index, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            keep = lambda module, inputs, index=index: chosen.update({index: inputs[1]})  # noqa: E731
            layer.mlp.experts.register_forward_pre_hook(keep)
    checkpoints.oracle_logits(model, request.prompt, answers["r"].tokens)
    found = np.frombuffer(routed(answers)["r"], np.uint8).reshape(21 + 9 - 1, 3, 3)
    assert list(chosen) == [1, 2] and not found[:, 0].any()
    for index, ids in chosen.items():
        assert np.sort(found[:, index]).tolist() == ids.sort().values.tolist()


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next"])
def test_routed_experts_do_not_depend_on_how_a_request_is_run(tiny_of, tmp_path, family):
    folder = tiny_of(family)
    rig = varied(folder, "bfloat16", "batched", **ROUTED)
    expected = routed(rig.run(workload(), together=False))
    (profile := tmp_path / "profile").write_text(f'{{"format": 1, "rows": {rig.expert_load()}}}')
    placed = {"expert_profile": str(profile), "num_redundant_experts": 2, "data_parallel_size": 2}
    cluster = Cluster(folder, 2, "everything", dtype="bfloat16", **ROUTED, **placed)
    assert routed(cluster.run(workload())) == expected
    cluster.use_graphs()
    assert routed(cluster.run(workload())) == expected
    assert cluster.engine.scheduler.stats().prefix_hits
