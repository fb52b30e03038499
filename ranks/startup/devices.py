"""What options leave open or must agree with: the device, the threads and the model's config."""

import contextlib
import math
import os
import shutil
from pathlib import Path
from typing import Any

import psutil
import structlog
import torch

from collectives.rank_info import RankInfo
from model.drafters.dflash import read_draft_model
from model.errors import ModelError
from model.loading import hub
from model.loading.build import BuildOptions
from model.loading.config import read_config
from ranks.options import Options

log = structlog.get_logger()

# In cgroup v2, and in v1.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def choose_device(name: str, rank_info: RankInfo) -> torch.device:
    cards = 0 if name == "cpu" else torch.cuda.device_count()
    if name != "cuda" and not cards:
        if name == "auto" and not torch.version.cuda and shutil.which("nvidia-smi"):
            log.warning("using the CPU: this host has an NVIDIA driver, but torch is a CPU build")
        return torch.device("cpu")
    if rank_info.local_world_size > cards:
        raise ModelError(
            f"This host has {rank_info.local_world_size} rank(s) but torch sees {cards} CUDA card(s). "
            "Start one rank for each card, or use --device cpu."
        )
    try:
        torch.cuda.set_device(rank_info.local_rank)
    except RuntimeError as error:
        raise ModelError(f"CUDA card {rank_info.local_rank} cannot be used: {error}") from None
    return torch.device("cuda", rank_info.local_rank)


def usable_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for files in QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No such cgroup, or "max".
            text = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files)
            quota, period = map(int, text.split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def threads(options: Options, ranks_on_host: int) -> int:
    return options.threads or max(usable_cores() // ranks_on_host, 1)


def checked_config(folder: Path, options: Options, ranks: int) -> Any:
    config = read_config(folder, ranks)
    limit = config.max_position_embeddings
    if (options.max_seq_len or 0) > limit:
        raise ModelError(f"--max-seq-len {options.max_seq_len} is over the model's {limit}.")
    return config


def build_options(
    options: Options, config: Any, files: list[str] = hub.CONFIG_AND_TOKENIZER_FILES
) -> BuildOptions:
    draft = None
    if options.draft_model:
        folder = hub.fetch_config_files(options.draft_model, None, options.download_dir, files)
        draft = read_draft_model(folder, config, options.dflash_gamma or options.num_drafts)
    return BuildOptions(options.speculative, draft, options.quantization == "int8")
