"""Nemotron's MTP module. transformers has none, so the oracle is made of its layers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.model.layers.embedding import LMHead
from lockstep.ranks.startup.consensus import StartupError
from lockstep.scheduler.request import Request
from tests.support.checkpoints import MTP_EMBEDDING_STD, edit_config, oracle
from tests.support.rig import Answer, Rig, alone, prompt, varied, workload

# The module's attention and experts are copies of these layers of the tiny model.
COPIED_LAYERS = (2, 4)


@pytest.fixture(scope="module")
def folder(tiny_of, tmp_path_factory):
    source, folder = tiny_of("nemotron_h"), tmp_path_factory.mktemp("nemotron-mtp")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    tensors = {}
    for shard in source.glob("*.safetensors"):
        tensors |= load_file(shard)
    for index, layer in enumerate(COPIED_LAYERS):
        prefix = f"backbone.layers.{layer}."
        for name in [name for name in tensors if name.startswith(prefix)]:
            tensors[name.replace(prefix, f"mtp.layers.{index}.")] = tensors[name].clone()
    torch.manual_seed(0)
    (embedding,) = (tensor for name, tensor in tensors.items() if "embedding" in name)
    size = embedding.normal_(0.0, MTP_EMBEDDING_STD).shape[1]
    tensors |= {f"mtp.layers.0.{n}.weight": 1 + 0.1 * torch.randn(size) for n in ("enorm", "hnorm")}
    tensors["mtp.layers.1.final_layernorm.weight"] = tensors["backbone.norm_f.weight"] + 0.05
    projection = 0.2 * torch.randn(size, 2 * size) + MTP_EMBEDDING_STD * torch.eye(size, 2 * size)
    tensors["mtp.layers.0.eh_proj.weight"] = projection
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def module_outputs(model, tensors, hidden, next_tokens):
    def norm(x, name):
        weight = tensors[f"mtp.layers.{name}.weight"]
        return torch.rms_norm(x, weight.shape, weight, model.config.layer_norm_epsilon)

    embedded = model.get_input_embeddings()(next_tokens)
    x = torch.cat([norm(embedded, "0.enorm"), norm(hidden, "0.hnorm")], -1)
    x = x @ tensors["mtp.layers.0.eh_proj.weight"].T
    causal = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)[None, None]
    for layer in COPIED_LAYERS:
        x = model.model.layers[layer](x, attention_mask=causal)
    return norm(x, "1.final_layernorm")


@torch.no_grad()
def test_draft_logits_agree_with_the_oracle(folder, monkeypatch):
    rig, answers = Rig(folder, speculative="mtp", num_drafts=2), {"r": Answer()}
    seen, argmax = [], LMHead.argmax
    monkeypatch.setattr(LMHead, "argmax", lambda head, x: seen.append(x.clone()) or argmax(head, x))
    model, tensors = oracle(folder), load_file(folder / "model.safetensors")
    rig.add(Request("r", prompt(21), 20))
    accepted = set()
    while not rig.scheduler.idle:
        result = rig.step_alone(answers)
        accepted.add(len(result.tokens) - 1)
        tokens = torch.tensor([prompt(21) + answers["r"].tokens])
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        for logits, draft in zip(seen[-2:], result.drafts, strict=True):
            out = module_outputs(model, tensors, hidden, tokens[:, 1:])[:, -1:]
            torch.testing.assert_close(logits, model.lm_head(out)[0], atol=2e-4, rtol=0)
            hidden = torch.cat([hidden, out], 1)
            tokens = torch.cat([tokens, torch.tensor([[draft]])], 1)
    assert {0, 1} <= accepted


def test_its_drafts_change_no_bit(folder):
    rig = varied(folder, "bfloat16", "everything")
    assert rig.bits(workload()) == alone(str(folder), "bfloat16")
    assert rig.executor.runner.decoder.drafter and rig.scheduler.stats().accepted_tokens


def test_a_module_with_other_layers_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_config(copy, mtp_layers_block_type=["linear_attention", "moe"])
    with pytest.raises(StartupError, match="only attention followed by experts"):
        Rig(copy, speculative="auto")
