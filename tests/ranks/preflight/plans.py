"""Plans for models of real sizes, which need neither weights nor a GPU."""

from functools import cache
from pathlib import Path

import torch

from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.ranks.options import Options
from lockstep.ranks.preflight.available import AvailableMemory, empty_gpu
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.planner import make_plan
from tests.support.checkpoints import config_of

MIB = 1 << 20
GIB = 1 << 30
CONFIGS = {
    "80B": ("qwen3_next", {"max_position_embeddings": 262144}),
    "small": ("qwen3_next", {"num_hidden_layers": 4, "num_experts": 16, "num_mtp_layers": 1}),
    "mamba": ("granitemoehybrid", {"num_hidden_layers": 2, "intermediate_size": 256}),
    "granite": ("granitemoe", {"num_hidden_layers": 4, "intermediate_size": 256}),
    "V3": ("deepseek_v3", {"max_position_embeddings": 163840}),
    "V4": ("deepseek_v4", {}),
}


@cache
def model_sizes(name, speculative="off"):
    config = config_of(CONFIGS[name][0], **CONFIGS[name][1])
    return ModelSizer(Path("nowhere"), config, "triton", torch.bfloat16, BuildOptions(speculative))


def planned(name="80B", gib=80, ranks=4, **options):
    """Plan for empty GPUs of `gib` GiB each. By default each has the whole of attention."""
    size = ranks // options.get("data_parallel_size", 1)
    options = Options(**{"speculative": "off", "attention_replicas": size} | options)
    model = model_sizes(name, options.speculative)
    return make_plan(PlanInputs(model, options, (empty_gpu(int(gib * GIB)),) * ranks))


def random_inputs(rng):
    """Choose a model, options and ranks, and return a function from memory size to inputs."""
    name = rng.choice(["small", "small", "mamba", "granite"])
    options = Options(
        speculative=rng.choice(["off", "lookup", "auto"]),
        max_batch_size=rng.choice([1, 7, 32, 200]),
        max_seq_len=rng.choice([None, 100, 2048, model_sizes(name)().max_context]),
        max_prefill_tokens=rng.choice([None, 16, 4096]),
        block_size=rng.choice([1, 16, 100]),
        kv_cache_memory_bytes=rng.choice([None, None, None, 10**6, GIB]),
        gpu_memory_utilization=rng.choice([0.5, 0.9]),
        enable_prefix_caching=rng.random() < 0.7,
        ssm_rollback_mode=rng.choice(["snapshot", "replay"]),
        ssm_h_dtype=rng.choice(["f32", "f16-pool"]),
        ssm_decode_ring_slots=rng.choice([None, None, None, 0, 5]),
        content_loop_watchdog=rng.random() < 0.8,
    )
    device, shares = rng.choice(["cpu", "cuda"]), [rng.uniform(0.8, 1) for _ in range(3)]
    shares = shares[: rng.randint(1, 3)]

    def with_memory(size):
        memories = tuple(
            AvailableMemory(device, size, int(size * share), GIB // 4, 2) for share in shares
        )
        return PlanInputs(model_sizes(name, options.speculative), options, memories)

    return with_memory


def planned_on_cpu(name="small", gib=64, ranks=2, **options):
    """Plan for CPU ranks with `gib` GiB each, all of it free."""
    options = Options(**{"speculative": "off"} | options)
    memory = AvailableMemory("cpu", total=gib * GIB, free=gib * GIB, process=GIB // 4)
    return make_plan(PlanInputs(model_sizes(name, options.speculative), options, (memory,) * ranks))
