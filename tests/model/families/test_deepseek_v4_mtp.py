"""DeepSeek-V4's MTP module against a reference.

transformers has none, so the reference follows the published description, and is put together from
transformers' own layer, final hyper-connection and norm.
"""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.model.layers.embedding import LMHead
from lockstep.scheduler.request import Request
from tests.support.checkpoints import oracle
from tests.support.rig import Answer, Rig, prompt


def residuals_of(model, tokens, given=None):
    """Return the last residuals and the logits. `given` replaces the first layer's input."""
    layers, seen = model.model.layers, []
    hooks = [layers[-1].register_forward_hook(lambda _, inputs, output: seen.append(output))]
    if given is not None:
        hooks.append(layers[0].register_forward_pre_hook(lambda _, inputs: (given, *inputs[1:])))
    logits = model(tokens, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return seen[0], logits


@pytest.fixture(scope="module")
def reference_mtp(v4, tmp_path_factory):
    """A function from the next tokens and the residuals before them, to residuals and logits."""
    folder, stored = tmp_path_factory.mktemp("mtp"), load_file(v4 / "model.safetensors")
    tensors = {name: stored[name] for name in ("head.weight", "model.embed_tokens.weight")}
    for name in stored:
        if re.match(r"mtp\.0\.(attn|ffn|hc_|norm)", name):
            renamed = name.replace("mtp.0.hc_head_", "model.hc_head.hc_").replace("kv_norm", "norm")
            renamed = renamed.replace("mtp.0.norm", "model.norm").replace("mtp.0", "model.layers.0")
            tensors[renamed] = stored[name]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    one_layer = {
        "num_hidden_layers": 1,
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["moe"],
    }
    config = json.loads((v4 / "config.json").read_text()) | one_layer
    (folder / "config.json").write_text(json.dumps(config))
    block = oracle(folder)

    def projected(x, letter):
        normed = torch.rms_norm(x, x.shape[-1:], stored[f"mtp.0.{letter}norm.weight"], 1e-6)
        return normed @ stored[f"mtp.0.{letter}_proj.weight"].T

    def run(tokens, residuals):
        embedded = projected(stored["model.embed_tokens.weight"][tokens], "e")
        return residuals_of(block, tokens, embedded[:, :, None] + projected(residuals, "h"))

    return run


@torch.no_grad()
def test_draft_logits_agree_across_the_wrap_of_the_window(v4, reference_mtp, monkeypatch):
    depth, model = 3, oracle(v4)
    rig = Rig(v4, speculative="mtp", num_drafts=depth, max_prefill_tokens=50)
    seen, argmax = [], LMHead.argmax
    monkeypatch.setattr(LMHead, "argmax", lambda own, x: seen.append(x.clone()) or argmax(own, x))
    answers, accepted = {"r": Answer()}, set()
    rig.add(Request("r", prompt(115), 40))
    while not rig.scheduler.idle:
        result = rig.step_alone(answers)
        if not result.tokens:
            continue
        accepted.add(len(result.tokens) - 1)
        tokens = torch.tensor([prompt(115) + answers["r"].tokens])
        residuals, _ = residuals_of(model, tokens[:, :-1])
        for logits, draft in zip(seen[-depth:], result.drafts, strict=True):
            own, wanted = reference_mtp(tokens[:, 1:], residuals)
            torch.testing.assert_close(logits[0], wanted[0, -1], atol=3e-4, rtol=0)
            residuals = torch.cat([residuals, own[:, -1:]], 1)
            tokens = torch.cat([tokens, torch.tensor([[draft]])], 1)
    assert {0, 1, 2} <= accepted
