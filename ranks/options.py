"""The engine's settings. Each field is the command-line option of the same name."""

from typing import Any, Literal

import msgspec

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

DrillKind = Literal[
    "token", "accept", "state", "router", "norm", "expert", "head", "sum", "sampler", "nan",
    "result",
]  # fmt: skip


class Drill(msgspec.Struct, frozen=True):
    """A fault to inject on one rank, into the Nth request admitted: see `Drills`."""

    kind: DrillKind
    rank: int
    admission: int


class Options(msgspec.Struct, frozen=True):
    """None means that the value is chosen at start-up."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = {}
    device: str = "auto"
    kernels: str = "auto"
    threads: int | None = None
    numa_bind: bool | None = None
    dtype: str = "auto"
    speculative: str = "auto"
    num_drafts: int | None = None
    draft_model: str | None = None
    dflash_gamma: int | None = None
    quantization: str | None = None
    expert_profile: str | None = None
    max_seq_len: int | None = None
    max_batch_size: int | Literal["auto"] = 32
    max_queue_size: int = 1024
    max_prefill_tokens: int | None = None
    long_prefill_token_threshold: int = 0
    scheduling_policy: str = "fair"
    adaptive_prefill: bool = True
    block_size: int | None = None
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    ssm_rollback_mode: str = "snapshot"
    ssm_h_dtype: str = "f32"
    ssm_cache_slots: int = 16
    ssm_decode_ring_slots: int | None = None
    content_loop_watchdog: bool = False
    shared_memory: bool = True
    async_scheduling: bool | None = None
    enforce_eager: bool = False
    step_timeout: float = 60.0
    data_parallel_size: int = 1
    attention_replicas: int | None = None
    expert_return: str = "auto"
    enable_dbo: bool | None = None
    num_redundant_experts: int = 0
    logprobs_mode: str = "raw_logprobs"
    enable_return_routed_experts: bool = False
    enable_weight_updates: bool = False
    drill: tuple[Drill, ...] = ()

    def shared(self) -> dict[str, object]:
        """Return, by flag, what all ranks must have in common. Paths and cores may differ."""
        values = msgspec.to_builtins(self)
        del values["model"], values["download_dir"], values["threads"], values["numa_bind"]
        values |= {path: bool(values[path]) for path in ("draft_model", "expert_profile")}
        return {"--" + name.replace("_", "-"): value for name, value in values.items()}
