import pytest
import torch
from transformers.modeling_layers import MtpModel

from model.layers import Head
from scheduler.request import Request
from tests.support.checkpoints import assert_agrees, oracle, oracle_logits
from tests.support.rig import Answer, Rig, prompt


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_logits_and_greedy_tokens_agree_with_transformers(tiny, kernels):
    requests = [Request(str(length), prompt(length, seed=length), 20) for length in (1, 18, 150)]
    answers = Rig(tiny, kernels=kernels, max_prefill_tokens=64).run(requests)
    assert_agrees(tiny, requests, answers, tolerance=2e-4)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_bfloat16_stays_near_float32(tiny, kernels):
    answer = Rig(tiny, kernels=kernels, dtype="bfloat16").run([Request("r", prompt(30), 30)])["r"]
    wanted = oracle_logits(oracle(tiny), prompt(30), answer.tokens)
    errors = (torch.stack(answer.logits) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.median() < 0.05  # Rounding flips an expert in a few rows.


@pytest.mark.parametrize("kernels", ["native", "torch"])
@torch.no_grad()
def test_mtp_draft_logits_agree_with_their_oracle(glm, kernels, monkeypatch):
    depth = 3
    rig = Rig(glm, kernels=kernels, speculative="mtp", num_drafts=depth, max_prefill_tokens=8)
    seen, argmax = [], Head.argmax
    monkeypatch.setattr(Head, "argmax", lambda head, x: seen.append(x.clone()) or argmax(head, x))
    model = oracle(glm)
    head = MtpModel.from_pretrained(model)

    answers, accepted = {"r": Answer()}, set()
    rig.add(Request("r", prompt(21), 60))
    while not rig.scheduler.idle:
        _, (outcome,) = rig.step(answers)
        if not outcome.tokens:
            continue
        accepted.add(len(outcome.tokens) - 1)
        tokens = torch.tensor([prompt(21) + answers["r"].tokens])
        hidden = model.model(tokens[:, :-1]).last_hidden_state
        for logits, draft in zip(seen[-depth:], outcome.drafts, strict=True):
            positions = torch.arange(1, tokens.shape[1])[None]
            out = head.forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:])[:, -1:]
            torch.testing.assert_close(logits, model.lm_head(out)[0], atol=2e-4, rtol=0)
            assert draft == logits.argmax()
            hidden = torch.cat([hidden, out], 1)
            tokens = torch.cat([tokens, torch.tensor([[draft]])], 1)
    assert {0, 1, 2} <= accepted
