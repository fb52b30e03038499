"""Reads a model's config.json into its family's typed config."""

import json
from pathlib import Path

import torch

from lockstep.model.config import ModelConfig, family_name
from lockstep.model.errors import ConfigError, ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.loading.config_files import (
    CONFIG_FILE,
    ConfigFiles,
    in_a_folder,
    read_config_files,
)
from lockstep.model.loading.overrides import Json, unfamiliar_keys, with_overrides


def read_config(
    folder: Path, world_size: int, overrides: Json | None = None, files: ConfigFiles | None = None
) -> ModelConfig:
    """Read the language model's config, and check that `world_size` ranks can serve it.

    `files` stand in for those of the folder.
    """
    files = files or read_config_files(folder)
    config = _parse(folder, files, overrides or {})
    for name, others in unfamiliar_keys(json.loads(files[CONFIG_FILE]), overrides or {}):
        if _gives(config, folder, files, others):
            raise ModelError(
                f"--hf-overrides sets {name}, which {folder / CONFIG_FILE} does not have, and "
                "which changes nothing. Check its spelling and its place, or leave it out."
            )
    if world_size > config.num_experts:
        is_dense = config.num_experts_per_tok == config.num_experts
        parts = "slices in each dense MLP" if is_dense else "experts"
        raise ModelError(
            f"There are {world_size} ranks but only {config.num_experts} {parts}. "
            f"Use at most {config.num_experts} ranks."
        )
    return config


def _parse(folder: Path, files: ConfigFiles, overrides: Json) -> ModelConfig:
    source = f"{folder / CONFIG_FILE}{', with --hf-overrides,' if overrides else ''}"
    try:
        stored = json.loads(files[CONFIG_FILE])
        name = family_name(stored) if isinstance(stored, dict) else None
        if not isinstance(name, str):
            raise ConfigError("has no model_type that names a model family.")
        if name not in FAMILIES:
            raise ModelError(
                f"The model family {name!r} is not supported. Supported: {', '.join(FAMILIES)}."
            )
        stored = with_overrides(stored, overrides)
        with in_a_folder(files | {CONFIG_FILE: json.dumps(stored).encode()}, folder) as copy:
            config: ModelConfig = FAMILIES[name].config.read(copy, stored)
    except ConfigError as error:
        raise ModelError(f"{source} {error}") from error.__cause__
    except ModelError:
        raise
    except Exception as error:  # transformers validates fields with errors of many types.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ModelError(f"Cannot read {source.rstrip(',')}: {reason}") from None
    return config


def _gives(config: ModelConfig, folder: Path, files: ConfigFiles, overrides: Json) -> bool:
    try:
        return _parse(folder, files, overrides) == config
    except ModelError:
        return False


def choose_dtype(name: str, config: ModelConfig) -> torch.dtype:
    """Return the dtype that a value of --dtype stands for with this model."""
    if name == "auto":
        return torch.float32 if config.dtype is torch.float32 else torch.bfloat16
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
