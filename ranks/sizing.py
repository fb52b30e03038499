"""The values that options leave open: device, threads, drafts, and the size of the KV cache."""

import contextlib
import math
import os
import shutil
from pathlib import Path

import psutil
import structlog
import torch

from collectives.join import Placement
from model.errors import ModelError
from ranks.options import Options

log = structlog.get_logger()

CPU_KV_BYTES = 2 << 30
# A step is never interrupted, so on a CPU a long one would stall every stream.
TOKEN_BUDGETS = {"cpu": 1024, "cuda": 8192}
DEFAULT_DRAFTS = {"off": 0, "mtp": 1, "lookup": 4}


def choose_device(name: str, placement: Placement) -> torch.device:
    cards = 0 if name == "cpu" else torch.cuda.device_count()
    if name != "cuda" and not cards:
        if name == "auto" and not torch.version.cuda and shutil.which("nvidia-smi"):
            log.warning("using the CPU: this host has an NVIDIA driver, but torch is a CPU build")
        return torch.device("cpu")
    if placement.local_world > cards:
        raise ModelError(
            f"This host has {placement.local_world} rank(s) but torch sees {cards} CUDA card(s). "
            "Start one rank for each card, or use --device cpu."
        )
    try:
        torch.cuda.set_device(placement.local_rank)
    except RuntimeError as error:
        raise ModelError(f"CUDA card {placement.local_rank} cannot be used: {error}") from None
    return torch.device("cuda", placement.local_rank)


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # No cgroup, or "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def kv_bytes(options: Options, device: torch.device) -> int:
    """What this rank can give to the KV cache, with the weights loaded."""
    if options.kv_cache_memory_bytes:
        return options.kv_cache_memory_bytes
    if device.type == "cpu":
        return CPU_KV_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(int(free - (1 - options.gpu_memory_utilization) * total), 0)


def fit_context(
    options: Options, model_limit: int, budget: int, token_bytes: int
) -> tuple[int, int]:
    """The longest sequence, and the number of blocks, that `budget` bytes of KV cache allow."""
    size = options.block_size
    blocks = budget // (token_bytes * size)
    length = options.max_seq_len or model_limit
    if blocks * size < length:
        if options.max_seq_len or blocks * size < 2:
            needed = math.ceil(length / size) * size * token_bytes
            raise ModelError(
                f"One sequence of {length} tokens needs {needed} bytes of KV cache, but there are "
                f"{budget}. Raise --kv-cache-memory-bytes or lower --max-seq-len."
            )
        length = blocks * size
    return length, min(blocks, options.max_batch_size * math.ceil(length / size))
