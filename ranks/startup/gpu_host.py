"""Tries all that a GPU host may lack, so that a start fails at once and before any download."""

import os
import shutil

import structlog
import torch

from lockstep.collectives.group import Group
from lockstep.collectives.rendezvous import START_TIMEOUT
from lockstep.collectives.transports.nccl import Nccl, describe_error
from lockstep.model.errors import ModelError
from lockstep.model.kernels.selector import choose_kernels, resolve_back_end
from lockstep.model.kernels.types import Norm
from lockstep.ranks.startup.consensus import StartupError

log = structlog.get_logger()


def try_kernels(device: torch.device, kernels: str) -> None:
    """Run one of torch's kernels, and compile and run one of Triton's."""
    try:
        ones = torch.ones(1, 16, device=device)
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        raise ModelError(
            f"torch {torch.__version__} cannot run on {device}: {describe_error(error)}"
        ) from None
    if resolve_back_end(kernels, device)[0] != "triton":
        return
    try:
        ops = choose_kernels(kernels, device, torch.float32, 1)
        ops.add_norm(ones, None, 1.0, Norm(ones[0].clone(), 1.0))
        torch.cuda.synchronize(device)
    except Exception as error:  # Those of the C compiler, the loader, ptxas and the driver.
        raise ModelError(_why_triton_fails(error)) from None


def _why_triton_fails(error: Exception) -> str:
    remedy = "On Debian or Ubuntu, install them with `apt-get install gcc python3-dev`."
    if not any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        return f"Triton needs a C compiler and Python's headers, and there is no compiler. {remedy}"
    return (
        f"Triton cannot run a kernel ({type(error).__name__}: {describe_error(error)}). It needs a "
        f"C compiler and Python's headers. {remedy} TRITON_CACHE_DIR, by default ~/.triton, must "
        "be writable and not mounted noexec."
    )


def connect_gpus(group: Group, device: torch.device, on_loopback: bool) -> int:
    """Make NCCL the group's transport for tensors, and return the memory that it has taken."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    try:
        group.tensors = Nccl(device, START_TIMEOUT, on_loopback, group.attention_groups.tp_size)
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        # The other ranks may be waiting inside NCCL, so there can be no consensus on this.
        reason = f"NCCL could not be set up: {describe_error(error)}"
        log.error(f"cannot start: {reason}")
        raise StartupError(reason) from None
    torch.cuda.empty_cache()
    return max(free - torch.cuda.mem_get_info(device)[0], 0)
