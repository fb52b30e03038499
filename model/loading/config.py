"""Reads a model's config.json into its family's typed config."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from lockstep.model.config import ModelConfig
from lockstep.model.errors import ConfigError, ModelError
from lockstep.model.families import FAMILIES
from lockstep.model.loading.overrides import Json, with_overrides
from lockstep.model.quantization.containers import modelopt


def read_config(folder: Path, world_size: int, overrides: Json | None = None) -> ModelConfig:
    """Read the language model's config, and check that `world_size` ranks can serve it."""
    path = folder / "config.json"
    source = f"{path}, with --hf-overrides," if overrides else str(path)
    try:
        stored = json.loads(path.read_bytes())
        name = stored.get("model_type") if isinstance(stored, dict) else None
        if not isinstance(name, str):
            raise ConfigError("has no model_type that names a model family.")
        if name not in FAMILIES:
            raise ModelError(
                f"The model family {name!r} is not supported. Supported: {', '.join(FAMILIES)}."
            )
        with ExitStack() as stack:
            if overrides:  # transformers reads a config from a folder.
                stored = with_overrides(stored, overrides)
                folder = Path(stack.enter_context(TemporaryDirectory()))
                (folder / path.name).write_text(json.dumps(stored))
                if (modelopt_file := path.with_name(modelopt.CONFIG_FILE)).exists():
                    shutil.copy(modelopt_file, folder)
            config: ModelConfig = FAMILIES[name].config.read(folder, stored)
    except ConfigError as error:
        raise ModelError(f"{source} {error}") from error.__cause__
    except ModelError:
        raise
    except Exception as error:  # transformers validates fields with errors of many types.
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ModelError(f"Cannot read {source.rstrip(',')}: {reason}") from None

    if world_size > config.num_experts:
        is_dense = config.num_experts_per_tok == config.num_experts
        parts = "slices in each dense MLP" if is_dense else "experts"
        raise ModelError(
            f"There are {world_size} ranks but only {config.num_experts} {parts}. "
            f"Use at most {config.num_experts} ranks."
        )
    return config


def choose_dtype(name: str, config: ModelConfig) -> torch.dtype:
    """Return the dtype that a value of --dtype stands for with this model."""
    if name == "auto":
        return torch.float32 if config.dtype is torch.float32 else torch.bfloat16
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
