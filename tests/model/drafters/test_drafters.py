"""Equal tokens do not show that a drafter is right, so its logits are checked as well."""

import pytest
import torch
from transformers import DynamicCache

from lockstep.model.layers.embedding import LMHead
from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import Request
from tests.support import dflash
from tests.support.checkpoints import oracle
from tests.support.rig import Answer, Rig, alone, prompt, varied, workload


def drafting_steps(rig, monkeypatch, count):
    """For each step that drafts, yield the tokens so far, the drafts, and all draft logits yet."""
    seen, argmax = [], LMHead.argmax
    monkeypatch.setattr(LMHead, "argmax", lambda head, x: seen.append(x.clone()) or argmax(head, x))
    answers = {"r": Answer()}
    rig.add(Request("r", prompt(21), count))
    while not rig.scheduler.idle:
        result = rig.step_alone(answers)
        if result.tokens and not rig.scheduler.idle:
            yield prompt(21) + answers["r"].tokens, result.drafts, seen


@pytest.mark.parametrize(
    ("name", "kernels", "gamma", "count"),
    [
        ("granite", "native", 19, 9),
        ("qwen3", "native", 3, 20),
        ("qwen", "torch", 3, 9),
        pytest.param("granite", "triton", 2, 3, marks=pytest.mark.slow),
    ],
)
def test_dflash_agrees_with_a_plain_reference(
    request, draft, monkeypatch, name, kernels, gamma, count
):
    if kernels == "triton":
        pytest.importorskip("triton", minversion="3.7")
    folder = request.getfixturevalue(name)
    options = {"draft_model": str(draft), "dflash_gamma": gamma, "max_prefill_tokens": 16}
    rig, model = Rig(folder, kernels=kernels, speculative="dflash", **options), oracle(folder)
    for tokens, drafts, seen in drafting_steps(rig, monkeypatch, count):
        wanted = dflash.draft_logits(draft, model, tokens, gamma)
        wanted /= getattr(model.config, "logits_scaling", 1)
        torch.testing.assert_close(seen[-1], wanted, atol=3e-4, rtol=0)
        assert drafts == wanted.argmax(1).tolist()
    assert rig.scheduler.stats().draft_tokens


@torch.no_grad()
def test_self_drafts_are_those_of_the_model_with_fewer_experts(qwen3, monkeypatch):
    rig, model = Rig(qwen3, speculative="self", num_drafts=2), oracle(qwen3)
    routers = [module for module in model.modules() if hasattr(module, "top_k")]
    for tokens, drafts, seen in drafting_steps(rig, monkeypatch, 25):
        cache = DynamicCache()
        # The cache is passed by position, because its keyword varies by release.
        model(torch.tensor([tokens[:-1]]), None, None, cache)
        with monkeypatch.context() as patch:
            for router in routers:
                patch.setattr(router, "top_k", 1)
            for token, logits in zip([tokens[-1], drafts[0]], seen[-2:], strict=True):
                wanted = model(torch.tensor([[token]]), None, None, cache).logits[0]
                torch.testing.assert_close(logits, wanted, atol=3e-4, rtol=0)
    stats = rig.scheduler.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("method", ["self", "dflash"])
@pytest.mark.parametrize("name", ["granite", "qwen", "mamba", "v3"])
def test_drafts_change_no_bit(request, draft, name, method):
    folder = request.getfixturevalue(name)
    options = {"speculative": method} | ({"draft_model": str(draft)} if method == "dflash" else {})
    rig = varied(folder, "bfloat16", "everything", **options)
    assert rig.bits(workload()) == alone(str(folder), "bfloat16")
    assert rig.scheduler.stats().draft_tokens


@pytest.mark.parametrize("name", ["glm", "v4", "granite"])
def test_a_drafter_that_was_paused_drafts_as_if_it_had_not(request, draft, monkeypatch, name):
    folder, found = request.getfixturevalue(name), []
    options = {"draft_model": str(draft)} if name == "granite" else {}
    for paused in (False, True):
        rig = Rig(folder, speculative="auto", num_drafts=2, **options)
        depths = iter([0 if paused else 2] * 6 + [2])

        rig.scheduler._planner.policy.choose = lambda *_, depths=depths: ({}, next(depths))
        steps = drafting_steps(rig, monkeypatch, 30)
        *_, (_, drafts, seen) = (next(steps) for _ in range(7))
        found.append((drafts, seen[-1].tolist()))
    assert found[0] == found[1]


def test_the_plan_is_for_the_gamma_in_force(qwen, draft):
    plans = [
        Rig(qwen, speculative="dflash", draft_model=str(draft), dflash_gamma=gamma).plan
        for gamma in (3, None)
    ]
    assert [plan.sizes.state_layout.rollback_states for plan in plans] == [3, dflash.BLOCK - 1]
    without = Rig(qwen).plan
    extra = dflash.LAYERS * dflash.KV * (2 * dflash.DIM * 4 + 4) * 16
    assert plans[0].sizes.inputs.block_bytes == without.sizes.inputs.block_bytes + extra
    assert plans[0].breakdown(0).weights > without.breakdown(0).weights


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"dflash_config": None}, "is not a DFlash model's config"),
        ({"hidden_size": 32}, "its hidden_size is 32, and the model's is"),
        ({"dflash_config": {"target_layer_ids": [2], "mask_token_id": 1}}, "reads layers .2."),
        ({"dflash_config": {"target_layer_ids": [0], "mask_token_id": 999}}, "mask token 999"),
        ({"block_size": 3}, "hold 2 drafts, and 4 were asked for"),
        ({"is_causal": True}, "sliding or causal"),
        ({"num_hidden_layers": 1}, "has a tensor layers.1"),
    ],
)
def test_a_draft_model_that_does_not_suit_is_refused(granite, tmp_path, changes, complaint):
    folder = dflash.build(granite, tmp_path, **changes)
    with pytest.raises(StartupError, match=complaint):
        Rig(granite, speculative="dflash", draft_model=str(folder), dflash_gamma=4)


def test_a_model_whose_every_layer_has_state_cannot_draft_for_itself(v4):
    with pytest.raises(StartupError, match="Use mtp or lookup"):
        Rig(v4, speculative="self")


def test_a_dense_model_cannot_draft_for_itself(tiny_of):
    with pytest.raises(StartupError, match="cannot draft for a dense model"):
        Rig(tiny_of("llama"), speculative="self")
