"""Runs a step at a real model's sizes on the meta device, whose tensors have no values."""

import json
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from lockstep.collectives.group import Group
from lockstep.collectives.transports.base import TensorTransport
from lockstep.model.drafters.dflash import read_draft_model
from lockstep.model.kernels.gpu.launcher import Launcher
from lockstep.model.kernels.gpu.ops import TritonKernels
from lockstep.model.layers.base import Pools
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.loader import Loader
from lockstep.model.loading.meta import MetaCheckpoint
from lockstep.model.quantization.formats import HostWeight
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.sampling.sampler import Sampler
from lockstep.ranks.step import NO_MASKS
from lockstep.scheduler.config import StateLayout
from lockstep.scheduler.request import SamplingParams
from tests.support.checkpoints import config_of
from tests.support.fake_ranks import scheduler_config
from tests.support.operands import entry, rows_of

META = torch.device("meta")
OWN_DRAFTER = BuildOptions("auto")
CONFIGS = {
    "glm4_moe": {
        "hidden_size": 4096, "num_hidden_layers": 1, "num_attention_heads": 96, "head_dim": 128,
        "num_key_value_heads": 8, "use_qk_norm": True, "attention_bias": True,
        "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 6,
        "moe_intermediate_size": 1408, "first_k_dense_replace": 0,
    },
    "deepseek_v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 16},
    "deepseek_v4": {
        "num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1,
        "n_routed_experts": 8,
    },
    "gpt_oss": {"num_hidden_layers": 2, "num_local_experts": 8},
    "minimax_m2": {"num_hidden_layers": 1, "num_local_experts": 8, "rotary_dim": 64},
    "glm_moe_dsa": {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 16},
    "glm5_next_text": {
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"],
        "mlp_layer_types": ["sparse"] * 2, "n_routed_experts": 8, "index_kpool": 4,
    },
    "hy_v4": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "n_routed_experts": 8},
    "mimo_v2_flash": {"num_hidden_layers": 2, "n_routed_experts": 8},
    "mistral4": {"num_hidden_layers": 1, "n_routed_experts": 8},
    "mistral": {"num_hidden_layers": 1},
    "nemotron_h": {"layers_block_type": ["moe"], "moe_latent_size": 1024},
    "qwen3_next": {"num_hidden_layers": 1, "num_experts": 16},
    "granitemoehybrid": {
        "hidden_size": 1536, "num_hidden_layers": 2, "num_attention_heads": 12,
        "num_key_value_heads": 4, "intermediate_size": 512, "mamba_n_heads": 48,
        "mamba_d_state": 128, "layer_types": ["linear_attention", "full_attention"],
    },
    "granitemoe": {
        "hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 16,
        "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
        "intermediate_size": 512, "vocab_size": 49155,
    },
}  # fmt: skip


class HubLikeCheckpoint(MetaCheckpoint):
    """Reports DeepSeek-V4's weights as quantised, as they are on the hub."""

    def dtype_of(self, name):
        if ".ffn.experts." in name:
            return "I8"
        return "F8_E4M3" if ".attn.w" in name or ".ffn.shared" in name else "BF16"

    def read(self, name, shape, *part, **more):
        if name.endswith("tid2eid"):
            return torch.arange(shape[1]).expand(shape)
        return super().read(name, shape, *part, **more)


class RecordingLauncher(Launcher):
    def __init__(self, card):
        super().__init__(META, card)
        self.launches = []

    def __call__(self, kernel, grid, *arguments, **options):
        assert all(type(size) is int for size in grid)
        for argument in arguments:
            assert not torch.is_tensor(argument) or (argument.is_meta and argument.stride(-1) == 1)
        self.launches.append((kernel, arguments, options))


class LaunchRecorder(TritonKernels):
    """Records each Triton launch instead of making it."""

    def __init__(self, device, dtype, card=None):
        super().__init__(device, dtype, RecordingLauncher(card))
        self.launches = self.launch.launches

    def _quantize(self, weight, fmt):
        """Rounding a real model's weights takes long, and no launch depends on their values."""
        return HostWeight.placeholder(len(weight), weight.in_features, fmt)


class NoTransport(TensorTransport):
    def __init__(self, ranks):
        self._ranks = ranks

    def set_timeout(self, seconds):
        pass

    def all_reduce(self, tag, tensor):
        pass

    def all_gather(self, tag, tensor):
        return torch.stack([tensor] * self._ranks)


def with_dflash():
    """Return build options for the Granite in CONFIGS, with a DFlash model and int8 weights."""
    fields = {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "num_hidden_layers": 1,
        "block_size": 3,
        "dflash_config": {"target_layer_ids": [0], "mask_token_id": 7},
    }
    target = config_of("granitemoe", **CONFIGS["granitemoe"])
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        draft = read_draft_model(Path(folder), target, gamma=2)
    return BuildOptions("dflash", draft, quantization="int8")


def run_step(
    ops, family, rollback_states=2, fp16_state=False, build_options=OWN_DRAFTER, sampled=False,
    groups=1, tp_size=1, routed=False,
):  # fmt: skip
    """Run a step as the last of two ranks, or of `tp_size`. Return its results and its group.

    With no `rollback_states`, recurrent layers replay accepted drafts. With `sampled`, the step is
    not armed after all, and uses the whole sampler. With two `groups`, each has one of the entries.
    """
    ranks = max(tp_size, 2)
    group = Group(ranks - 1, ranks)
    group.tensors = NoTransport(ranks)
    group.divide(groups, ranks // groups // tp_size)
    config = config_of(family, **CONFIGS[family])
    checkpoint = HubLikeCheckpoint(None, lambda name: "gate_up_proj" not in name)
    loader = Loader(checkpoint, config, ops, group)
    if build_options.num_redundant_experts:
        loader.expert_loads = repeat(list(range(config.num_experts)))
    decoder = build_options.build(loader, lambda folder: MetaCheckpoint(None, lambda name: False))
    states = StateLayout(slots=2, rollback_states=rollback_states, fp16_state=fp16_state)
    h_dtype = torch.float16 if fp16_state else torch.float32
    decoder.allocate(
        Pools(64, 16, 1024, states.count, h_dtype, replay_rows=0 if rollback_states else 4)
    )
    decoder.start_checks(12)
    states = states if decoder.footprint().recurrent_layers else None
    limits = scheduler_config(
        block_size=16,
        max_batch_size=2,
        state_layout=states,
        num_groups=groups,
        processed_logprobs=sampled,
    )
    runner = ModelRunner(group, decoder, limits)
    params = SamplingParams(0.7, 0.9, repetition_penalty=1.1, logprobs=2)
    sampling = {"armed": False, "params": params} if sampled else {}
    entries = [
        entry(4, [1], [0], 16, [2, 3], num_to_propose=2 if decoder.drafter else 0, **sampling),
        entry(0, [1] * 9, [1], 16, slot=2 * groups - 1, next_prompt_token=2),
    ]
    batch = runner.prepare_batch(rows := rows_of(entries, 2))
    verified = runner.verify(batch.with_routed_return() if routed else batch)
    Sampler(decoder, limits, Drills([], decoder, 16)).sample(rows, batch, verified, NO_MASKS)
    return runner.propose(batch, verified), group
