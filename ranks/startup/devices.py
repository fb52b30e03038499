"""Resolves the options against this host and the model: device, threads, config and drafter."""

import contextlib
import math
import os
import shutil
import socket
from pathlib import Path
from typing import NamedTuple

import psutil
import structlog
import torch

from lockstep.collectives.attention_groups import validate_replicas
from lockstep.collectives.rank_info import RankInfo
from lockstep.model.config import ModelConfig
from lockstep.model.drafters.dflash import read_draft_model
from lockstep.model.errors import ModelError
from lockstep.model.loading import hub
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.config import read_config
from lockstep.model.loading.config_files import ConfigFiles, read_config_files
from lockstep.ranks.model_record import ModelFiles
from lockstep.ranks.options import Options

log = structlog.get_logger()

# The files that hold the CPU quota and its period, in cgroup v2 and in cgroup v1.
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


class FoundModel(NamedTuple):
    folder: Path
    files: ModelFiles


def choose_device(name: str, rank_info: RankInfo) -> torch.device:
    """Return this rank's device for a value of --device. A GPU also becomes the current device."""
    num_gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name != "cuda" and not num_gpus:
        if name == "auto" and not torch.version.cuda and shutil.which("nvidia-smi"):
            log.warning("using the CPU: this host has an NVIDIA driver, but torch is a CPU build")
        return torch.device("cpu")
    if rank_info.local_world_size > num_gpus:
        raise ModelError(
            f"This host has {rank_info.local_world_size} rank(s) but torch sees {num_gpus} CUDA "
            "GPU(s). Start one rank for each GPU, or use --device cpu."
        )
    try:
        torch.cuda.set_device(rank_info.local_rank)
    except RuntimeError as error:
        raise ModelError(f"GPU {rank_info.local_rank} cannot be used: {error}") from None
    return torch.device("cuda", rank_info.local_rank)


def log_location(device: torch.device) -> None:
    """Log where this rank runs, so that a fault can be traced after its pod has gone."""
    gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    log.info("rank location", host=socket.gethostname(), node=os.environ.get("NODE_NAME"), gpu=gpu)


def usable_cores() -> int:
    """Count the physical cores, within this process's CPU affinity and its cgroup's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for files in QUOTA_FILES:
        # The files may not exist, and a quota of "max" means that there is none.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def threads(options: Options, ranks_on_host: int) -> int:
    """Return each rank's number of threads: by default, an equal part of the usable cores."""
    return options.threads or max(usable_cores() // ranks_on_host, 1)


def check_layout(options: Options, world_size: int) -> None:
    groups = options.data_parallel_size
    if error := validate_replicas(options.attention_replicas, groups, world_size):
        raise ModelError(error)


def checked_config(
    folder: Path, options: Options, world_size: int, files: ConfigFiles | None = None
) -> ModelConfig:
    """Read the model's config, and check the options against it."""
    config = read_config(folder, world_size, options.hf_overrides, files)
    if options.num_redundant_experts > (most := config.num_experts * (world_size - 1)):
        raise ModelError(
            f"--num-redundant-experts is {options.num_redundant_experts}, but {most} would already "
            f"put each of the {config.num_experts} experts on each of the {world_size} rank(s)."
        )
    limit = config.max_position_embeddings
    if (options.max_seq_len or 0) > limit:
        raise ModelError(f"--max-seq-len {options.max_seq_len} is over the model's {limit}.")
    return config


def find_model(
    model: str,
    revision: str | None,
    cache: str | None,
    recorded: ModelFiles | None = None,
    wanted: list[str] = hub.CONFIG_AND_TOKENIZER_FILES,
) -> FoundModel:
    """Find a model's folder, and read its config files. `recorded` ones are not read again."""
    if recorded is None:
        folder = hub.fetch_config_files(model, revision, cache, wanted)
        commit = None if hub.is_folder(model) else hub.commit_of(folder)
        return FoundModel(folder, ModelFiles(read_config_files(folder), commit))
    folder = Path(model)
    if recorded.commit:
        with contextlib.suppress(ModelError):  # The weights may be elsewhere by now.
            folder = hub.fetch_config_files(model, recorded.commit, cache, wanted)
    return FoundModel(folder, recorded)


def find_draft_model(
    options: Options,
    recorded: ModelFiles | None = None,
    wanted: list[str] = hub.CONFIG_AND_TOKENIZER_FILES,
) -> FoundModel | None:
    if not options.draft_model:
        return None
    return find_model(options.draft_model, None, options.download_dir, recorded, wanted)


def build_options(options: Options, config: ModelConfig, found: FoundModel | None) -> BuildOptions:
    """Gather the options for building the model. `found` is the draft model, if there is one."""
    gamma = options.dflash_gamma or options.num_drafts
    draft = read_draft_model(found.folder, config, gamma, found.files.configs) if found else None
    return BuildOptions(
        options.speculative,
        draft,
        quantization=options.quantization,
        fp8_cache=options.kv_cache_dtype == "fp8",
        num_redundant_experts=options.num_redundant_experts,
    )
