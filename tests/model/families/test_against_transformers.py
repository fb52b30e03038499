"""Each family's logits, and its MTP module's, against transformers on tiny checkpoints."""

import pytest
import torch
from transformers.modeling_layers import MtpModel

from lockstep.model.layers.embedding import LMHead
from lockstep.scheduler.request import Request
from tests.support.checkpoints import MORE_FAMILIES, assert_agrees, build, oracle, oracle_logits
from tests.support.rig import Answer, Rig, prompt
from tests.support.selection import quick_if

REQUESTS = [Request(str(length), prompt(length, seed=length), 20) for length in (1, 18, 120, 250)]


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("name", ["granite", "glm", "qwen", "qwen35", "mamba", "qwen3", "v3", "v4"])
def test_logits_and_greedy_tokens_agree_with_transformers(request, name, kernels):
    folder = request.getfixturevalue(name)
    answers = Rig(folder, kernels=kernels, max_prefill_tokens=64).run(REQUESTS)
    assert_agrees(folder, REQUESTS, answers, tolerance=2e-4)


@pytest.mark.parametrize("kernels", ["native", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_the_other_families_agree_too(tiny_of, family, kernels):
    """The longer prompts pass every window, and the top-k of every indexer."""
    answers = Rig(tiny_of(family), kernels=kernels, max_prefill_tokens=64).run(REQUESTS)
    assert_agrees(tiny_of(family), REQUESTS, answers, tolerance=4e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granitemoehybrid", {"num_local_experts": 0, "shared_intermediate_size": 300}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
        ("nemotron_h", {"moe_latent_size": None, "use_bias": True}),
        ("nemotron_h", {"layers_block_type": ["mlp", "linear_attention", "full_attention"]}),
        (
            "granitemoehybrid",
            {"position_embedding_type": "rope", "mamba_conv_bias": False, "mamba_d_conv": 2},
        ),
        ("granitemoehybrid", {"layer_types": ["linear_attention"] * 3, "mamba_n_groups": 1}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}),
        ("deepseek_v4", {"hc_mult": 2, "hc_sinkhorn_iters": 1, "compress_ratios": [4, 128, 0]}),
        ("glm5_next_text", {"linear_lower_bound": None, "index_kpool": 12, "index_topk": 24}),
        ("mistral4", {"q_lora_rank": None, "norm_topk_prob": False, "routed_scaling_factor": 2.0}),
        ("qwen3_next", {"linear_num_key_heads": 4, "norm_topk_prob": True}),
    ],
)
def test_other_settings_agree_too(tmp_path, family, changes):
    folder = build(family, tmp_path, **changes)
    answers = Rig(folder, speculative="off" if family == "deepseek_v4" else "auto").run(REQUESTS)
    assert_agrees(folder, REQUESTS, answers, tolerance=2e-4)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_bfloat16_stays_near_float32(tiny, kernels):
    answer = Rig(tiny, kernels=kernels, dtype="bfloat16").run([Request("r", prompt(30), 30)])["r"]
    wanted = oracle_logits(oracle(tiny), prompt(30), answer.tokens)
    errors = (torch.stack(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.median() < 0.05  # Rounding flips an expert in a few rows.


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("glm", "native"),
        ("glm", "torch"),
        ("qwen", "native"),
        quick_if(False, "qwen", "torch"),
        quick_if(False, "qwen35", "native"),
        ("v3", "native"),
        quick_if(False, "qwen3_5_text", "native"),
        quick_if(False, "glm4_moe_lite", "native"),
        quick_if(False, "deepseek_v32", "native"),
        quick_if(False, "glm_moe_dsa", "native"),
        quick_if(False, "hy_v3", "native"),
    ],
)
@torch.no_grad()
def test_mtp_draft_logits_agree_with_transformers(request, tiny_of, name, kernels, monkeypatch):
    depth, folder = 3, tiny_of(name) if name in MORE_FAMILIES else request.getfixturevalue(name)
    rig = Rig(folder, kernels=kernels, speculative="mtp", num_drafts=depth, max_prefill_tokens=8)
    seen, argmax = [], LMHead.argmax
    monkeypatch.setattr(LMHead, "argmax", lambda head, x: seen.append(x.clone()) or argmax(head, x))
    model = oracle(folder)
    mtp = MtpModel.from_pretrained(model)
    if name == "glm_moe_dsa":  # Its layer also returns the indexer's choice.
        mtp.layers[0].mtp_block.register_forward_hook(lambda module, inputs, outputs: outputs[0])

    answers, accepted = {"r": Answer()}, set()
    rig.add(Request("r", prompt(21), 60))
    while not rig.scheduler.idle:
        result = rig.step_alone(answers)
        if not result.tokens:
            continue
        accepted.add(len(result.tokens) - 1)
        tokens = torch.tensor([prompt(21) + answers["r"].tokens])
        hidden = model.model(tokens[:, :-1]).last_hidden_state
        for logits, draft in zip(seen[-depth:], result.drafts, strict=True):
            positions = torch.arange(1, tokens.shape[1])[None]
            out = mtp.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:])[:, -1:]
            torch.testing.assert_close(logits, model.lm_head(out)[0], atol=2e-4, rtol=0)
            assert draft == logits.argmax()
            hidden = torch.cat([hidden, out], 1)
            tokens = torch.cat([tokens, torch.tensor([[draft]])], 1)
    assert {0, 1, 2} <= accepted
