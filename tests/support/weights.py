"""Loads a checkpoint's weights and sizes it, without the rest of start-up."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from lockstep.collectives.group import Group
from lockstep.model.families import FAMILIES
from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.checkpoint import Checkpoint
from lockstep.model.loading.config import read_config
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.model.loading.loader import Loader


def loader_of(folder, group=None):
    config = read_config(folder, 1)
    checkpoint = Checkpoint(folder, FAMILIES[config.model_type].aliases)
    ops = TorchKernels(torch.device("cpu"), torch.float32)
    return Loader(checkpoint, config, ops, group or Group())


def sizes_from_headers(folder):
    loader = loader_of(folder)
    return _dry_run(folder, loader.config, loader.checkpoint)


def sizes_from_config(folder, with_index=False):
    """Size a checkpoint as before its weights are downloaded."""
    left_out = ["*.safetensors"] if with_index else ["*.safetensors*"]
    with TemporaryDirectory() as parent:
        copy = shutil.copytree(folder, Path(parent, "m"), ignore=shutil.ignore_patterns(*left_out))
        return _dry_run(copy, read_config(copy, 1), None)


def _dry_run(folder, config, headers):
    sizer = ModelSizer(folder, config, "torch", torch.float32, BuildOptions())
    return sizer.checked_against(headers)()
